"""The inductive formula on the CPU, with 16 channels to a vector."""

import numpy as np
import torch
from torch.nn.functional import pad

from ksse.affinity import Affinity
from ksse.solver.cpu import simd
from ksse.solver.cpu.edges import Array, hyperbolic, kernel, strength
from ksse.solver.cpu.simd import LANES, Formula
from ksse.solver.threads import run_in_pieces

_QUERIES_PER_TILE = 32  # they share each vector of neighbours while it is in the nearest cache


def extend(
    queries: torch.Tensor,
    neighbours: torch.Tensor,
    known: torch.Tensor,
    couplings: np.ndarray,
    affinity: Affinity,
) -> torch.Tensor:
    def by_vector(rows: torch.Tensor) -> Array:
        """(K, D) as (D / 16, K, 16)."""
        padded = pad(rows.cpu().float(), (0, -rows.shape[1] % LANES))
        return padded.reshape(len(rows), -1, LANES).transpose(0, 1).contiguous().numpy()

    graph_side = by_vector(neighbours), by_vector(known), by_vector(torch.from_numpy(couplings.T))
    settings = Formula(affinity.formula), np.float32(1 / affinity.width)
    rows = queries.to("cpu", torch.float32).contiguous().numpy()
    result = np.empty_like(rows)

    def task(_: int, piece: slice) -> None:
        _extend(*settings, rows[piece], *graph_side, result[piece])

    run_in_pieces(task, len(rows), min(torch.get_num_threads(), len(rows) // _QUERIES_PER_TILE))
    return torch.from_numpy(result)


@kernel
def _extend(
    formula: Formula,
    per_width: float,
    queries: Array,
    neighbours: Array,
    known: Array,
    couplings: Array,
    out: Array,
) -> None:
    channels = queries.shape[1]
    tile = np.zeros((_QUERIES_PER_TILE, LANES * len(neighbours)), dtype=np.float32)
    for first in range(0, len(queries), _QUERIES_PER_TILE):
        count = min(_QUERIES_PER_TILE, len(queries) - first)
        for query in range(count):
            for channel in range(channels):
                tile[query, channel] = queries[first + query, channel]
        for vector in range(len(neighbours)):
            xs, ys, coupling = neighbours[vector], known[vector], couplings[vector]
            mean, gain = simd.load(coupling, 0), simd.load(coupling, LANES)
            limit = simd.load(coupling, 2 * LANES)
            for query in range(count):
                position = query * tile.shape[1] + LANES * vector
                x, pull, stiffness = simd.load(tile, position), simd.splat(0.0), simd.splat(1.0)
                for j in range(0, xs.size, LANES):
                    difference = (x - simd.load(xs, j)) * per_width
                    weight, square = hyperbolic(strength(formula, difference, mean, gain, limit))
                    pull += weight * simd.load(ys, j)
                    stiffness += square
                simd.store(tile, position, pull / stiffness)
        for query in range(count):
            for channel in range(channels):
                out[first + query, channel] = tile[query, channel]
