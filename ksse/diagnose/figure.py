"""A diagnosis as one figure of six panels."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from ksse.analysis.landscape import DESCENT_RESOLUTION

_MOST_LABELS = 6
_LEAST_DISTANCE = 1e-12  # a logarithmic axis has no zero


def diagnosis_figure(found: dict[str, Any]) -> Figure:
    panels = [_counts]
    if found["channels"]:
        panels += [_frustration, _loop_error, _radii, _free_energy, _descents]
    rows, columns = (2, 3) if found["channels"] else (1, 1)
    figure = Figure(figsize=(4.4 * columns, 3.6 * rows), layout="constrained")
    for axes, draw in zip(figure.subplots(rows, columns, squeeze=False).flat, panels, strict=True):
        draw(axes, found)
        axes.spines[["top", "right"]].set_visible(False)
        if axes.get_legend_handles_labels()[0]:
            axes.legend(fontsize="small")
    return figure


def _by_length(axes: Axes, title: str, label: str) -> None:
    axes.set(title=title, xlabel="cycle length", ylabel=label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def _counts(axes: Axes, found: dict[str, Any]) -> None:
    for name, key, side in ("interaction graph", "cycles", -0.2), ("Tanner", "tanner_cycles", 0.2):
        if entries := found[key]:
            places = [entry["length"] + side for entry in entries]
            counts = [entry["count"] for entry in entries]
            color = "0.3" if side < 0 else "0.7"
            bars = axes.bar(places, counts, 0.4, label=name, color=color)
            axes.bar_label(bars, fmt="{:.2g}", fontsize="small")
    axes.set_yscale("symlog")
    axes.set_ylim(0, max(10, axes.get_ylim()[1]) ** 1.3)
    _by_length(axes, "Short cycles", "cycles")


def _per_channel(axes: Axes, found: dict[str, Any], name: str) -> None:
    entries = [entry for entry in found["cycles"] if entry["count"]]
    for index, channel in enumerate(found["channels"]):
        lengths, values = [e["length"] for e in entries], [e[name][index] for e in entries]
        label = f"channel {channel['channel']}" if index < _MOST_LABELS else None
        axes.plot(lengths, values, "o-", label=label)


def _frustration(axes: Axes, found: dict[str, Any]) -> None:
    _per_channel(axes, found, "frustrated")
    axes.axhline(0.5, color="0.5", linestyle="--", label="random signs")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set_ylim(0, 0.6 if axes.get_ylim()[1] < 0.6 else 1)
    _by_length(axes, "Frustration", "cycles with a negative product")


def _loop_error(axes: Axes, found: dict[str, Any]) -> None:
    _per_channel(axes, found, "loop_error")
    axes.axhline(0, color="0.5", linewidth=0.8)
    _by_length(axes, "Loop series at the crossing", "(log Z - log Z_Bethe) / N")


def _radii(axes: Axes, found: dict[str, Any]) -> None:
    for index, channel in enumerate(found["channels"]):
        axes.plot(index / len(found["channels"]) / 3, channel["dobrushin_number"], "o")
    harmful = [entry["radius"] for entry in (found["trapping_sets"] or {}).get("harmful", [])]
    axes.plot(np.linspace(1, 1.3, len(harmful)), harmful, "x", color="0.2")
    axes.hlines(0.25, -0.3, 0.6, color="0.5", linestyle="--", label="the paper's bounds")
    axes.hlines(1, 0.7, 1.6, color="0.5", linestyle="--")
    axes.set_xticks([0.15, 1.15], ["Dobrushin number", "frustrated trapping sets"])
    axes.set(title="Non-backtracking radii", ylabel="spectral radius")
    axes.set_ylim(0, 1.25 * axes.get_ylim()[1])


def _free_energy(axes: Axes, found: dict[str, Any]) -> None:
    for index, channel in enumerate(found["channels"]):
        if minimum := channel["minimum"]:
            scales, gains = np.array(minimum["ray"]).T
            m = scales * minimum["magnetisation"]
            axes.plot(np.r_[-m[::-1], m], np.r_[gains[::-1], gains], ".-", color=f"C{index}")
    axes.set(
        title=f"Bethe free energy at {found['beta_factor']:g} x the critical beta",
        xlabel="rms magnetisation, on a ray to the minimum",
        ylabel="(F(m) - F(0)) / N",
    )


def _descents(axes: Axes, found: dict[str, Any]) -> None:
    ends = found["descents"]
    distances = np.maximum(ends["distance_quantiles"], _LEAST_DISTANCE)
    axes.step(distances, np.arange(1, len(distances) + 1) / len(distances), where="post")
    axes.axvline(DESCENT_RESOLUTION, color="0.5", linestyle="--", label="nearer: one minimum")
    axes.set(
        title=f"Ends of {ends['starts']} descents: D2 = {ends['d2']:.2f}",
        xlabel="rms distance r",
        ylabel="share of pairs within r",
        xscale="log",
        yscale="log",
    )
