"""The jobs of one or several sweeps, as they were when the reading began."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ksse.errors import InputError
from ksse.runs.directory import RunDirectory
from ksse.runs.repair import refuse_if_damaged
from ksse.runs.settings import Record, common_choices
from ksse.runs.sweep import Sweep, open_runs

SPLIT_NAMES = {"val": "validation", "test": "test"}
METRICS = (
    *("top1", "top5", "probe_difference"),
    *("balanced_accuracy", "macro_f1", "balanced_probe_difference"),
)


@dataclass(frozen=True)
class Outcomes:
    """What each method got right on one split."""

    samples: np.ndarray  # numbered so that one sample has one number under every seed
    labels: np.ndarray
    top1: dict[str, np.ndarray]
    top5: dict[str, np.ndarray]


@dataclass(frozen=True, eq=False)
class Job:
    sweep: Sweep
    directory: RunDirectory
    choices: dict[str, str]
    record: Record = field(repr=False)
    state: str
    results: dict[str, Any] = field(repr=False)  # empty unless it has finished

    @property
    def name(self) -> str:
        return self.sweep.job_name(self.directory)

    @property
    def config(self) -> dict[str, Any]:
        return self.record["config"]

    def scores(self, method: str, split: str) -> dict[str, Any] | None:
        return self.results.get("methods", {}).get(method, {}).get(split)

    @cached_property
    def outcomes(self) -> dict[str, Outcomes]:
        """By split. Empty if the predictions have been deleted."""
        # Imported here, because it loads torch, which a report of one seed does without.
        from ksse.evaluation.predictions import PREDICTIONS

        path = self.directory.path / "predictions.pt"
        try:
            stored = PREDICTIONS.load(path) if path.exists() else {}
        except InputError as error:
            raise InputError(f"{error}: `ksse resume {self.sweep.path}` mends it") from error
        return {
            split: self._outcomes(split, stored[split]) for split in SPLIT_NAMES & stored.keys()
        }

    def _outcomes(self, split: str, stored: dict[str, Any]) -> Outcomes:
        labels = stored["labels"].numpy()
        hits = {
            method: predicted["classes"].numpy() == labels[:, None]
            for method, predicted in stored["methods"].items()
        }
        samples = stored.get("source_rows")
        if samples is None and split == "val":  # version 0.1 kept them in split.json alone
            samples = self.directory.validation_indices
        return Outcomes(
            samples=np.arange(len(labels)) if samples is None else np.asarray(samples),
            labels=labels,
            top1={method: found[:, 0].copy() for method, found in hits.items()},
            top5={method: found.any(axis=1) for method, found in hits.items()},
        )


def read_jobs(directories: Sequence[str | Path]) -> list[Job]:
    """Among several sweeps, every setting in which they differ joins the jobs' choices."""
    if not directories:
        raise InputError("name the directory of at least one run or sweep")
    paths = {Path(path).expanduser().resolve(): Path(path).expanduser() for path in directories}
    found: list[tuple[Sweep, RunDirectory, dict[str, str], Record]] = []
    for path in paths.values():
        refuse_if_damaged(path)
        sweep = open_runs(path.absolute())
        records = sweep.records()
        if (command := records[0]["command"]) != "run":
            raise InputError(f"{path} was made by `ksse {command}`, which reports by itself")
        found += [(sweep, *job) for job in zip(sweep.jobs, sweep.choices, records, strict=True)]
    choices = [chosen for _, _, chosen, _ in found]
    if len(paths) > 1:
        choices = common_choices([record for *_, record in found], choices)
    jobs = []
    for (sweep, directory, _, record), chosen in zip(found, choices, strict=True):
        state = directory.state
        results = directory.results if state == "finished" else None
        jobs.append(Job(sweep, directory, chosen, record, state, results or {}))
    return jobs
