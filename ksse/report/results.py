"""Every job's scores as one table."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ksse.report.jobs import METRICS, SPLIT_NAMES, Job, read_jobs
from ksse.runs.settings import SEED, value_at

if TYPE_CHECKING:
    import pandas as pd


def load_results(*directories: str | Path | Iterable[str | Path]) -> "pd.DataFrame":
    """The scores of runs and sweeps: a row for each finished job, method and split.

    The columns are `method`, `split` ("val" or "test"), `seed`, each swept key, the scores in
    percent with their intervals over that job's samples, and where the row came from. A setting in
    which several directories differ gets a column too.
    """
    import pandas as pd

    paths = [
        path
        for entry in directories
        for path in ([entry] if isinstance(entry, str | os.PathLike) else entry)
    ]
    header, *rows = job_rows(read_jobs(paths))
    scores = [name for name in header if name.startswith(METRICS)]
    return pd.DataFrame(rows, columns=header).astype(dict.fromkeys(scores, float))


def job_rows(jobs: list[Job]) -> list[list[Any]]:
    """The header, then the rows."""
    keys = [key for key in jobs[0].choices if key != SEED]
    scores = [f"{metric}{end}" for metric in METRICS for end in ("", "_low", "_high")]
    origin = ["count", "test_reason", "sweep", "job"]
    rows: list[list[Any]] = [["method", "split", SEED, *keys, *scores, *origin]]
    for job in jobs:
        settings = [job.config.get(SEED), *(_value(job, key) for key in keys)]
        for method in job.results.get("methods", {}):
            for split in SPLIT_NAMES:
                if found := job.scores(method, split):
                    reason = job.results["test_reason"] if split == "test" else None
                    source = [found["count"], reason, str(job.sweep.path), job.name]
                    rows.append([method, split, *settings, *_numbers(found), *source])
    return rows


def _numbers(scores: dict[str, Any]) -> list[float | None]:
    return [
        number
        for metric in METRICS
        for number in (scores.get(metric), *scores.get(f"{metric}_interval", (None, None)))
    ]


def _value(job: Job, key: str) -> Any:
    """Numbers stay numbers. A group's option or a path is the text that was typed."""
    value, label = value_at(job.config, key), job.choices[key]
    return value if isinstance(value, int | float) or label == "null" else label
