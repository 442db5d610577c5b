"""What a run learns from: features and labels, split and fingerprinted."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ksse import digests

SPLITS = ("train", "val", "test")


@dataclass(frozen=True)
class Split:
    """Labelled rows, in the order of their source."""

    features: torch.Tensor  # (N, D) float32, or float64 from a file that holds it
    labels: torch.Tensor  # (N,) int64 positions in `class_names`

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: slice | np.ndarray) -> "Split":
        return Split(self.features[rows], self.labels[rows])


@dataclass(frozen=True)
class FeatureSets:
    """A data set as a run sees it. A class may be missing from any one split."""

    labelled: Split  # train, val and test, one after another, so that joining two copies nothing
    sizes: dict[str, int]
    cut: tuple[str, ...]  # the splits that ksse cut from the source's training samples
    label_budget: int | None  # labels per class, if methods may see no others
    split_keys: np.ndarray  # for the rows of train, and of val if it was cut; equal for copies
    source_rows: np.ndarray  # each labelled row's number in the source: the same for every seed
    name: Callable[[int], str]  # a labelled row's path, or its place in a feature file
    unlabelled: torch.Tensor | None  # (U, D)
    class_names: list[str]
    fingerprint: str  # of every row and label above, in order: it changes with the split
    source_fingerprint: str  # of the data before splitting: the same for every seed
    validation_indices: list[int] | None  # rows cut from the source's train; None if given
    notes: list[str]  # what a reader of the results must know
    backbone: dict[str, Any] | None  # plain types; None when the source gave features

    def rows(self, split: str) -> slice:
        start = sum(self.sizes[earlier] for earlier in SPLITS[: SPLITS.index(split)])
        return slice(start, start + self.sizes[split])

    @property
    def train(self) -> Split:
        return self.labelled[self.rows("train")]

    @property
    def val(self) -> Split:
        """Empty if no class could spare a sample."""
        return self.labelled[self.rows("val")]

    @property
    def test(self) -> Split:
        return self.labelled[self.rows("test")]

    @property
    def origin(self) -> str:
        """A fingerprint of the source and of what made its features, alike for every seed."""
        made_by = self.backbone and [self.backbone[key] for key in ("weights_digest", "precision")]
        return digests.fingerprint(self.source_fingerprint, made_by)
