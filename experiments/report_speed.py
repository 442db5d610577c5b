"""Time `ksse report` on a large sweep, made by repeating one finished job with noise added."""

import argparse
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path

import numpy as np

from experiments.workloads import timed
from ksse.runs.directory import RESULTS, RunDirectory
from ksse.runs.sweep import PlannedJob, create_sweep


def repeat(job: RunDirectory, path: Path, axes: list[int], classes: int) -> int:
    keys = [*(f"axis.number_{number}" for number in range(len(axes) - 1)), "seed"]
    planned = [
        PlannedJob(str(number), dict(zip(keys, map(str, values), strict=True)), job.record)
        for number, values in enumerate(product(*map(range, axes)))
    ]
    results, rng = dict(job.results or {}), np.random.default_rng(0)
    results["data"]["classes"] = [f"class {number}" for number in range(classes)]
    for copy in create_sweep(path, planned, {"name": "basic"}).jobs:
        for method in results["methods"].values():
            method.pop("test", None)
            per_class = 100 * rng.beta(4, 1, classes)
            method["val"] |= {"per_class": per_class.tolist(), "top1": per_class.mean()}
        RESULTS.save(copy.path / "results.json", results)
    return len(planned)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", type=Path, help="the directory of a finished run")
    parser.add_argument("--axes", type=int, nargs="+", default=[8, 5, 5, 5], help="seeds last")
    parser.add_argument("--classes", type=int, default=1000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        sweep = Path(scratch) / "sweep"
        count = repeat(RunDirectory(arguments.job), sweep, arguments.axes, arguments.classes)
        for name, directory in ("one job", arguments.job), (f"{count:,} jobs", sweep):
            command = [sys.executable, "-m", "ksse", "report", directory, "--output", scratch]
            seconds, _ = timed(lambda c=command: subprocess.run(c, check=True, capture_output=True))
            print(f"{name}: {seconds:.1f} s")


if __name__ == "__main__":
    main()
