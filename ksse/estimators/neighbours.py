"""Exact nearest neighbours by inner product, in bounded memory, on any device."""

import torch

from ksse.onednn import inner_products

_QUERIES_PER_TILE = 1_024
_KEYS_PER_TILE = 16_384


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
