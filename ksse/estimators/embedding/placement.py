"""How large the graph is, and which training row sits on which node."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ksse.affinity import Affinity
from ksse.arrays import whole_number
from ksse.errors import InputError
from ksse.estimators.dense import nodes_fit_gpu
from ksse.estimators.sampling import stratified_subset
from ksse.graph import Graph, QCGraph, qc_graph
from ksse.graph.general import check_graph_limits
from ksse.memory import require_memory

GraphFamily = Callable[..., Graph]  # called with size, column_weight and seed, by name
GraphTransform = Callable[[Graph, torch.Tensor, Affinity], tuple[Graph, dict[str, Any]]]

_COLUMN_WEIGHT = 48
# An eigenvector's noise falls with the degree, and at 48 it can cost 2 points of accuracy. So the
# default protocol doubles it wherever that takes no more edges than the paper's largest graph has.
_LARGEST_DOUBLED = 22_500
_FROZEN_PER_THAWED = 4
# Fewer rows than this are repeated: a smaller graph has no room for the degree that accuracy
# needs, and would take a solve for every handful of queries.
_LEAST_FROZEN = 400
_MOST_FROZEN = 36_000  # with the thawed nodes, the paper's 45,000
MAX_NODE_VALUES = 2**31  # nodes x channels
# Float32 copies of them: features, eigenvectors and embedding, and the same again for a block.
_COPIES = {"inductive": 3, "transductive": 6}
_LEAST_EDGES_TO_JUDGE, _EDGES_TO_JUDGE = 40, 2_000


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

    @property
    def repeats(self) -> np.ndarray:
        """Where rows are too few for the frozen nodes: all but the first frozen node of each."""
        frozen = np.delete(np.arange(len(self.rows)), self.thawed)
        first = np.unique(self.rows[frozen], return_index=True)[1]
        if len(first) == len(frozen):
            return frozen[:0]
        return np.delete(np.arange(len(self.rows)), frozen[first])


def plan_shape(samples: int, classes: int, size: int | None, thawed_per_class: int | None) -> Shape:
    """Fill in whatever was left as None. "Per class" sets a block's size, never its content."""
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


def check_shape(shape: Shape, channels: int, mode: str, device: torch.device) -> None:
    check_graph_limits(shape.size, 0)
    graph = f"a graph of {shape.size:,} nodes and {channels:,} channels"
    if shape.size * channels > MAX_NODE_VALUES:
        raise InputError(
            f"{graph} is past the limit of {MAX_NODE_VALUES:,} values; use a smaller graph_size"
        )
    size = 4 * shape.size * channels * _COPIES[mode]
    if not nodes_fit_gpu((shape.size, channels), device):
        require_memory(size, f"{graph} (see graph_size)")


def check_ignores_data(graph: Graph, features: torch.Tensor) -> None:
    """Refuse a graph whose node i stands for row i: dealing rows onto nodes would scramble it."""
    if isinstance(graph, QCGraph):
        return
    edges = graph.edges().numpy()
    edges = edges[(edges < len(features)).all(1)]
    if len(edges) < _LEAST_EDGES_TO_JUDGE:
        return
    rng = np.random.default_rng(0)
    first, second = edges[rng.permutation(len(edges))[:_EDGES_TO_JUDGE]].T
    rows = features[first].double()
    joined, apart = (
        (rows - features[others]).norm(dim=1) for others in (second, rng.permutation(second))
    )
    # A sign test, at six standard deviations.
    if float((apart - joined).sign().sum()) > 6 * len(rows) ** 0.5:
        raise InputError(
            "the graph joins similar rows of X, but the embedding deals rows onto nodes at random; "
            "to solve on a graph built from the data, call ksse.solve_channels(X, graph)"
        )


def build_graph(
    given: Graph | GraphFamily | None,
    size: int,
    column_weight: int | None,
    seed: int,
    protocol: str,
) -> Graph:
    if isinstance(given, Graph):
        if column_weight is not None and column_weight != getattr(given, "column_weight", None):
            raise InputError("the given graph has its own column weight; leave column_weight unset")
        graph = given
    elif given is None or callable(given):
        if column_weight is None:
            doubled = protocol == "default" and size <= _LARGEST_DOUBLED
            column_weight = min(_COLUMN_WEIGHT * (2 if doubled else 1), (size - 1) // 2)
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
