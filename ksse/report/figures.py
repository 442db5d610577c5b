"""The report's figures. Each function returns None where the results have nothing to show."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from ksse.report.drawing import (
    WIDTH,
    name_rows,
    points,
    row_offset,
    series,
    shared_legend,
    shorten,
    single_axes,
)
from ksse.report.grid import DIFFERENCE, SPLIT_NAMES, Cell, Grid
from ksse.report.heat_maps import MOST_PANELS, accuracy_heat_maps, difference_heat_maps

_MOST_ROWS = 40
_MOST_CELLS = 20
_LABELS_AXIS = "labels_per_class"
_BAR_COLOUR = "#0072b2"


@dataclass(frozen=True)
class Plot:
    name: str
    title: str
    caption: str
    draw: Callable[[Grid], Figure | None]


def accuracy(grid: Grid) -> Figure | None:
    return _intervals(grid, "top1", "top-1 (%)")


def probe_difference(grid: Grid) -> Figure | None:
    figure = _intervals(grid, DIFFERENCE, "top-1 minus the probe's (points)")
    for axes in figure.axes if figure else ():
        axes.axvline(0, color="0.3", linewidth=0.8)
    return figure


def accuracy_by_labels(grid: Grid) -> Figure | None:
    if len(grid.axes.get(_LABELS_AXIS, ())) < 2 or not grid.ranked:
        return None
    best = {cell.choices[_LABELS_AXIS]: cell for cell in reversed(grid.ranked)}
    cells = sorted(best.values(), key=_labels_per_class)
    split = grid.splits(cells)[-1]
    figure, axes = single_axes(3.8)
    for method in grid.methods:
        x, y, errors = points([(_labels_per_class(c), c.estimate(method, split)) for c in cells])
        axes.errorbar(x, y, errors, capsize=2, **series(grid, method))
    axes.set(xscale="log", xlabel="labels per class", ylabel=f"{SPLIT_NAMES[split]} top-1 (%)")
    ticks = [_labels_per_class(cell) for cell in cells]
    axes.set_xticks(ticks, [f"{tick:.4g}" for tick in ticks])
    axes.minorticks_off()
    axes.legend(loc="lower right")
    return figure


def eigenvalue_curves(grid: Grid) -> Figure | None:
    solver = grid.best.jobs[0].results["solver"] if grid.best else None
    if not solver or not solver["curves"]:
        return None
    figure, axes = single_axes(3.8)
    axes.axhline(0, color="0.3", linewidth=0.8)
    colours = colormaps["viridis"](np.linspace(0, 0.9, len(solver["curves"])))
    for curve, colour in zip(solver["curves"], colours, strict=True):
        lowest = np.array(curve["lambda_min"], dtype=float)
        axes.plot(curve["beta"], lowest, color=colour, label=f"channel {curve['channel']}")
        axes.plot(curve["crossing"], 0, "o", color=colour, markersize=4)
    axes.set(xlabel="inverse temperature β", ylabel="lowest eigenvalue of L")
    axes.legend(ncols=2)
    return figure


def per_class(grid: Grid) -> Figure | None:
    if grid.best is None:
        return None
    split = grid.splits([grid.best])[-1]
    own = grid.best.per_class(grid.method, split)
    names = sorted(own, key=own.__getitem__)
    if not names:
        return None
    named = len(names) <= _MOST_ROWS
    figure, axes = single_axes(1.2 + 0.22 * len(names) if named else 3.8)
    for number, method in enumerate(grid.methods):
        found = grid.best.per_class(method, split)
        values = [found.get(name, math.nan) for name in names]
        if named:
            rows = np.arange(len(names)) + row_offset(number, len(grid.methods))
            axes.plot(values, rows, linestyle="", **series(grid, method))
        else:
            style: dict[str, Any] = {"linestyle": "", "markersize": 2.5, "alpha": 0.6}
            if method == grid.method:
                style = {"marker": "", "zorder": 3, "linewidth": 2}
            axes.plot(values, **series(grid, method) | style)
    title = f"{SPLIT_NAMES[split]} top-1 (%)"
    if named:
        name_rows(axes, names)
        axes.set_xlabel(title)
    else:
        axes.set(xlabel=f"classes, from the hardest for {grid.method}", ylabel=title)
    shared_legend(figure)
    return figure


def stage_times(grid: Grid) -> Figure | None:
    seconds = sum((Counter(job.results["seconds"]) for job in grid.finished), Counter())
    if not seconds:
        return None
    stages, totals = zip(*seconds.most_common(_MOST_ROWS), strict=True)
    figure, axes = single_axes(0.8 + 0.22 * len(stages))
    bars = axes.barh(range(len(stages)), totals, color=_BAR_COLOUR)
    axes.bar_label(bars, fmt="{:,.2f}", padding=3)
    name_rows(axes, list(stages))
    axes.margins(x=0.1)
    axes.set_xlabel("seconds, summed over finished jobs")
    return figure


PLOTS = [
    Plot("accuracy", "Accuracy", f"Up to {_MOST_CELLS} configurations, best first.", accuracy),
    Plot(
        "probe-difference",
        "Paired difference from the linear probe",
        "An interval that spans zero shows no difference.",
        probe_difference,
    ),
    Plot(
        "heat-maps",
        "Accuracy over the grid",
        f"Up to {MOST_PANELS} panels. Unranked cells are blank.",
        accuracy_heat_maps,
    ),
    Plot(
        "difference-heat-maps",
        "Difference from the probe over the grid",
        "On validation. Blue is better than the probe.",
        difference_heat_maps,
    ),
    Plot(
        "labels-per-class",
        "Accuracy against labels per class",
        "At each count, the configuration that ranks best on validation.",
        accuracy_by_labels,
    ),
    Plot(
        "eigenvalues",
        "Lowest eigenvalue against β",
        "Channels from the lowest critical β to the highest, in the best configuration's first "
        "job. Dots mark the crossings that the solver found.",
        eigenvalue_curves,
    ),
    Plot("per-class", "Accuracy by class", "In the best configuration.", per_class),
    Plot("stage-times", "Time by stage", "A stage that jobs share counts once.", stage_times),
]


def _intervals(grid: Grid, metric: str, title: str) -> Figure | None:
    """A row for each configuration; or, where there is one configuration, for each method."""
    cells = [cell for _, cell in grid.rows[:_MOST_CELLS]]
    methods = [m for m in grid.methods if any(cell.estimate(m, "val", metric) for cell in cells)]
    if not methods:
        return None
    splits, by_cell = grid.splits(cells), len(cells) > 1
    rows = len(cells) * max(2, len(methods)) * 0.1 if by_cell else len(methods) * 0.3
    figure = Figure((WIDTH, 1.2 + rows))
    panels = figure.subplots(1, len(splits), sharex=True, sharey=True, squeeze=False)[0]
    for axes, split in zip(panels, splits, strict=True):
        for number, method in enumerate(methods):
            offset = row_offset(number, len(methods)) if by_cell else number
            estimates = [cell.estimate(method, split, metric) for cell in cells]
            y, x, errors = points([(row + offset, e) for row, e in enumerate(estimates)])
            axes.errorbar(x, y, xerr=errors, linestyle="", elinewidth=1, **series(grid, method))
        axes.set_xlabel(f"{SPLIT_NAMES[split]} {title}")
        name_rows(axes, [", ".join(c.choices.values()) for c in cells] if by_cell else methods)
    if by_cell:
        panels[0].set_title(shorten(", ".join(grid.axes), 120), loc="left", fontsize="medium")
        shared_legend(figure)
    return figure


def _labels_per_class(cell: Cell) -> float:
    value, data = cell.choices[_LABELS_AXIS], cell.jobs[0].results["data"]
    return int(value) if value.isdecimal() else data["labelled"] / len(data["classes"])
