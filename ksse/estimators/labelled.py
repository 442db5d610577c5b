"""Rows with their hashes, and labelled rows in an order that ignores the order they came in."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch

from ksse.digests import fingerprint, row_hashes
from ksse.estimators.dense import resident
from ksse.estimators.sampling import hash_order, held_out_rows


@dataclass(frozen=True)
class HashedRows:
    """Checked features, on the device if they fit there, with each row's seeded hash.

    ksse's estimators accept this in place of X, so that a run hashes and uploads its features once.
    """

    values: torch.Tensor
    hashes: np.ndarray
    seed: int

    @classmethod
    def of(cls, features: torch.Tensor, seed: int, device: torch.device) -> Self:
        return cls(resident(features, device), row_hashes(features, seed), seed)

    def __len__(self) -> int:
        return len(self.hashes)

    def __getitem__(self, which: np.ndarray | slice) -> Self:
        return replace(self, values=self.values[which], hashes=self.hashes[which])


@dataclass(frozen=True)
class LabelledRows:
    """`features[rows]`, with their class numbers. The features themselves are never copied."""

    features: torch.Tensor
    rows: np.ndarray
    labels: np.ndarray
    hashes: np.ndarray

    @classmethod
    def in_hash_order(cls, given: HashedRows, labels: np.ndarray) -> Self:
        """Order by hash and then by label: rows that still tie are interchangeable."""
        order = hash_order(given.hashes, labels)
        return cls(given.values, order, labels[order].astype(np.int64), given.hashes[order])

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, which: np.ndarray | slice) -> Self:
        return replace(
            self, rows=self.rows[which], labels=self.labels[which], hashes=self.hashes[which]
        )

    @property
    def fingerprint(self) -> str:
        return fingerprint(self.hashes, self.labels)

    def with_held_out_last(self) -> tuple[Self, int]:
        """The same rows, ending in a stratified part to choose settings on; and where it starts."""
        held = held_out_rows(self.labels)
        return self[np.argsort(held, kind="stable")], int((~held).sum())
