"""Seeded, stratified choices of rows that depend on content alone, never on order or names."""

import numpy as np
import xxhash


def hold_out(
    contents: np.ndarray, labels: np.ndarray, fraction: float, seed: int, purpose: str
) -> np.ndarray:
    """A mask of about `fraction` of each class: at least one sample, and never its last.

    `contents` has a digest for each row. Copies go together, and stay if their labels disagree.
    """
    distinct, first, group = np.unique(contents, return_index=True, return_inverse=True)
    eligible = np.ones(len(distinct), bool)
    eligible[group[labels != labels[first][group]]] = False
    classes = labels[first][eligible]
    sizes = np.bincount(classes)
    quota = np.minimum(np.floor(sizes * fraction + 0.5).clip(min=1), sizes - 1)
    held = np.zeros(len(distinct), bool)
    held[eligible] = _places(distinct[eligible], classes, seed, purpose) < quota[classes]
    return held[group]


def keep_labels(contents: np.ndarray, labels: np.ndarray, per_class: int, seed: int) -> np.ndarray:
    """A mask of `per_class` distinct samples of each class. A larger choice holds the smaller."""
    group = np.unique(contents, return_inverse=True)[1]
    first = np.unique(labels * len(labels) + group, return_index=True)[1]
    kept = np.zeros(len(labels), bool)
    kept[first] = _places(contents[first], labels[first], seed, "labels") < per_class
    return kept


def _places(contents: np.ndarray, labels: np.ndarray, seed: int, purpose: str) -> np.ndarray:
    """Each sample's place within its class, from 0, in an order drawn by hashing."""
    salt = f"{purpose} {seed} ".encode()
    draws = np.array([xxhash.xxh3_64_intdigest(salt + c) for c in contents.tolist()], np.uint64)
    order = np.lexsort((draws, labels))
    places = np.empty(len(labels), np.int64)
    places[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return places
