"""The record of which configurations validation chose, written before test is looked at."""

from contextlib import ExitStack
from dataclasses import dataclass
from datetime import UTC, datetime
from math import isnan
from typing import Any

from filelock import FileLock

from ksse.errors import InputError
from ksse.report.grid import Cell, Grid
from ksse.report.names import Names
from ksse.report.study import Study
from ksse.runs.sweep import Sweep
from ksse.storage import Format

_FILE = "selection.json"


def _as_first_look(record: dict[str, Any]) -> dict[str, Any]:
    """Version 1 held one choice, made by top-1 among configurations that had every seed."""
    added = {
        "look": 1,
        "metric": "top1",
        "validation_score": record.pop("validation_top1"),
        "candidate_jobs": record["configurations"] * len(record["jobs"]),
    }
    return {"selections": [record | added]}


SELECTION = Format("ksse-selection", 2, {1: _as_first_look})


@dataclass(frozen=True)
class Look:
    """One choice of a configuration for test."""

    cell: Cell
    record: dict[str, Any]


def looks(grid: Grid) -> list[Look]:
    """Those made in this condition, oldest first. Axes may be added, so jobs identify them."""
    cells = {(job.sweep.path, job.name): cell for cell in grid.cells for job in cell.planned}
    found = {}
    for sweep in {job.sweep.path: job.sweep for job in grid.jobs}.values():
        for record in _selections(sweep):
            if cell := cells.get((sweep.path, record["jobs"][0])):
                found[record["time"], record["look"], id(cell)] = Look(cell, record)
    return [found[key] for key in sorted(found)]


def look_count(grid: Grid) -> int:
    """How often test was used to score a winner here. The jobs remember even a lost record."""
    tested = {
        cell for cell in grid.cells for job in cell.jobs if job.results["test_reason"] == "winner"
    }
    earlier = looks(grid)
    return max(len(tested), len(earlier), *(look.record["look"] for look in earlier))


def select_winners(study: Study) -> list[Cell]:
    """Commit to the best cell of each condition. Only new results allow a further choice."""
    _refuse_too_early(study)
    grids = [grid for grid in study.grids if grid.ranked]
    with ExitStack() as locks:
        for path in sorted(sweep.path for sweep in study.sweeps):
            locks.enter_context(FileLock(path / ".selection.lock"))
        for grid in [grid for grid in grids if _is_new_choice(grid)]:
            _record_choice(grid)
    return [grid.ranked[0] for grid in grids]


def _selections(sweep: Sweep) -> list[dict[str, Any]]:
    path = sweep.path / _FILE
    return SELECTION.load(path)["selections"] if path.exists() else []


def _refuse_too_early(study: Study) -> None:
    for job in study.jobs:
        if job.sweep.launcher is None and (member := job.record["sweep"]):
            raise InputError(
                f"{job.sweep.path} is one job of a sweep, and only a sweep's winners meet test: "
                f"run `ksse report {(job.sweep.path / member['path']).resolve()} --test`"
            )
    if waiting := [job for job in study.unfinished if job.state != "failed"]:
        raise InputError(
            f"{len(waiting)} of {len(study.jobs)} jobs have yet to finish, so the winner may "
            f"change: wait for them, or run `ksse resume {waiting[0].sweep.path}`"
        )
    if not any(grid.ranked for grid in study.grids):
        raise InputError("no configuration has a validation score for every seed, so none can win")


def _candidate_jobs(grid: Grid) -> int:
    return sum(len(cell.jobs) for cell in grid.ranked)


def _is_new_choice(grid: Grid) -> bool:
    earlier, winner = looks(grid), grid.ranked[0]
    if not earlier or _candidate_jobs(grid) > max(e.record["candidate_jobs"] for e in earlier):
        return True
    if any(look.cell is winner for look in earlier):
        return False
    used, wanted = (Names().choices(cell.choices) for cell in (earlier[-1].cell, winner))
    raise InputError(
        f"test was already used for {used}, and no job has finished since: "
        f"scoring {wanted} too would be choosing on test"
    )


def _record_choice(grid: Grid) -> None:
    winner, score = grid.ranked[0], grid.validation_score(grid.ranked[0])
    record = {
        "look": look_count(grid) + 1,
        "choices": winner.choices,
        "method": grid.method,
        "metric": grid.measure.score,
        "validation_score": None if isnan(score) else score,
        "configurations": len(grid.ranked),
        "candidate_jobs": _candidate_jobs(grid),
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
    }
    for sweep in {job.sweep.path: job.sweep for job in winner.jobs}.values():
        jobs = [job.name for job in winner.jobs if job.sweep is sweep]
        selections = [*_selections(sweep), record | {"jobs": jobs}]
        SELECTION.save(sweep.path / _FILE, {"selections": selections})
