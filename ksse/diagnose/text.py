"""A diagnosis as text for the terminal."""

from typing import Any

import numpy as np

from ksse.runs.tables import aligned

_MINIMUM_COLUMNS = {
    "magnetisation": "magnetisation",
    "free_energy_gain": "free energy",
    "curvature": "least curvature",
    "third_derivative": "third derivative",
    "star_radius": "star radius",
}
_MINIMUM_LEGEND = (
    "Magnetisation is the spins' root mean square, and free energy is per node, relative to no "
    "magnetisation.\nThe star radius, least curvature / (2 x third derivative), is how far the "
    "basin surely reaches.\nThe third derivative is sampled, so the radius is an estimate and not "
    "a certificate."
)
_SETS_SHOWN = 3
_WEAK_EXPANSION = 0.05


def diagnosis_text(found: dict[str, Any]) -> str:
    sections = [_graph(found["graph"]), _cycles(found)]
    if found["trapping_sets"]:
        sections.append(_trapping_sets(found["trapping_sets"]))
    if found["channels"]:
        sections += [_channels(found), _descents(found["descents"])]
    notes = (f"Note: {note}" for note in found["notes"])
    return "\n\n".join([*sections, *notes, _conclusion(found)])


def _conclusion(found: dict[str, Any]) -> str:
    graph, sets, ends = found["graph"], found["trapping_sets"], found["descents"]
    faults, merits = [], []
    if graph["components"] > 1:
        faults.append("it is disconnected, so the estimators refuse it")
    elif graph["expansion"] < _WEAK_EXPANSION:
        faults.append("it is a poor expander, so its eigenvectors are likely to localise")
    else:
        merits.append("it is connected and expands well")
    if sets and sets["found"] and sets["largest_radius"] >= 1:
        faults.append("a trapping set exceeds the paper's bound")
    elif sets:
        merits.append("no trapping set that was found reaches the paper's bound")
    if ends is None:
        faults.append("no sampled channel has a clear crossing on it")
    elif ends["d2"] > 3:
        faults.append("the free energy is rough")
    elif ends["d2"] < 1:
        merits.append("descent ends in clear basins")
    if faults:
        return f"Conclusion: prefer another graph, because {'; '.join(faults)}."
    return f"Conclusion: nothing here speaks against this graph: {'; '.join(merits)}."


def _graph(summary: dict[str, Any]) -> str:
    def shown(value: float | None) -> str:
        return "no cycle" if value is None else format(value, "," if type(value) is int else ".4g")

    names = {name: name.replace("_", " ").replace("tanner", "Tanner") for name in summary}
    return "Graph\n" + aligned([[names[name], shown(value)] for name, value in summary.items()])


def _cycles(found: dict[str, Any]) -> str:
    rows = [["graph", "length", "cycles", "frustrated", "loop error per node"]]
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
        f"{'Harmful' if entry['radius'] >= 1 else 'Frustrated, but under the bound'}: "
        f"columns {entry['columns']}, channel {entry['channel']}, "
        f"radius {entry['radius']:.3g}"
        for entry in summary["harmful"][:_SETS_SHOWN]
    ]
    return "\n".join(lines)


def _channels(found: dict[str, Any]) -> str:
    rows = [["channel", "beta", "Dobrushin", "BP sweeps", *_MINIMUM_COLUMNS.values()]]
    for entry in found["channels"]:
        row = [entry["channel"], f"{entry['beta']:.4g}", f"{entry['dobrushin_number']:.3g}"]
        minimum = entry["minimum"]
        figures = (
            [f"{minimum[name]:.3g}" for name in _MINIMUM_COLUMNS] if minimum else ["not converged"]
        )
        rows.append([str(cell) for cell in (*row, entry["bp_sweeps"], *figures)])
    return (
        f"Channels of {found['features']}: the crossing, and the Bethe minimum at "
        f"{found['beta_factor']:g} times its beta\n{aligned(rows)}\n"
        f"{_MINIMUM_LEGEND}"
    )


def _descents(ends: dict[str, Any]) -> str:
    shape = "basins" if ends["d2"] < 1 else "rough" if ends["d2"] > 3 else "between the two"
    return (
        f"D2 = {ends['d2']:.2f} ({shape}) over {ends['starts']} descents on channel "
        f"{ends['channel']}, of which {ends['converged']:.0%} converged; under 1 is basins, "
        "over 3 is rough"
    )
