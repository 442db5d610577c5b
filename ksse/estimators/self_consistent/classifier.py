"""`SelfConsistentClassifier`: input, blocks of queries, and the blend with the probe."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any, Self

import numpy as np
import torch

from ksse.arrays import whole_number
from ksse.errors import InputError
from ksse.estimators.base import FeatureClassifier
from ksse.estimators.dense import choose_device, gather
from ksse.estimators.head import LinearHead, fit_head
from ksse.estimators.labelled import LabelledRows
from ksse.estimators.placement import merge_rows
from ksse.estimators.scaling import ChannelScale
from ksse.estimators.self_consistent.geometry import compressed_rows, tempered_scale
from ksse.estimators.self_consistent.loop import GroundState, LoopSettings, settle
from ksse.estimators.self_consistent.spins import OPERATORS
from ksse.estimators.self_consistent.trust import Trust

MODES = ("transductive", "inductive")


class SelfConsistentClassifier(FeatureClassifier):
    """A Kohn-Sham loop on a nearest-neighbour graph, blended with the linear probe."""

    stored_name = "SelfConsistentClassifier"

    def __init__(
        self,
        mode: str = "transductive",
        *,
        n_neighbours: int = 10,
        n_components: int = 128,
        operator: str = "bethe_hessian",
        backend: str = "auto",
        device: str = "auto",
        random_state: Any = 0,
    ) -> None:
        self.mode = mode
        self.n_neighbours = n_neighbours
        self.n_components = n_components
        self.operator = operator
        self.backend = backend
        self.device = device
        self.random_state = random_state

    def fit(
        self, X: Any, y: Any, X_val: Any = None, y_val: Any = None, X_unlabelled: Any = None
    ) -> Self:
        for name, choices in ("mode", MODES), ("operator", OPERATORS):
            if getattr(self, name) not in choices:
                raise InputError(f"{name} must be one of {choices}, not {getattr(self, name)!r}")
        device = choose_device(self.device)
        train, validation = self._begin_fit(X, y, X_val, y_val)
        extras = [] if X_unlabelled is None else [self._features(X_unlabelled, "X_unlabelled")]
        if self.classes_.tolist()[0] == -1 and validation is None:
            extras.append(train.features[train.rows[train.labels == 0]])
            train, self.classes_ = train[train.labels > 0], self.classes_[1:]
            train = LabelledRows(train.features, train.rows, train.labels - 1, train.fingerprint)
        self.standard_ = ChannelScale.of_rows(train.features, train.rows)
        self.labels_ = torch.from_numpy(train.labels)
        rows = [self._rows(train.features, train.rows)]
        if extras:
            extra = torch.cat([part.double() for part in extras])
            rows.append(self._rows(extra, merge_rows(extra, self.seed_)[0]))
        self.rows_ = torch.cat(rows)

        def encode(labelled: LabelledRows) -> Iterator[torch.Tensor]:
            return self.standard_.chunks(labelled.features, labelled.rows, device)

        classes = len(self.classes_)
        self.probe_ = fit_head(encode, train, validation, classes, None, device)
        self.trust_ = Trust.untested(self._probe_scores(train.features, train.rows))
        self.ground_ = None
        if self.mode == "inductive":
            self.ground_ = settle(self.rows_, self.labels_.to(device), self._settings())
        return self._end_fit()

    def predict_proba(self, X: Any) -> np.ndarray:
        queries = self._queries(X)
        distinct, place = merge_rows(queries, self.seed_)
        rows = self._rows(queries, distinct)
        if self.ground_ is not None:
            scores = self.ground_.extend(rows, self._settings())
        else:
            nodes = torch.cat([self.rows_.to(rows), rows])
            found = settle(nodes, self.labels_.to(rows.device), self._settings())
            scores = found.scores()[len(self.rows_) :]
        probe = self._probe_scores(queries, distinct)
        return self.trust_.probabilities(scores.cpu(), probe, self.trust_.share).numpy()[place]

    def summary(self) -> dict[str, Any]:
        return {"trust": self.trust_.share, "penalty": self.probe_.penalty}

    def _settings(self) -> LoopSettings:
        return LoopSettings(
            len(self.classes_),
            whole_number(self.n_neighbours, "n_neighbours"),
            whole_number(self.n_components, "n_components"),
            self.operator,
            self.backend,
        )

    def _rows(self, features: torch.Tensor, rows: np.ndarray) -> torch.Tensor:
        device = choose_device(self.device)
        chunks = compressed_rows(tempered_scale(self.standard_), features, rows, device)
        return gather(chunks, (len(rows), features.shape[1]), device)

    def _probe_scores(self, features: torch.Tensor, rows: np.ndarray) -> torch.Tensor:
        chunks = self.standard_.chunks(features, rows, choose_device(self.device))
        return torch.from_numpy(self.probe_.probabilities(chunks, len(rows))).clamp_(1e-300).log_()

    def _fitted_state(self) -> dict[str, Any]:
        return {
            "scale": self.standard_.state(),
            "rows": self.rows_.cpu(),
            "labels": self.labels_,
            "probe": self.probe_.state(),
            "trust": asdict(self.trust_),
            "ground": self.ground_ and self.ground_.state(),
        }

    def _restore(self, fitted: dict[str, Any]) -> None:
        self.standard_ = ChannelScale(**fitted["scale"])
        self.rows_, self.labels_ = fitted["rows"], fitted["labels"]
        self.probe_, self.trust_ = LinearHead.from_state(fitted["probe"]), Trust(**fitted["trust"])
        self.ground_ = fitted["ground"] and GroundState.from_state(fitted["ground"])
