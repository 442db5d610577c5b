"""A sweep's directory: the plan of all its jobs, written before any of them starts."""

import os
import uuid
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ksse.errors import InputError
from ksse.runs.directory import RunDirectory, exclusive, refuse_if_taken, settings_key
from ksse.runs.migrations import upgrade_plan
from ksse.storage import Format

SWEEP = Format("ksse-sweep", 2, {1: upgrade_plan})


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


@dataclass(frozen=True)
class PlannedJob:
    directory: str  # relative to the sweep's, so that the sweep can move
    choices: dict[str, str]
    record: dict[str, Any]


def create_sweep(path: Path, planned: list[PlannedJob], launcher: dict[str, Any]) -> Sweep:
    places = {(path / job.directory).resolve() for job in planned}
    if len(places) < len(planned) or any(path.resolve() not in p.parents for p in places):
        raise InputError("hydra.sweep.subdir must give each job its own folder inside the sweep's")
    name = f"{path.name}-{uuid.uuid4().hex[:6]}"

    def membership(job: PlannedJob) -> dict[str, Any]:
        config = job.record["config"]
        return {
            "name": name,
            "path": os.path.relpath(path, path / job.directory),
            # Jobs planned on the same source must find the same data, wherever it moves later.
            "source": settings_key([config.get("data"), config.get("backbone")]),
        }

    jobs = [asdict(job) | {"record": job.record | {"sweep": membership(job)}} for job in planned]
    with exclusive(path):
        for place in (path, *places):
            refuse_if_taken(place)
        SWEEP.save(path / "sweep.json", {"name": name, "launcher": launcher, "jobs": jobs})
    return open_runs(path)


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
        if not job.exists:
            RunDirectory.create(job.path, planned["record"])
    choices = [job["choices"] for job in plan["jobs"]]
    return Sweep(path, plan["name"], jobs, choices, plan["launcher"])
