"""The look that the figures share, and the pieces they are drawn from."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ksse.report.grid import Grid
from ksse.report.intervals import Estimate
from ksse.report.names import Names, printable
from ksse.report.study import Study

STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a $ in a class name is a dollar sign
    "text.usetex": False,
    "svg.fonttype": "none",  # the browser has fonts for every script
    "svg.hashsalt": "ksse",
    "pdf.fonttype": 42,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "0.9",
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
}
WIDTH = 9
# Okabe and Ito's colours, which readers with any colour vision can tell apart.
_COLOURS = ("#0072b2", "#56b4e9", "#222222", "#e69f00", "#d55e00", "#009e73", "#cc79a7")
_MARKERS = "osD^vP"
# These keep their looks from one report to the next.
_USUAL_METHODS = ("ksse", "ksse_inductive", "linear_probe", "knn", "self_consistent")


def points(estimates: list[tuple[float, Estimate | None]]) -> tuple[Any, Any, Any]:
    """Positions, means, and the distances down and up to each interval's ends."""
    found = [(at, e.mean, e.mean - e.low, e.high - e.mean) for at, e in estimates if e]
    table = np.array(found).reshape(-1, 4).T
    return table[0], table[1], table[2:].clip(min=0)


def single_axes(height: float) -> tuple[Figure, Axes]:
    figure = Figure((WIDTH, height))
    axes = figure.subplots()
    axes.grid()
    return figure, axes


def panels(count: int, columns: int, height: float) -> tuple[Figure, list[Axes]]:
    columns = min(columns, count)
    lines = math.ceil(count / columns)
    figure = Figure((WIDTH, lines * height))
    for number in range(count):
        figure.add_subplot(lines, columns, number + 1).grid()
    return figure, figure.axes


def measure_name(grids: list[Grid]) -> str:
    return " or ".join(dict.fromkeys(grid.measure.name for grid in grids if grid.finished))


def series(study: Study, method: str, names: Names) -> dict[str, Any]:
    number = list(dict.fromkeys([*_USUAL_METHODS, *study.methods])).index(method)
    colour, marker = _COLOURS[number % len(_COLOURS)], _MARKERS[number % len(_MARKERS)]
    label = shorten(names.method(method))
    return {"label": label, "color": colour, "marker": marker, "markersize": 4}


def row_offset(number: int, count: int) -> float:
    return 0.7 * ((number + 0.5) / count - 0.5)


def name_rows(axes: Axes, names: list[str]) -> None:
    axes.set_yticks(range(len(names)), [shorten(name) for name in names])
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.grid(axis="x")
    axes.grid(False, axis="y")
    for row in range(1, len(names), 2):
        axes.axhspan(row - 0.5, row + 0.5, color="0.96", zorder=0, linewidth=0)


def shared_legend(figure: Figure) -> None:
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper right", ncols=5)


def shorten(text: str, length: int = 48) -> str:
    """The end of a long path says more than its start."""
    text = printable(text).replace("\n", " ")
    return text if len(text) <= length else "…" + text[1 - length :]
