"""A diagnosis as text for the terminal."""

from typing import Any

import numpy as np

from ksse.runs.tables import aligned

_MINIMUM_COLUMNS = {
    "magnetisation": "rms m",
    "free_energy_gain": "F(m) - F(0) a node",
    "curvature": "g",
    "third_derivative": "L3",
    "star_radius": "star radius",
}
_HARMFUL_SHOWN = 3


def diagnosis_text(found: dict[str, Any]) -> str:
    sections = [_graph(found["graph"]), _cycles(found)]
    if found["trapping_sets"]:
        sections.append(_trapping_sets(found["trapping_sets"]))
    if found["channels"]:
        sections += [_channels(found), _descents(found["descents"])]
    return "\n\n".join([*sections, *(f"Note: {note}" for note in found["notes"])])


def _graph(summary: dict[str, Any]) -> str:
    def shown(value: float | None) -> str:
        return "no cycle" if value is None else format(value, "," if type(value) is int else ".4g")

    names = {name: name.replace("_", " ").replace("tanner", "Tanner") for name in summary}
    return "Graph\n" + aligned([[names[name], shown(value)] for name, value in summary.items()])


def _cycles(found: dict[str, Any]) -> str:
    rows = [["graph", "length", "cycles", "frustrated", "loop error a node"]]
    for name, entries in ("interaction", found["cycles"]), ("Tanner", found["tanner_cycles"]):
        for entry in entries:
            count = f"{entry['count']:,}" if entry["exact"] else f"about {entry['count']:.3g}"
            rows.append([name, str(entry["length"]), count])
            if entry["count"] and "frustrated" in entry:
                rows[-1] += [
                    f"{np.mean(entry['frustrated']):.1%}",
                    f"{np.mean(entry['loop_error']):.2g}",
                ]
    return "Short cycles, with means over the channels\n" + aligned(rows)


def _trapping_sets(summary: dict[str, Any]) -> str:
    if not summary["found"]:
        return "Trapping sets: none of up to 4 columns holds a cycle"
    fewest = {kind["a"]: kind["b"] for kind in reversed(summary["found"])}
    lines = [
        "Trapping sets with the fewest odd rows found: "
        + ", ".join(f"TS({a}, {b})" for a, b in sorted(fewest.items())),
        f"{summary['frustrated']:,} of {summary['tested']:,} tests were frustrated; the largest "
        f"non-backtracking radius was {summary['largest_radius']:.3g}, against a bound of 1",
    ]
    lines += [
        f"Harmful: columns {entry['columns']}, channel {entry['channel']}, "
        f"radius {entry['radius']:.3g}"
        for entry in summary["harmful"][:_HARMFUL_SHOWN]
    ]
    return "\n".join(lines)


def _channels(found: dict[str, Any]) -> str:
    rows = [["channel", "beta", "Dobrushin", "BP sweeps", *_MINIMUM_COLUMNS.values()]]
    for entry in found["channels"]:
        row = [entry["channel"], f"{entry['beta']:.4g}", f"{entry['dobrushin_number']:.3g}"]
        minimum = entry["minimum"]
        figures = (
            [f"{minimum[name]:.3g}" for name in _MINIMUM_COLUMNS] if minimum else ["unsettled"]
        )
        rows.append([str(cell) for cell in (*row, entry["bp_sweeps"], *figures)])
    return (
        f"Channels of {found['features']}: the crossing, and the Bethe minimum at "
        f"{found['beta_factor']:g} times its beta\n{aligned(rows)}\n"
        "L3 is sampled, so the star radius is an estimate and not a certificate."
    )


def _descents(ends: dict[str, Any]) -> str:
    shape = "basins" if ends["d2"] < 1 else "rough" if ends["d2"] > 3 else "between the two"
    return (
        f"D2 = {ends['d2']:.2f} ({shape}) over {ends['starts']} descents on channel "
        f"{ends['channel']}, of which {ends['converged']:.0%} settled; under 1 is basins, "
        "over 3 is rough"
    )
