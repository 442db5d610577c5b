"""A run's directory: what it holds, who may write to it, and how far the run has come."""

import hashlib
import json
import os
import shlex
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import yaml
from filelock import FileLock, Timeout

from ksse.errors import InputError
from ksse.runs.migrations import upgrade_config, upgrade_record
from ksse.storage import Format, write_text

RUN = Format("ksse-run", 2, {1: upgrade_record})
RESULTS = Format("ksse-results", 1)
SPLIT = Format("ksse-split", 1)
State = Literal["pending", "running", "interrupted", "failed", "finished"]

_PRODUCTS = ("config.yaml", "results.json", "model.pt", "stages")
# All that an attempt can have written before it read its data.
_PRELIMINARIES = {
    *(".lock", "run.json", "config.yaml", "log.txt", "traceback.txt"),
    *("metrics.jsonl", "stages", "wandb"),
}
# Long enough for a killed predecessor, or a reader that probes the lock, to let go.
_LOCK_WAIT_SECONDS = 3


def new_record(command: str, config: dict[str, Any], overrides: list[str]) -> dict[str, Any]:
    """The `run.json` of a run that has not started."""
    return {
        "id": uuid.uuid4().hex[:16],
        "command": command,
        "overrides": overrides,
        "groups": {},
        "derived": {},
        "environment": {},
        "sweep": None,
        "state": "pending",
        "error": None,
        "data_fingerprint": None,
        "seconds": {},
        "attempts": [],
        "config": config,
    }


def command_of(config: dict[str, Any]) -> str:
    """The command that a saved config is for."""
    return "pretrain" if "projector" in config else "audit" if "seeds" in config else "run"


def fresh_run(command: str, saved: Path | str) -> str:
    """The command line that starts a new run from a saved config."""
    return shlex.join(["ksse", *([] if command == "run" else [command]), "--from", str(saved)])


def settings_key(settings: Any) -> str:
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:24]


def refuse_if_taken(path: Path) -> None:
    if (path / "run.json").exists() or (path / "sweep.json").exists():
        raise InputError(
            f"{path} already holds a run: continue it with `ksse resume {shlex.quote(str(path))}`, "
            "or choose another directory"
        )
    for name in _PRODUCTS:
        if (path / name).exists():
            raise InputError(f"a run would overwrite {path / name}: choose another directory")


@contextmanager
def exclusive(path: Path) -> Iterator[None]:
    """Hold a directory. The system frees the lock when its holder dies, however it dies."""
    path.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(path / ".lock").acquire(timeout=_LOCK_WAIT_SECONDS)
    except Timeout:
        raise InputError(f"{path} is in use by another ksse process") from None
    with lock:
        yield


@dataclass(frozen=True)
class RunDirectory:
    """Every property reads the disk, so it follows a run that another process is executing."""

    path: Path

    @classmethod
    def create(cls, path: Path, record: dict[str, Any]) -> "RunDirectory":
        directory = cls(path)
        with exclusive(path):
            if directory.failed_before_reading_data() and not directory.record["sweep"]:
                (path / "metrics.jsonl").unlink(missing_ok=True)
                if (path / "stages").exists():
                    shutil.rmtree(path / "stages")
            else:
                refuse_if_taken(path)
            directory.reconfigure(record)
        return directory

    @property
    def exists(self) -> bool:
        return (self.path / "run.json").is_file()

    @property
    def record(self) -> dict[str, Any]:
        return RUN.load(self.path / "run.json")

    @property
    def command(self) -> str:
        return self.record["command"]

    @property
    def config(self) -> dict[str, Any]:
        return self.record["config"]

    @property
    def fresh_run(self) -> str:
        return fresh_run(self.command, self.path)

    @property
    def error(self) -> str | None:
        return self.record["error"]

    @property
    def state(self) -> State:
        if self.record["state"] == "running" and not self._is_held():
            # Read again: the run may have ended properly between the two looks.
            state = self.record["state"]
            return "interrupted" if state == "running" else state
        return self.record["state"]

    @property
    def traceback(self) -> str | None:
        path = self.path / "traceback.txt"
        return path.read_text(encoding="utf-8") if path.exists() else None

    @property
    def results(self) -> dict[str, Any] | None:
        path = self.path / "results.json"
        return RESULTS.load(path) if path.exists() else None

    @property
    def validation_indices(self) -> list[int] | None:
        """The training rows that the run held out, if it did."""
        path = self.path / "split.json"
        return SPLIT.load(path)["validation_indices"] if path.exists() else None

    @property
    def test_reason(self) -> str | None:
        """How the test split came to be scored: "run", "every_cell", "winner", or not at all."""
        return (self.results or {}).get("test_reason")

    def update(self, **fields: Any) -> None:
        RUN.save(self.path / "run.json", self.record | fields)

    def reconfigure(self, record: dict[str, Any]) -> None:
        # In this order, a kill never leaves a config.yaml that contradicts the record.
        (self.path / "config.yaml").unlink(missing_ok=True)
        RUN.save(self.path / "run.json", record)
        self.check_config()

    def check_config(self) -> None:
        """Restore a missing config.yaml, and refuse an edited one: its stages would not match."""
        path, config = self.path / "config.yaml", self.config
        if not path.exists():
            write_text(path, yaml.safe_dump(config, sort_keys=False, allow_unicode=True))
        elif read_config(path) != config:
            raise InputError(
                f"{path} was edited after the run began: start a fresh run with "
                f"`{self.fresh_run}`, or delete the file to resume with the original settings"
            )

    def failed_before_reading_data(self) -> bool:
        """A mistyped path leaves nothing to lose, and should not block the corrected command."""
        if not self.exists:
            return False
        record = self.record
        if record["state"] != "failed" or record["data_fingerprint"]:
            return False
        return {entry.name for entry in self.path.iterdir()} <= _PRELIMINARIES

    def _is_held(self) -> bool:
        if not os.access(self.path, os.W_OK):
            return False
        try:
            with FileLock(self.path / ".lock").acquire(blocking=False):
                return False
        except Timeout:
            return True


def read_config(path: Path) -> dict[str, Any]:
    try:
        config = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(config, dict):
        raise InputError(f"{path} is not a saved config")
    return upgrade_config(config)
