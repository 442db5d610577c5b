"""A simple undirected graph."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy import sparse
from scipy.sparse import csgraph, linalg

from ksse.arrays import as_tensor, whole_number
from ksse.errors import InputError

MAX_NODES = 20_000_000
MAX_EDGES = 500_000_000


def check_graph_limits(size: int, edge_count: int) -> None:
    if size > MAX_NODES or edge_count > MAX_EDGES:
        raise InputError(
            f"a graph of {size:,} nodes and {edge_count:,} edges is past the limit of "
            f"{MAX_NODES:,} nodes and {MAX_EDGES:,} edges"
        )


def checked_pairs(edges: Any, size: int) -> np.ndarray:
    """Users' edges as an (E, 2) int64 array with the smaller node first, in the order given."""
    pairs = as_tensor(edges, "edges").cpu()
    if pairs.ndim != 2 or pairs.shape[1] != 2 or not len(pairs) or pairs.is_floating_point():
        raise InputError(
            "edges must be integers of shape (E, 2), with at least one edge; "
            f"got {pairs.dtype} of shape {tuple(pairs.shape)}"
        )
    check_graph_limits(whole_number(size, "size", minimum=2), len(pairs))
    ordered = np.sort(pairs.numpy().astype(np.int64), axis=1)
    if ordered.min() < 0 or ordered.max() >= size:
        raise InputError(
            f"edges name nodes from {ordered.min()} to {ordered.max()}, "
            f"but a graph of size {size} has nodes 0 to {size - 1}"
        )
    return ordered


def sorted_edges(pairs: np.ndarray, size: int) -> np.ndarray:
    """Each pair once, smaller node first, in order and without loops."""
    low, high = np.minimum(*pairs.T), np.maximum(*pairs.T)
    keys = np.sort((low * size + high)[low != high])
    return np.stack(np.divmod(keys[np.diff(keys, prepend=-1) > 0], size), axis=1)


class Graph:
    """The graph that the spins live on. Build one with `from_edges`, `qc_graph` or `read_qc`."""

    def __init__(self, size: int, edges: np.ndarray) -> None:
        self.size = size
        self._edges = edges

    @staticmethod
    def from_edges(edges: Any, size: int) -> "Graph":
        """A graph from (E, 2) node pairs. Direction, repeats and self-loops are ignored."""
        simple = sorted_edges(checked_pairs(edges, size), size)
        if not len(simple):
            raise InputError("the graph has no edge between two different nodes")
        return Graph(int(size), simple)

    def edges(self) -> torch.Tensor:
        """An (E, 2) int64 tensor with i < j, each edge once, sorted."""
        return torch.from_numpy(self._edges.copy())

    def degrees(self) -> np.ndarray:
        return np.bincount(self._edges.ravel(), minlength=self.size)

    @property
    def edge_count(self) -> int:
        return int(self.degrees().sum()) // 2

    @property
    def branching(self) -> float:
        """How many further edges meet the end of an average edge."""
        degrees = self.degrees().astype(np.float64)
        return float(np.square(degrees).sum() / degrees.sum() - 1)

    def adjacency(self, weights: np.ndarray | None = None) -> sparse.csr_array:
        """The symmetric matrix of `weights` (ones by default), given in the order of `edges()`."""
        values = np.ones(len(self._edges)) if weights is None else np.asarray(weights)
        low, high = self._edges.T.astype(np.int32)
        # Listing the lower triangle first leaves every row's columns sorted.
        positions = np.concatenate([high, low]), np.concatenate([low, high])
        return sparse.csr_array((np.tile(values, 2), positions), shape=(self.size, self.size))

    @cached_property
    def components(self) -> int:
        return int(csgraph.connected_components(self.adjacency(), directed=False)[0])

    @cached_property
    def expansion(self) -> float:
        """1 less the normalised adjacency's largest non-trivial eigenvalue, in size.

        It is 0 for a disconnected or bipartite graph. For a general graph it is good to about 0.01.
        """
        if self.components > 1 or self.size < 3:
            return 0.0
        root = np.sqrt(self.degrees())
        trivial, adjacency = root / np.linalg.norm(root), self.adjacency()
        rest = linalg.LinearOperator(
            adjacency.shape,
            lambda v: adjacency @ (v / root) / root - trivial * (trivial @ v),
            dtype=np.float64,
        )
        start = np.random.default_rng(0).standard_normal(self.size)
        largest = linalg.eigsh(rest, k=1, v0=start, tol=1e-2, return_eigenvectors=False)
        return max(0.0, 1 - abs(float(largest[0])))

    def state(self) -> dict[str, Any]:
        """Tensors and plain types from which `restore_graph` rebuilds the graph."""
        return {"size": self.size, "edges": self.edges().int()}

    def __repr__(self) -> str:
        return f"Graph(size={self.size}, edges={self.edge_count})"
