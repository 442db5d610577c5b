"""What every estimator shares: checked input, labels of any type, and a storable state."""

import numbers
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import Any, ClassVar, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import assert_all_finite, check_array, check_random_state, column_or_1d
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import type_of_target
from sklearn.utils.validation import check_is_fitted, validate_data

from ksse.arrays import as_features, whole_number
from ksse.devices import choose_device
from ksse.errors import InputError
from ksse.estimators.labelled import HashedRows, LabelledRows

STATE_VERSION = 2
# A stored name is looked up here, never imported, so that a state cannot run code.
_HOMES = {
    "KSSEClassifier": "ksse.estimators.classifier",
    "KSSEEmbedding": "ksse.estimators.embedding.transformer",
    "LinearProbe": "ksse.estimators.baselines",
    "WeightedKNN": "ksse.estimators.baselines",
    "SelfConsistentClassifier": "ksse.estimators.self_consistent",
}
_MACHINE_SETTINGS = {"backend", "device", "distributed"}

ClassWeight = dict[Any, float] | str | None


class FeatureEstimator(BaseEstimator, ABC):
    """Subclasses write `fit`, `summary`, `_fitted_state` and `_restore`."""

    stored_name: ClassVar[str]
    random_state: Any
    device: str

    @abstractmethod
    def summary(self) -> dict[str, Any]:
        """What the fit chose and found, as JSON values."""

    @abstractmethod
    def _fitted_state(self) -> dict[str, Any]: ...

    @abstractmethod
    def _restore(self, fitted: dict[str, Any]) -> None: ...

    @staticmethod
    def _from_version_1(fitted: dict[str, Any]) -> dict[str, Any]:
        """A fitted state of version 1, as one of the current version that predicts the same."""
        return fitted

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
            "channels": self.n_features_in_,
            "channel_names": None if names is None else names.tolist(),
            "fitted": self._fitted_state(),
        }

    def __sklearn_is_fitted__(self) -> bool:
        return getattr(self, "_is_fitted", False)

    def _check_choice(self, name: str, choices: Sequence[str]) -> None:
        if (value := getattr(self, name)) not in choices:
            raise InputError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")

    def _training_rows(self, X: Any) -> HashedRows:
        """Begin a fit: set `seed_`, and check and hash the features."""
        self._is_fitted = False
        if isinstance(self.random_state, np.random.RandomState | None):
            self.seed_ = int(check_random_state(self.random_state).randint(2**31 - 1))
        else:
            self.seed_ = whole_number(self.random_state, "random_state", minimum=0) % 2**63
        return self._hashed(X, "X", reset=True)

    def _end_fit(self) -> Self:
        self._is_fitted = True
        return self

    def _queries(self, X: Any) -> torch.Tensor:
        check_is_fitted(self)
        return self._features(X, "X")

    def _hashed_queries(self, X: Any) -> HashedRows:
        check_is_fitted(self)
        return self._hashed(X, "X")

    def _hashed(self, X: Any, name: str, reset: bool = False) -> HashedRows:
        features = self._features(X, name, reset)
        if isinstance(X, HashedRows) and X.seed == self.seed_:
            return X
        return HashedRows.of(features, self.seed_, choose_device(self.device))

    def _features(self, X: Any, name: str, reset: bool = False) -> torch.Tensor:
        with _input_errors():
            if isinstance(X, HashedRows):
                return validate_data(self, X.values, reset=reset, skip_check_array=True)
            values = X
            if not isinstance(X, torch.Tensor):
                floats = [np.float64, np.float32, np.float16]
                values = check_array(X, dtype=floats, ensure_all_finite=False, input_name=name)
            features = as_features(values, f"the features in {name}")
            validate_data(self, X, reset=reset, skip_check_array=True)
        return features


class FeatureClassifier(ClassifierMixin, FeatureEstimator):
    """Subclasses write `predict_proba` too."""

    @abstractmethod
    def predict_proba(self, X: Any) -> np.ndarray:
        """Float64 probabilities (queries, classes), in the order of `classes_`."""

    def predict(self, X: Any) -> np.ndarray:
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        return super().score(X, as_labels(y, np.shape(X)[0], "y"), sample_weight)

    def state(self) -> dict[str, Any]:
        return super().state() | {
            "classes": np.array(self.classes_.tolist()).tolist(),
            "class_dtype": self.classes_.dtype.str,
        }

    def _begin_fit(
        self, X: Any, y: Any, X_val: Any = None, y_val: Any = None
    ) -> tuple[LabelledRows, LabelledRows | None]:
        """Check the data, set `classes_` and `seed_`, and put the rows in hash order."""
        rows = self._training_rows(X)
        if (X_val is None) != (y_val is None):
            raise InputError("give both X_val and y_val, or neither")
        self.classes_, labels = np.unique(as_labels(y, len(rows), "y"), return_inverse=True)
        if len(self.classes_) < 2:
            raise InputError("y holds one class; a classifier needs at least two")
        train = LabelledRows.in_hash_order(rows, labels)
        return train, None if X_val is None else self._validation(X_val, y_val)

    def _validation(self, X_val: Any, y_val: Any) -> LabelledRows:
        rows = self._hashed(X_val, "X_val")
        number_of = {label: number for number, label in enumerate(self.classes_.tolist())}
        given = as_labels(y_val, len(rows), "y_val").tolist()
        labels = np.array([number_of.get(label, -1) for label in given])
        if labels.max() < 0:
            raise InputError("y_val holds none of the classes in y")
        validation = LabelledRows.in_hash_order(rows, labels)
        return validation[validation.labels >= 0]  # no setting gets an unseen class right

    def _class_weights(self, class_weight: ClassWeight, labels: np.ndarray) -> torch.Tensor | None:
        """Each class's weight, by scikit-learn's rules. `labels` are class numbers."""
        if class_weight is None:
            return None
        with _input_errors():
            weights = compute_class_weight(
                class_weight, classes=self.classes_, y=self.classes_[labels]
            )
        if not (np.isfinite(weights).all() and weights.min() >= 0 and weights.any()):
            raise InputError("class_weight must be finite, not negative, and not all zero")
        return torch.tensor(weights, dtype=torch.float32)


def restore_estimator(state: dict[str, Any], **settings: Any) -> Any:
    """The estimator that `state()` described, ready to predict or transform.

    `backend`, `device`, `distributed` and callables are not stored; pass them as `settings`.
    """
    name, version = state.get("estimator"), state.get("state_version")
    if name not in _HOMES or version not in (1, STATE_VERSION):
        raise InputError(
            f"cannot restore estimator {name!r} with state version {version}: this release reads "
            f"versions 1 to {STATE_VERSION} of {', '.join(_HOMES)}"
        )
    estimator = getattr(import_module(_HOMES[name]), name)(**{**state["settings"], **settings})
    estimator.seed_ = state["seed"]
    if "classes" in state:
        estimator.classes_ = np.array(state["classes"], dtype=state["class_dtype"])
    estimator.n_features_in_ = state["channels"]
    if state["channel_names"] is not None:
        estimator.feature_names_in_ = np.array(state["channel_names"], dtype=object)
    fitted = state["fitted"]
    estimator._restore(estimator._from_version_1(fitted) if version == 1 else fitted)
    return estimator._end_fit()


def as_labels(y: Any, count: int, name: str) -> np.ndarray:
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
