"""Seeded quasi-cyclic graphs with few Tanner 4-cycles and good expansion."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ksse.arrays import whole_number
from ksse.errors import InputError
from ksse.graph.general import Graph, check_graph_limits
from ksse.graph.quasi_cyclic import QCGraph

_DRAWS = 4  # connected graphs compared, of each construction
_MOST_ATTEMPTS = 64
_SHIFTS_TRIED = 1024  # for each entry
# The best of a few random draws expands about as well as a circulant of that weight can. A graph
# far below it would trade accuracy for girth.
_LEAST_SHARE_OF_BEST_EXPANSION = 0.75
_MOST_BLOCKS = 512


def qc_graph(size: int, column_weight: int, seed: int = 0, blocks: int = 1) -> QCGraph:
    """A connected QC-LDPC graph in which every node has 2 * `column_weight` neighbours.

    P has `blocks` x `blocks` circulant blocks. Its Tanner girth is at least 6 where the size
    leaves room (for one block, from about 2 * column_weight^2 nodes); in a smaller graph the column
    weight is kept and 4-cycles are few. Of several seeded draws, the best expander is returned.
    """
    size = whole_number(size, "the graph's size", minimum=3)
    column_weight = whole_number(column_weight, "column_weight")
    blocks = whole_number(blocks, "blocks")
    rng = np.random.default_rng(whole_number(seed, "seed", minimum=0))
    check_graph_limits(size, size * column_weight)
    if size % blocks or blocks > _MOST_BLOCKS:
        raise InputError(
            f"blocks must divide the size ({size}) and be at most {_MOST_BLOCKS}, not {blocks}"
        )
    if 2 * column_weight >= size:
        raise InputError(
            f"column weight {column_weight} needs at least {2 * column_weight + 1} nodes, "
            f"but the graph has {size}"
        )

    side = size // blocks
    greedy = (_greedy_entries(side, blocks, column_weight, rng) for _ in range(_MOST_ATTEMPTS))
    graphs = _usable_graphs(greedy, side, blocks, column_weight)
    if not graphs:
        raise InputError(
            f"found no connected graph of {size} nodes with column weight {column_weight} in "
            f"{blocks} x {blocks} blocks; use fewer blocks"
        )
    has_room = column_weight * (column_weight - 1) < size
    if blocks == 1 and has_room and all(graph.tanner_four_cycles() for graph in graphs):
        graphs += _usable_graphs(_ruler_entries(size, column_weight, rng), side, 1, column_weight)
    least = _LEAST_SHARE_OF_BEST_EXPANSION * max(graph.expansion for graph in graphs)
    return max(
        graphs, key=lambda g: (g.expansion >= least, not g.tanner_four_cycles(), g.expansion)
    )


def _usable_graphs(
    draws: Iterator[np.ndarray], side: int, blocks: int, column_weight: int
) -> list[QCGraph]:
    """The first few draws that are connected and in which no two ones share an edge."""
    distinct = (np.unique(entries, axis=0) for entries in draws)
    graphs = (QCGraph(side, blocks, entries) for entries in distinct)
    usable = (
        graph
        for graph in graphs
        if len(graph.diagonals) == 2 * column_weight * blocks and graph.components == 1
    )
    return list(itertools.islice(usable, _DRAWS))


def _protograph(blocks: int, column_weight: int, rng: np.random.Generator) -> list[tuple[int, int]]:
    """The (block row, block column) of each entry: `column_weight` in every row and column."""
    rows, columns = rng.permutation(blocks), rng.permutation(blocks)
    # Layers of a shuffled Latin square spread the weight over the blocks as evenly as can be.
    layers = np.resize(rng.permutation(blocks), column_weight)
    return [(rows[k], columns[(k + layer) % blocks]) for layer in layers for k in range(blocks)]


def _greedy_entries(
    side: int, blocks: int, column_weight: int, rng: np.random.Generator
) -> np.ndarray:
    """Give each entry in turn the shift that closes the fewest Tanner 4-cycles."""
    # paths[a, c, t] counts the two-step paths from row r of block a to row r + t of block c.
    paths = np.zeros((blocks, blocks, side), dtype=np.int32)
    taken = np.zeros((blocks, blocks, side), dtype=bool)
    diagonal = np.arange(blocks)
    taken[diagonal, diagonal, 0] = True
    taken[diagonal, diagonal, side // 2] |= side % 2 == 0
    placed: list[list[tuple[int, int]]] = [[] for _ in range(blocks)]
    for row, column in _protograph(blocks, column_weight, rng):
        shifts = rng.choice(side, min(side, _SHIFTS_TRIED), replace=False)
        other_rows, other_shifts = np.array(placed[column], dtype=int).reshape(-1, 2).T
        steps = (shifts[:, None] - other_shifts) % side
        cycles = paths[row, other_rows, steps].sum(axis=1)
        # A cycle can also use the new entry twice, with two (or twice one) of its own block.
        in_block = other_shifts[other_rows == row]
        cycles += np.isin(2 * shifts % side, np.add.outer(in_block, in_block) % side)
        best = np.where(taken[row, column, shifts], np.inf, cycles).argmin()
        shift = shifts[best]
        np.add.at(paths, (row, other_rows, steps[best]), 1)
        np.add.at(paths, (other_rows, row, -steps[best] % side), 1)
        taken[row, column, shift] = taken[column, row, -shift % side] = True
        placed[column].append((row, shift))
    return np.array([(row, column, s) for column in range(blocks) for row, s in placed[column]])


def _ruler_entries(size: int, column_weight: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Single circulants of girth 6, for sizes too tight for a greedy search.

    Marks with distinct differences keep them distinct modulo any size above twice their span, and
    after any translation. The translation decides the expansion, so the best ones come first.
    """
    marks = _golomb_ruler(column_weight, rng)
    if 2 * marks[-1] >= size:
        return
    transform = np.fft.rfft(np.bincount(marks, minlength=size))[1:]
    offsets = rng.choice(size, min(size, _SHIFTS_TRIED // 2), replace=False)
    frequencies = np.arange(1, len(transform) + 1)
    largest = [
        np.abs((transform * np.exp(-2j * np.pi * offset * frequencies / size)).real).max()
        for offset in offsets
    ]
    for offset in offsets[np.argsort(largest)]:
        yield np.pad((marks[:, None] + offset) % size, ((0, 0), (2, 0)))


def _golomb_ruler(count: int, rng: np.random.Generator) -> np.ndarray:
    """`count` marks from 0 with distinct differences: a short stretch of Ruzsa's Sidon set."""
    prime = next(q for q in itertools.count(count + 1) if math.gcd(math.factorial(q - 1), q) == 1)
    powers = ([pow(base, k, prime) for k in range(prime - 1)] for base in range(2, prime))
    cycle = np.array(next(listed for listed in powers if len(set(listed)) == prime - 1))
    modulus = prime * (prime - 1)
    sidon = prime * np.arange(prime - 1) + (prime - 1) * cycle
    units = np.flatnonzero(np.gcd(np.arange(modulus), modulus) == 1)
    sets = np.sort(np.outer(rng.permutation(units)[:_SHIFTS_TRIED], sidon) % modulus, axis=1)
    wrapped = np.concatenate([sets, sets + modulus], axis=1)
    spans = wrapped[:, count - 1 : count + prime - 2] - sets
    which, first = np.unravel_index(spans.argmin(), spans.shape)
    return wrapped[which, first : first + count] - sets[which, first]


def restore_graph(state: Mapping[str, Any]) -> Graph:
    """The graph that `Graph.state` described."""
    return Graph.from_edges(**state) if "edges" in state else QCGraph(**state)
