"""Mend a run or a sweep whose files were damaged or lost, so that it can be resumed.

A damaged file is renamed to NAME.damaged, and what it held is restored or computed again.
"""

import json
import logging
import shlex
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ksse.errors import InputError
from ksse.runs.directory import RUN, RunDirectory, command_of, exclusive, fresh_run, read_config
from ksse.runs.settings import Record, common_choices
from ksse.runs.sweep import SWEEP, PlannedJob, save_plan

logger = logging.getLogger(__name__)
_IN_THIS_PROCESS = {"_target_": "hydra._internal.core_plugins.basic_launcher.BasicLauncher"}
_CHECKED = (
    *("results.json", "split.json", "config.yaml", "stages/*.pt"),
    *("model.pt", "predictions.pt", "backbone.pt", "checkpoint.pt"),
)


def mend(path: Path) -> None:
    """`path` is a run, a sweep or one job of a sweep. Anything else is left as it is."""
    if _is_sweep(path):
        _mend_plan(path)
        for job in SWEEP.load(path / "sweep.json")["jobs"]:
            _mend_run(path / job["directory"], job["record"])
        _set_aside_damaged(
            [*path.glob("shared/*.pt"), path / "selection.json", path / "slurm.json"]
        )
        return
    for parent in path.resolve().parents:
        if _is_whole(parent / "sweep.json"):
            for job in SWEEP.load(parent / "sweep.json")["jobs"]:
                if (parent / job["directory"]).resolve() == path.resolve():
                    _mend_run(path, job["record"])
                    _set_aside_damaged(parent.glob("shared/*.pt"))
                    return
    _mend_run(path, None)


def refuse_if_damaged(path: Path) -> None:
    """A quick check of the records alone, for a command that only reads."""
    records, jobs = [], [path]
    if _is_sweep(path):
        records, jobs = [path / "sweep.json"], []
        if _is_whole(records[0]):
            jobs = [path / job["directory"] for job in SWEEP.load(records[0])["jobs"]]
        records += path.glob("selection.json")
    for job in jobs:
        if (job / "run.json").exists() or (job / "config.yaml").exists():
            records.append(job / "run.json")
        if _is_whole(job / "run.json") and RunDirectory(job).record["state"] == "finished":
            records.append(job / "results.json")
    for record in records:
        if not _is_whole(record):
            advice = f"run `ksse resume {shlex.quote(str(path))}` first"
            raise InputError(f"{record} is damaged or missing: {advice}")


def _is_sweep(path: Path) -> bool:
    return (path / "sweep.json").exists() or bool(_members(path))


def _members(path: Path) -> dict[Path, Record]:
    """The jobs that say that they belong to a sweep at `path`."""
    files = [] if (path / "run.json").exists() else path.glob("*/run.json")
    records = {file.parent: RUN.load(file) for file in files if _is_whole(file)}
    return {
        job: record
        for job, record in sorted(records.items(), key=lambda pair: (len(pair[0].name), pair[0]))
        if record["sweep"] and (job / record["sweep"]["path"]).resolve() == path.resolve()
    }


def _mend_plan(path: Path) -> None:
    plan = path / "sweep.json"
    if _is_whole(plan):
        return
    if not (members := _members(path)):
        raise InputError(
            f"{plan} is damaged, and no job's run.json is left to rebuild it from: "
            "start the sweep again in another directory"
        )
    records = list(members.values())
    choices = common_choices(records, [{}] * len(records))
    unstarted: Record = {"state": "pending", "error": None, "seconds": {}, "attempts": []}
    jobs = [
        PlannedJob(job.name, chosen, record | unstarted)
        for (job, record), chosen in zip(members.items(), choices, strict=True)
    ]
    with exclusive(path):
        _set_aside_damaged([plan])
        save_plan(path, records[0]["sweep"]["name"], jobs, _IN_THIS_PROCESS)
    logger.warning(
        "Rebuilt %s from its %d jobs. Its launcher was lost, so jobs now run one by one unless "
        "hydra/launcher= names another",
        *(plan, len(jobs)),
    )


def _mend_run(path: Path, planned: Record | None) -> None:
    directory = RunDirectory(path)
    if not directory.exists and not (path / "config.yaml").exists() and not planned:
        return
    if not _is_whole(path / "run.json"):
        if not directory.exists and not any(path.glob("[!.]*")):
            return  # it has yet to be made
        with exclusive(path):
            _restore_record(directory, planned)
    if directory.state == "running":
        return
    damaged = _set_aside_damaged(file for pattern in _CHECKED for file in path.glob(pattern))
    if path / "config.yaml" in damaged:
        damaged.remove(path / "config.yaml")
        directory.check_config()
    lost_product = any(file.parent == path for file in damaged)
    if directory.state == "finished" and (lost_product or not (path / "results.json").exists()):
        with exclusive(path):
            directory.update(state="interrupted")


def _restore_record(directory: RunDirectory, planned: Record | None) -> None:
    path, config = directory.path, directory.path / "config.yaml"
    if planned is None:
        advice = "run the original command with another hydra.run.dir"
        if _is_whole(config):
            advice = (
                f"start a fresh run with `{fresh_run(command_of(read_config(config)), config)}`"
            )
        raise InputError(f"{path / 'run.json'} is damaged or missing: {advice}")
    _set_aside_damaged([path / "run.json"])
    is_complete = _is_whole(path / "results.json")
    directory.reconfigure(planned | {"state": "finished" if is_complete else "interrupted"})
    logger.warning("Restored %s from the sweep's plan", path / "run.json")


def _set_aside_damaged(files: Iterable[Path]) -> list[Path]:
    present = [file for file in files if file.exists() and not file.name.startswith(".")]
    damaged = [file for file in present if not _is_whole(file)]
    for file in damaged:
        logger.warning("%s is damaged, and is now %s.damaged", file, file.name)
        file.replace(file.with_name(f"{file.name}.damaged"))
    return damaged


def _is_whole(file: Path) -> bool:
    """A file of a later release is whole, so that its reader can ask for an upgrade."""
    try:
        if file.suffix == ".pt":
            with zipfile.ZipFile(file) as archive:  # torch writes a checksum of each member
                return archive.testzip() is None
        if file.suffix == ".yaml":
            return bool(read_config(file))
        content: Any = json.loads(file.read_bytes())
        return isinstance(content, dict) and {"format", "version"} <= content.keys()
    except PermissionError:
        raise
    except Exception:  # damage can make a reader raise almost anything
        return False
