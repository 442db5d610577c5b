"""Validation results over the grid's axes, as heat maps."""

import math
import textwrap
from collections import defaultdict
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import QuadMesh
from matplotlib.figure import Figure

from ksse.report.drawing import measure_name, panels, shorten
from ksse.report.grid import Grid
from ksse.report.names import ReadableNames
from ksse.report.study import Study

MOST_PANELS = 24
_MOST_VALUES = 12  # along one side
_LEAST_SPAN = 2  # points


def is_dense(study: Study) -> bool:
    """Whether the configurations fill half of a grid whose sides can be labelled."""
    sides = [len(study.axes[key]) for key in study.settings]
    largest = max(len(grid.cells) for grid in study.grids)
    return bool(sides) and max(sides) <= _MOST_VALUES and 2 * largest >= math.prod(sides)


def accuracy_heat_maps(study: Study, names: ReadableNames) -> Figure | None:
    title = f"validation {measure_name(study.grids)} of {names.method(study.method)} (%)"
    return _heat_maps(study, names, "score", title)


def difference_heat_maps(study: Study, names: ReadableNames) -> Figure | None:
    title = f"{names.method(study.method)} minus the probe (points)"
    return _heat_maps(study, names, "difference", title)


def _heat_maps(study: Study, names: ReadableNames, aspect: str, title: str) -> Figure | None:
    """The two longest settings make the plane. The others and the conditions make the panels."""
    if not is_dense(study):
        return None
    keys = sorted(study.settings, key=lambda key: -len(study.axes[key]))
    across, down = keys[0], "".join(keys[1:2])
    sides = {key: _in_order(study.axes.get(key, [""])) for key in (down, across)}
    maps = [found for grid in study.grids for found in _maps(grid, sides, aspect)][:MOST_PANELS]
    if not maps:
        return None
    y_names, x_names = ([names.value(key, value) for value in sides[key]] for key in sides)
    columns = min(3, _MOST_VALUES // len(x_names))
    figure, all_axes = panels(len(maps), columns, max(1.8, 1.1 + 0.45 * len(y_names)))
    for axes, (choices, table, colours) in zip(all_axes, maps, strict=True):
        axes.grid(False)
        mesh = _draw_table(axes, table, x_names, y_names, colours)
        axes.set(xlabel=shorten(names.key(across)), ylabel=shorten(names.key(down)))
        axes.set_title(textwrap.fill(shorten(names.choices(choices), 108), 36), fontsize="medium")
    if len(study.grids) == 1:
        figure.colorbar(mesh, ax=all_axes, label=textwrap.fill(shorten(title, 84), 24), aspect=30)
    else:
        figure.suptitle(shorten(title, 84), fontsize="medium")
    return figure


def _maps(
    grid: Grid, sides: dict[str, list[str]], aspect: str
) -> list[tuple[dict[str, str], np.ndarray, dict[str, Any]]]:
    """Each panel's choices, values and colour scale."""
    shape = [len(values) for values in sides.values()]
    tables: dict[tuple[Any, ...], np.ndarray] = defaultdict(lambda: np.full(shape, np.nan))
    for cell in (cell for cell in grid.cells if cell in grid.ranked):
        value = cell.mean(grid.method, "val", getattr(grid.measure, aspect))
        if not math.isnan(value):
            panel = tuple(choice for choice in cell.choices.items() if choice[0] not in sides)
            tables[panel][*(sides[key].index(cell.choices.get(key, "")) for key in sides)] = value
    if not tables:
        return []
    low, high = np.nanmin(list(tables.values())), np.nanmax(list(tables.values()))
    # With no least span, a tenth of a point would take up the whole scale.
    colours = {"cmap": "Blues", "vmin": min(low, high - _LEAST_SPAN), "vmax": high}
    if aspect == "difference":
        reach = max(-low, high, _LEAST_SPAN)
        colours = {"cmap": "RdBu", "vmin": -reach, "vmax": reach}
    return [(dict(panel), table, colours) for panel, table in tables.items()]


def _in_order(values: list[str]) -> list[str]:
    """Numbers rise, in whatever order they joined the sweep."""
    try:
        return sorted(values, key=float)
    except ValueError:
        return values


def _draw_table(
    axes: Axes, table: np.ndarray, x_names: list[str], y_names: list[str], colours: dict[str, Any]
) -> QuadMesh:
    mesh = axes.pcolormesh(table, edgecolors="white", linewidth=1, **colours)
    is_light = mesh.to_rgba(table) @ [0.3, 0.6, 0.1, 0] > 0.5
    for row, column in np.argwhere(~np.isnan(table)):
        ink = "black" if is_light[row, column] else "white"
        text = f"{table[row, column]:.2f}"
        axes.text(column + 0.5, row + 0.5, text, ha="center", va="center", color=ink)
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)
    axes.set_xticks(np.arange(len(x_names)) + 0.5, [shorten(name, 18) for name in x_names])
    axes.set_yticks(np.arange(len(y_names)) + 0.5, [shorten(name, 18) for name in y_names])
    return mesh
