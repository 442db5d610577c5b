"""The interaction graph of a quasi-cyclic LDPC matrix."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy import fft, sparse

from ksse.arrays import as_tensor, whole_number
from ksse.errors import InputError
from ksse.graph.general import Graph, check_graph_limits, sorted_edges

# Above this many blocks a side, one sparse eigensolve is cheaper than a dense one a frequency.
_MOST_BLOCKS_FOR_FOURIER = 64


class QCGraph(Graph):
    """The support of P + P^T without its diagonal, for P made of circulant permutations.

    P has `blocks` x `blocks` blocks of side `circulant_size` = p. Each row (a, b, s) of `entries`
    puts a one at (r, (r + s) mod p) in block (a, b), for every r.
    """

    def __init__(self, circulant_size: int, blocks: int, entries: Any) -> None:
        self.circulant_size = whole_number(circulant_size, "the circulant size")
        self.blocks = whole_number(blocks, "the number of blocks")
        self.size = self.circulant_size * self.blocks
        listed = as_tensor(entries, "entries").cpu()
        if listed.ndim != 2 or listed.shape[1] != 3 or listed.is_floating_point():
            raise InputError("entries must be integer rows of block row, block column and shift")
        check_graph_limits(self.size, len(listed) * self.circulant_size)
        self.entries = np.unique(listed.numpy().astype(np.int64), axis=0)
        if len(self.entries) < len(listed):
            raise InputError("a block lists the same shift twice")
        if ((self.entries < 0) | (self.entries >= (blocks, blocks, circulant_size))).any():
            raise InputError(
                f"entries need blocks from 0 to {blocks - 1} and shifts from 0 to "
                f"{circulant_size - 1}"
            )
        if not len(self.diagonals):
            raise InputError("the graph has no edge between two different nodes")

    @cached_property
    def diagonals(self) -> np.ndarray:
        """The sorted (a, b, s) entries of the interaction graph itself, in both directions."""
        row, column, shift = self.entries.T
        mirrored = np.stack([column, row, -shift % self.circulant_size], axis=1)
        both = np.unique(np.concatenate([self.entries, mirrored]), axis=0)
        return both[(both[:, 0] != both[:, 1]) | (both[:, 2] != 0)]

    @property
    def column_weight(self) -> int:
        """The number of ones in P's heaviest column."""
        return int(np.bincount(self.entries[:, 1]).max())

    def _lift(self, entries: np.ndarray) -> np.ndarray:
        """The (row, column) of every one that `entries` stand for."""
        side, offsets = self.circulant_size, np.arange(self.circulant_size)
        row, column, shift = entries.T[..., None]
        ends = row * side + offsets, column * side + (offsets + shift) % side
        return np.stack(ends, axis=-1).reshape(-1, 2)

    @cached_property
    def _edges(self) -> np.ndarray:  # type: ignore[override]
        return sorted_edges(self._lift(self.entries), self.size)

    def degrees(self) -> np.ndarray:
        return np.bincount(self.diagonals[:, 0], minlength=self.blocks).repeat(self.circulant_size)

    def parity_check(self) -> sparse.csr_array:
        """P itself."""
        ones = self._lift(self.entries)
        values = np.ones(len(ones), dtype=np.int32)
        return sparse.csr_array((values, tuple(ones.T)), shape=(self.size, self.size))

    def tanner_four_cycles(self) -> int:
        """How many 4-cycles P's Tanner graph has. Zero means that its girth is at least 6."""
        row, column, shift = self.entries.T
        side = self.circulant_size
        incidence = sparse.csr_array((np.ones(len(row)), (np.arange(len(row)), column)))
        first, second = (incidence @ incidence.T).nonzero()
        # Each ordered pair of entries in a block column joins two rows of P by a path.
        rows = row[first] * self.blocks + row[second]
        ends = (rows * side + (shift[first] - shift[second]) % side)[first != second]
        paths = np.unique(ends, return_counts=True)[1]
        return int((paths * (paths - 1)).sum()) * side // 4

    def _spectrum(self) -> np.ndarray:
        """The normalised adjacency's eigenvalues, as (frequencies up to p / 2, blocks)."""
        row, column, shift = self.diagonals.T
        degree = np.bincount(row, minlength=self.blocks)
        first_rows = np.zeros((self.circulant_size, self.blocks, self.blocks))
        first_rows[shift, row, column] = 1 / np.sqrt(degree[row] * degree[column])
        return np.linalg.eigvalsh(fft.rfft(first_rows, axis=0))

    @cached_property
    def components(self) -> int:
        """Counted on the protograph: a connected part lifts to gcd(p, its cycles' shifts) parts."""
        row, column, shift = self.diagonals.T
        bounds = np.searchsorted(row, np.arange(self.blocks + 1))
        offset = np.full(self.blocks, -1)
        count = 0
        for root in range(self.blocks):
            if offset[root] >= 0:
                continue
            offset[root], parts, frontier = 0, self.circulant_size, [root]
            for block in frontier:
                for k in range(bounds[block], bounds[block + 1]):
                    reached = (offset[block] + shift[k]) % self.circulant_size
                    if offset[column[k]] < 0:
                        offset[column[k]] = reached
                        frontier.append(column[k])
                    parts = np.gcd(parts, reached - offset[column[k]])
            count += int(parts)
        return count

    @cached_property
    def expansion(self) -> float:
        if self.components > 1 or self.blocks > _MOST_BLOCKS_FOR_FOURIER:
            return super().expansion
        return max(0.0, 1 - float(np.sort(np.abs(self._spectrum()), axis=None)[-2]))

    def state(self) -> dict[str, Any]:
        entries = torch.from_numpy(self.entries.copy())
        return {"circulant_size": self.circulant_size, "blocks": self.blocks, "entries": entries}

    def __repr__(self) -> str:
        return (
            f"QCGraph(size={self.size}, column_weight={self.column_weight}, blocks={self.blocks})"
        )
