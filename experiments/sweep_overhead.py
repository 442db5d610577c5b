"""Time a sweep beside the same fits in a plain Python loop, to find what each job adds."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from experiments.workloads import timed
from ksse import KSSEClassifier


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=12)
    weights = range(8, 8 + parser.parse_args().jobs)
    rng = np.random.default_rng(0)
    y = np.arange(1500) % 10
    X = (rng.normal(size=(10, 256))[y] + 4 * rng.normal(size=(len(y), 256))).astype(np.float32)
    arrays = {}
    for split, rows in {
        "train": np.s_[:1000],
        "val": np.s_[1000:1250],
        "test": np.s_[1250:],
    }.items():
        arrays |= {f"{split}_features": X[rows], f"{split}_labels": y[rows]}

    def fit(weight: int) -> None:
        model = KSSEClassifier(column_weight=weight, random_state=0)
        model.fit(X[:1000], y[:1000], X[1000:1250], y[1000:1250]).predict(X[1000:1250])

    fit(weights[0])  # compiles
    computation = [timed(lambda weight=weight: fit(weight))[0] for weight in weights]
    with tempfile.TemporaryDirectory() as scratch:
        np.savez(Path(scratch, "x.npz"), **arrays)
        others = "ksse_inductive", "self_consistent", "linear_probe", "knn"
        command = [sys.executable, "-m", "ksse", "-m", "data=features", "data.path=x.npz"]
        command += [f"methods.{name}=null" for name in others]

        def added(count: int) -> float:
            axis = "graph.column_weight=" + ",".join(map(str, weights[:count]))
            seconds, _ = timed(
                lambda: subprocess.run(
                    [*command, axis], cwd=scratch, check=True, capture_output=True
                )
            )
            return seconds - sum(computation[:count])

        first, whole = added(1), added(len(weights))
    print(f"computation: {np.mean(computation):.2f} s for each job")
    print(f"added by the first job, with start-up: {first:.2f} s")
    print(f"added by each further job: {(whole - first) / (len(weights) - 1):.2f} s")


if __name__ == "__main__":
    main()
