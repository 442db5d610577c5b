"""The weighted non-backtracking operator B_t, its spectral radius and the Dobrushin number."""

from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph, linalg

from ksse.analysis.weights import checked_values
from ksse.errors import ConvergenceError
from ksse.graph import Graph

_MOST_DENSE_EDGES = 150
_TOLERANCE = 1e-7


def non_backtracking_operator(graph: Graph, weights: Any = None) -> linalg.LinearOperator:
    """B_t without its matrix: (B x)[i -> j] sums t[j, k] x[j -> k] over the neighbours k != i.

    Entry e is edge e of `graph.edges()` from its smaller node, and entry E + e is the way back.
    """
    return _operator(graph.edges().numpy(), _weights(graph, weights))


def non_backtracking_radius(graph: Graph, weights: Any = None) -> float:
    """Unweighted, it is 0 for a forest, 1 where no component has two cycles, and above 1 else."""
    values = _weights(graph, weights)
    edges, values = graph.edges().numpy()[values != 0], values[values != 0]
    # Trees add only zero eigenvalues, but defective ones, on which Arnoldi's method stalls.
    in_core = _core(edges, graph.size)
    edges, values = edges[in_core], values[in_core]
    links = sparse.csr_array((np.ones(len(edges)), tuple(edges.T)), shape=(graph.size,) * 2)
    parts = csgraph.connected_components(links, directed=False)[1][edges[:, 0]]
    order = np.argsort(parts, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(parts[order])) + 1) if len(order) else []
    return max((_core_radius(edges[group], values[group]) for group in groups), default=0.0)


def dobrushin_number(graph: Graph, weights: Any) -> float:
    """xi, the radius of B_|t|. It is at least 1 wherever the Bethe-Hessian is singular."""
    return non_backtracking_radius(graph, np.abs(_weights(graph, weights)))


def dense_radius(edges: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The radii of one small graph under a batch of weights (..., E)."""
    tails, heads = np.concatenate([edges, edges[:, ::-1]]).T
    steps = (heads[:, None] == tails) & (tails[:, None] != heads)
    matrices = steps * np.tile(weights.astype(np.float64), 2)[..., None, :]
    return np.abs(np.linalg.eigvals(matrices)).max(axis=-1, initial=0)


def _weights(graph: Graph, weights: Any) -> np.ndarray:
    if weights is None:
        return np.ones(graph.edge_count)
    return checked_values(weights, graph.edge_count, "weights")


def _operator(edges: np.ndarray, weights: np.ndarray) -> linalg.LinearOperator:
    ends, size = np.ascontiguousarray(edges.T), edges.max() + 1

    def multiply(vector: np.ndarray) -> np.ndarray:
        if np.iscomplexobj(vector):
            return multiply(vector.real) + 1j * multiply(vector.imag)
        flow = weights * vector.reshape(2, -1)
        leaving = np.bincount(ends.ravel(), flow.ravel(), size)
        return (leaving.take(ends[::-1]) - flow[::-1]).ravel()

    return linalg.LinearOperator((ends.size, ends.size), multiply, dtype=np.float64)


def _core(edges: np.ndarray, size: int) -> np.ndarray:
    """A mask of the edges left once leaves have been plucked until there are none."""
    degrees, kept = np.bincount(edges.ravel(), minlength=size), np.ones(len(edges), dtype=bool)
    leaves = np.flatnonzero(degrees == 1)
    # The XOR of a node's remaining edges is, at a leaf, its only edge.
    remaining = np.zeros(size, dtype=np.int64)
    if len(leaves):
        np.bitwise_xor.at(remaining, edges.ravel(), np.arange(len(edges)).repeat(2))
    while len(leaves):
        plucked = np.unique(remaining[leaves])
        kept[plucked], ends = False, edges[plucked].ravel()
        np.subtract.at(degrees, ends, 1)
        np.bitwise_xor.at(remaining, ends, plucked.repeat(2))
        leaves = ends[degrees[ends] == 1]
    return kept


def _core_radius(edges: np.ndarray, weights: np.ndarray) -> float:
    """For a connected graph without leaves."""
    if len(edges) == np.count_nonzero(np.bincount(edges.ravel())):
        return float(np.exp(np.log(np.abs(weights)).mean()))  # a single cycle
    if len(edges) <= _MOST_DENSE_EDGES:
        return float(dense_radius(edges, weights))
    # With mixed signs many eigenvalues may lie near the rim, and asking for one finds any of them.
    signed = weights.min() < 0
    settings = {"k": 12, "ncv": 60, "which": "LM"} if signed else {"k": 1, "ncv": 10, "which": "LR"}
    start = np.random.default_rng(0).uniform(0.9, 1.1, 2 * len(edges))
    try:
        values = linalg.eigs(
            _operator(edges, weights),
            v0=start,
            tol=_TOLERANCE,
            maxiter=5000,
            return_eigenvectors=False,
            **settings,
        )
    except linalg.ArpackNoConvergence:
        raise ConvergenceError(
            "the non-backtracking radius did not converge: many eigenvalues are almost as large"
        ) from None
    return float(np.abs(values).max())
