"""From features to the scores of 50,000 queries: each stage's time, and the peak memory.

The features are synthetic, at the paper's best cell: 1,000 classes, 1,792 channels, a graph of
45,000 nodes and column weight 48, and 10 blocks of queries.
"""

import argparse
import json
import resource
from functools import partial
from typing import Any

import numpy as np
import torch

from experiments.synthetic_classes import synthetic_classes
from experiments.workloads import hardware, timed
from ksse import KSSEClassifier
from ksse.devices import choose_device
from ksse.evaluation.predictions import top_classes, voted_classes
from ksse.evaluation.scores import score


def whole_job(
    protocol: str = "default", classes: int = 1000, channels: int = 1792, rows: int | None = None
) -> dict[str, Any]:
    train = synthetic_classes(rows or 45 * classes, classes, channels, seed=0)
    queries, labels = synthetic_classes(50 * classes, classes, channels, seed=1)
    shape = {"graph_size": 45 * classes, "column_weight": 48, "thawed_per_class": 5}
    warm_up = synthetic_classes(600, 3, 64, seed=2)  # compiles or loads the kernels
    KSSEClassifier(protocol=protocol).fit(*warm_up).predict(warm_up[0])
    if on_gpu := choose_device("auto").type == "cuda":
        torch.cuda.reset_peak_memory_stats()

    def scores(probabilities: np.ndarray) -> dict[str, Any]:
        ranked = top_classes(probabilities, model.classes_, np.arange(classes))
        return score(voted_classes(ranked), labels, classes, None)

    fit, model = timed(partial(KSSEClassifier(protocol=protocol, **shape).fit, *train))
    predict, found = timed(partial(model.predict_blocks, queries))
    scoring, scored = timed(partial(scores, found.probabilities))
    stages = model.fit_seconds_ | {"blocks": predict, "scores": scoring}
    return {
        "seconds": round(fit + predict + scoring, 2),
        "by_stage": {stage: round(seconds, 2) for stage, seconds in stages.items()},
        "top1": scored["top1"],
        "max_residual": found.summary()["max_residual"],
        "head": model.head_.summary() | {"steps": len(model.head_.curve)},
        "peak_host_gb": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9, 1),
        "peak_gpu_gb": round(torch.cuda.max_memory_allocated() / 1e9, 1) if on_gpu else None,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--classes", type=int, default=1000)
    parser.add_argument("--channels", type=int, default=1792)
    parser.add_argument("--rows", type=int, help="for training (default: 45 per class)")
    parser.add_argument("--protocol", default="default", choices=["default", "paper"])
    print(json.dumps(hardware() | whole_job(**vars(parser.parse_args())), indent=1))


if __name__ == "__main__":
    main()
