"""Lets a Lightning trainer log to a run."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch.loggers import Logger

from ksse.runs.run import Run


class RunLogger(Logger):
    def __init__(self, run: Run) -> None:
        super().__init__()
        self._run = run

    @property
    def name(self) -> str:
        return "ksse"

    @property
    def version(self) -> int:
        return 0

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """The run has recorded its whole config."""

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        self._run.log({**metrics, "trainer/global_step": step})
