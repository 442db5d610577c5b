"""A run while it executes: stages that survive a kill, their times, and the metrics journal."""

import json
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from ksse.errors import InputError
from ksse.runs.directory import RESULTS, RunDirectory, settings_key
from ksse.runs.loggers import Logger
from ksse.runs.settings import flatten
from ksse.storage import Format

STAGE = Format("ksse-stage", 1)
Stored = dict[str, Any]


class Run:
    """Of the ranks of a distributed run, one is the writer; the others only read."""

    def __init__(self, directory: RunDirectory, *, is_writer: bool = True) -> None:
        record = directory.record
        self.directory = directory
        self.path = directory.path
        self.is_writer = is_writer
        self.in_sweep = record["sweep"] is not None
        self._shared = self.path / "stages"
        if self.in_sweep and (self.path / record["sweep"]["path"] / "sweep.json").exists():
            self._shared = (self.path / record["sweep"]["path"]).resolve() / "shared"
        self._seconds: dict[str, float] = defaultdict(float, record["seconds"])
        self._timing: list[str] = []
        self._logger = Logger()
        self._points = 0

    def check_data(self, fingerprint: str, source: str | None = None) -> None:
        """Refuse data unlike an earlier attempt's, or a `source` unlike an earlier job's."""
        record = self.directory.record
        if record["data_fingerprint"] not in (None, fingerprint):
            raise InputError(
                f"the data have changed since {self.path} began, or their features have: restore "
                f"them, or start a fresh run with `{self.directory.fresh_run}`"
            )
        if source is not None and self.in_sweep:
            path = self._shared / f"source-{record['sweep']['source']}.pt"
            with self._alone_with(path):
                if not path.exists():
                    STAGE.save(path, {"value": {"fingerprint": source}})
            if STAGE.load(path)["value"]["fingerprint"] != source:
                raise InputError(
                    "the data have changed since the sweep's earlier jobs read them: "
                    "restore them, or start a fresh sweep"
                )
        self._update(data_fingerprint=fingerprint)

    def stage(self, name: str, compute: Callable[[], Stored], shared_by: Any = None) -> Stored:
        """`compute()`, or what it gave before.

        Jobs of one sweep that pass equal `shared_by` values compute it once between them.
        """
        if shared_by is None:
            return self._load_or_compute(self.stage_path(name), name, compute)
        path = self._shared / f"{name}-{settings_key(shared_by)}.pt"
        if path.exists() or not (self.is_writer and self.in_sweep):
            return self._load_or_compute(path, name, compute)
        with self._alone_with(path):
            return self._load_or_compute(path, name, compute)

    def stage_path(self, name: str) -> Path:
        return self.path / "stages" / f"{name}.pt"

    def discard(self, pattern: str) -> None:
        """Delete this run's own checkpoints whose names match."""
        for path in (self.path / "stages").glob(pattern) if self.is_writer else ():
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    @contextmanager
    def timed(self, name: str) -> Iterator[None]:
        """Time spent in a nested stage counts there alone."""
        start = time.perf_counter()
        self._timing.append(name)
        try:
            yield
        finally:
            self._timing.pop()
            self.count_seconds(name, time.perf_counter() - start)
        self._update(seconds=self._seconds)

    def count_seconds(self, name: str, seconds: float) -> None:
        """Move time that was measured elsewhere from the enclosing stage to `name`."""
        self._seconds[name] += seconds
        if self._timing:
            self._seconds[self._timing[-1]] -= seconds

    def log(self, metrics: Mapping[str, Any]) -> None:
        if self.is_writer:
            self._logger.log(self._append(metrics), metrics)

    def write_results(self, results: Mapping[str, Any]) -> None:
        if not self.is_writer:
            return
        seconds = {name: round(value, 3) for name, value in self._seconds.items()}
        RESULTS.save(self.path / "results.json", {**results, "seconds": seconds})
        figures = flatten({**results.get("methods", {}), "seconds": seconds}, "/")
        metrics = {key: value for key, value in figures.items() if isinstance(value, int | float)}
        self.publish(metrics)

    def publish(self, metrics: Mapping[str, Any]) -> None:
        """Log a point, with the tables and files of the complete results."""
        self._logger.publish(self._append(metrics), metrics, self.directory)

    def attach(self, logger: Logger) -> None:
        """Bring `logger` up to date from the journal, so that a kill costs it no point."""
        journal = self.path / "metrics.jsonl"
        # A kill can cut the last line short.
        whole = journal.read_bytes().rpartition(b"\n")[0].splitlines() if journal.exists() else []
        if journal.exists():
            with journal.open("rb+") as file:
                file.truncate(sum(len(line) + 1 for line in whole))
        self._logger, self._points = logger, len(whole)
        for point in range(logger.start(self.directory), len(whole)):
            with suppress(ValueError):  # a damaged line costs its own point alone
                logger.log(point, json.loads(whole[point]))

    @contextmanager
    def _alone_with(self, shared: Path) -> Iterator[None]:
        with FileLock(shared.parent / ".locks" / shared.stem):
            remove_partial_files(shared.parent, shared.name)
            yield

    def _append(self, metrics: Mapping[str, Any]) -> int:
        with (self.path / "metrics.jsonl").open("a", encoding="utf-8") as journal:
            journal.write(json.dumps(dict(metrics), default=float) + "\n")
        self._points += 1
        return self._points - 1

    def _load_or_compute(self, path: Path, name: str, compute: Callable[[], Stored]) -> Stored:
        if path.exists():
            return STAGE.load(path)["value"]
        with self.timed(name):
            value = compute()
            if self.is_writer:
                STAGE.save(path, {"value": value})
        self.log({f"seconds/{name}": round(self._seconds[name], 3)})
        return value

    def _update(self, **fields: Any) -> None:
        if self.is_writer:
            self.directory.update(**fields)


def remove_partial_files(directory: Path, name: str = "*") -> None:
    for leftover in directory.glob(f".partial-*-{name}"):
        leftover.unlink()
