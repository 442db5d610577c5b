"""`ksse diagnose`: the graph analysis and Bethe quantities of a run or a graph file."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ksse.affinity import Affinity, PaperAffinity
from ksse.analysis import (
    ChannelWeights,
    descents,
    find_trapping_sets,
    frustration,
    loop_error_by_length,
    non_backtracking_radius,
    short_cycles,
    tanner_graph,
)
from ksse.analysis.survey import ABOVE_CROSSING, channel_summary, graph_summary, trapping_summary
from ksse.analysis.weights import varying_channels
from ksse.data.sources.feature_files import FEATURE_SUFFIXES
from ksse.errors import InputError
from ksse.graph import Graph, QCGraph, read_qc
from ksse.runs.model import load_model
from ksse.storage import Format

DIAGNOSIS = Format("ksse-diagnosis", 1)
_TANNER_LENGTHS = (4, 6)
# Multiples of the minimum at which the free energy is shown.
_RAY = (0, 0.12, 0.3, 0.55, 0.8, 0.92, 1, 1.1, 1.2, 1.35)
_DISTANCES_KEPT = 200

log = logging.getLogger(__name__)


def load_subject(path: Path, channels: int, seed: int) -> tuple[Graph, torch.Tensor, Affinity, str]:
    """The graph, its nodes' features, the affinity, and what those features are."""
    if path.is_file() and path.suffix.lower() in set(FEATURE_SUFFIXES) - {".pt"}:
        raise InputError(
            f"{path} holds features, but diagnose takes a run directory, its model.pt or a graph's "
            "text file; make a run of them first, with data=features"
        )
    if not path.is_dir() and path.suffix != ".pt":
        graph = read_qc(path)
        noise = np.random.default_rng(seed).standard_normal((graph.size, channels), np.float32)
        return graph, torch.from_numpy(noise), PaperAffinity(), "seeded Gaussian noise"
    if (path / "sweep.json").exists():
        raise InputError(f"{path} is a sweep; name one of its jobs, such as {path / '0'}")
    model = load_model(path)
    for method in model.methods:
        if (solved := getattr(model.estimator(method), "solution_", None)) is not None:
            return solved.graph, solved.features, solved.affinity, "the run's training rows"
    raise InputError(f"{path} holds no transductive KSSE model, and so no graph")


def diagnose(
    graph: Graph,
    features: torch.Tensor,
    affinity: Affinity,
    *,
    channels: int,
    longest_cycle: int,
    starts: int,
    seed: int,
) -> dict[str, Any]:
    """Plain values. A graph on which no channel crosses still gets its structure described."""
    log.info("Counting the cycles of %r", graph)
    lengths = range(3, longest_cycle + 1)
    found: dict[str, Any] = {
        "graph": graph_summary(graph) | {"non_backtracking_radius": non_backtracking_radius(graph)},
        "cycles": [_count(graph, length, seed) for length in lengths],
        "tanner_cycles": [],
        "trapping_sets": None,
        "channels": [],
        "descents": None,
        "beta_factor": ABOVE_CROSSING,
        "notes": [],
    }
    if isinstance(graph, QCGraph):
        found["tanner_cycles"] = [_count(tanner_graph(graph), n, seed) for n in _TANNER_LENGTHS]
    try:
        chosen = np.sort(varying_channels(features, seed)[:channels])
        weights = ChannelWeights.at_crossing(features, graph, affinity, chosen)
    except InputError as error:
        return found | {"notes": [str(error)]}

    errors = loop_error_by_length(graph, weights, longest_cycle, seed=seed)
    for entry, length in zip(found["cycles"], lengths, strict=True):
        entry["frustrated"] = frustration(graph, weights, length, seed=seed).tolist()
        entry["loop_error"] = errors[length].tolist()
    if isinstance(graph, QCGraph):
        log.info("Searching for trapping sets")
        sets = find_trapping_sets(graph, seed=seed)
        found["trapping_sets"] = trapping_summary(graph, sets, weights, seed)
    for index, channel in enumerate(weights.channels):
        log.info("Examining channel %d", channel)
        found["channels"].append(channel_summary(graph, weights, index, seed, ray=_RAY))
    log.info("Descending from %d random starts", starts)
    ends = descents(graph, weights.on_edges(graph, 0, ABOVE_CROSSING), starts, seed=seed)
    shares = np.linspace(0, 1, min(len(ends.distances), _DISTANCES_KEPT))
    found["descents"] = {
        "channel": weights.channels[0],
        "starts": starts,
        "converged": ends.converged,
        "d2": ends.dimension,
        "distance_quantiles": np.quantile(ends.distances, shares, method="nearest").tolist(),
    }
    return found


def _count(graph: Graph, length: int, seed: int) -> dict[str, Any]:
    cycles = short_cycles(graph, length, samples=1, seed=seed)
    return {"length": length, "count": round(cycles.count), "exact": cycles.exact}
