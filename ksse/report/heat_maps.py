"""Validation results over the grid's axes, as heat maps."""

import math
import textwrap
from itertools import product
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import QuadMesh
from matplotlib.figure import Figure

from ksse.report.drawing import WIDTH, shorten
from ksse.report.grid import DIFFERENCE, Grid, describe

MOST_PANELS = 24
_LEAST_SPAN = 2  # points


def accuracy_heat_maps(grid: Grid) -> Figure | None:
    return _heat_maps(grid, "top1", f"validation top-1 of {grid.method} (%)")


def difference_heat_maps(grid: Grid) -> Figure | None:
    return _heat_maps(grid, DIFFERENCE, f"{grid.method} minus the probe (points)")


def _heat_maps(grid: Grid, metric: str, title: str) -> Figure | None:
    """The two longest axes make the plane, and every setting of the others gets a panel."""
    keys = sorted(grid.axes, key=lambda key: -len(grid.axes[key]))
    values = np.full([len(grid.axes[key]) for key in keys], np.nan)
    for cell in grid.ranked:
        place = tuple(grid.axes[key].index(cell.choices[key]) for key in keys)
        values[place] = cell.mean(grid.method, "val", metric)
    if not keys or np.isnan(values).all():
        return None
    across, down, facets = keys[0], "".join(keys[1:2]), keys[2:]
    x_names, y_names = grid.axes[across], grid.axes.get(down, [""])
    tables = values.reshape(len(x_names), len(y_names), -1).T[:MOST_PANELS]
    # With no least span, a tenth of a point would take up the whole scale.
    colours = {"cmap": "Blues", "vmin": min(np.nanmin(values), np.nanmax(values) - _LEAST_SPAN)}
    colours["vmax"] = np.nanmax(values)
    if metric == DIFFERENCE:
        reach = max(np.nanmax(np.abs(values)), _LEAST_SPAN)
        colours = {"cmap": "RdBu", "vmin": -reach, "vmax": reach}

    columns = min(len(tables), max(1, 12 // len(x_names)), 3)
    lines = math.ceil(len(tables) / columns)
    figure = Figure((WIDTH, max(2.4, lines * (1.1 + 0.45 * len(y_names)))))
    settings = product(*(grid.axes[key] for key in facets))
    for number, (table, setting) in enumerate(zip(tables, settings, strict=False), 1):
        axes = figure.add_subplot(lines, columns, number)
        mesh = _draw_table(axes, table, x_names, y_names, colours)
        axes.set(xlabel=shorten(across), ylabel=shorten(down))
        heading = shorten(describe(dict(zip(facets, setting, strict=True))), 108)
        axes.set_title(textwrap.fill(heading, 36), fontsize="medium")
    figure.colorbar(mesh, ax=figure.axes, label=textwrap.fill(shorten(title, 84), 28), aspect=30)
    return figure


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
