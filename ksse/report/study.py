"""One or several sweeps, split into conditions: data sets, backbones and label budgets."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from ksse.errors import InputError
from ksse.report.grid import Cell, Grid
from ksse.report.jobs import Job
from ksse.runs.settings import CONDITIONS, SEED, is_condition

LABELS = "labels_per_class"
DIRECTORY = "directory"  # the axis that tells apart sweeps whose data differ under one name


class Study:
    def __init__(self, jobs: list[Job], method: str | None = None) -> None:
        """`method` is the one to rank by: KSSE if it ran, else the first."""
        if _sweeps_read_different_data(jobs):
            jobs = [replace(j, choices=j.choices | {DIRECTORY: str(j.sweep.path)}) for j in jobs]
        self.jobs = jobs
        self.sweeps = list({job.sweep.path: job.sweep for job in jobs}.values())
        self.finished = [job for job in jobs if job.results]
        self.unfinished = [job for job in jobs if not job.results]
        self.methods = list({name: 0 for job in self.finished for name in job.results["methods"]})
        self.method = method or next(iter(sorted(self.methods, key="ksse".__ne__)), "ksse")
        if self.methods and self.method not in self.methods:
            raise InputError(f"no job ran {method!r}; the methods are {', '.join(self.methods)}")
        self.axes = {
            key: list(dict.fromkeys(job.choices[key] for job in jobs))
            for key in jobs[0].choices
            if key != SEED
        }
        self.conditions = [key for key in self.axes if self._changes_the_task(key)]
        self.settings = [key for key in self.axes if key not in self.conditions]
        self.grids = [self._grid(group) for group in _grouped(jobs, self.conditions)]
        self.grids = [grid for family in self.families() for grid in family]

    def families(self) -> list[list[Grid]]:
        """The conditions that differ in their label budget alone, from the fewest labels."""
        found = defaultdict(list)
        for grid in self.grids:
            found[tuple(v for key, v in grid.condition.items() if key != LABELS)].append(grid)

        def budget(grid: Grid) -> float:
            labels = grid.condition.get(LABELS, "")
            return int(labels) if labels.isdecimal() else float("inf")

        return [sorted(family, key=budget) for family in found.values()]

    def _grid(self, jobs: list[Job]) -> Grid:
        cells = []
        for group in _grouped(jobs, self.settings):
            choices = {key: group[0].choices[key] for key in self.axes}
            cells.append(Cell(choices, {key: choices[key] for key in self.settings}, group))
        return Grid({key: jobs[0].choices[key] for key in self.conditions}, cells, self.method)

    def _changes_the_task(self, key: str) -> bool:
        """An experiment or an interpolation can change the data under any key's name."""
        if is_condition(key) or key == DIRECTORY:
            return True
        others = [other for other in self.jobs[0].choices if other != key]
        return any(
            _differ(group, lambda job: [job.config.get(section) for section in CONDITIONS])
            for group in _grouped(self.jobs, others)
        )


def _grouped(jobs: Iterable[Job], keys: list[str]) -> list[list[Job]]:
    groups = defaultdict(list)
    for job in jobs:
        groups[tuple(job.choices[key] for key in keys)].append(job)
    return list(groups.values())


def _differ(jobs: list[Job], aspect: Callable[[Job], Any]) -> bool:
    return len({json.dumps(aspect(job), sort_keys=True) for job in jobs}) > 1


def _sweeps_read_different_data(jobs: list[Job]) -> bool:
    conditions = [key for key in jobs[0].choices if is_condition(key)]
    return any(
        _differ(group, lambda job: str(job.sweep.path))
        and _differ(group, lambda job: job.results["data"].get("source_fingerprint"))
        for group in _grouped((job for job in jobs if job.results), conditions)
    )
