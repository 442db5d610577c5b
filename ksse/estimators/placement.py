"""An order of rows that depends on their values and a seed, and on nothing else.

The graph ignores the data, so whatever ties a node's position to its class carries labels to the
queries. Row numbers do (folders are sorted by class), and so would sorting by feature value.
"""

import numpy as np
import torch
import xxhash

from ksse.estimators.dense import row_chunks


def row_hashes(features: torch.Tensor, seed: int) -> np.ndarray:
    """A seeded 128-bit hash of each row, as sortable byte strings.

    Rows are hashed as float64 with one kind of zero, so equal values hash alike in any dtype.
    """
    digests = bytearray()
    for chunk in row_chunks(features):
        for row in chunk.to("cpu", torch.float64, copy=True).contiguous().add_(0.0).numpy():
            digests += xxhash.xxh3_128_digest(row, seed)
    return np.frombuffer(digests, dtype="S16")


def fingerprint(*arrays: np.ndarray) -> str:
    digest = xxhash.xxh3_128()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def merge_rows(features: torch.Tensor, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The distinct rows in hash order, and each row's place among them.

    `features[distinct][place]` equals `features`.
    """
    _, distinct, place = np.unique(
        row_hashes(features, seed), return_index=True, return_inverse=True
    )
    return distinct, place


def stratified_subset(labels: np.ndarray, size: int) -> np.ndarray:
    """A mask of `size` rows: the first of each class, in proportion, and every class if it fits."""
    rank, class_size = _ranks_in_class(labels)
    chosen = np.zeros(len(labels), dtype=bool)
    chosen[np.argsort(rank / class_size, kind="stable")[:size]] = True
    return chosen


def held_out_rows(labels: np.ndarray, share: float = 0.2, limit: int = 50_000) -> np.ndarray:
    """A mask of the last `share` of each class, to choose settings on; a lone row is kept back."""
    rank, class_size = _ranks_in_class(labels)
    held = np.maximum(np.round(class_size * min(share, limit / len(labels))), 1)
    return (rank >= class_size - held) & (rank > 0)


def _ranks_in_class(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each row, how many rows of its class come before it, and how many there are."""
    counts = np.bincount(labels)
    rank = np.empty(len(labels), dtype=np.int64)
    starts = np.repeat(counts.cumsum() - counts, counts)
    rank[np.argsort(labels, kind="stable")] = np.arange(len(labels)) - starts
    return rank, counts[labels]
