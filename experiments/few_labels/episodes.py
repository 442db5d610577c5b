"""Seeded label splits. Validation episodes never touch a test row."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

Rows = tuple[np.ndarray, np.ndarray]  # features and class numbers


@dataclass(frozen=True, eq=False)
class Episode:
    features: np.ndarray
    labels: np.ndarray
    queries: np.ndarray
    truth: np.ndarray

    def accuracy(self, predictions: np.ndarray) -> float:
        return 100 * float((predictions == self.truth).mean())


@cache
def load(path: Path, split: str) -> Rows:
    stored = np.load(path)
    labels = np.unique(stored[f"{split}_labels"], return_inverse=True)[1]
    return stored[f"{split}_features"].astype(np.float32), labels


def shuffled_classes(labels: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    return [rng.permutation(np.flatnonzero(labels == label)) for label in np.unique(labels)]


def test_episode(path: Path, per_class: int, seed: int) -> Episode:
    """Labels from the train split, and the whole test split as queries."""
    features, labels = load(path, "train")
    classes = shuffled_classes(labels, np.random.default_rng([1, seed]))
    known = np.concatenate([rows[:per_class] for rows in classes])
    return Episode(features[known], labels[known], *load(path, "test"))


def validation_episode(path: Path, per_class: int, seed: int) -> Episode:
    """Labels and queries both from the train split, with at least a quarter left as queries."""
    features, labels = load(path, "train")
    classes = shuffled_classes(labels, np.random.default_rng([0, seed]))
    per_class = min(per_class, 3 * len(classes[0]) // 4)
    asked = len(load(path, "test")[1]) // len(classes)
    known = np.concatenate([rows[:per_class] for rows in classes])
    rest = np.concatenate([rows[per_class:][:asked] for rows in classes])
    return Episode(features[known], labels[known], features[rest], labels[rest])
