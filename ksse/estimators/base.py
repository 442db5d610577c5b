"""What every classifier shares: checked input, labels of any type, and a storable state."""

import numbers
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any, ClassVar, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import assert_all_finite, check_array, check_random_state, column_or_1d
from sklearn.utils.multiclass import type_of_target
from sklearn.utils.validation import check_is_fitted, validate_data

from ksse.arrays import as_features, whole_number
from ksse.errors import InputError
from ksse.estimators.labelled import LabelledRows

STATE_VERSION = 1
# A stored name is looked up here, never imported, so that a state cannot run code.
_HOMES = {
    "KSSEClassifier": "ksse.estimators.classifier",
    "LinearProbe": "ksse.estimators.baselines",
    "WeightedKNN": "ksse.estimators.baselines",
    "SelfConsistentClassifier": "ksse.estimators.self_consistent",
}
_MACHINE_SETTINGS = {"backend", "device", "distributed"}


class FeatureClassifier(ClassifierMixin, BaseEstimator, ABC):
    """Subclasses write `fit`, `predict_proba`, `summary`, `_fitted_state` and `_restore`."""

    stored_name: ClassVar[str]
    random_state: Any

    @abstractmethod
    def predict_proba(self, X: Any) -> np.ndarray:
        """Float64 probabilities (queries, classes), in the order of `classes_`."""

    @abstractmethod
    def summary(self) -> dict[str, Any]:
        """What the fit chose and found, as JSON values."""

    @abstractmethod
    def _fitted_state(self) -> dict[str, Any]: ...

    @abstractmethod
    def _restore(self, fitted: dict[str, Any]) -> None: ...

    def predict(self, X: Any) -> np.ndarray:
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        return super().score(X, _as_labels(y, len(X), "y"), sample_weight)

    def state(self) -> dict[str, Any]:
        """The fitted estimator as tensors and plain types, for `restore_estimator`."""
        check_is_fitted(self)
        settings = {
            name: value.item() if isinstance(value, np.generic) else value
            for name, value in self.get_params(deep=False).items()
            if isinstance(value, str | numbers.Real) and name not in _MACHINE_SETTINGS
        }
        names = getattr(self, "feature_names_in_", None)
        return {
            "estimator": self.stored_name,
            "state_version": STATE_VERSION,
            "settings": settings,
            "seed": self.seed_,
            "classes": np.array(self.classes_.tolist()).tolist(),
            "class_dtype": self.classes_.dtype.str,
            "channels": self.n_features_in_,
            "channel_names": None if names is None else names.tolist(),
            "fitted": self._fitted_state(),
        }

    def __sklearn_is_fitted__(self) -> bool:
        return getattr(self, "_is_fitted", False)

    def _begin_fit(
        self, X: Any, y: Any, X_val: Any = None, y_val: Any = None
    ) -> tuple[LabelledRows, LabelledRows | None]:
        """Check the data, set `classes_` and `seed_`, and put the rows in hash order."""
        self._is_fitted = False
        if (X_val is None) != (y_val is None):
            raise InputError("give both X_val and y_val, or neither")
        features = self._features(X, "X", reset=True)
        self.classes_, labels = np.unique(_as_labels(y, len(features), "y"), return_inverse=True)
        if len(self.classes_) < 2:
            raise InputError("y holds one class; a classifier needs at least two")
        if isinstance(self.random_state, np.random.RandomState | None):
            self.seed_ = int(check_random_state(self.random_state).randint(2**31 - 1))
        else:
            self.seed_ = whole_number(self.random_state, "random_state", minimum=0) % 2**63
        train = LabelledRows.in_hash_order(features, labels, self.seed_)
        return train, None if X_val is None else self._validation(X_val, y_val)

    def _end_fit(self) -> Self:
        self._is_fitted = True
        return self

    def _validation(self, X_val: Any, y_val: Any) -> LabelledRows:
        features = self._features(X_val, "X_val")
        number_of = {label: number for number, label in enumerate(self.classes_.tolist())}
        given = _as_labels(y_val, len(features), "y_val").tolist()
        labels = np.array([number_of.get(label, -1) for label in given])
        if labels.max() < 0:
            raise InputError("y_val holds none of the classes in y")
        validation = LabelledRows.in_hash_order(features, labels, self.seed_)
        return validation[validation.labels >= 0]  # no setting gets an unseen class right

    def _queries(self, X: Any) -> torch.Tensor:
        check_is_fitted(self)
        return self._features(X, "X")

    def _features(self, X: Any, name: str, reset: bool = False) -> torch.Tensor:
        with _input_errors():
            values = X
            if not isinstance(X, torch.Tensor):
                floats = [np.float64, np.float32, np.float16]
                values = check_array(X, dtype=floats, ensure_all_finite=False, input_name=name)
            features = as_features(values, f"the features in {name}")
            validate_data(self, X, reset=reset, skip_check_array=True)
        return features


def restore_estimator(state: dict[str, Any], **settings: Any) -> FeatureClassifier:
    """The estimator that `state()` described, ready to predict.

    `backend`, `device`, `distributed` and callables are not stored; pass them as `settings`.
    """
    name, version = state.get("estimator"), state.get("state_version")
    if name not in _HOMES or version != STATE_VERSION:
        raise InputError(
            f"cannot restore estimator {name!r} with state version {version}: this release reads "
            f"version {STATE_VERSION} of {', '.join(_HOMES)}"
        )
    estimator = getattr(import_module(_HOMES[name]), name)(**{**state["settings"], **settings})
    estimator.seed_ = state["seed"]
    estimator.classes_ = np.array(state["classes"], dtype=state["class_dtype"])
    estimator.n_features_in_ = state["channels"]
    if state["channel_names"] is not None:
        estimator.feature_names_in_ = np.array(state["channel_names"], dtype=object)
    estimator._restore(state["fitted"])
    return estimator._end_fit()


def _as_labels(y: Any, count: int, name: str) -> np.ndarray:
    if y is None:
        raise InputError("this classifier requires y to be passed, but the target y is None")
    if isinstance(y, torch.Tensor):
        y = y.detach().cpu()
    elif isinstance(y, np.ndarray) and y.dtype.kind == "T":  # scikit-learn lacks these strings
        y = y.astype(object)
    with _input_errors():
        labels = column_or_1d(y, warn=True)
        assert_all_finite(labels, input_name=name)
        try:
            kind = type_of_target(labels, name)
        except TypeError:  # bytes, or strings mixed with something else
            kind = "unknown"
    if kind not in ("binary", "multiclass"):
        raise InputError(
            f"Unknown label type: {name} is {kind} ({labels.dtype}), but must be all integers or "
            "all strings, with none missing"
        )
    if len(labels) != count:
        raise InputError(f"{name} has {len(labels)} labels for {count} rows of features")
    return labels


@contextmanager
def _input_errors() -> Iterator[None]:
    """scikit-learn's complaints about input, as ours and on one line."""
    try:
        yield
    except ValueError as error:
        raise InputError(" ".join(str(error).split())) from None
