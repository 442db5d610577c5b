"""The process that runs W&B's client for one attempt at a job.

It reads JSON lines: the run's settings, its points, and its exit code. However it ends, the run's
delivery record says what W&B lacks.
"""

import json
import os
import queue
import sys
import threading
import uuid
from pathlib import Path
from typing import Any, NoReturn

import wandb

from ksse.runs.wandb_files import WandbFolder
from ksse.runs.worker import end_with

_LONGEST_CAUSE = 300


class Sender:
    def __init__(self, path: Path) -> None:
        self._folder = WandbFolder(path)
        self._messages: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self._missing = "this attempt's scores and files"
        self._ending = threading.Lock()

    def serve(self) -> NoReturn:
        threading.Thread(target=self._receive, daemon=True).start()
        try:
            self._send(**self._messages.get())
        except Exception as error:
            self._end(str(error).partition("Consider increasing")[0] or type(error).__name__)
        self._end(None)

    def _receive(self) -> None:
        for line in sys.stdin.buffer:
            self._messages.put(message := json.loads(line))
            if "exit_code" in message:
                threading.Timer(message["seconds"], self._give_up, [message["seconds"]]).start()

    def _give_up(self, seconds: float) -> None:
        self._end(self._folder.fault(retries=True) or f"no answer within {seconds:.0f} s")

    def _end(self, cause: str | None) -> NoReturn:
        """The client's own exit handlers would wait for its uploads without limit."""
        with self._ending:
            try:
                reason = " ".join(str(cause).split())[:_LONGEST_CAUSE]
                self._folder.update(unsent=cause and f"{self._missing} ({reason})")
            finally:
                os._exit(0)

    def _send(self, run: dict[str, Any], timeout: float) -> None:
        folder = self._folder
        folder.update(project=run["project"], entity=run["entity"])
        known = max(folder.delivery["points"], folder.synced_points())
        folder.discard_unsynced_attempts()
        (folder.path / "latest-run").unlink(missing_ok=True)
        opened = self._open(run, timeout)
        if not opened.offline:
            known = opened.summary.get("_step", -1) + 1
        folder.update(id=opened.id, points=known)
        self._missing = f"some of the points after its first {known}, or of the run's files"
        points = known
        while "exit_code" not in (message := self._messages.get()):
            if message["point"] >= known:
                points = message["point"] + 1
                _log(opened, **message)
        is_offline = opened.offline
        opened.finish(exit_code=message["exit_code"])
        if fault := folder.fault():
            raise RuntimeError(fault)
        folder.update(points=known if is_offline else points)

    def _open(self, run: dict[str, Any], timeout: float) -> Any:
        options: dict[str, Any] = {
            "resume": "allow",
            "allow_val_change": True,  # the data may have moved since the last attempt
            "dir": self._folder.path.parent,
            "reinit": "create_new",
            # Half the time is left for a new run, if W&B refuses the id of a deleted one.
            "settings": wandb.Settings(silent=True, console="off", init_timeout=timeout / 2),
        }
        try:
            return wandb.init(**run, **options)
        except wandb.Error as error:
            if "deleted" not in f"{error} {self._folder.fault(retries=True)}":
                raise
        run["id"] = uuid.uuid4().hex[:16]
        return wandb.init(**run, **options)


def _log(run: Any, point: int, metrics: dict[str, Any], panels: Any = (), models: Any = ()) -> None:
    run.log(metrics | {key: _panel(**panels[key]) for key in panels}, step=point, commit=True)
    for model in map(Path, models):
        artifact = wandb.Artifact(f"{model.stem}-{run.id}", type="model")
        artifact.add_file(str(model))
        run.log_artifact(artifact)


def _panel(kind: str, data: list[Any], columns: Any = (), title: str = "") -> Any:
    if kind == "histogram":
        return wandb.Histogram(data)
    # The client cuts a table off at 10,000 rows, which 101 classes can fill.
    for limit in ("MAX_ROWS", "MAX_ARTIFACT_ROWS"):
        setattr(wandb.Table, limit, max(len(data), getattr(wandb.Table, limit)))
    table = wandb.Table(columns=columns, data=data)
    if kind == "line":
        return wandb.plot.line(table, columns[0], columns[1], title=title)
    if kind == "confusion":
        fields = {column: column for column in columns}
        return wandb.plot_table("wandb/confusion_matrix/v1", table, fields, {"title": title})
    return table


if __name__ == "__main__":
    end_with(int(sys.argv[2]))
    Sender(Path(sys.argv[1])).serve()
