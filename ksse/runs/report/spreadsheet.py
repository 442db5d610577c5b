"""CSV files that a spreadsheet opens without running anything in them."""

import csv
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ksse.storage import atomic_path

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"-\d*\.?\d+([eE][+-]?\d+)?")


def write_csv(path: Path, rows: Iterable[Iterable[Any]]) -> None:
    with (
        atomic_path(path) as scratch,
        scratch.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        csv.writer(file).writerows(map(_inert, row) for row in rows)


def _inert(value: Any) -> Any:
    """A leading apostrophe keeps text that looks like a formula as text."""
    if isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value):
        return "'" + value
    return value
