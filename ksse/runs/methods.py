"""The methods of a run, and the data that they are lent."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch

from ksse.arrays import as_features
from ksse.estimators.base import FeatureClassifier
from ksse.estimators.classifier import KSSEClassifier
from ksse.estimators.labelled import HashedRows
from ksse.estimators.sampling import hash_order
from ksse.evaluation.plan import Rows
from ksse.features.classifier import backbone_classifier
from ksse.features.sets import FeatureSets

BACKBONE_CLASSIFIER = "backbone_classifier"


@dataclass(frozen=True)
class Method:
    estimator: Any  # unfitted, with fit, predict_proba and classes_
    saved: bool  # whether its fit goes into the model file
    settings: Any  # with the seed and data, all that decides its results; None: this job's alone


@dataclass
class BackboneClassifier:
    """The backbone's own last layer, cut down to the data's classes. It learns nothing."""

    weight: torch.Tensor
    bias: torch.Tensor

    @classmethod
    def of(cls, sets: FeatureSets, cache_dir: str | None) -> Self | None:
        """None unless the backbone was trained on all of the classes."""
        layer = backbone_classifier(sets.backbone, sets.class_names, cache_dir)
        return None if layer is None else cls(*layer)

    @property
    def classes_(self) -> np.ndarray:
        return np.arange(len(self.bias))

    def predict_proba(self, X: Any) -> np.ndarray:
        logits = torch.addmm(self.bias, torch.as_tensor(X).float(), self.weight.T)
        return logits.double().softmax(1).numpy()


def is_shipped(estimator: Any) -> bool:
    """Only ksse's own classes can be restored from a file. A subclass would lose its changes."""
    return isinstance(estimator, FeatureClassifier) and type(estimator).__module__[:5] == "ksse."


@dataclass(frozen=True)
class Comparison:
    """Methods side by side, on one data set."""

    methods: dict[str, Method]
    sets: FeatureSets
    seed: int
    device: torch.device
    trainer: dict[str, Any]  # options for Lightning
    protocol: str

    @cached_property
    def ksse_names(self) -> list[str]:
        methods = self.methods.items()
        return [name for name, method in methods if isinstance(method.estimator, KSSEClassifier)]

    @property
    def follows_paper(self) -> bool:
        first = self.methods[self.ksse_names[0]].estimator if self.ksse_names else self
        return first.protocol == "paper"

    @cached_property
    def frozen_rows(self) -> np.ndarray | None:
        """Under the paper's protocol KSSE learns from these alone, and so does every method."""
        if not (self.ksse_names and self.follows_paper):
            return None
        estimator = self.methods[self.ksse_names[0]].estimator
        return estimator.training_rows(*self.lend(estimator, self.sets.rows("train")))

    @cached_property
    def precedence(self) -> np.ndarray:
        """An order of the classes that their samples decide, and not their names, to break ties."""
        train, count = self.sets.rows("train"), len(self.sets.class_names)
        labels = self.sets.train.labels.numpy()
        present, first = np.unique(
            labels[hash_order(self._rows.hashes[train], labels)], return_index=True
        )
        return np.bincount(present, first, count)

    def lend(self, estimator: Any, rows: Rows) -> tuple[Any, np.ndarray]:
        """Features and labels. Somebody else's head gets copies, because it may work in place."""
        labels = self.sets.labelled.labels[rows].numpy().copy()
        if is_shipped(estimator):
            return self._rows[rows], labels
        return self.sets.labelled.features[rows].numpy().copy(), labels

    @cached_property
    def _rows(self) -> HashedRows:
        return HashedRows.of(
            as_features(self.sets.labelled.features), self.seed % 2**63, self.device
        )
