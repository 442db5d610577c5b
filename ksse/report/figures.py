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
    measure_name,
    name_rows,
    panels,
    points,
    row_offset,
    series,
    shared_legend,
    shorten,
    single_axes,
)
from ksse.report.grid import Cell, Grid, scored_splits
from ksse.report.heat_maps import MOST_PANELS, accuracy_heat_maps, difference_heat_maps, is_dense
from ksse.report.jobs import SPLIT_NAMES
from ksse.report.names import ReadableNames
from ksse.report.study import LABELS, Study

_MOST_ROWS = 40
_MOST_CELLS = 20
_BAR_COLOUR = "#0072b2"
_LOG_SCALE_RATIO = 30


@dataclass(frozen=True)
class Plot:
    name: str
    title: str
    caption: str
    draw: Callable[..., Figure | None]


def accuracy(study: Study, names: ReadableNames) -> Figure | None:
    return _intervals(study, names, "score", f"{measure_name(study.grids)} (%)")


def probe_difference(study: Study, names: ReadableNames) -> Figure | None:
    title = f"{measure_name(study.grids)} minus the probe's"
    figure = _intervals(study, names, "difference", title)
    for axes in figure.axes if figure else ():
        axes.axvline(0, color="0.3", linewidth=0.8)
    return figure


def accuracy_by_labels(study: Study, names: ReadableNames) -> Figure | None:
    families = [[grid for grid in family if grid.ranked] for family in study.families()]
    families = [family for family in families if len(family) > 1][:MOST_PANELS]
    if not families:
        return None
    figure, all_axes = panels(len(families), columns=2, height=3.6)
    for axes, family in zip(all_axes, families, strict=True):
        winners = [grid.ranked[0] for grid in family]
        split = "test" if "test" in scored_splits(winners) else "val"
        ticks = [_labels_per_class(cell) for cell in winners]
        for method in study.methods:
            estimates = [
                grid.ranked[0].estimate(method, split, grid.measure.score) for grid in family
            ]
            x, y, errors = points(list(zip(ticks, estimates, strict=True)))
            axes.errorbar(x, y, errors, capsize=2, **series(study, method, names))
        others = {key: value for key, value in family[0].condition.items() if key != LABELS}
        axes.set(xscale="log", xlabel="labels per class", title=shorten(names.choices(others)))
        axes.set_ylabel(f"{SPLIT_NAMES[split]} {measure_name(family)} (%)")
        axes.set_xticks(ticks, [f"{tick:.4g}" for tick in ticks])
        axes.minorticks_off()
    shared_legend(figure)
    return figure


def accuracy_by_setting(study: Study, names: ReadableNames) -> Figure | None:
    """For a random search, which fills too little of its grid for a heat map."""
    grids = [grid for grid in study.grids if len(grid.ranked) > 1]
    if not grids or is_dense(study):
        return None
    figure, all_axes = panels(len(study.settings), columns=3, height=2.8)
    for axes, key in zip(all_axes, study.settings, strict=True):
        try:
            places = {value: float(value) for value in study.axes[key]}
        except ValueError:
            places = {value: float(place) for place, value in enumerate(study.axes[key])}
            labels = [shorten(names.value(key, value), 14) for value in places]
            axes.set_xticks(range(len(labels)), labels, rotation=30, ha="right")
        for grid in grids:
            x = [places[cell.settings[key]] for cell in grid.ranked]
            y = [grid.validation_score(cell) for cell in grid.ranked]
            axes.plot(x, y, "o", markersize=4, label=shorten(names.choices(grid.condition)))
        if max(places.values()) > _LOG_SCALE_RATIO * min(places.values()) > 0:
            axes.set_xscale("log")
        axes.set_xlabel(shorten(names.key(key)))
    all_axes[0].set_ylabel(f"validation {measure_name(grids)} (%)")
    if len(grids) > 1:
        shared_legend(figure)
    return figure


def eigenvalue_curves(study: Study, grid: Grid, names: ReadableNames) -> Figure | None:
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


def per_class(study: Study, grid: Grid, names: ReadableNames) -> Figure | None:
    if grid.best is None or not (splits := scored_splits([grid.best])):
        return None
    own = grid.best.per_class(grid.method, splits[-1])
    classes = sorted(own, key=own.__getitem__)
    if not classes:
        return None
    named = len(classes) <= _MOST_ROWS
    figure, axes = single_axes(1.2 + 0.22 * len(classes) if named else 3.8)
    for number, method in enumerate(study.methods):
        found = grid.best.per_class(method, splits[-1])
        values = [found.get(name, math.nan) for name in classes]
        if named:
            rows = np.arange(len(classes)) + row_offset(number, len(study.methods))
            axes.plot(values, rows, linestyle="", **series(study, method, names))
        else:
            style: dict[str, Any] = {"linestyle": "", "markersize": 2.5, "alpha": 0.6}
            if method == grid.method:
                style = {"marker": "", "zorder": 3, "linewidth": 2}
            axes.plot(values, **series(study, method, names) | style)
    title = f"{SPLIT_NAMES[splits[-1]]} top-1 (%)"
    if named:
        name_rows(axes, classes)
        axes.set_xlabel(title)
    else:
        axes.set(xlabel=f"classes, from the hardest for {names.method(grid.method)}", ylabel=title)
    shared_legend(figure)
    return figure


def stage_times(study: Study, names: ReadableNames) -> Figure | None:
    seconds = sum((Counter(job.results["seconds"]) for job in study.finished), Counter())
    if not seconds:
        return None
    stages, totals = zip(*seconds.most_common(_MOST_ROWS), strict=True)
    figure, axes = single_axes(0.8 + 0.22 * len(stages))
    bars = axes.barh(range(len(stages)), totals, color=_BAR_COLOUR)
    axes.bar_label(bars, fmt="{:,.2f}", padding=3)
    name_rows(axes, [names.stage(stage) for stage in stages])
    axes.margins(x=0.1)
    axes.set_xlabel("seconds, summed over finished jobs")
    return figure


STUDY_PLOTS = [
    Plot(
        "labels-per-class",
        "Accuracy against labels per class",
        "At each count, the configuration that ranks best on validation.",
        accuracy_by_labels,
    ),
    Plot("accuracy", "Accuracy", "The best configurations of each condition, in order.", accuracy),
    Plot(
        "probe-difference",
        "Paired difference from the linear probe",
        "In points. An interval that spans zero does not say which method is better.",
        probe_difference,
    ),
    Plot(
        "heat-maps",
        "Accuracy over the grid",
        f"Up to {MOST_PANELS} panels. Each condition has its own colour scale. "
        "Unranked cells are blank.",
        accuracy_heat_maps,
    ),
    Plot(
        "difference-heat-maps",
        "Difference from the probe over the grid",
        "On validation. Blue is better than the probe.",
        difference_heat_maps,
    ),
    Plot(
        "settings",
        "Accuracy against each setting",
        "Each point is one configuration.",
        accuracy_by_setting,
    ),
    Plot("stage-times", "Time by stage", "A stage that jobs share counts once.", stage_times),
]
CONDITION_PLOTS = [
    Plot("per-class", "Accuracy by class", "In the best configuration.", per_class),
    Plot(
        "eigenvalues",
        "Lowest eigenvalue against β",
        "Channels from the lowest critical β to the highest, in the best configuration's first "
        "job. Dots mark the crossings that the solver found.",
        eigenvalue_curves,
    ),
]


def _intervals(study: Study, names: ReadableNames, aspect: str, title: str) -> Figure | None:
    """A row for each configuration; or, where there is one configuration, for each method."""
    each = max(1, _MOST_CELLS // len(study.grids))
    shown = [
        (cell, getattr(grid.measure, aspect))
        for grid in study.grids[:_MOST_ROWS]
        for _, cell in grid.rows[:each]
    ]
    methods = [
        method
        for method in study.methods
        if any(cell.estimate(method, s, metric) for cell, metric in shown for s in SPLIT_NAMES)
    ]
    if not methods:
        return None
    cells = [cell for cell, _ in shown]
    splits = scored_splits(cells) or ["val"]
    by_cell = len(cells) > 1
    rows = len(cells) * max(2, len(methods)) * 0.1 if by_cell else len(methods) * 0.3
    figure = Figure((WIDTH, 1.2 + rows))
    sides = figure.subplots(1, len(splits), sharex=True, sharey=True, squeeze=False)[0]
    keys = [*study.conditions, *study.settings]
    labels = [", ".join(names.value(key, cell.choices[key]) for key in keys) for cell in cells]
    for axes, split in zip(sides, splits, strict=True):
        for number, method in enumerate(methods):
            offset = row_offset(number, len(methods)) if by_cell else number
            estimates = [cell.estimate(method, split, metric) for cell, metric in shown]
            y, x, errors = points([(row + offset, e) for row, e in enumerate(estimates)])
            style = series(study, method, names)
            axes.errorbar(x, y, xerr=errors, linestyle="", elinewidth=1, **style)
        axes.set_xlabel(f"{SPLIT_NAMES[split]} {title}")
        name_rows(axes, labels if by_cell else [names.method(method) for method in methods])
    if by_cell:
        heading = "Rows: " + ", ".join(map(names.key, keys))
        sides[0].set_title(shorten(heading, 90), loc="left", fontsize="medium")
        shared_legend(figure)
    return figure


def _labels_per_class(cell: Cell) -> float:
    value, data = cell.choices[LABELS], cell.jobs[0].results["data"]
    return int(value) if value.isdecimal() else data["labelled"] / len(data["classes"])
