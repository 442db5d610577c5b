"""A run's `wandb` folder: W&B's own files of each attempt, and ksse's record of what was sent."""

import json
import re
import shutil
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ksse.errors import InputError
from ksse.storage import Format

DELIVERY = Format("ksse-wandb-delivery", 1)
# A .wandb file is a LevelDB log: records in fragments that never cross the end of a block.
_BLOCK, _HEADER = 32768, 7
_ENDS_A_RECORD = (1, 4)
_LOSS = re.compile("fatal error|failed to (upload|log|init)")


class WandbFolder:
    def __init__(self, run: Path) -> None:
        self.path = run / "wandb"

    @property
    def delivery(self) -> dict[str, Any]:
        """The W&B run, how many `points` it is known to have, and what is `unsent` and why."""
        with suppress(InputError):
            return DELIVERY.load(self.path / "delivery.json")
        return {"id": None, "project": None, "entity": None, "points": 0, "unsent": None}

    def update(self, **fields: Any) -> None:
        DELIVERY.save(self.path / "delivery.json", self.delivery | fields)

    def unsynced_attempts(self) -> list[Path]:
        return [path for path in self.path.glob("offline-run-*") if not any(path.glob("*.synced"))]

    def discard_unsynced_attempts(self) -> None:
        """`wandb sync` appends each folder to the run, so only one may hold a given point."""
        for attempt in self.unsynced_attempts():
            shutil.rmtree(attempt)

    def synced_points(self) -> int:
        """How many points `wandb sync` has sent. A killed attempt's file lacks its last ones."""
        files = (marker.with_suffix("") for marker in self.path.glob("offline-run-*/*.synced"))
        return max((row.step.num for file in files for row in history_rows(file)), default=-1) + 1

    def fault(self, *, retries: bool = False) -> str | None:
        """From the client's log, for it raises nothing when the server refuses data."""
        log, found = self.path / "latest-run/logs/debug-internal.log", None
        for line in log.read_bytes().split(b"\n")[:-1] if log.exists() else ():
            entry = json.loads(line)
            if _LOSS.search(entry["msg"]) and entry["level"].startswith("ERROR"):
                return f"{entry['msg']} {entry.get('error', '')}".strip()
            if retries and "retrying" in entry["msg"]:
                found = entry.get("error") or f"HTTP {entry.get('status')}: {entry.get('body')}"
        return found


def history_rows(file: Path) -> list[Any]:
    """The points in one attempt's .wandb file."""
    from wandb.proto.wandb_internal_pb2 import Record  # type: ignore[attr-defined]

    records: Any = map(Record.FromString, _records(file))
    return [record.history for record in records if record.HasField("history")]


def _records(file: Path) -> Iterator[bytes]:
    data, position, record = file.read_bytes() if file.exists() else b"", _HEADER, b""
    while position + _HEADER <= len(data):
        if (room := _BLOCK - position % _BLOCK) < _HEADER:
            position += room
            continue
        _, length, part = struct.unpack_from("<IHB", data, position)
        position += _HEADER + length
        record += data[position - length : position]
        if part in _ENDS_A_RECORD and position <= len(data):
            yield record
            record = b""
