"""What the Bethe approximation leaves out at zero field: the exchange-correlation error.

log Z - log Z_Bethe is the logarithm of the sum, over even subgraphs, of their weights' product.
"""

from typing import Any

import numpy as np
from scipy.sparse import csgraph

from ksse.analysis.bethe import bethe_free_energy
from ksse.analysis.cycles import short_cycles
from ksse.analysis.weights import ising_weights, pair_weights
from ksse.arrays import whole_number
from ksse.errors import InputError
from ksse.graph import Graph

_MOST_INDEPENDENT_CYCLES = 18
_MOST_EDGES = 200


def loop_error(graph: Graph, weights: Any) -> float:
    """(log Z - log Z_Bethe) / N, exactly, on a tiny graph."""
    values = ising_weights(graph, weights)
    cycles = graph.edge_count - graph.size + graph.components
    if cycles > _MOST_INDEPENDENT_CYCLES or graph.edge_count > _MOST_EDGES:
        raise InputError(
            f"the exact loop series takes up to {_MOST_INDEPENDENT_CYCLES} independent cycles and "
            f"{_MOST_EDGES} edges, not {cycles} and {graph.edge_count}; use loop_error_by_length"
        )
    subgraphs = np.zeros((1, graph.edge_count), dtype=bool)
    for cycle in _cycle_basis(graph):
        subgraphs = np.concatenate([subgraphs, subgraphs ^ cycle])
    products = np.broadcast_to(values, subgraphs.shape).prod(axis=1, where=subgraphs)
    return float(np.log(products.sum())) / graph.size


def log_partition(graph: Graph, weights: Any) -> float:
    """log Z at zero field, exactly, on a tiny graph. Channels (E, C) are separable, and add."""
    channels = np.atleast_2d(np.asarray(weights).T)
    return sum(graph.size * loop_error(graph, t) - bethe_free_energy(graph, t) for t in channels)


def loop_error_by_length(
    graph: Graph, weights: Any, longest: int = 5, **options: Any
) -> dict[int, np.ndarray]:
    """For each length from 3 and each channel, the sum over cycles of log(1 + product) / N.

    Together they estimate `loop_error`: longer cycles, and what cycles that share an edge do
    together, are left out. `options` are those of `short_cycles`.
    """
    look_up, terms = pair_weights(graph, weights), {}
    for length in range(3, whole_number(longest, "longest", minimum=3) + 1):
        cycles = short_cycles(graph, length, **options)
        terms[length] = cycles.total(np.log1p(cycles.products(graph, look_up))) / graph.size
    return terms


def _cycle_basis(graph: Graph) -> list[np.ndarray]:
    """Edge masks: each edge outside a spanning forest, with the forest's path between its ends."""
    nodes, edges = np.unique(graph.edges().numpy(), return_inverse=True)
    index = Graph(len(nodes), edges).adjacency(np.arange(1, len(edges) + 1)).toarray()
    one_edge = np.eye(len(edges), dtype=bool)
    to_root, reached = np.zeros((len(nodes), len(edges)), dtype=bool), np.zeros(len(nodes), bool)
    while not reached.all():
        order, parents = csgraph.breadth_first_order(index, reached.argmin())
        reached[order] = True
        for node in order[1:]:
            to_root[node] = to_root[parents[node]] ^ one_edge[index[node, parents[node]] - 1]
    closed = one_edge ^ to_root[edges[:, 0]] ^ to_root[edges[:, 1]]
    return list(closed[closed.any(axis=1)])
