"""Seeded, stratified choices of rows that depend on content alone, never on order or names."""

import numpy as np
import xxhash

from ksse.arrays import positive_number, ranks_in_class, whole_number
from ksse.errors import InputError

Rows = dict[str, np.ndarray]  # by split


def check_validation(fraction: float, limit: int) -> None:
    whole_number(limit, "validation.limit")
    if positive_number(fraction, "validation.fraction") >= 1:
        raise InputError(f"validation.fraction must be below 1, not {fraction}")


def with_validation(
    rows: Rows, contents: np.ndarray, labels: np.ndarray, fraction: float, limit: int, seed: int
) -> Rows:
    return cut(rows, "val", validation_rows(rows["train"], contents, labels, fraction, limit, seed))


def validation_rows(
    train: np.ndarray,
    contents: np.ndarray,
    labels: np.ndarray,
    fraction: float,
    limit: int,
    seed: int,
    spared: int = 1,
) -> np.ndarray:
    """A mask of the rows in `train` to hold out."""
    share = min(fraction, limit / len(train))
    return hold_out(contents[train], labels[train], share, seed, "val", spared)


def cut(rows: Rows, split: str, held: np.ndarray) -> Rows:
    """Move the training rows that `held` marks to `split`."""
    if not held.any():
        raise InputError(
            f"no class has a distinct training sample to spare for a {split} split; "
            "add samples, or supply that split"
        )
    return {**rows, split: rows["train"][held], "train": rows["train"][~held]}


def hold_out(
    contents: np.ndarray,
    labels: np.ndarray,
    fraction: float,
    seed: int,
    purpose: str,
    spared: int = 1,
) -> np.ndarray:
    """A mask of about `fraction` of each class: at least one sample, but not its last `spared`.

    `contents` has a digest for each row.
    """
    ranks, sizes = _ranks_of_copies(contents, labels, seed, purpose)
    quota = np.minimum(np.floor(sizes * fraction + 0.5).clip(min=1), sizes - spared)
    return (ranks >= 0) & (ranks < quota)


def deal_folds(contents: np.ndarray, labels: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Each row's fold, evenly within its class, or -1 for a row that every fit must learn from."""
    ranks, sizes = _ranks_of_copies(contents, labels, seed, "folds")
    return np.where((ranks >= 0) & (sizes > 1), ranks % count, -1)


def _ranks_of_copies(
    contents: np.ndarray, labels: np.ndarray, seed: int, purpose: str
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's random rank among the distinct samples of its class, and how many those are.

    Copies share a rank, so that they stay together. If their labels disagree it is -1.
    """
    distinct, first, group = np.unique(contents, return_index=True, return_inverse=True)
    eligible = np.ones(len(distinct), bool)
    eligible[group[labels != labels[first][group]]] = False
    classes, ranks = labels[first][eligible], np.full(len(distinct), -1)
    ranks[eligible] = _random_ranks(distinct[eligible], classes, seed, purpose)
    return ranks[group], np.bincount(classes, minlength=labels.max() + 1)[labels]


def keep_labels(contents: np.ndarray, labels: np.ndarray, per_class: int, seed: int) -> np.ndarray:
    """A mask of `per_class` distinct samples of each class. A larger choice holds the smaller."""
    group = np.unique(contents, return_inverse=True)[1]
    first = np.unique(labels * len(labels) + group, return_index=True)[1]
    kept = np.zeros(len(labels), bool)
    kept[first] = _random_ranks(contents[first], labels[first], seed, "labels") < per_class
    return kept


def _random_ranks(contents: np.ndarray, labels: np.ndarray, seed: int, purpose: str) -> np.ndarray:
    """Each sample's rank within its class, from 0, in an order drawn by hashing."""
    salt = f"{purpose} {seed} ".encode()
    draws = np.array([xxhash.xxh3_64_intdigest(salt + c) for c in contents.tolist()], np.uint64)
    return ranks_in_class(labels, draws)
