"""A sweep's results by configuration, averaged over seeds and ranked on validation."""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np
from scipy.special import stdtrit

from ksse.errors import InputError
from ksse.runs.directory import RunDirectory
from ksse.runs.sweep import Sweep

SEED = "seed"
DIFFERENCE = "probe_difference"
SPLIT_NAMES = {"val": "validation", "test": "test"}


@dataclass(frozen=True)
class Estimate:
    """A mean and its 95% interval: Student's t over seeds, or one run's own over its samples."""

    mean: float
    low: float
    high: float


@dataclass(frozen=True)
class Job:
    """A job as it was when the report began."""

    directory: RunDirectory
    name: str
    choices: dict[str, str]
    state: str
    results: dict[str, Any]  # empty unless it has finished


@dataclass(frozen=True, eq=False)
class Cell:
    """One configuration, and its finished jobs: one a seed."""

    choices: dict[str, str]
    jobs: list[Job]

    @property
    def label(self) -> str:
        return describe(self.choices) or "the only configuration"

    @property
    def seeds(self) -> set[str | None]:
        return {job.choices.get(SEED) for job in self.jobs}

    def scores(self, method: str, split: str) -> list[dict[str, Any]]:
        """Each seed's scores; none unless every seed has them, so that means stay comparable."""
        found = [job.results["methods"].get(method, {}).get(split) for job in self.jobs]
        return found if all(found) else []

    def estimate(self, method: str, split: str, metric: str = "top1") -> Estimate | None:
        scores = self.scores(method, split)
        if not scores or any(metric not in score for score in scores):
            return None
        values = [score[metric] for score in scores]
        if len(values) == 1:
            return Estimate(values[0], *scores[0][f"{metric}_interval"])
        mean, radius, least = fmean(values), _radius(values), -100 if metric == DIFFERENCE else 0
        return Estimate(mean, max(least, mean - radius), min(100, mean + radius))

    def mean(self, method: str, split: str, metric: str = "top1") -> float:
        estimate = self.estimate(method, split, metric)
        return math.nan if estimate is None else estimate.mean

    def per_class(self, method: str, split: str) -> dict[str, float]:
        """Each class's accuracy, averaged over the seeds whose split holds that class."""
        found = defaultdict(list)
        for job, score in zip(self.jobs, self.scores(method, split), strict=False):
            for name, value in zip(job.results["data"]["classes"], score["per_class"], strict=True):
                if value is not None:
                    found[name].append(value)
        return {name: fmean(values) for name, values in found.items()}


class Grid:
    def __init__(self, sweep: Sweep, method: str | None = None) -> None:
        """`method` is the one to rank by: KSSE if it ran, else the first."""
        if (command := sweep.jobs[0].command) != "run":
            raise InputError(f"{sweep.path} was made by `ksse {command}`, which reports by itself")
        self.sweep = sweep
        self.axes = {key: values for key, values in sweep.axes.items() if key != SEED}
        self.jobs = [_read(sweep, *pair) for pair in zip(sweep.jobs, sweep.choices, strict=True)]
        self.finished = [job for job in self.jobs if job.results]
        self.unfinished = [job for job in self.jobs if not job.results]
        self.methods = list({name: 0 for job in self.finished for name in job.results["methods"]})
        self.method = method or next(iter(sorted(self.methods, key="ksse".__ne__)), "ksse")
        if self.methods and self.method not in self.methods:
            raise InputError(f"no job ran {method!r}; the methods are {', '.join(self.methods)}")

    @cached_property
    def cells(self) -> list[Cell]:
        """Every configuration, in the sweep's order."""
        cells: dict[tuple[str, ...], Cell] = {}
        for job in self.jobs:
            choices = {key: job.choices[key] for key in self.axes}
            cell = cells.setdefault(tuple(choices.values()), Cell(choices, []))
            if job.results:
                cell.jobs.append(job)
        return list(cells.values())

    @cached_property
    def ranked(self) -> list[Cell]:
        """Best first. A seed picks the validation split, so a cell that lacks one is left out."""
        seeds = set().union(*(cell.seeds for cell in self.cells))
        whole = [c for c in self.cells if c.seeds == seeds and c.scores(self.method, "val")]
        return sorted(whole, key=lambda cell: -cell.mean(self.method, "val"))

    @cached_property
    def rows(self) -> list[tuple[int | None, Cell]]:
        """Ranked cells with their ranks, then the others that have any result."""
        ranked = set(self.ranked)
        others = [(None, cell) for cell in self.cells if cell.jobs and cell not in ranked]
        return [*enumerate(self.ranked, 1), *others]

    @property
    def best(self) -> Cell | None:
        return self.rows[0][1] if self.rows else None

    def splits(self, cells: list[Cell]) -> list[str]:
        """Validation, then test if every one of `cells` was scored on it."""
        tested = cells and all(cell.scores(self.method, "test") for cell in cells)
        return ["val", "test"] if tested else ["val"]

    def level_with_winner(self) -> list[Cell]:
        """Cells whose gap to the winner, paired by seed, has an interval that holds zero."""

        def by_seed(cell: Cell) -> np.ndarray:
            order = np.argsort([job.choices[SEED] for job in cell.jobs])
            return np.array([score["top1"] for score in cell.scores(self.method, "val")])[order]

        if not self.ranked or len(self.ranked[0].seeds) < 2:
            return []
        best = by_seed(self.ranked[0])
        gaps = ((cell, (best - by_seed(cell)).tolist()) for cell in self.ranked[1:])
        return [cell for cell, gap in gaps if fmean(gap) <= _radius(gap)]

    def test_gain(self) -> tuple[Cell, float] | None:
        """The cell that choosing on test would pick, and its lead there over validation's pick."""
        if len(self.ranked) < 2 or "test" not in self.splits(self.ranked):
            return None
        luckiest = max(self.ranked, key=lambda cell: cell.mean(self.method, "test"))
        honest = self.ranked[0].mean(self.method, "test")
        return luckiest, luckiest.mean(self.method, "test") - honest


def describe(choices: dict[str, str]) -> str:
    return " ".join(f"{key}={value}" for key, value in choices.items())


def _radius(values: list[float]) -> float:
    """Half the width of Student's 95% interval for the mean."""
    spread = float(np.std(values, ddof=1))
    return float(stdtrit(len(values) - 1, 0.975)) * spread / math.sqrt(len(values))


def _read(sweep: Sweep, directory: RunDirectory, choices: dict[str, str]) -> Job:
    state = directory.state
    results = directory.results if state == "finished" else None
    name = str(directory.path.relative_to(sweep.path)) if sweep.launcher else sweep.name
    return Job(directory, name, choices, state, results or {})
