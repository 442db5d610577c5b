"""The paper's best cell on synthetic features: each stage's time, and the peak memory.

1,000 classes, a graph of 45,000 nodes and column weight 48, 5 thawed per class, 1,792 channels,
and 50,000 queries in 10 blocks.
"""

import argparse
import resource
from functools import partial

from experiments.synthetic_classes import synthetic_classes
from experiments.workloads import hardware, timed
from ksse import KSSEClassifier


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--classes", type=int, default=1000)
    parser.add_argument("--channels", type=int, default=1792)
    parser.add_argument("--train", type=int, help="rows (default: 45 a class)")
    parser.add_argument("--protocol", default="default", choices=["default", "paper"])
    arguments = parser.parse_args()
    classes, channels = arguments.classes, arguments.channels
    train = synthetic_classes(arguments.train or 45 * classes, classes, channels, seed=0)
    test = synthetic_classes(50 * classes, classes, channels, seed=1)
    shape = {"graph_size": 45 * classes, "column_weight": 48, "thawed_per_class": 5}
    model = KSSEClassifier(protocol=arguments.protocol, **shape)

    print(hardware(), flush=True)
    for stage, seconds in model.fit(*train).fit_seconds_.items():
        print(f"fit, {stage}: {seconds:.1f} s")
    print(model.summary(), flush=True)
    seconds, found = timed(partial(model.predict_blocks, test[0]))
    top1 = 100 * (found.probabilities.argmax(1) == test[1]).mean()
    print(f"predict: {seconds:.1f} s, top-1 {top1:.1f}%, {found.summary()}")
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.1f} GB")


if __name__ == "__main__":
    main()
