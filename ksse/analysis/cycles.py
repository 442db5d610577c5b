"""Girth, short cycles and their frustration. A quasi-cyclic graph is searched once per orbit."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numba import njit

from ksse.analysis.weights import pair_weights
from ksse.arrays import whole_number
from ksse.errors import InputError
from ksse.graph import Graph, QCGraph

PATH_LIMIT = 2_000_000
SAMPLES = 200_000


class _Quotient(NamedTuple):
    """Node r of block a meets node r + shift[k] of block column[k], for k in a's bounds."""

    side: int
    bounds: np.ndarray
    column: np.ndarray
    shift: np.ndarray


def _quotient(graph: Graph) -> _Quotient:
    """Any graph is quasi-cyclic with blocks of one node."""
    if isinstance(graph, QCGraph):
        row, column, shift = graph.diagonals.T.copy()
        bounds = np.searchsorted(row, np.arange(graph.blocks + 1))
        return _Quotient(graph.circulant_size, bounds, column, shift)
    adjacency = graph.adjacency()
    column = adjacency.indices.astype(np.int64)
    return _Quotient(1, adjacency.indptr.astype(np.int64), column, np.zeros_like(column))


def tanner_graph(graph: Graph) -> QCGraph:
    """P's bipartite graph: row r is node r, and column c is node N + c."""
    if not isinstance(graph, QCGraph):
        raise InputError("only a quasi-cyclic graph has a parity-check matrix and a Tanner graph")
    entries = graph.entries + np.array([0, graph.blocks, 0])
    return QCGraph(graph.circulant_size, 2 * graph.blocks, entries)


def girth(graph: Graph) -> int | None:
    """The length of the shortest cycle, or None for a forest."""
    shortest = _shortest_cycle(*_quotient(graph))
    return shortest if shortest <= graph.size else None


@njit(cache=True)
def _shortest_cycle(side: int, bounds: np.ndarray, column: np.ndarray, shift: np.ndarray) -> int:
    """Breadth-first search from one node of each block, which is then taken out of the graph."""
    size = side * (len(bounds) - 1)
    depth, queue = np.full(size, -1), np.empty(size, dtype=np.int64)
    gone, best = np.zeros(len(bounds) - 1, dtype=np.bool_), size + 1
    for root in range(len(gone)):
        if gone[root] or best == 3:
            continue
        queue[0], depth[root * side], done, reached, closed = root * side, 0, 0, 1, False
        while done < reached and 2 * depth[queue[done]] + 1 < best:
            node = queue[done]
            done += 1
            for k in range(bounds[node // side], bounds[node // side + 1]):
                other = column[k] * side + (node + shift[k]) % side
                if gone[column[k]]:
                    continue
                if depth[other] < 0:
                    depth[other], queue[reached] = depth[node] + 1, other
                    reached += 1
                elif depth[other] >= depth[node]:
                    best, closed = min(best, depth[node] + depth[other] + 1), True
        is_tree = done == reached and not closed
        for node in queue[:reached]:
            depth[node] = -1
            gone[node // side] |= is_tree
        gone[root] = True
    return best


@dataclass(frozen=True)
class Cycles:
    """The cycles of one length. Every row of `nodes` stands for an equal share of `count`."""

    nodes: np.ndarray  # (K, length)
    count: float
    exact: bool  # whether `count` is a count, and not an estimate

    def products(self, graph: Graph, weights: Any) -> np.ndarray:
        """Each row's product of weights, (K, C). Tanner cycles take the graph they came from."""
        nodes = np.ascontiguousarray(self.nodes.T % graph.size)
        look_up, following = pair_weights(graph, weights), np.roll(nodes, -1, axis=0)
        factors = (look_up(*ends).astype(np.float64) for ends in zip(nodes, following, strict=True))
        return np.asarray(math.prod(factors))

    def total(self, values: np.ndarray) -> np.ndarray:
        """The sum over all cycles, from a value for each row of `nodes`."""
        return self.count * values.sum(axis=0) / max(len(values), 1)


def short_cycles(
    graph: Graph, length: int, *, samples: int = SAMPLES, limit: int = PATH_LIMIT, seed: int = 0
) -> Cycles:
    """Count the cycles of `length`, and draw up to `samples` of them evenly.

    The count is exact while the search holds at most `limit` paths, and unbiased beyond. Where
    `samples` is at least length * count, each cycle is listed once from each of its nodes.
    """
    samples = whole_number(samples, "samples")
    found = orbit_cycles(graph, length, limit=limit, seed=seed)
    side = graph.circulant_size if isinstance(graph, QCGraph) else 1
    # A hash picks and places each cycle, so graphs that share a cycle sample it alike, and their
    # difference is measured with little noise.
    digests = np.full(len(found.nodes), seed, dtype=np.uint64)
    for nodes in found.nodes.T:
        digests = (digests ^ nodes.astype(np.uint64)) * np.uint64(0x9E3779B97F4A7C15)
        digests ^= digests >> np.uint64(29)
    chosen = np.argpartition(digests, samples)[:samples] if len(digests) > samples else slice(None)
    nodes, places = found.nodes[chosen], (digests[chosen] % np.uint64(side)).astype(np.int64)
    copies = min(side, samples // max(len(nodes), 1))
    offsets = places + side // copies * np.arange(copies)[:, None]
    moved = shifted(nodes, offsets[..., None], side).reshape(-1, length)
    return Cycles(moved, found.count, found.exact)


def shifted(nodes: np.ndarray, offsets: np.ndarray, side: int) -> np.ndarray:
    """Nodes moved within their blocks, which maps a quasi-cyclic graph onto itself."""
    return nodes // side * side + (nodes + offsets) % side


def frustration(graph: Graph, weights: Any, length: int, **options: Any) -> np.ndarray:
    """For each channel, the share of cycles of `length` whose weights have a negative product."""
    cycles = short_cycles(graph, length, **options)
    return (cycles.products(graph, weights) < 0).sum(axis=0) / max(len(cycles.nodes), 1)


def orbit_cycles(graph: Graph, length: int, *, limit: int = PATH_LIMIT, seed: int = 0) -> Cycles:
    """The cycles through the first node of each block, as pairs of paths that meet halfway."""
    length, limit = whole_number(length, "length", minimum=3), whole_number(limit, "limit")
    quotient, rng = _quotient(graph), np.random.default_rng(whole_number(seed, "seed", minimum=0))
    blocks = len(quotient.bounds) - 1
    branching = graph.branching
    near_paths = max(1.0, (branching + 1) * branching ** (length // 2 - 1))
    roots = rng.choice(blocks, min(blocks, math.ceil(limit / near_paths)), replace=False)
    near, near_rate = _paths(quotient, roots * quotient.side, length // 2, limit, rng)
    far, far_rate = _paths(quotient, roots * quotient.side, length - length // 2, limit, rng)

    near_keys, far_keys = (paths[:, 0] * graph.size + paths[:, -1] for paths in (near, far))
    order = np.argsort(far_keys)
    far_keys = far_keys[order]
    starts, stops = (np.searchsorted(far_keys, near_keys, end) for end in ("left", "right"))
    first, second, pair_rate = _spans(starts, stops, limit, rng)
    one_way = near[first, 1] < far[order[second], 1]
    out, back = near[first[one_way]], far[order[second[one_way]], -2:0:-1]
    simple = np.ones(len(out), dtype=bool)
    for node in out.T[1:-1]:
        simple &= (back != node[:, None]).all(axis=1)
    nodes = np.hstack([out, back])[simple]
    rate = len(roots) / blocks * near_rate * far_rate * pair_rate
    return Cycles(nodes, len(nodes) * quotient.side / length / rate, exact=bool(rate == 1))


def _paths(
    quotient: _Quotient, roots: np.ndarray, steps: int, limit: int, rng: np.random.Generator
) -> tuple[np.ndarray, float]:
    """Self-avoiding paths from `roots`, and the rate at which they were sampled."""
    side, bounds, column, shift = quotient
    paths, rate = roots[:, None], 1.0
    for _ in range(steps):
        blocks = paths[:, -1] // side
        parent, edge, kept = _spans(bounds[blocks], bounds[blocks + 1], limit, rng)
        paths, rate = paths[parent], rate * kept
        reached = column[edge] * side + (paths[:, -1] + shift[edge]) % side
        paths = np.column_stack([paths, reached])[(paths != reached[:, None]).all(axis=1)]
    return paths, rate


def _spans(
    starts: np.ndarray, stops: np.ndarray, limit: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, float]:
    """Every (k, index) with starts[k] <= index < stops[k], or `limit` of them; and the rate."""
    ends, total = np.cumsum(stops - starts), int((stops - starts).sum())
    if total <= limit:
        picks, owners = np.arange(total), np.repeat(np.arange(len(starts)), stops - starts)
    else:
        picks = np.sort(rng.integers(total, size=limit))
        owners = np.searchsorted(ends, picks, "right")
    return owners, picks + (stops - ends)[owners], min(1.0, limit / max(total, 1))
