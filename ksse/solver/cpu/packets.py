"""The CPU's layout of a graph: edges in packets whose near ends are consecutive nodes.

In a circulant the far ends are consecutive too, so a packet is two slices and serves both
directions of its edges. In a general graph the far ends are listed, and each direction has its own
packet (sliced CSR). A strip is a run of packets with the same near ends, which stay in registers.
"""

from typing import NamedTuple

import numpy as np
import torch

from ksse.graph import Graph, QCGraph
from ksse.solver.cpu.simd import LANES

# Node arrays carry this many zeros on either side, so that no packet reads past an end.
MARGIN = 4 * LANES
# A sweep over the nodes takes this many diagonals. Their shifts are close, so each finds in the
# nearest cache what the one ahead of it has read.
_DIAGONALS_PER_SWEEP = 12
_CACHED_NODES = 4096  # a graph this small is in the nearest cache anyway
_WIDE_LANE_COST = 0.75  # as a share of a lane's cost in a packet of 16


class Packets(NamedTuple):
    """Node numbers count the margin."""

    near: np.ndarray  # (strips,) the first near end
    bounds: np.ndarray  # (strips + 1,) each strip's range of packets
    far: np.ndarray  # (P,) the first far end, or (P, 16) every one
    mask: np.ndarray  # (P,) a bit for each lane that holds an edge; its type sets the width

    @property
    def lanes(self) -> int:
        return 8 * self.mask.nbytes


def circulant_packets(graph: QCGraph) -> Packets:
    """Packets of four registers, unless short diagonals would leave too many lanes empty."""
    side = graph.circulant_size
    row, column, shift = graph.diagonals.T
    # Keep one direction. A block's shift of p / 2 is its own mirror image: keep half of it.
    once = (row < column) | ((row == column) & (2 * shift <= side))
    row, column, shift = row[once], column[once], shift[once]
    length = np.where((row == column) & (2 * shift == side), shift, side)
    sweep = (np.arange(len(row)) - np.searchsorted(row, row)) // _DIAGONALS_PER_SWEEP
    sweep = np.tile(sweep, 2) * (side > _CACHED_NODES)
    # A diagonal is two straight runs: before and after its far end wraps around.
    wrap = np.minimum(side - shift, length)
    first = np.tile(row * side, 2) + np.concatenate([0 * wrap, wrap])
    last = np.tile(row * side, 2) + np.concatenate([wrap, length])
    reach = np.tile((column - row) * side + shift, 2) - np.repeat([0, side], len(row))

    def packet_counts(width: int) -> np.ndarray:
        return np.where(last > first, (last - 1) // width - first // width + 1, 0)

    wide = MARGIN if torch.backends.cpu.get_cpu_capability() == "AVX512" else 2 * LANES
    wide_cost = _WIDE_LANE_COST * wide * packet_counts(wide).sum()
    width = wide if wide_cost < LANES * packet_counts(LANES).sum() else LANES

    counts = packet_counts(width)
    run = np.repeat(np.arange(len(counts)), counts)
    near = width * (np.arange(len(run)) - (np.cumsum(counts) - counts - first // width)[run])
    strip = sweep[run] * graph.size + near
    order = np.argsort(strip, kind="stable")
    run, near = run[order], near[order]
    starts = np.flatnonzero(np.diff(strip[order], prepend=-1))
    low, high = (np.clip(end[run] - near, 0, width).astype(np.uint64) for end in (first, last))
    mask = (~np.uint64(0) >> (64 - (high - low))) << low
    return Packets(
        MARGIN + near[starts],
        np.append(starts, len(run)),
        (MARGIN + near + reach[run]).astype(np.int32),
        mask.astype(f"u{width // 8}"),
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
    return Packets(MARGIN + nodes[::LANES], bounds, far, mask), edge.reshape(-1)
