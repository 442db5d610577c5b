"""Shift matrices as text: `columns rows p`, then a line a block row.

An entry is -1 for a zero block, a shift, or shifts joined by `&`.
"""

import os
import re
from pathlib import Path

from ksse.errors import InputError
from ksse.graph.general import check_graph_limits
from ksse.graph.quasi_cyclic import QCGraph
from ksse.storage import write_text

_HEADER = re.compile(r"[0-9]{1,18} [0-9]{1,18} [0-9]{1,18}")
_SHIFTS = re.compile(r"[0-9]{1,18}(&[0-9]{1,18})*")


def read_qc(path: str | os.PathLike[str]) -> QCGraph:
    try:
        return _parse(Path(path).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read the graph file {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"the graph file {path} is not UTF-8 text") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _parse(text: str) -> QCGraph:
    numbered = enumerate(text.splitlines(), start=1)
    lines = [
        (number, "&".join(part.strip() for part in line.split("&")).split())
        for number, line in numbered
        if line.strip()
    ]
    if not lines or not _HEADER.fullmatch(" ".join(lines[0][1])):
        raise InputError("the first line must be three whole numbers: columns, rows and p")
    columns, rows, side = map(int, lines[0][1])
    if columns != rows:
        raise InputError(f"the matrix must be square, not {rows} x {columns} blocks")
    check_graph_limits(rows * side, 0)
    if len(lines) - 1 != rows:
        raise InputError(f"the header announces {rows} block rows, but {len(lines) - 1} follow")

    entries = []
    for row, (number, fields) in enumerate(lines[1:]):
        if len(fields) != columns:
            raise InputError(f"line {number} has {len(fields)} entries, not {columns}")
        for column, field in enumerate(fields):
            if field == "-1":
                continue
            shifts = [int(shift) for shift in field.split("&")] if _SHIFTS.fullmatch(field) else []
            if not shifts or max(shifts) >= side or len(set(shifts)) < len(shifts):
                raise InputError(
                    f"line {number}: {field!r} is neither -1 nor different shifts from 0 to "
                    f"{side - 1} joined by &"
                )
            entries += [(row, column, shift) for shift in shifts]
    if not entries:
        raise InputError("every block is zero")
    return QCGraph(side, rows, entries)


def write_qc(graph: QCGraph, path: str | os.PathLike[str]) -> None:
    if not isinstance(graph, QCGraph):
        raise InputError("only a quasi-cyclic graph has a shift matrix to write")
    cells: list[list[list[str]]] = [[[] for _ in range(graph.blocks)] for _ in range(graph.blocks)]
    for row, column, shift in graph.entries:
        cells[row][column].append(str(shift))
    lines = [f"{graph.blocks}\t{graph.blocks}\t{graph.circulant_size}"]
    lines += ["\t".join("&".join(cell) or "-1" for cell in row) for row in cells]
    write_text(Path(path), "\n".join(lines) + "\n")
