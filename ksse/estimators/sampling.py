"""An order of rows that depends on their values and a seed, and on nothing else.

The graph ignores the data, so whatever ties a node's position to its class carries labels to the
queries. Row numbers do (folders are sorted by class), and so would sorting by feature value.
"""

import numpy as np

from ksse.arrays import ranks_in_class


def hash_order(hashes: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Rows by hash, then by label. Sorting integers is several times faster than sorting bytes."""
    high, low = np.ascontiguousarray(hashes).view(">u8").astype(np.uint64).reshape(-1, 2).T
    return np.lexsort((labels, low, high))


def merge_hashes(hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct rows in hash order, and each row's place among them.

    `features[distinct][place]` equals `features`.
    """
    return np.unique(hashes, return_index=True, return_inverse=True)[1:]


def stratified_subset(labels: np.ndarray, size: int) -> np.ndarray:
    """A mask of `size` rows: the first of each class, in proportion, and every class if it fits."""
    rank, class_size = ranks_in_class(labels), np.bincount(labels)[labels]
    chosen = np.zeros(len(labels), dtype=bool)
    chosen[np.argsort(rank / class_size, kind="stable")[:size]] = True
    return chosen


def held_out_rows(labels: np.ndarray, share: float = 0.2, limit: int = 50_000) -> np.ndarray:
    """A mask of the last `share` of each class, to choose settings on; a lone row is kept back."""
    rank, class_size = ranks_in_class(labels), np.bincount(labels)[labels]
    held = np.maximum(np.round(class_size * min(share, limit / len(labels))), 1)
    return (rank >= class_size - held) & (rank > 0)
