"""A sweep's directory: the plan of all its jobs, written before any of them starts."""

import os
import shlex
import shutil
import uuid
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from ksse.errors import InputError
from ksse.runs.directory import RunDirectory, exclusive, refuse_if_taken, settings_key
from ksse.runs.migrations import upgrade_plan
from ksse.runs.settings import Record, common_choices, identity
from ksse.storage import Format

SWEEP = Format("ksse-sweep", 2, {1: upgrade_plan})
_SOURCE = ("data", "backbone")


@dataclass(frozen=True)
class Sweep:
    path: Path
    name: str
    jobs: list[RunDirectory]
    choices: list[dict[str, str]]  # each job's value of every swept key
    launcher: dict[str, Any] | None  # None for a single run, opened as a sweep of one

    @property
    def axes(self) -> dict[str, list[str]]:
        return {
            key: list(dict.fromkeys(choice[key] for choice in self.choices))
            for key in self.choices[0]
        }

    def job_name(self, job: RunDirectory) -> str:
        return str(job.path.relative_to(self.path)) if self.launcher else self.name

    def records(self) -> list[Record]:
        """Each job's record. Data that one job has followed to a new path moved for all of them."""
        records = [job.record for job in self.jobs]
        if self.launcher is None:
            return records
        moved = {
            record["sweep"]["source"]: {key: record["config"][key] for key in _SOURCE}
            for record in records
            if record["sweep"]["source"] != _source(record)
        }
        return [
            record | {"config": record["config"] | moved.get(record["sweep"]["source"], {})}
            for record in records
        ]


@dataclass(frozen=True)
class PlannedJob:
    directory: str  # relative to the sweep's, so that the sweep can move
    choices: dict[str, str]
    record: Record


def create_sweep(path: Path, planned: list[PlannedJob], launcher: dict[str, Any]) -> Sweep:
    _check_places(path, [], planned)
    name = f"{path.name}-{uuid.uuid4().hex[:6]}"
    with exclusive(path):
        refuse_if_taken(path)
        save_plan(path, name, [_as_member(job, path, name, {}) for job in planned], launcher)
        return open_runs(path)


def plan_sweep(
    path: Path, cells: Sequence[Callable[[int], PlannedJob]], launcher: dict[str, Any]
) -> tuple[Sweep, list[int]]:
    """Start a sweep, or add the cells that it lacks. Returns it, and the numbers of their jobs.

    A cell gives its job from the job's number, on which its directory and config may depend.
    """
    if not (path / "sweep.json").exists() or _discard_if_empty(path):
        planned, numbers = _missing_jobs(cells, [], [], first_number=0)
        return create_sweep(path, planned, launcher), numbers
    with exclusive(path):
        sweep = open_runs(path)
        records = sweep.records()
        taken = [int(entry.name) for entry in path.iterdir() if entry.name.isdecimal()]
        first_number = max(len(records), max(taken, default=-1) + 1)
        added, numbers = _missing_jobs(cells, records, sweep.choices, first_number)
        if added and (command := records[0]["command"]) != added[0].record["command"]:
            raise InputError(f"{path} holds a sweep of `ksse {command}`: choose another directory")
        earlier = [PlannedJob(**job) for job in SWEEP.load(path / "sweep.json")["jobs"]]
        _check_places(path, earlier, added)
        sources = {_source(record): record["sweep"]["source"] for record in records}
        jobs = [*earlier, *(_as_member(job, path, sweep.name, sources) for job in added)]
        if added:
            choices = common_choices(
                [*records, *(job.record for job in added)], [job.choices for job in jobs]
            )
            jobs = [replace(job, choices=c) for job, c in zip(jobs, choices, strict=True)]
        save_plan(path, sweep.name, jobs, launcher)
        return open_runs(path), numbers


def save_plan(path: Path, name: str, jobs: list[PlannedJob], launcher: dict[str, Any]) -> None:
    plan = {"name": name, "launcher": launcher, "jobs": [asdict(job) for job in jobs]}
    SWEEP.save(path / "sweep.json", plan)


def open_runs(path: Path) -> Sweep:
    """A sweep, or a single run as a sweep of one job."""
    if RunDirectory(path).exists:
        return Sweep(path, path.resolve().name, [RunDirectory(path)], [{}], None)
    if not (path / "sweep.json").exists():
        problem = "holds no ksse run or sweep" if path.exists() else "does not exist"
        raise InputError(f"{path} {problem}")
    plan = SWEEP.load(path / "sweep.json")
    jobs = [RunDirectory(path / job["directory"]) for job in plan["jobs"]]
    for job, planned in zip(jobs, plan["jobs"], strict=True):
        if job.exists:
            continue
        if (job.path / "config.yaml").exists() or (job.path / "stages").exists():
            raise InputError(
                f"{job.path} has lost its run.json: `ksse resume {shlex.quote(str(path))}` mends it"
            )
        RunDirectory.create(job.path, planned["record"])
    choices = [job["choices"] for job in plan["jobs"]]
    return Sweep(path, plan["name"], jobs, choices, plan["launcher"])


def _missing_jobs(
    cells: Sequence[Callable[[int], PlannedJob]],
    records: list[Record],
    choices: list[dict[str, str]],
    first_number: int,
) -> tuple[list[PlannedJob], list[int]]:
    """The jobs that `records` lack, and each cell's position among the old jobs and those."""
    axes = {key for chosen in (*choices[:1], cells[0](first_number).choices) for key in chosen}
    known = {identity(record, axes): number for number, record in enumerate(records)}
    added: list[PlannedJob] = []
    numbers = []
    for cell in cells:
        job = cell(first_number + len(added))
        if (key := identity(job.record, axes)) not in known:
            known[key] = len(records) + len(added)
            added.append(job)
        numbers.append(known[key])
    return added, sorted(set(numbers))


def _discard_if_empty(path: Path) -> bool:
    """A sweep whose every job failed on a mistyped setting should not mark the corrected one."""
    with exclusive(path):
        jobs = open_runs(path).jobs
        if not all(job.failed_before_reading_data() for job in jobs):
            return False
        for job in jobs:
            shutil.rmtree(job.path)
        (path / "sweep.json").unlink()
        return True


def _check_places(path: Path, earlier: list[PlannedJob], added: list[PlannedJob]) -> None:
    jobs = [*earlier, *added]
    places = {(path / job.directory).resolve() for job in jobs}
    if len(places) < len(jobs) or any(path.resolve() not in place.parents for place in places):
        raise InputError("hydra.sweep.subdir must give each job its own folder inside the sweep's")
    for job in added:
        refuse_if_taken(path / job.directory)


def _source(record: Record) -> str:
    return settings_key([record["config"].get(key) for key in _SOURCE])


def _as_member(job: PlannedJob, path: Path, name: str, sources: dict[str, str]) -> PlannedJob:
    source = _source(job.record)
    membership = {
        "name": name,
        "path": os.path.relpath(path, path / job.directory),
        # Jobs planned on the same source must find the same data, wherever it moves later.
        "source": sources.get(source, source),
    }
    return replace(job, record=job.record | {"sweep": membership})
