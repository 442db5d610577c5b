import pytest

from ksse.report.jobs import read_jobs
from ksse.report.study import Study
from ksse.runs.directory import RESULTS, new_record
from ksse.runs.sweep import PlannedJob, create_sweep


def record(choices):
    """A config holds the numbers among its choices."""
    config = {key: value for key, value in choices.items() if isinstance(value, int)}
    return new_record("run", config, [])


def scores(top1, classes, probe=None):
    found = {"count": 200, "top1": top1, "top5": 99.0, "per_class": [top1] * len(classes)}
    found |= {"top1_interval": [top1 - 5, top1 + 5], "top5_interval": [97.0, 100.0]}
    if probe is not None:
        gap = top1 - probe
        found |= {"probe_difference": gap, "probe_difference_interval": [gap - 1, gap + 1]}
    return found


def results(by_split, classes):
    """KSSE scores `by_split`; the probe always scores 70."""
    curve = {"channel": 3, "crossing": 0.02, "beta": [0.01, 0.03], "lambda_min": [0.5, None]}
    return {
        "data": {"classes": classes, "labelled": 40 * len(classes), "notes": []},
        "test_reason": "every_cell" if "test" in by_split else None,
        "methods": {
            "linear_probe": {split: scores(70.0, classes) for split in by_split},
            "ksse": {split: scores(top1, classes, 70.0) for split, top1 in by_split.items()},
        },
        "solver": {"curves": [curve], "status": {"converged": 6, "constant": 1, "no_crossing": 1}},
        "seconds": {"features": 2.0, "solve": 1.0},
    }


@pytest.fixture
def make_sweep(tmp_path):
    """From (choices, outcome) pairs. An outcome is KSSE's top-1 by split, an error, or None."""

    def make(jobs, classes=("a", "b"), name="sweep"):
        planned = [
            PlannedJob(str(n), {k: str(v) for k, v in choices.items()}, record(choices))
            for n, (choices, _) in enumerate(jobs)
        ]
        sweep = create_sweep(tmp_path / name, planned, {"name": "basic"})
        for job, (_, outcome) in zip(sweep.jobs, jobs, strict=True):
            if isinstance(outcome, str):
                job.update(state="failed", error=outcome)
                (job.path / "traceback.txt").write_text(f"Traceback of {outcome}", encoding="utf-8")
            elif outcome is not None:
                RESULTS.save(job.path / "results.json", results(outcome, list(classes)))
                job.update(state="finished")
        return sweep

    return make


@pytest.fixture
def make_study(make_sweep):
    return lambda *jobs, **options: study_of(make_sweep(*jobs, **options))


def study_of(*sweeps, method=None):
    return Study(read_jobs([sweep.path for sweep in sweeps]), method)
