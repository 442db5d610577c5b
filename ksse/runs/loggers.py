"""Where a run's figures go, beyond its own directory."""

from collections.abc import Mapping
from typing import Any

from ksse.runs.directory import RunDirectory


class Logger:
    """The default. A run's directory already holds everything, so this sends nothing."""

    def has_unsent(self, directory: RunDirectory) -> bool:
        """Whether a finished run should be sent again."""
        return False

    def start(self, directory: RunDirectory) -> int:
        """Open or reopen the run. Returns how many of its points the destination already has."""
        return 0

    def log(self, point: int, metrics: Mapping[str, Any]) -> None:
        """Take the run's `point`-th line of metrics.jsonl."""

    def publish(self, point: int, metrics: Mapping[str, Any], directory: RunDirectory) -> None:
        """As `log`, for the line written when results.json is complete."""
        self.log(point, metrics)

    def finish(self, succeeded: bool) -> None:
        """Close the run."""
