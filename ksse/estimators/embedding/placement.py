"""How large the graph is, and which training row sits on which node."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ksse.affinity import Affinity
from ksse.arrays import whole_number
from ksse.errors import InputError
from ksse.estimators.sampling import stratified_subset
from ksse.graph import Graph, qc_graph
from ksse.graph.general import check_graph_limits

GraphFamily = Callable[..., Graph]  # called with size, column_weight and seed, by name
GraphTransform = Callable[[Graph, torch.Tensor, Affinity], tuple[Graph, dict[str, Any]]]

_COLUMN_WEIGHT = 48
_FROZEN_PER_THAWED = 4
# Fewer rows than this are repeated: a smaller graph has no room for the degree that accuracy
# needs, and would take a solve for every handful of queries.
_LEAST_FROZEN = 400
_MOST_FROZEN = 36_000  # with the thawed nodes, the paper's 45,000
MAX_NODE_VALUES = 2**31  # nodes x channels; a solve holds five float32 copies, 43 GB


@dataclass(frozen=True)
class Shape:
    frozen: int
    thawed: int

    @property
    def size(self) -> int:
        return self.frozen + self.thawed


@dataclass(frozen=True)
class Placement:
    rows: np.ndarray  # for each node, its training row's place in hash order
    thawed: np.ndarray  # the nodes that queries take over, in the order they are filled

    @property
    def frozen_rows(self) -> np.ndarray:
        return np.unique(np.delete(self.rows, self.thawed))


def plan_shape(samples: int, classes: int, size: int | None, thawed_per_class: int | None) -> Shape:
    """Settle whatever was left as None. "Per class" sets a block's size, never its content."""
    thawed = None if thawed_per_class is None else classes * int(thawed_per_class)
    if size is None:
        frozen = min(max(samples, _LEAST_FROZEN), max(_MOST_FROZEN, classes))
        return Shape(frozen, thawed or frozen // _FROZEN_PER_THAWED)
    size = whole_number(size, "graph_size", minimum=3)
    thawed = thawed or max(1, size // (1 + _FROZEN_PER_THAWED))
    if size - thawed < classes:
        raise InputError(
            f"a graph of {size} nodes cannot hold {thawed} thawed nodes and a frozen one for each "
            f"of {classes} classes; use a larger graph or fewer thawed per class"
        )
    return Shape(size - thawed, thawed)


def check_shape(shape: Shape, channels: int) -> None:
    check_graph_limits(shape.size, 0)
    if shape.size * channels > MAX_NODE_VALUES:
        raise InputError(
            f"a graph of {shape.size:,} nodes and {channels:,} channels is past the limit of "
            f"{MAX_NODE_VALUES:,} values; use a smaller graph_size"
        )


def build_graph(
    given: Graph | GraphFamily | None, size: int, column_weight: int | None, seed: int
) -> Graph:
    if isinstance(given, Graph):
        if column_weight is not None and column_weight != getattr(given, "column_weight", None):
            raise InputError("the given graph has its own column weight; leave column_weight unset")
        graph = given
    elif given is None or callable(given):
        if column_weight is None:
            column_weight = min(_COLUMN_WEIGHT, (size - 1) // 2)
        graph = (given or qc_graph)(size=size, column_weight=int(column_weight), seed=seed)
    else:
        raise InputError(f"graph must be a ksse.Graph or a function that makes one, not {given!r}")
    return checked_graph(graph, size)


def checked_graph(graph: Graph, size: int) -> Graph:
    if not isinstance(graph, Graph):
        raise InputError(f"expected a ksse.Graph, but got a {type(graph).__name__}")
    if graph.size != size:
        raise InputError(f"the graph has {graph.size} nodes, but graph_size is {size}")
    if graph.components > 1:
        raise InputError(
            f"the graph is disconnected ({graph.components} components), so its lowest "
            "eigenvector would vanish on all but one of them; use a connected graph"
        )
    return graph


def place_rows(labels: np.ndarray, shape: Shape, seed: int) -> Placement:
    """Freeze a stratified subset of rows that are in hash order; other rows stand in for queries.

    Where rows run out they are repeated. Nodes are dealt by a seeded shuffle, so that no part of
    a structured graph is all thawed.
    """
    is_frozen = stratified_subset(labels, shape.frozen)
    frozen = np.resize(np.flatnonzero(is_frozen), shape.frozen)
    spare = np.resize(np.argsort(is_frozen, kind="stable"), shape.thawed)
    nodes = np.random.default_rng(seed).permutation(shape.size)
    rows = np.empty(shape.size, dtype=np.int64)
    rows[nodes] = np.concatenate([frozen, spare])
    return Placement(rows, nodes[shape.frozen :])
