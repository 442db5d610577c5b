"""Small seeded problems, shared by the tests and the GPU check."""

import numpy as np

from ksse import Graph, QCGraph, qc_graph


def mixed_channels(size, seed=0):
    """Smooth, skewed, mostly zero, tied and two-valued columns."""
    rng = np.random.default_rng(seed)
    normal = rng.standard_normal((5, size))
    columns = [
        normal[0],
        0.2 * np.exp(normal[1]),
        np.maximum(normal[2] - 1, 0),
        np.round(2 * normal[3]),
        normal[4] > 0.5,
    ]
    return np.stack(columns, axis=1).astype(np.float32)


def irregular_graph(size=157, seed=0):
    """Random edges, a hub, and a last node with no edge at all."""
    pairs = np.random.default_rng(seed).integers(size - 1, size=(8 * size, 2))
    pairs[:60, 0] = 3
    return Graph.from_edges(pairs, size)


def awkward_circulant():
    """Uneven blocks, a loop, a shift of p / 2, and entries that mirror each other."""
    entries = [(0, 0, 0), (0, 0, 19), (0, 0, 5), (0, 0, 33), (0, 1, 0), (1, 0, 0), (0, 1, 37)]
    entries += [(1, 1, 1), (1, 1, 8), (1, 2, 4), (1, 2, 21), (2, 0, 11), (2, 0, 30), (2, 2, 14)]
    return QCGraph(38, 3, entries)


# No size is a multiple of a vector, a warp or a tile.
GRAPHS = {
    "weight-48": lambda: qc_graph(211, 48),
    "weight-8": lambda: qc_graph(301, 8),
    "weight-3": lambda: qc_graph(131, 3),
    "blocks": lambda: qc_graph(2 * 135, 10, blocks=2),
    "awkward": awkward_circulant,
    "tiny": lambda: qc_graph(13, 4),
    "irregular": irregular_graph,
}
