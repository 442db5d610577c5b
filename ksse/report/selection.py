"""The record of which configuration validation chose, written before test is looked at."""

from datetime import UTC, datetime
from typing import Any

from filelock import FileLock

from ksse.errors import InputError
from ksse.report.grid import Cell, Grid, describe
from ksse.runs.sweep import Sweep
from ksse.storage import Format

SELECTION = Format("ksse-selection", 1)
_FILE = "selection.json"


def recorded_selection(sweep: Sweep) -> dict[str, Any] | None:
    path = sweep.path / _FILE
    return SELECTION.load(path) if path.exists() else None


def select_winner(grid: Grid) -> Cell:
    """Commit to the best cell. Asking again gives the same one, and never a second."""
    path = grid.sweep.path
    if grid.sweep.launcher is None and (sweep := grid.jobs[0].directory.record["sweep"]):
        raise InputError(
            f"{path} is one job of a sweep, and only the sweep's winner meets test: "
            f"run `ksse report {(path / sweep['path']).resolve()} --test`"
        )
    if waiting := [job for job in grid.unfinished if job.state != "failed"]:
        raise InputError(
            f"{len(waiting)} of {len(grid.jobs)} jobs have yet to finish, so the winner may "
            f"change: wait for them, or run `ksse resume {path}`"
        )
    if not grid.ranked:
        raise InputError(f"no configuration in {path} finished with every seed, so none can win")
    winner = grid.ranked[0]
    with FileLock(path / ".selection.lock"):
        record = recorded_selection(grid.sweep)
        if record is None:
            record = {
                "choices": winner.choices,
                "method": grid.method,
                "validation_top1": winner.mean(grid.method, "val"),
                "configurations": len(grid.ranked),
                "jobs": [job.name for job in winner.jobs],
                "time": datetime.now(UTC).isoformat(timespec="seconds"),
            }
            SELECTION.save(path / _FILE, record)
    if record["choices"] != winner.choices:
        raise InputError(
            f"test was already used for {describe(record['choices'])} (see {path / _FILE}); "
            f"scoring {winner.label} too would be choosing on test"
        )
    return winner
