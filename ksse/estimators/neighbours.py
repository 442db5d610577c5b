"""Nearest neighbours by inner product, in bounded memory, on any device."""

import warnings

import numpy as np
import torch
from torch.nn.functional import embedding_bag, normalize, pad

from ksse.onednn import inner_products

_QUERIES_PER_TILE = 1_024
_KEYS_PER_TILE = 16_384
_ROWS_PER_CELL = 256
_SAMPLE_PER_CELL, _K_MEANS_ROUNDS = 48, 5
_VOTES_PER_ROW = 6
_HOPS = 12  # the neighbours whose own nearest are tried
_CANDIDATES = 6_144  # the rows that each row is compared with


def nearest_neighbours(
    queries: torch.Tensor, keys: torch.Tensor, count: int, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each query's `count` largest inner products with `keys`, falling, and those keys' rows.

    Both results are (Q, count), on `device`; the inputs may be anywhere. For unit rows this is
    cosine similarity, and the first k columns answer every smaller k.
    """
    count = min(count, len(keys))
    best = torch.full((len(queries), count), -torch.inf, dtype=keys.dtype, device=device)
    found = torch.zeros((len(queries), count), dtype=torch.int64, device=device)
    for offset in range(0, len(keys), _KEYS_PER_TILE):  # outermost: keys are read only once
        tile = keys[offset : offset + _KEYS_PER_TILE].to(device)
        for start in range(0, len(queries), _QUERIES_PER_TILE):
            part = slice(start, start + _QUERIES_PER_TILE)
            products = inner_products(queries[part].to(device), tile)
            values, rows = products.topk(min(count, len(tile)), sorted=False)
            best[part], order = torch.cat([best[part], values], 1).topk(count)
            found[part] = torch.cat([found[part], rows + offset], 1).gather(1, order)
    return best, found


def nearest_of(
    queries: torch.Tensor, keys: torch.Tensor, candidates: torch.Tensor, count: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """`nearest_neighbours` among each query's own `candidates` (Q, width), which may repeat."""
    columns = candidates.sort(1).values
    is_new = pad(columns.diff(dim=1) > 0, (1, 0), value=True)
    distinct = columns[is_new]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
        pattern = torch.sparse_csr_tensor(
            pad(is_new.sum(1).cumsum(0), (1, 0)),
            distinct,
            keys.new_zeros(len(distinct)),
            (len(queries), len(keys)),
            check_invariants=False,
        )
    products = keys.new_full(columns.shape, -torch.inf)
    products.masked_scatter_(is_new, torch.sparse.sampled_addmm(pattern, queries, keys.T).values())
    best, order = products.topk(min(count, columns.shape[1]))
    return best, columns.gather(1, order)


def approximate_neighbours(
    points: torch.Tensor, count: int, candidates: int = _CANDIDATES
) -> tuple[torch.Tensor, torch.Tensor]:
    """`nearest_neighbours` of unit rows among themselves, in nearly linear time.

    It is an inverted-file search. k-means cuts the rows, which must be in random order, into cells.
    Each row votes for its nearest cells, and a cell's rows are compared with the `candidates` rows
    of the cells that they voted for most. That is one dense product per cell, on any device. A
    round of NN-descent then adds the neighbours' neighbours, which lie across the cells' borders.
    """
    size, device = len(points), points.device
    candidates = max(candidates, 8 * count)
    centres = _k_means(points, max(1, size * _CANDIDATES // (_ROWS_PER_CELL * candidates)))
    votes = nearest_neighbours(points, centres, _VOTES_PER_ROW, device)[1].cpu().numpy()
    sizes = np.bincount(votes[:, 0], minlength=len(centres))
    members = np.split(np.argsort(votes[:, 0], kind="stable"), sizes.cumsum()[:-1])
    likeness = inner_products(centres, centres).cpu().numpy()
    worth = np.tile(1 / np.arange(1, votes.shape[1] + 1), (sizes.max(), 1))

    best = points.new_empty(size, min(count, size))
    found = torch.empty_like(best, dtype=torch.int64)
    for cell in np.flatnonzero(sizes):
        own = members[cell]
        tally = np.bincount(votes[own].ravel(), worth[: len(own)].ravel(), len(centres))
        ranked = np.lexsort((-likeness[cell], -tally))  # the cell itself comes first
        taken = ranked[: np.searchsorted(sizes[ranked].cumsum(), candidates) + 1]
        keys = torch.from_numpy(np.concatenate([members[other] for other in taken])).to(device)
        rows = keys[: len(own)]
        products, places = nearest_neighbours(
            points.index_select(0, rows), points.index_select(0, keys), count, device
        )
        best[rows], found[rows] = products, keys[places]

    nearest = found[:, : _HOPS + 1].contiguous()  # each row's first neighbour is itself
    # Rows are taken cell by cell, so that they share their candidates in the cache.
    for rows in torch.from_numpy(np.concatenate(members)).to(device).split(_KEYS_PER_TILE):
        further = nearest[:, 1:][nearest[rows, 1:]].flatten(1)
        listed = torch.cat([found[rows], further], 1)
        best[rows], found[rows] = nearest_of(points.index_select(0, rows), points, listed, count)
    return best, found


def _k_means(points: torch.Tensor, count: int) -> torch.Tensor:
    """Unit centres, from an even sample of the unit rows."""
    sample = points[:: max(1, len(points) // (_SAMPLE_PER_CELL * count))].contiguous()
    centres = sample[:: max(1, len(sample) // count)][:count].contiguous()
    cells = torch.arange(len(centres), device=points.device)
    for _ in range(_K_MEANS_ROUNDS):
        nearest = nearest_neighbours(sample, centres, 1, points.device)[1][:, 0]
        by_cell, order = nearest.sort(stable=True)
        # Unlike index_add_, this sums in a fixed order on a GPU.
        sums = embedding_bag(order, sample, torch.searchsorted(by_cell, cells), mode="sum")
        centres = normalize(sums + 1e-6 * centres)  # an empty cell keeps its centre
    return centres
