"""The rows that graphs are built on: which have labels, which are kept, and in what order."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Self

import numpy as np
import torch

from ksse.arrays import row_chunks
from ksse.digests import positions
from ksse.estimators.dense import gather
from ksse.estimators.labelled import LabelledRows
from ksse.estimators.sampling import stratified_subset
from ksse.estimators.scaling import ChannelScale

UNLABELLED = -1


def sortable_labels(y: Any) -> Any:
    """Names mixed with the number -1, as scikit-learn's semi-supervised estimators take them."""
    labels = y if isinstance(y, torch.Tensor) else np.asarray(y)
    if labels.dtype == object and any(isinstance(label, str) for label in labels.flat):
        return np.where(labels == UNLABELLED, str(UNLABELLED), labels)
    return y


def unlabelled_class(classes: np.ndarray) -> int | None:
    """The place of -1 among `classes`. Beside +1 alone it is a class, as in binary data."""
    names = classes.tolist()
    marks = (place for place, name in enumerate(names) if name in (UNLABELLED, str(UNLABELLED)))
    return None if names == [UNLABELLED, 1] else next(marks, None)


def without_class(labelled: LabelledRows, number: int) -> LabelledRows:
    others = labelled[labelled.labels != number]
    return replace(others, labels=others.labels - (others.labels > number))


@dataclass(frozen=True)
class Nodes:
    """Labelled rows and then distinct unlabelled ones, in an order that their values decide."""

    rows: torch.Tensor  # (N, D) float32, scaled, and where the training features were
    labels: torch.Tensor  # (L,) of the first rows
    hashes: np.ndarray  # (N,) of the rows as they were given

    @classmethod
    def of_labelled(cls, train: LabelledRows, scale: ChannelScale, limit: int) -> Self:
        """At most `limit` rows, in the classes' proportions, but one of every class."""
        train = train[stratified_subset(train.labels, max(limit, train.labels.max() + 1))]
        shape, device = (len(train), train.features.shape[1]), train.features.device
        rows = gather(scale.chunks(train.features, train.rows, device), shape, device)
        return cls(rows, torch.from_numpy(train.labels), train.hashes)

    def with_unlabelled(
        self, features: torch.Tensor, hashes: np.ndarray, scale: ChannelScale, limit: int
    ) -> Self:
        """Filled up to `limit` rows from those of `features` that are not here yet."""
        hashes, distinct = np.unique(hashes, return_index=True)
        new = np.flatnonzero(self.find(hashes) < 0)[: max(limit - len(self.rows), 0)]
        device = self.rows.device
        rows = self.followed_by(scale.chunks(features, distinct[new], device), len(new), device)
        return replace(self, rows=rows, hashes=np.concatenate([self.hashes, hashes[new]]))

    def find(self, hashes: np.ndarray) -> np.ndarray:
        """The first node with each of `hashes`, or -1."""
        return positions(hashes, self.hashes)

    def followed_by(
        self, chunks: Iterable[torch.Tensor], count: int, device: torch.device
    ) -> torch.Tensor:
        """A copy of the rows, and `count` more."""
        shape = len(self.rows) + count, self.rows.shape[1]
        return gather(chain(row_chunks(self.rows), chunks), shape, device).to(device)

    def state(self) -> dict[str, torch.Tensor]:
        hashes = torch.from_numpy(self.hashes.view(np.uint8).copy())
        return {"rows": self.rows.cpu(), "labels": self.labels, "hashes": hashes}

    @classmethod
    def from_state(cls, state: dict[str, torch.Tensor]) -> Self:
        return cls(state["rows"], state["labels"], state["hashes"].numpy().view("S16"))
