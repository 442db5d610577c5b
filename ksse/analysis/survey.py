"""A graph's and its channels' analysis gathered as plain values, for files and reports."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ksse.analysis.beliefs import belief_propagation
from ksse.analysis.bethe import bethe_free_energy
from ksse.analysis.cycles import girth, shifted, tanner_graph
from ksse.analysis.landscape import star_domain
from ksse.analysis.non_backtracking import dobrushin_number
from ksse.analysis.trapping_sets import TrappingSet, cyclic_part, spectral_test
from ksse.analysis.weights import ChannelWeights
from ksse.graph import Graph, QCGraph

ABOVE_CROSSING = 1.1  # the Bethe free energy has a minimum away from zero only above the crossing
_OFFSETS = 8
_HARMFUL_LISTED = 10
_TEST_BUDGET = 3e8  # for each size of set, the sum of the cubed sides of its matrices


def graph_summary(graph: Graph) -> dict[str, Any]:
    summary: dict[str, Any] = {
        "size": graph.size,
        "edges": graph.edge_count,
        "components": graph.components,
        "expansion": graph.expansion,
        "interaction_girth": girth(graph),
    }
    if isinstance(graph, QCGraph):
        summary |= {
            "blocks": graph.blocks,
            "column_weight": graph.column_weight,
            "tanner_girth": girth(tanner_graph(graph)),
            "tanner_four_cycles": graph.tanner_four_cycles(),
        }
    return summary


def trapping_summary(
    graph: QCGraph, sets: list[TrappingSet], weights: ChannelWeights, seed: int
) -> dict[str, Any]:
    """Test each orbit at a few places. The harmful sets are the frustrated ones that rank highest.

    In a small dense graph the subgraphs are large, and only the first sets of each size are tested.
    """
    rng, side = np.random.default_rng(seed), graph.circulant_size
    spent: dict[int, float] = {}
    tested = []
    for columns, odd_rows in sets:
        if spent.setdefault(len(columns), 0) > _TEST_BUDGET:
            continue
        cost = (2 * len(cyclic_part(graph, columns))) ** 3 * len(weights.channels)
        places = int(np.clip(_TEST_BUDGET / _OFFSETS / cost, 1, min(_OFFSETS, side)))
        spent[len(columns)] += cost * places
        offsets = rng.choice(side, places, replace=False)
        radius, frustrated = spectral_test(graph, columns, weights, offsets)
        tested += [
            {
                "columns": shifted(np.array(columns), offsets[place], side).tolist(),
                "odd_rows": odd_rows,
                "channel": weights.channels[channel],
                "radius": float(radius[place, channel]),
                "frustrated": bool(frustrated[place, channel]),
            }
            for place, channel in np.ndindex(radius.shape)
        ]
    tested.sort(key=lambda entry: -entry["radius"])
    frustrated_sets = [entry for entry in tested if entry["frustrated"]]
    kinds, orbits = np.unique(
        [(len(s.columns), s.odd_rows) for s in sets], axis=0, return_counts=True
    )
    return {
        "found": [
            {"a": a, "b": b, "orbits": count}
            for (a, b), count in zip(kinds.tolist(), orbits.tolist(), strict=True)
        ],
        "tested": len(tested),
        "frustrated": len(frustrated_sets),
        "largest_radius": tested[0]["radius"] if tested else 0.0,
        "harmful": frustrated_sets[:_HARMFUL_LISTED],
    }


def channel_summary(
    graph: Graph, weights: ChannelWeights, index: int, seed: int, ray: Iterable[float] = ()
) -> dict[str, Any]:
    """The Dobrushin number at the crossing, and the Bethe minimum m just above it.

    The free energy is also given at each multiple of m in `ray` that is still a magnetisation.
    """
    summary: dict[str, Any] = {
        "channel": weights.channels[index],
        "beta": float(weights.beta[index]),
        "dobrushin_number": dobrushin_number(graph, weights.on_edges(graph, index)),
    }
    colder = weights.on_edges(graph, index, ABOVE_CROSSING)
    start = np.random.default_rng(seed).uniform(-1, 1, graph.size)
    beliefs = belief_propagation(graph, colder, start=start, tol=1e-9)
    m = beliefs.magnetisation
    summary["bp_sweeps"] = int(beliefs.sweeps)
    if not beliefs.converged or np.abs(m).max() >= 1:
        return summary | {"minimum": None}
    domain = star_domain(graph, colder, m, seed=seed)
    at_zero = bethe_free_energy(graph, colder)

    def gain(scale: float) -> float:
        return (bethe_free_energy(graph, colder, scale * m) - at_zero) / graph.size

    minimum = {
        "magnetisation": float(np.sqrt(np.mean(m * m))),
        "free_energy_gain": gain(1),
        "curvature": domain.curvature,
        "third_derivative": domain.third_derivative,
        "star_radius": domain.radius,
        "ray": [[float(scale), gain(scale)] for scale in ray if scale * np.abs(m).max() < 1],
    }
    return summary | {"minimum": minimum}
