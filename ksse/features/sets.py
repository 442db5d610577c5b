"""What a run learns from: features and labels, split and fingerprinted."""

from dataclasses import dataclass
from typing import Any

import torch

from ksse import digests


@dataclass(frozen=True)
class Split:
    """Labelled rows, in the order of their source."""

    features: torch.Tensor  # (N, D) float32, or float64 from a file that holds it
    labels: torch.Tensor  # (N,) int64 positions in `class_names`

    def __len__(self) -> int:
        return len(self.labels)


@dataclass(frozen=True)
class FeatureSets:
    """A data set as a run sees it. A class may be missing from any one split."""

    train: Split
    val: Split
    test: Split
    unlabelled: torch.Tensor | None  # (U, D)
    class_names: list[str]
    fingerprint: str  # of every row and label above, in order: it changes with the split
    source_fingerprint: str  # of the data before splitting: the same for every seed
    validation_indices: list[int] | None  # rows cut from the source's train; None if given
    notes: list[str]  # what a reader of the results must know
    backbone: dict[str, Any] | None  # plain types; None when the source gave features

    @property
    def origin(self) -> str:
        """A fingerprint of the source and of what made its features, alike for every seed."""
        made_by = self.backbone and [self.backbone[key] for key in ("weights_digest", "precision")]
        return digests.fingerprint(self.source_fingerprint, made_by)
