"""What one more transductive block costs, as a share of a cold solve of the same graph.

A block's time is all that `predict_proba` spends on it: scaling, the start, the solve, the
alignment of signs and the head.
"""

import argparse
import time
from itertools import pairwise

import numpy as np

from experiments.synthetic_classes import synthetic_classes
from experiments.workloads import hardware, timed
from ksse import KSSEClassifier, solve_channels

CLASSES = 10


class Stopwatch(dict):
    """Notes when each block is done."""

    def __setitem__(self, block: int, record: object) -> None:
        super().__setitem__(block, time.perf_counter())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=45_000)
    parser.add_argument("--thawed", type=int, default=5_000)
    parser.add_argument("--channels", type=int, default=256)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    size, thawed, channels = arguments.size, arguments.thawed, arguments.channels
    model = KSSEClassifier(graph_size=size, thawed_per_class=thawed // CLASSES, penalty=100)
    model.fit(*synthetic_classes(size, CLASSES, channels, seed=0))
    queries, _ = synthetic_classes((1 + arguments.repeats) * thawed, CLASSES, channels, seed=1)

    features, affinity = model.node_features_.contiguous(), model.solution_.affinity
    cold, _ = timed(
        lambda: solve_channels(features, model.graph_, affinity=affinity), arguments.repeats
    )
    print(hardware())
    print(f"cold solve: {cold:.3f} s")
    for reuse_beta in False, True:
        done = Stopwatch()
        found = model.set_params(reuse_beta=reuse_beta).predict_blocks(queries, done).summary()
        block = np.min([end - start for start, end in pairwise(done.values())])
        print(
            f"further block, {reuse_beta=}: {block:.3f} s, {block / cold:.0%} of the cold solve; "
            f"beta drift {found['beta_drift_median']:.2%} (median), {found['beta_drift_max']:.2%}"
        )


if __name__ == "__main__":
    main()
