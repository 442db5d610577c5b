"""Weights & Biases: one run a job, which keeps its id and its points across resumes.

W&B's client runs in a process of its own, so that no fault of it can fail or hang the job.
"""

import json
import logging
import os
import queue
import shlex
import subprocess
import sys
import threading
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from ksse.errors import InputError
from ksse.runs.directory import RunDirectory
from ksse.runs.loggers import Logger
from ksse.runs.wandb_files import WandbFolder

logger = logging.getLogger(__name__)
_MODEL_FILES = ("model.pt", "backbone.pt")
_SLOWEST_UPLOAD = 1e6  # bytes a second that a model's upload is given time for
_GRACE_SECONDS = 10  # for the sender to start, and to record its own timeout
_FAILED_JOB_SECONDS = 5
_SCORES = ("top5", "probe_difference", "balanced_accuracy", "macro_f1")


@dataclass
class WandbLogger(Logger):
    project: str | None = None
    entity: str | None = None
    mode: Literal["online", "offline", "disabled"] | None = None
    group: str | None = None
    tags: list[str] = field(default_factory=list)
    save_model: bool | Literal["auto"] = "auto"
    timeout: float = 30

    def __post_init__(self) -> None:
        if self.mode not in (None, "online", "offline", "disabled"):
            raise InputError(f"logger.mode must be online, offline or disabled, not {self.mode!r}")
        if self.save_model not in (True, False, "auto"):
            raise InputError("logger.save_model must be true, false or auto")
        if not isinstance(self.timeout, int | float) or self.timeout <= 0:
            raise InputError("logger.timeout must be a positive number of seconds")

    def has_unsent(self, directory: RunDirectory) -> bool:
        folder = WandbFolder(directory.path)
        is_online = self._mode() in (None, "online")
        return bool(folder.delivery["unsent"] or (is_online and folder.unsynced_attempts()))

    def start(self, directory: RunDirectory) -> int:
        """The sender skips the points that W&B has, so it is given them all."""
        self._directory, self._upload_seconds = directory, 0.0
        self._messages: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        folder = WandbFolder(directory.path)
        self._messages.put({"run": self._identity(directory, folder), "timeout": self.timeout})
        folder.update(unsent="the end of this attempt (its sender stopped; see wandb/sender.log)")
        # An agent's service would outlive the sender, and go on with an upload that was given up.
        environment = {name: text for name, text in os.environ.items() if name != "WANDB_SERVICE"}
        with (folder.path / "sender.log").open("w") as output:
            self._sender = subprocess.Popen(
                [sys.executable, "-m", "ksse.runs.wandb_sender", directory.path, str(os.getpid())],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=environment,
                start_new_session=True,  # Ctrl-C is the job's to handle
            )
        threading.Thread(target=self._feed, daemon=True).start()
        self._watcher = threading.Thread(target=self._report_ending, daemon=True)
        self._watcher.start()
        return 0

    def log(self, point: int, metrics: Mapping[str, Any]) -> None:
        self._messages.put({"point": point, "metrics": dict(metrics)})

    def publish(self, point: int, metrics: Mapping[str, Any], directory: RunDirectory) -> None:
        models = [directory.path / name for name in _MODEL_FILES if self._saves_model(directory)]
        models = [path for path in models if path.exists()]
        self._upload_seconds = sum(path.stat().st_size for path in models) / _SLOWEST_UPLOAD
        extras = {"panels": _panels(directory), "models": list(map(str, models))}
        self._messages.put({"point": point, "metrics": dict(metrics), **extras})

    def finish(self, succeeded: bool) -> None:
        seconds = self.timeout + self._upload_seconds if succeeded else _FAILED_JOB_SECONDS
        self._messages.put({"exit_code": 0 if succeeded else 1, "seconds": seconds})
        try:
            self._watcher.join(seconds + _GRACE_SECONDS)
        finally:
            self._sender.kill()
        self._watcher.join()

    def _mode(self) -> str | None:
        return self.mode or os.environ.get("WANDB_MODE") or None

    def _saves_model(self, directory: RunDirectory) -> bool:
        if self.save_model != "auto":
            return bool(self.save_model)
        is_one_of_many = directory.record["sweep"] or "WANDB_SWEEP_ID" in os.environ
        return not is_one_of_many or directory.test_reason == "winner"

    def _identity(self, directory: RunDirectory, folder: WandbFolder) -> dict[str, Any]:
        """Arguments of wandb.init: from the config, else W&B's variables, else earlier attempts."""
        record, earlier, variable = directory.record, folder.delivery, os.environ.get
        sweep = record["sweep"]["name"] if record["sweep"] else None
        name = variable("WANDB_NAME") or sweep or directory.path.name
        return {
            "id": earlier["id"] or (not sweep and variable("WANDB_RUN_ID")) or record["id"],
            "project": self.project or variable("WANDB_PROJECT") or earlier["project"] or "ksse",
            "entity": self.entity or variable("WANDB_ENTITY") or earlier["entity"],
            "name": f"{name}/{directory.path.name}" if sweep else name,
            "group": self.group or variable("WANDB_RUN_GROUP") or sweep,
            "job_type": variable("WANDB_JOB_TYPE") or record["command"],
            "tags": [str(tag) for tag in self.tags or ()] or None,
            "mode": self._mode(),
            "config": record["config"] | {"options": record["groups"]},
        }

    def _feed(self) -> None:
        pipe: Any = self._sender.stdin
        with suppress(OSError), pipe:
            message: dict[str, Any] = {}
            while "exit_code" not in message:
                message = self._messages.get()
                pipe.write(json.dumps(message, default=float).encode() + b"\n")
                pipe.flush()

    def _report_ending(self) -> None:
        """At once, so that a long job's user learns of a missing key at its start."""
        self._sender.wait()
        if cause := WandbFolder(self._directory.path).delivery["unsent"]:
            logger.warning(
                "W&B lacks %s. The run's directory holds everything: `ksse resume %s` sends it",
                *(cause, shlex.quote(str(self._directory.path))),
            )


def _panels(directory: RunDirectory) -> dict[str, dict[str, Any]]:
    """Tables, charts and histograms as plain data, each with the `kind` that the sender builds."""
    results, panels = directory.results or {}, {}
    if (directory.path / "predictions.pt").exists():
        panels = {"methods": _method_table(results), **_confusion_matrices(directory, results)}
    for name, method in results.get("methods", {}).items():
        if curve := method.get("details", {}).get("training_curve"):
            panels[f"training_curve/{name}"] = {
                "kind": "line",
                "title": f"Training loss of the head of {name}",
                "columns": ["step", "loss"],
                "data": list(enumerate(curve, 1)),
            }
    for name in ("beta", "residual") if results.get("solver") else ():
        values = [value for value in results["solver"][name] if value is not None]
        panels[f"solver/{name}"] = {"kind": "histogram", "data": values}
    return panels


def _method_table(results: dict[str, Any]) -> dict[str, Any]:
    return {
        "kind": "table",
        "columns": ["method", "split", "top1", "top1_low", "top1_high", *_SCORES],
        "data": [
            [name, split, scores["top1"], *scores["top1_interval"], *map(scores.get, _SCORES)]
            for name, method in results["methods"].items()
            for split in ("val", "test")
            if (scores := method.get(split))
        ],
    }


def _confusion_matrices(directory: RunDirectory, results: dict[str, Any]) -> dict[str, Any]:
    """Of the first method. W&B's own helper lists empty cells too: a million for ImageNet."""
    from ksse.evaluation.predictions import PREDICTIONS

    classes, charts = [*results["data"]["classes"], "(no vote)"], {}  # the last is class -1
    for split, stored in PREDICTIONS.load(directory.path / "predictions.pt").items():
        name, predicted = next(iter(stored["methods"].items()))
        pairs = zip(stored["labels"].tolist(), predicted["classes"][:, 0].tolist(), strict=True)
        charts[f"confusion/{split}"] = {
            "kind": "confusion",
            "title": f"{name} on {split}",
            "columns": ["Actual", "Predicted", "nPredictions"],
            "data": [[classes[a], classes[b], n] for (a, b), n in sorted(Counter(pairs).items())],
        }
    return charts
