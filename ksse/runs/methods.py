"""Fit each method and predict with it, as stages: lazily, and never twice."""

import logging
import math
import random
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from sklearn.utils.validation import has_fit_parameter

from ksse.digests import fingerprint
from ksse.estimators.base import FeatureClassifier, restore_estimator
from ksse.estimators.classifier import KSSEClassifier
from ksse.estimators.embedding.frozen import count_statuses
from ksse.evaluation.predictions import top_classes
from ksse.features.sets import FeatureSets
from ksse.runs.model import load_model
from ksse.runs.run import STAGE, Run, Stored

logger = logging.getLogger(__name__)

# How a fit is computed, as opposed to what it is: a stored state need not carry these.
_UNSTORED = ("solver", "distributed", "backend", "device")


@dataclass(frozen=True)
class Method:
    estimator: Any  # unfitted, with fit, predict_proba and classes_
    seed: int
    saved: bool  # whether its fit goes into the model file
    settings: Any  # with the seed and data, all that decides its results; None: this job's alone


def is_shipped(estimator: Any) -> bool:
    """Only ksse's own classes can be restored from a file. A subclass would lose its changes."""
    return isinstance(estimator, FeatureClassifier) and type(estimator).__module__[:5] == "ksse."


class Methods:
    def __init__(self, run: Run, sets: FeatureSets, methods: dict[str, Method]) -> None:
        self._run, self._sets, self._methods = run, sets, methods
        self._fitted: dict[str, Any] = {}
        self._states: dict[str, Stored] = {}
        self.ksse_names = [
            name for name, method in methods.items() if isinstance(method.estimator, KSSEClassifier)
        ]

    @cached_property
    def labelled_rows(self) -> np.ndarray:
        """The training rows that KSSE learns from. Every other method gets the same."""
        train = self._sets.train
        if not self.ksse_names:
            return np.arange(len(train))
        estimator = self._methods[self.ksse_names[0]].estimator
        return np.sort(estimator.training_rows(train.features.numpy(), train.labels.numpy()))

    def predictions(self, name: str, split: str) -> Stored:
        return self._run.stage(
            f"{name}.{split}", lambda: self._predict(name, split), self._shared_by(name)
        )

    def solver_record(self) -> Stored | None:
        """Each channel's temperature and residual in the first KSSE method's fit."""
        if not self.ksse_names:
            return None
        return self._run.stage("curves", lambda: _solver_record(self.fitted(self.ksse_names[0])))

    def state(self, name: str) -> Stored:
        if name not in self._states and (self._run.path / "model.pt").exists():
            self._states = load_model(self._run.path).heads
        if name not in self._states:
            self._states[name] = self._run.stage(
                f"{name}.fit", lambda: self._fit(name).state(), self._shared_by(name)
            )
        return self._states[name]

    def fitted(self, name: str) -> Any:
        method = self._methods[name]
        if name not in self._fitted and method.saved:
            state = self.state(name)  # fits, unless an earlier attempt or another job has
            if name not in self._fitted:
                wanted = method.estimator.get_params(deep=False)
                self._fitted[name] = restore_estimator(
                    state, **{key: wanted[key] for key in _UNSTORED if key in wanted}
                )
        if name not in self._fitted:
            with self._run.timed(f"{name}.fit"):
                self._fit(name)
        return self._fitted[name]

    def _shared_by(self, name: str) -> Any:
        method = self._methods[name]
        if method.settings is None:
            return None
        rows = fingerprint(torch.from_numpy(self.labelled_rows))
        return [method.settings, method.seed, self._sets.fingerprint, rows]

    def _fit(self, name: str) -> Any:
        estimator, sets = self._methods[name].estimator, self._sets
        lend = partial(_lend, estimator)
        features, labels = lend(sets.train.features), lend(sets.train.labels)
        extras: dict[str, Any] = {}
        if has_fit_parameter(estimator, "X_val"):
            extras = {"X_val": lend(sets.val.features), "y_val": lend(sets.val.labels)}
        if sets.unlabelled is not None and has_fit_parameter(estimator, "X_unlabelled"):
            extras["X_unlabelled"] = lend(sets.unlabelled)
        if name in self.ksse_names:
            extras["share"] = self._same_solve(name)
        elif len(self.labelled_rows) < len(labels):
            features, labels = features[self.labelled_rows], labels[self.labelled_rows]
        logger.info("Fitting %s", name)
        _seed_global_generators(self._methods[name].seed)
        estimator.fit(features, labels, **extras)
        self._fitted[name] = estimator
        if name in self.ksse_names:
            self._run.count_seconds("solve", estimator.fit_seconds_.get("solve", 0.0))
            self.solver_record()  # now, because an inductive fit is stored without its solve
        return estimator

    def _same_solve(self, name: str) -> Any:
        """An earlier, transductive twin of this method has solved the same problem."""
        twin = self._methods[name].estimator.get_params(deep=False) | {"mode": "transductive"}
        for earlier in self.ksse_names[: self.ksse_names.index(name)]:
            if self._methods[earlier].estimator.get_params(deep=False) == twin:
                return self.fitted(earlier)
        return None

    def _predict(self, name: str, split: str) -> Stored:
        estimator = self.fitted(name)
        features = _lend(estimator, getattr(self._sets, split).features)
        details = estimator.summary() if hasattr(estimator, "summary") else {}
        logger.info("Scoring %s on %s", name, split)
        if name in self.ksse_names and estimator.mode == "transductive":
            solved = estimator.predict_blocks(features, finished=_Blocks(self._run, name, split))
            probabilities = solved.probabilities
            details[f"{split}_blocks"] = solved.summary()
        else:
            probabilities = estimator.predict_proba(features)
        return {"predictions": top_classes(probabilities, estimator.classes_), "details": details}


@dataclass(frozen=True)
class _Blocks:
    """Each solved block of queries is a checkpoint."""

    run: Run
    method: str
    split: str

    def __contains__(self, block: int) -> bool:
        return self.run.stage_path(self._name(block)).exists()

    def __getitem__(self, block: int) -> Stored:
        return STAGE.load(self.run.stage_path(self._name(block)))["value"]

    def __setitem__(self, block: int, solved: Stored) -> None:
        if self.run.is_writer:
            STAGE.save(self.run.stage_path(self._name(block)), {"value": solved})

    def _name(self, block: int) -> str:
        return f"{self.method}.{self.split}.block-{block}"


def _lend(estimator: Any, values: torch.Tensor) -> np.ndarray:
    """Somebody else's head gets a copy, because it may work in place."""
    return values.numpy() if is_shipped(estimator) else values.numpy().copy()


def _seed_global_generators(seed: int) -> None:
    """A head that draws from them then fits alike in a sweep, alone and after a resume."""
    random.seed(seed)
    np.random.seed(seed % 2**32)  # noqa: NPY002
    torch.manual_seed(seed % 2**63)


def _solver_record(classifier: Any) -> Stored:
    solution, curves = classifier.solution_, classifier.eigenvalue_curves()
    columns = (curves[key] for key in ("channels", "critical_beta", "beta", "eigenvalue"))
    return {
        "backend": solution.backend,
        "beta": _finite(solution.beta.tolist()),
        "residual": _finite(solution.residual.tolist()),
        "status": count_statuses(solution.status),
        "curves": [
            {"channel": channel, "crossing": crossing, "beta": beta, "lambda_min": _finite(lowest)}
            for channel, crossing, beta, lowest in zip(*columns, strict=True)
        ],
    }


def _finite(values: list[float]) -> list[float | None]:
    """JSON has no NaN."""
    return [value if math.isfinite(value) else None for value in values]
