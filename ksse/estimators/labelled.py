"""Labelled rows in an order that does not depend on the order they came in."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch

from ksse.digests import fingerprint, row_hashes
from ksse.estimators.sampling import held_out_rows


@dataclass(frozen=True)
class LabelledRows:
    """`features[rows]`, with their class numbers. The features themselves are never copied."""

    features: torch.Tensor
    rows: np.ndarray
    labels: np.ndarray
    fingerprint: str  # of all the rows and labels, in whatever order they came

    @classmethod
    def in_hash_order(cls, features: torch.Tensor, labels: np.ndarray, seed: int) -> Self:
        """Order by hash and then by label: rows that still tie are interchangeable."""
        hashes = row_hashes(features, seed)
        order = np.lexsort((labels, hashes))
        ordered = labels[order].astype(np.int64)
        return cls(features, order, ordered, fingerprint(hashes[order], ordered))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, which: np.ndarray | slice) -> Self:
        return replace(self, rows=self.rows[which], labels=self.labels[which])

    def with_held_out_last(self) -> tuple[Self, int]:
        """The same rows, ending in a stratified part to choose settings on; and where it starts."""
        held = held_out_rows(self.labels)
        return self[np.argsort(held, kind="stable")], int((~held).sum())
