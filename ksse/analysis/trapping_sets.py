"""Trapping sets of P, grown from its short cycles, and their spectral test."""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ksse.analysis.cycles import orbit_cycles, shifted, tanner_graph
from ksse.analysis.non_backtracking import dense_radius
from ksse.analysis.weights import pair_weights
from ksse.arrays import as_tensor, whole_number
from ksse.errors import InputError
from ksse.graph import QCGraph

_CANDIDATES_PER_SET = 20
_PATHS_PER_SET = 2000


class TrappingSet(NamedTuple):
    """TS(a, b): a `columns` of P, which touch b = `odd_rows` rows an odd number of times."""

    columns: tuple[int, ...]
    odd_rows: int


class SpectralTest(NamedTuple):
    """One value for each offset and channel."""

    radius: np.ndarray  # of the signed, weighted non-backtracking operator
    frustrated: np.ndarray  # whether some cycle has a negative product


def find_trapping_sets(
    graph: QCGraph, max_size: int = 4, *, limit: int = 100, seed: int = 0
) -> list[TrappingSet]:
    """Connected sets of up to `max_size` columns that hold a cycle, one of each circulant orbit.

    Each size starts from the cycles of that many columns and from the smaller sets, grown by one
    column, and keeps the `limit` with the fewest odd rows. If no size reaches `limit`, that is all
    of them; otherwise it is a beam search, which can miss the worst.
    """
    tanner, limit = tanner_graph(graph), whole_number(limit, "limit")
    rng = np.random.default_rng(whole_number(seed, "seed", minimum=0))
    checks, most = graph.parity_check().T.tocsr(), _CANDIDATES_PER_SET * limit
    found: list[TrappingSet] = []
    sets = np.empty((0, 1), dtype=np.int64)
    for size in range(2, whole_number(max_size, "max_size", minimum=2) + 1):
        nodes = orbit_cycles(tanner, 2 * size, limit=_PATHS_PER_SET * limit, seed=seed).nodes
        seeds = nodes[nodes >= graph.size].reshape(-1, size) - graph.size
        seeds = seeds[rng.permutation(len(seeds))[: size * most]]
        candidates = np.concatenate([seeds, _grown(sets, checks, most, rng)])
        candidates = rng.permutation(_one_of_each_orbit(candidates, graph.circulant_size))
        odd_rows = _odd(_membership(candidates, graph.size) @ checks).sum(axis=1)
        best = np.argsort(odd_rows, kind="stable")[:limit]
        sets = candidates[best]
        found += [TrappingSet(tuple(candidates[k].tolist()), int(odd_rows[k])) for k in best]
    return found


def _membership(sets: np.ndarray, size: int) -> sparse.csr_array:
    bounds = sets.shape[1] * np.arange(len(sets) + 1)
    return sparse.csr_array((np.ones(sets.size, np.int32), sets.ravel(), bounds), (len(sets), size))


def _odd(touches: sparse.csr_array) -> sparse.csr_array:
    return sparse.csr_array((touches.data % 2, touches.indices, touches.indptr), touches.shape)


def _grown(
    sets: np.ndarray, checks: sparse.csr_array, most: int, rng: np.random.Generator
) -> np.ndarray:
    """Each set with one neighbouring column more: the `most` that leave the fewest odd rows."""
    touches = _membership(sets, checks.shape[0]) @ checks
    # One product tells both which columns touch a set, and how many of its odd rows each evens.
    unit = checks.shape[0] + 1
    codes = (unit * _odd(touches).astype(np.int64) + (touches > 0)) @ checks.T
    parent, column = (codes := codes.tocoo()).coords
    evened, column_weight = codes.data // unit, np.diff(checks.indptr)[column]
    odd_rows = _odd(touches).sum(axis=1)[parent] + column_weight - 2 * evened
    new = np.flatnonzero((sets[parent] != column[:, None]).all(axis=1))
    if len(new) > most:
        new = new[np.argpartition(odd_rows[new] + rng.random(len(new)), most)[:most]]
    return np.column_stack([sets[parent[new]], column[new]])


def _one_of_each_orbit(sets: np.ndarray, side: int) -> np.ndarray:
    """An orbit is named by the least of its members that have a column at the start of a block."""
    count, size = sets.shape
    forms = np.sort(shifted(sets[:, None, :], -sets[:, :, None], side)).reshape(-1, size)
    order = np.lexsort((*forms.T[::-1], np.arange(count).repeat(size)))
    return np.unique(forms[order[::size]], axis=0)


def cyclic_part(graph: QCGraph, columns: Any) -> np.ndarray:
    """The (row, column) ones of P in `columns`, less the rows touched once: those are leaves."""
    listed = as_tensor(columns, "columns").cpu().numpy()
    if (
        listed.ndim != 1
        or listed.dtype.kind not in "iu"
        or len(np.unique(listed[(listed >= 0) & (listed < graph.size)])) != len(listed)
    ):
        raise InputError(f"columns must be different whole numbers from 0 to {graph.size - 1}")
    side, (block_row, block_column, shift) = graph.circulant_size, graph.entries.T
    member, entry = np.nonzero(listed[:, None] // side == block_column)
    rows = block_row[entry] * side + (listed[member] - shift[entry]) % side
    _, which, touches = np.unique(rows, return_inverse=True, return_counts=True)
    return np.column_stack([rows, listed[member]])[touches[which] > 1]


def spectral_test(graph: QCGraph, columns: Any, weights: Any, offsets: Any = (0,)) -> SpectralTest:
    """Test the Tanner subgraph of `columns`, moved along its orbit by each of `offsets`.

    The one at (r, c) carries the weight of the interaction edge (r, c), which is 0 where r = c.
    """
    ones = cyclic_part(graph, columns)
    moved = shifted(ones, np.asarray(offsets)[:, None, None], graph.circulant_size)
    values = pair_weights(graph, weights)(moved[..., 0], moved[..., 1]).swapaxes(1, 2)
    if not len(ones):
        return SpectralTest(np.zeros(values.shape[:2]), np.zeros(values.shape[:2], dtype=bool))
    nodes, edges = np.unique(ones + np.array([0, graph.size]), return_inverse=True)

    # A signed incidence matrix gains one in rank for each connected part that is frustrated.
    at_row, at_column = np.eye(len(nodes))[edges.T]
    signs = np.sign(values)[..., None]
    signed, plain = signs * at_row - signs**2 * at_column, signs**2 * (at_row - at_column)
    frustrated = np.linalg.matrix_rank(signed) > np.linalg.matrix_rank(plain)
    return SpectralTest(dense_radius(edges, values), frustrated)
