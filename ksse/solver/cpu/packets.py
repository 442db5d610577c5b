"""The CPU's layout of a graph: edges in packets of 16 whose near ends are consecutive nodes.

In a circulant the far ends are consecutive too, so a packet is two slices and serves both
directions of its edges. In a general graph the far ends are listed, and each direction has its own
packet (sliced CSR).
"""

from typing import NamedTuple

import numpy as np

from ksse.graph import Graph, QCGraph
from ksse.solver.cpu.simd import LANES

# Node arrays carry this many zeros on either side, so that no packet reads past an end.
MARGIN = LANES


class Packets(NamedTuple):
    bounds: np.ndarray  # (groups + 1,) the packets of nodes [16 g, 16 g + 16)
    far: np.ndarray  # (P,) the first far end, or (P, 16) every one; both count the margin
    mask: np.ndarray  # (P,) a bit for each lane that holds an edge


def circulant_packets(graph: QCGraph) -> Packets:
    side = graph.circulant_size
    row, column, shift = graph.diagonals.T
    # Keep one direction. A block's shift of p / 2 is its own mirror image: keep half of it.
    once = (row < column) | ((row == column) & (2 * shift <= side))
    row, column, shift = row[once], column[once], shift[once]
    length = np.where((row == column) & (2 * shift == side), shift, side)
    # A diagonal is two straight runs: before and after its far end wraps around.
    wrap = np.minimum(side - shift, length)
    first = np.tile(row * side, 2) + np.concatenate([0 * wrap, wrap])
    last = np.tile(row * side, 2) + np.concatenate([wrap, length])
    reach = np.tile((column - row) * side + shift, 2) - np.repeat([0, side], len(row))

    counts = np.where(last > first, (last - 1) // LANES - first // LANES + 1, 0)
    run = np.repeat(np.arange(len(counts)), counts)
    group = np.arange(len(run)) - (np.cumsum(counts) - counts - first // LANES)[run]
    order = np.argsort(group, kind="stable")
    run, group = run[order], group[order]
    low, high = (np.clip(end[run] - LANES * group, 0, LANES) for end in (first, last))
    return Packets(
        np.searchsorted(group, np.arange(-(-graph.size // LANES) + 1)),
        (LANES * group + reach[run] + MARGIN).astype(np.int32),
        ((1 << high) - (1 << low)).astype(np.uint16),
    )


def general_packets(graph: Graph) -> tuple[Packets, np.ndarray]:
    """The packets, and the index in `graph.edges()` of each lane's edge."""
    numbered = graph.adjacency(np.arange(1, graph.edge_count + 1, dtype=np.int32))
    degrees = np.diff(numbered.indptr)
    depth = np.maximum.reduceat(degrees, np.arange(0, graph.size, LANES))
    bounds = np.concatenate([[0], np.cumsum(depth, dtype=np.int64)])
    nodes = np.arange(graph.size)
    first_slot = LANES * (bounds[nodes // LANES] - numbered.indptr[:-1]) + nodes % LANES
    slots = first_slot.repeat(degrees) + LANES * np.arange(numbered.nnz)
    far, edge = np.zeros((2, bounds[-1], LANES), dtype=np.int32)
    far.reshape(-1)[slots], edge.reshape(-1)[slots] = numbered.indices + MARGIN, numbered.data - 1
    mask = np.packbits(far > 0, axis=1, bitorder="little").view(np.uint16)[:, 0]
    return Packets(bounds, far, mask), edge.reshape(-1)
