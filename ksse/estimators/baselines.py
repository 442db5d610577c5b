"""The linear probe and weighted k-NN that every KSSE result is shown beside."""

from collections.abc import Mapping
from itertools import product
from typing import Any, Self

import numpy as np
import torch
from torch.nn.functional import normalize

from ksse.arrays import positive_number, whole_number
from ksse.devices import choose_device
from ksse.estimators.base import ClassWeight, FeatureClassifier
from ksse.estimators.dense import gather, on_its_device
from ksse.estimators.labelled import LabelledRows
from ksse.estimators.linear.head import LinearHead, fit_head, given_choice
from ksse.estimators.linear.search import Sample
from ksse.estimators.neighbours import nearest_neighbours
from ksse.estimators.sampling import merge_hashes
from ksse.estimators.scaling import ChannelScale

_NEIGHBOUR_COUNTS = (20, 10, 50, 5, 100, 3, 200, 1)  # a tie goes to the earlier
_TEMPERATURES = (0.07, 0.15, 0.03)


class LinearProbe(FeatureClassifier):
    """Logistic regression on the features: KSSE's head, without the graph.

    `penalty` is scikit-learn's 1 / C, on standardised features. If None, it and the features'
    scaling are chosen exactly as KSSE's are.
    """

    stored_name = "LinearProbe"

    def __init__(
        self,
        penalty: float | None = None,
        *,
        class_weight: ClassWeight = None,
        device: str = "auto",
        random_state: Any = 0,
    ) -> None:
        self.penalty = penalty
        self.class_weight = class_weight
        self.device = device
        self.random_state = random_state

    @on_its_device
    def fit(
        self,
        X: Any,
        y: Any,
        X_val: Any = None,
        y_val: Any = None,
        tuned: Mapping[str, Any] | None = None,
    ) -> Self:
        """`tuned` is the summary of an earlier fit, whose settings are then kept."""
        penalty = None if self.penalty is None else positive_number(self.penalty, "penalty")
        device, choice = choose_device(self.device), given_choice(penalty, tuned)
        train, validation = self._begin_fit(X, y, X_val, y_val)
        weights = self._class_weights(self.class_weight, train.labels)
        self.scale_ = ChannelScale.of_rows(train.features, train.rows)

        def sample(part: LabelledRows) -> Sample:
            chunks = self.scale_.chunks(part.features, part.rows, device)
            rows = gather(chunks, (len(part), self.n_features_in_), device)
            return Sample(rows, part.labels, weights)

        held = None if validation is None or choice else sample(validation)
        self.head_ = fit_head(sample(train), held, self.scale_, choice, device)
        return self._end_fit()

    @on_its_device
    def predict_proba(self, X: Any) -> np.ndarray:
        queries = self._queries(X)
        chunks = self.scale_.chunks(queries, None, choose_device(self.device))
        return self.head_.probabilities(chunks, len(queries))

    def summary(self) -> dict[str, Any]:
        return self.head_.summary()

    def _fitted_state(self) -> dict[str, Any]:
        return {"scale": self.scale_.state(), "head": self.head_.state()}

    @staticmethod
    def _from_version_1(fitted: dict[str, Any]) -> dict[str, Any]:
        return fitted | {"head": LinearHead.from_version_1(fitted["head"])}

    def _restore(self, fitted: dict[str, Any]) -> None:
        self.scale_ = ChannelScale(**fitted["scale"])
        self.head_ = LinearHead.from_state(fitted["head"])


class WeightedKNN(FeatureClassifier):
    """Neighbours by cosine on standardised features, each voting exp(cosine / temperature).

    A setting left as None is chosen by validation accuracy, from one neighbour search.
    `class_weight` multiplies the votes.
    """

    stored_name = "WeightedKNN"

    def __init__(
        self,
        n_neighbours: int | None = None,
        *,
        temperature: float | None = None,
        class_weight: ClassWeight = None,
        device: str = "auto",
        random_state: Any = 0,
    ) -> None:
        self.n_neighbours = n_neighbours
        self.temperature = temperature
        self.class_weight = class_weight
        self.device = device
        self.random_state = random_state

    @on_its_device
    def fit(
        self,
        X: Any,
        y: Any,
        X_val: Any = None,
        y_val: Any = None,
        tuned: Mapping[str, Any] | None = None,
    ) -> Self:
        counts = [tuned["n_neighbours"]] if tuned else list(_NEIGHBOUR_COUNTS)
        temperatures = [tuned["temperature"]] if tuned else list(_TEMPERATURES)
        if self.n_neighbours is not None:
            counts = [whole_number(self.n_neighbours, "n_neighbours")]
        if self.temperature is not None:
            temperatures = [positive_number(self.temperature, "temperature")]
        device = choose_device(self.device)
        train, validation = self._begin_fit(X, y, X_val, y_val)
        self.scale_ = ChannelScale.of_rows(train.features, train.rows)
        weights = self._class_weights(self.class_weight, train.labels)
        self.class_weights_ = torch.ones(len(self.classes_)) if weights is None else weights
        train, kept = train.with_held_out_last() if validation is None else (train, len(train))
        self.keys_ = self._unit_rows(train.features, train.rows, device)
        self.key_labels_ = torch.from_numpy(train.labels)

        settings = list(product(counts, temperatures))
        held = train[kept:] if validation is None else validation
        if len(held) and len(settings) > 1:
            queries = self._unit_rows(held.features, held.rows, device)
            found = nearest_neighbours(queries, self.keys_[:kept], max(counts), device)
            truth = torch.from_numpy(held.labels).to(device)
            cost = self.class_weights_.to(device, torch.float64)[truth]
            settings.sort(
                key=lambda s: float(cost[self._votes(*found, *s).argmax(1) != truth].sum())
            )
        self.n_neighbours_, self.temperature_ = settings[0]
        return self._end_fit()

    @on_its_device
    def predict_proba(self, X: Any) -> np.ndarray:
        queries, device = self._hashed_queries(X), choose_device(self.device)
        distinct, place = merge_hashes(queries.hashes)  # or row order could break a near tie
        unit = self._unit_rows(queries.values, distinct, device)
        cosines, keys = nearest_neighbours(unit, self.keys_, self.n_neighbours_, device)
        votes = self._votes(cosines[place], keys[place], self.n_neighbours_, self.temperature_)
        return votes.cpu().numpy()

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
        labels = self.key_labels_.to(keys.device)[keys[:, :count]]
        emphasis = self.class_weights_.to(keys.device, torch.float64).clamp(min=1e-300).log()
        weights = (cosines[:, :count].double() / temperature + emphasis[labels]).softmax(1)
        rows = torch.arange(len(keys), device=keys.device)[:, None].expand_as(labels)
        # Unlike scatter_add_, this sums in a fixed order on a GPU, so a resume gives the same bits.
        votes = weights.new_zeros(len(keys), len(self.classes_))
        return votes.index_put_((rows, labels), weights, accumulate=True)

    def _fitted_state(self) -> dict[str, Any]:
        keys = {"keys": self.keys_.cpu(), "labels": self.key_labels_}
        weights = {"class_weights": self.class_weights_}
        return {"scale": self.scale_.state(), **keys, **weights, **self.summary()}

    @staticmethod
    def _from_version_1(fitted: dict[str, Any]) -> dict[str, Any]:
        return fitted | {"class_weights": torch.ones(int(fitted["labels"].max()) + 1)}

    def _restore(self, fitted: dict[str, Any]) -> None:
        self.scale_ = ChannelScale(**fitted["scale"])
        self.keys_, self.key_labels_ = fitted["keys"], fitted["labels"]
        self.class_weights_ = fitted["class_weights"]
        self.n_neighbours_, self.temperature_ = fitted["n_neighbours"], fitted["temperature"]
