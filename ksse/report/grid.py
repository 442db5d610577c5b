"""One condition's results by configuration, averaged over seeds and ranked on validation."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np

from ksse.report.intervals import Estimate, Z, correlation, influence, over_seeds
from ksse.report.jobs import SPLIT_NAMES, Job
from ksse.runs.settings import SEED
from ksse.runs.tables import leads_with_balanced_accuracy

PROBE = "linear_probe"


@dataclass(frozen=True)
class Measure:
    """The score that a report ranks by and leads with."""

    name: str
    score: str
    difference: str


TOP1 = Measure("top-1", "top1", "probe_difference")
BALANCED = Measure("balanced accuracy", "balanced_accuracy", "balanced_probe_difference")
DIFFERENCES = (TOP1.difference, BALANCED.difference)


@dataclass(eq=False)
class Cell:
    """One configuration in one condition."""

    choices: dict[str, str]  # on every axis but the seed
    settings: dict[str, str]  # those choices that are not conditions
    planned: list[Job] = field(default_factory=list)
    _estimates: dict[tuple[str, str, str], Estimate] = field(default_factory=dict)

    @cached_property
    def by_seed(self) -> dict[str | None, Job]:
        """The finished jobs. One that several sweeps hold counts once."""
        found: dict[str | None, Job] = {}
        for job in filter(lambda job: job.results, self.planned):
            twin = found.setdefault(seed := job.choices.get(SEED), job)
            if job.results["test_reason"] and not twin.results["test_reason"]:
                found[seed] = job
        return found

    @property
    def jobs(self) -> list[Job]:
        return list(self.by_seed.values())

    def scores(self, method: str, split: str) -> list[dict[str, Any]]:
        """Each seed's scores; none unless every seed has them, so that means stay comparable."""
        found = [scores for job in self.jobs if (scores := job.scores(method, split))]
        return found if len(found) == len(self.jobs) else []

    def mean(self, method: str, split: str, metric: str, seeds: Iterable[Any] = ()) -> float:
        """Over `seeds`, or else over all. NaN where a seed lacks the score."""
        jobs = [self.by_seed[seed] for seed in seeds] or self.jobs
        values = [(job.scores(method, split) or {}).get(metric, math.nan) for job in jobs]
        return fmean(values) if values else math.nan

    def estimate(self, method: str, split: str, metric: str = "top1") -> Estimate | None:
        key = method, split, metric
        if key not in self._estimates and not math.isnan(self.mean(*key)):
            runs = [
                Estimate(scores[metric], *scores[f"{metric}_interval"])
                for scores in self.scores(method, split)
            ]
            least = -100 if metric in DIFFERENCES else 0
            self._estimates[key] = over_seeds(runs, self._correlation(*key), least)
        return self._estimates.get(key)

    def per_class(self, method: str, split: str) -> dict[str, float]:
        """Each class's accuracy, averaged over the seeds whose split holds that class."""
        found = defaultdict(list)
        for job, score in zip(self.jobs, self.scores(method, split), strict=False):
            for name, value in zip(job.results["data"]["classes"], score["per_class"], strict=True):
                if value is not None:
                    found[name].append(value)
        return {name: fmean(values) for name, values in found.items()}

    def _correlation(self, method: str, split: str, metric: str) -> float:
        """Without predictions it is taken as 1, which gives the widest interval for the samples."""
        if len(self.jobs) < 2 or any(split not in job.outcomes for job in self.jobs):
            return 1.0
        shares = [_influence(job, method, split, metric) for job in self.jobs]
        return correlation(shares, [job.outcomes[split].samples for job in self.jobs])


@dataclass(eq=False)
class Grid:
    condition: dict[str, str]
    cells: list[Cell]  # in the sweep's order
    method: str  # the one to rank by

    @property
    def jobs(self) -> list[Job]:
        return [job for cell in self.cells for job in cell.planned]

    @cached_property
    def finished(self) -> list[Job]:
        return [job for cell in self.cells for job in cell.jobs]

    @cached_property
    def measure(self) -> Measure:
        is_uneven = leads_with_balanced_accuracy(job.results for job in self.finished)
        return BALANCED if is_uneven else TOP1

    @cached_property
    def common_seeds(self) -> list[str | None]:
        """Those planned for every configuration, and finished for one at least."""
        finished = dict.fromkeys(job.choices.get(SEED) for job in self.finished)
        planned = [{job.choices.get(SEED) for job in cell.planned} for cell in self.cells]
        return [seed for seed in finished if all(seed in seeds for seeds in planned)]

    def validation_score(self, cell: Cell, method: str | None = None) -> float:
        return cell.mean(method or self.method, "val", self.measure.score, self.common_seeds)

    @cached_property
    def ranked(self) -> list[Cell]:
        """Best first. A seed picks the validation split, so a cell that lacks one is left out."""
        whole = [c for c in self.cells if c.jobs and set(self.common_seeds) <= c.by_seed.keys()]
        if len(self.cells) == 1:
            return whole  # with nothing to choose, it needs no validation score
        # A baseline's own settings leave the ranking method tied. It then gets its best ones.
        tuned = {key.split(".")[1] for key in self.cells[0].settings if key.startswith("methods.")}

        def merit(cell: Cell) -> tuple[float, float]:
            others = np.nansum([self.validation_score(cell, method) for method in sorted(tuned)])
            return -self.validation_score(cell), -others

        return sorted((c for c in whole if not math.isnan(self.validation_score(c))), key=merit)

    @cached_property
    def rows(self) -> list[tuple[int | None, Cell]]:
        """Ranked cells with their ranks, then the others that have any result."""
        ranked = set(self.ranked)
        others = [(None, cell) for cell in self.cells if cell.jobs and cell not in ranked]
        return [*enumerate(self.ranked, 1), *others]

    @property
    def best(self) -> Cell | None:
        return self.rows[0][1] if self.rows else None

    def level_with_winner(self) -> list[Cell]:
        """Cells whose paired gap to the winner has an interval that holds zero."""
        gaps = ((cell, self._gap(self.ranked[0], cell)) for cell in self.ranked[1:])
        return [cell for cell, gap in gaps if gap and gap.low <= 0]

    def test_gain(self) -> tuple[Cell, float] | None:
        """The cell that choosing on test would pick, and its lead there over validation's pick."""
        tested = [cell.mean(self.method, "test", self.measure.score) for cell in self.ranked]
        if len(tested) < 2 or np.isnan(tested).any():
            return None
        return self.ranked[int(np.argmax(tested))], max(tested) - tested[0]

    def _gap(self, winner: Cell, other: Cell) -> Estimate | None:
        metric, runs, shares, samples = self.measure.score, [], [], []
        for seed in self.common_seeds:
            gap = winner.mean(self.method, "val", metric, [seed])
            gap -= other.mean(self.method, "val", metric, [seed])
            pair, radius = [cell.by_seed[seed] for cell in (winner, other)], 0.0
            rows = [job.outcomes["val"].samples for job in pair if "val" in job.outcomes]
            if len(rows) == 2 and np.array_equal(rows[0], rows[1]):
                ours, theirs = (_influence(job, self.method, "val", metric) for job in pair)
                shares.append(ours - theirs)
                samples.append(rows[0])
                radius = 100 * Z * float(np.linalg.norm(shares[-1]))
            runs.append(Estimate(gap, gap - radius, gap + radius))
        return over_seeds(runs, correlation(shares, samples), -100) if runs else None


def scored_splits(cells: Iterable[Cell]) -> list[str]:
    """Validation, then test, as far as every one of `cells` was scored on them."""
    jobs = [job for cell in cells for job in cell.jobs]
    return [
        split
        for split in SPLIT_NAMES
        if jobs and all(any(job.scores(m, split) for m in job.results["methods"]) for job in jobs)
    ]


def _influence(job: Job, method: str, split: str, metric: str) -> np.ndarray:
    outcomes = job.outcomes[split]
    values = (outcomes.top5 if metric == "top5" else outcomes.top1)[method].astype(float)
    if metric in DIFFERENCES:
        values -= outcomes.top1[PROBE]
    by_class = metric in (BALANCED.score, BALANCED.difference, "macro_f1")
    return influence(values, outcomes.labels if by_class else None)
