"""CSV files that a spreadsheet opens without running anything in them."""

import csv
import io
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ksse.storage import atomic_path

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"-\d*\.?\d+([eE][+-]?\d+)?")


def csv_text(rows: Iterable[Iterable[Any]]) -> str:
    """Bytes of a file name that are not UTF-8 come out as escapes."""
    text = io.StringIO()
    csv.writer(text).writerows(map(_inert, row) for row in rows)
    return text.getvalue().encode("utf-8", "backslashreplace").decode()


def write_csv(path: Path, rows: Iterable[Iterable[Any]]) -> None:
    with atomic_path(path) as scratch:
        scratch.write_bytes(csv_text(rows).encode())


def original_text(cell: str) -> str:
    """A cell of such a file, as it was before it was made inert."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell[1:]) else cell


def _inert(value: Any) -> Any:
    """A leading apostrophe keeps text that looks like a formula as text."""
    if isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value):
        return "'" + value
    return value
