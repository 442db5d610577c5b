"""The linear probe and weighted k-NN that every KSSE result is shown beside."""

from collections.abc import Iterator
from itertools import product
from typing import Any, Self

import numpy as np
import torch
from torch.nn.functional import normalize

from ksse.arrays import positive_number, whole_number
from ksse.devices import choose_device
from ksse.estimators.base import FeatureClassifier
from ksse.estimators.dense import full_precision, gather
from ksse.estimators.labelled import LabelledRows
from ksse.estimators.linear.head import LinearHead, fit_head
from ksse.estimators.neighbours import nearest_neighbours
from ksse.estimators.sampling import merge_rows
from ksse.estimators.scaling import ChannelScale

_NEIGHBOUR_COUNTS = (20, 10, 50, 5, 100, 3, 200, 1)  # a tie goes to the earlier
_TEMPERATURES = (0.07, 0.15, 0.03)


class LinearProbe(FeatureClassifier):
    """Logistic regression on standardised features: KSSE's head, without the graph.

    `penalty` is scikit-learn's 1 / C. If None it is chosen exactly as KSSE's is.
    """

    stored_name = "LinearProbe"

    def __init__(
        self, penalty: float | None = None, *, device: str = "auto", random_state: Any = 0
    ) -> None:
        self.penalty = penalty
        self.device = device
        self.random_state = random_state

    @full_precision()
    def fit(self, X: Any, y: Any, X_val: Any = None, y_val: Any = None) -> Self:
        penalty = None if self.penalty is None else positive_number(self.penalty, "penalty")
        device = choose_device(self.device)
        train, validation = self._begin_fit(X, y, X_val, y_val)
        self.scale_ = ChannelScale.of_rows(train.features, train.rows)

        def encode(labelled: LabelledRows) -> Iterator[torch.Tensor]:
            return self.scale_.chunks(labelled.features, labelled.rows, device)

        self.head_ = fit_head(encode, train, validation, len(self.classes_), penalty, device)
        return self._end_fit()

    @full_precision()
    def predict_proba(self, X: Any) -> np.ndarray:
        queries = self._queries(X)
        chunks = self.scale_.chunks(queries, None, choose_device(self.device))
        return self.head_.probabilities(chunks, len(queries))

    def summary(self) -> dict[str, Any]:
        return self.head_.summary()

    def _fitted_state(self) -> dict[str, Any]:
        return {"scale": self.scale_.state(), "head": self.head_.state()}

    def _restore(self, fitted: dict[str, Any]) -> None:
        self.scale_ = ChannelScale(**fitted["scale"])
        self.head_ = LinearHead.from_state(fitted["head"])


class WeightedKNN(FeatureClassifier):
    """Neighbours by cosine on standardised features, each voting exp(cosine / temperature).

    A setting left as None is chosen by validation accuracy, from one neighbour search.
    """

    stored_name = "WeightedKNN"

    def __init__(
        self,
        n_neighbours: int | None = None,
        *,
        temperature: float | None = None,
        device: str = "auto",
        random_state: Any = 0,
    ) -> None:
        self.n_neighbours = n_neighbours
        self.temperature = temperature
        self.device = device
        self.random_state = random_state

    @full_precision()
    def fit(self, X: Any, y: Any, X_val: Any = None, y_val: Any = None) -> Self:
        counts, temperatures = list(_NEIGHBOUR_COUNTS), list(_TEMPERATURES)
        if self.n_neighbours is not None:
            counts = [whole_number(self.n_neighbours, "n_neighbours")]
        if self.temperature is not None:
            temperatures = [positive_number(self.temperature, "temperature")]
        device = choose_device(self.device)
        train, validation = self._begin_fit(X, y, X_val, y_val)
        self.scale_ = ChannelScale.of_rows(train.features, train.rows)
        train, kept = train.with_held_out_last() if validation is None else (train, len(train))
        self.keys_ = self._unit_rows(train.features, train.rows, device)
        self.key_labels_ = torch.from_numpy(train.labels)

        settings = list(product(counts, temperatures))
        held = train[kept:] if validation is None else validation
        if len(held) and len(settings) > 1:
            queries = self._unit_rows(held.features, held.rows, device)
            found = nearest_neighbours(queries, self.keys_[:kept], max(counts), device)
            truth = torch.from_numpy(held.labels).to(device)
            settings.sort(key=lambda s: int((self._votes(*found, *s).argmax(1) != truth).sum()))
        self.n_neighbours_, self.temperature_ = settings[0]
        return self._end_fit()

    @full_precision()
    def predict_proba(self, X: Any) -> np.ndarray:
        queries, device = self._queries(X), choose_device(self.device)
        distinct, place = merge_rows(queries, self.seed_)  # or row order could break a near tie
        unit = self._unit_rows(queries, distinct, device)
        found = nearest_neighbours(unit, self.keys_, self.n_neighbours_, device)
        return self._votes(*found, self.n_neighbours_, self.temperature_).cpu().numpy()[place]

    def summary(self) -> dict[str, Any]:
        return {"n_neighbours": self.n_neighbours_, "temperature": self.temperature_}

    def _unit_rows(
        self, features: torch.Tensor, rows: np.ndarray, device: torch.device
    ) -> torch.Tensor:
        chunks = map(normalize, self.scale_.chunks(features, rows, device))
        return gather(chunks, (len(rows), features.shape[1]), device)

    def _votes(
        self, cosines: torch.Tensor, keys: torch.Tensor, count: int, temperature: float
    ) -> torch.Tensor:
        weights = (cosines[:, :count].double() / temperature).softmax(1)
        labels = self.key_labels_.to(keys.device)[keys[:, :count]]
        return weights.new_zeros(len(keys), len(self.classes_)).scatter_add_(1, labels, weights)

    def _fitted_state(self) -> dict[str, Any]:
        keys = {"keys": self.keys_.cpu(), "labels": self.key_labels_}
        return {"scale": self.scale_.state(), **keys, **self.summary()}

    def _restore(self, fitted: dict[str, Any]) -> None:
        self.scale_ = ChannelScale(**fitted["scale"])
        self.keys_, self.key_labels_ = fitted["keys"], fitted["labels"]
        self.n_neighbours_, self.temperature_ = fitted["n_neighbours"], fitted["temperature"]
