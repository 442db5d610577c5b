"""Fit each method on one set of labels and predict with it, as stages: lazily, and never twice."""

import copy
import inspect
import logging
import math
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ksse import __version__
from ksse.digests import fingerprint
from ksse.errors import InputError
from ksse.estimators.base import STATE_VERSION, FeatureClassifier, restore_estimator
from ksse.estimators.embedding.frozen import count_statuses
from ksse.estimators.sampling import held_out_rows
from ksse.evaluation.plan import Rows, Training
from ksse.evaluation.predictions import top_classes
from ksse.modules.head import fit_under_trainer, predict_under_trainer
from ksse.runs.methods import BackboneClassifier, Comparison, is_shipped
from ksse.runs.model import load_model
from ksse.runs.progress import muted
from ksse.runs.run import STAGE, Run, Stored

logger = logging.getLogger(__name__)

# How a fit is computed, as opposed to what it is: a stored state need not carry these.
_UNSTORED = ("solver", "graph_transform", "distributed", "backend", "device")


@dataclass
class Fits:
    run: Run
    comparison: Comparison
    training: Training
    tuned: Mapping[str, Stored] = field(default_factory=dict)  # earlier summaries, by method
    _fitted: dict[str, Any] = field(default_factory=dict)
    _states: dict[str, Stored] = field(default_factory=dict)

    def predictions(self, name: str, split: str) -> Stored:
        rows, blocks = self.comparison.sets.rows(split), _Blocks(self.run, f"{name}.{split}")
        return self.stage(name, split, lambda: self.predict(name, split, rows, blocks))

    def stage(self, name: str, step: str, compute: Callable[[], Stored]) -> Stored:
        """A checkpoint of one method. One that has learned from other labels is computed again."""
        stage, splits = f"{name}.{step}", list(self.training.splits)

        def stored() -> Stored:
            return self.run.stage(
                stage, lambda: compute() | {"learned_from": splits}, self._key(name)
            )

        if learned_from(value := stored()) != splits:
            self.run.discard(f"{stage}.pt")
            return stored()
        return value

    def predict(self, name: str, split: str, rows: Rows, blocks: Any = None) -> Stored:
        estimator, comparison = self.fitted(name), self.comparison
        features, details = comparison.lend(estimator, rows)[0], self.details(name)
        where = comparison.device, comparison.trainer
        logger.info("Scoring %s on %s", name, split)
        if name in comparison.ksse_names and estimator.mode == "transductive":
            solved = predict_under_trainer(
                estimator, "predict_blocks", features, *where, finished=blocks
            )
            probabilities, details[f"{split}_blocks"] = solved.probabilities, solved.summary()
        elif isinstance(estimator, FeatureClassifier):
            probabilities = predict_under_trainer(estimator, "predict_proba", features, *where)
        else:
            probabilities = estimator.predict_proba(features)
        ranked = top_classes(probabilities, estimator.classes_, comparison.precedence)
        return {"predictions": ranked, "details": details}

    def details(self, name: str) -> Stored:
        estimator = self.fitted(name)
        details = estimator.summary() if hasattr(estimator, "summary") else {}
        if isinstance(estimator, FeatureClassifier) and hasattr(estimator, "head_"):
            details["training_curve"] = [round(loss, 5) for loss in estimator.head_.curve]
        return details

    def solver_record(self) -> Stored | None:
        """Each channel's temperature and residual in the first KSSE method's first fit."""
        if not (names := self.comparison.ksse_names):
            return None
        return self.run.stage("curves", lambda: _solver_record(self.fitted(names[0])))

    def state(self, name: str) -> Stored:
        if name not in self._states:
            self._states |= self.saved_states()
        if name not in self._states:
            self._states[name] = self.stage(
                name, self.training.step, lambda: self._fit(name).state()
            )
        return self._states[name]

    def saved_states(self) -> dict[str, Stored]:
        """The heads in the run's model file, if they are these very fits."""
        heads = load_model(self.run.path).heads if (self.run.path / "model.pt").exists() else {}
        splits = list(self.training.splits)
        return {k: v for k, v in heads.items() if learned_from(v) == splits}

    def fitted(self, name: str) -> Any:
        method = self.comparison.methods[name]
        if name not in self._fitted and method.saved and not self._is_fold:
            state = self.state(name)  # fits, unless an earlier attempt or another job has
            if name not in self._fitted:
                wanted = method.estimator.get_params(deep=False)
                self._fitted[name] = restore_estimator(
                    state, **{key: wanted[key] for key in _UNSTORED if key in wanted}
                )
        if name not in self._fitted and self._is_fold:
            self._fit(name)
        elif name not in self._fitted:
            with self.run.timed(f"{name}.{self.training.step}"):
                self._fit(name)
        return self._fitted[name]

    def _key(self, name: str) -> Any:
        """What the jobs of a sweep must have in common to share a checkpoint."""
        comparison = self.comparison
        if (settings := comparison.methods[name].settings) is None:
            return None
        data = comparison.sets.fingerprint, fingerprint(comparison.frozen_rows)
        labels = self.training.splits, comparison.sets.label_budget
        return [settings, comparison.seed, *data, *labels, __version__]

    @property
    def _is_fold(self) -> bool:
        """Folds are small, so they are not checkpointed."""
        return self.training.scored is not None

    def _fit(self, name: str) -> Any:
        comparison, unfitted = self.comparison, self.comparison.methods[name].estimator
        is_ours, is_ksse = isinstance(unfitted, FeatureClassifier), name in comparison.ksse_names
        if isinstance(unfitted, BackboneClassifier):
            return self._fitted.setdefault(name, unfitted)
        estimator = copy.copy(unfitted) if is_shipped(unfitted) else copy.deepcopy(unfitted)
        rows, options = self.training.rows, self._fit_options(name, estimator)
        if not is_ksse and comparison.frozen_rows is not None:
            rows = comparison.frozen_rows
        if "X_val" not in options and _needs_validation(estimator):
            rows, val = self._with_held_out(name, np.r_[rows])
            options["X_val"], options["y_val"] = comparison.lend(estimator, val)
        again = f" again, on {' + '.join(self.training.splits)}"
        logger.info("Fitting %s%s", name, "" if self.training.step == "fit" else again)
        _seed_global_generators(comparison.seed)
        features, labels = comparison.lend(estimator, rows)
        if is_ours:
            where = comparison.device, comparison.trainer
            fit_under_trainer(estimator, features, labels, *where, **options)
        else:
            estimator.fit(features, labels, **options)
        self._fitted[name] = estimator
        if is_ksse:
            self.run.count_seconds("solve", estimator.fit_seconds_.get("solve", 0.0))
            self.solver_record()  # now, because an inductive fit is stored without its solve
        return estimator

    def _with_held_out(self, name: str, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For a head that cannot do without X_val, where the validation split may not be lent."""
        rows = np.random.default_rng(self.comparison.seed).permutation(rows)
        held = held_out_rows(self.comparison.sets.labelled.labels[rows].numpy())
        if not held.any():
            raise InputError(f"methods.{name} needs X_val, but no class has a label to spare")
        return np.sort(rows[~held]), np.sort(rows[held])

    def _fit_options(self, name: str, estimator: Any) -> dict[str, Any]:
        accepted, options = inspect.signature(estimator.fit).parameters, dict[str, Any]()
        validation, unlabelled = self.training.validation, self.comparison.sets.unlabelled
        if "X_val" in accepted and validation is not None:
            options["X_val"], options["y_val"] = self.comparison.lend(estimator, validation)
        if "X_unlabelled" in accepted and unlabelled is not None:
            options["X_unlabelled"] = np.array(unlabelled.numpy(), copy=not is_shipped(estimator))
        if "tuned" in accepted and name in self.tuned:
            options["tuned"] = self.tuned[name]
        if "share" in accepted and name in self.comparison.ksse_names:
            options["share"] = self._same_solve(name)
        return options

    def _same_solve(self, name: str) -> Any:
        """An earlier, transductive twin of this method has solved the same problem."""
        methods, names = self.comparison.methods, self.comparison.ksse_names
        twin = methods[name].estimator.get_params(deep=False) | {"mode": "transductive"}
        for earlier in names[: names.index(name)]:
            if methods[earlier].estimator.get_params(deep=False) == twin:
                fitted, state = self.fitted(earlier), self._states.get(earlier, {})
                # A fit that an earlier release stored has solved another problem.
                return fitted if state.get("state_version") in (None, STATE_VERSION) else None
        return None


def learned_from(stored: Stored) -> list[str]:
    """The splits behind a stored fit or prediction. Version 1 knew only one choice."""
    return stored.get("learned_from", ["train"])


def cross_validated(whole: Fits, folds: list[Fits], name: str) -> Stored:
    """Each sample's prediction by the fit that left it out, with the settings `whole` chose."""

    def compute() -> Stored:
        details, parts = whole.details(name), []
        logger.info("Cross-validating %s in %d folds", name, len(folds))
        for fold in folds:
            fold.tuned = {name: details}
            assert fold.training.scored is not None
            with muted(logging.INFO):
                parts.append(fold.predict(name, "val", fold.training.scored)["predictions"])
        joined = {key: torch.cat([part[key] for part in parts]) for key in parts[0]}
        return {"predictions": joined, "details": details}

    return whole.stage(name, "val", compute)


@dataclass(frozen=True)
class _Blocks:
    """Each solved block of queries is a checkpoint."""

    run: Run
    stage: str

    def __contains__(self, block: int) -> bool:
        return self.run.stage_path(self._name(block)).exists()

    def __getitem__(self, block: int) -> Stored:
        return STAGE.load(self.run.stage_path(self._name(block)))["value"]

    def __setitem__(self, block: int, solved: Stored) -> None:
        if self.run.is_writer:
            STAGE.save(self.run.stage_path(self._name(block)), {"value": solved})

    def _name(self, block: int) -> str:
        return f"{self.stage}.block-{block}"


def _needs_validation(estimator: Any) -> bool:
    parameter = inspect.signature(estimator.fit).parameters.get("X_val")
    return parameter is not None and parameter.default is parameter.empty


def _seed_global_generators(seed: int) -> None:
    """A head that draws from them then fits alike in a sweep, alone and after a resume."""
    random.seed(seed)
    np.random.seed(seed % 2**32)  # noqa: NPY002
    torch.default_generator.manual_seed(seed % 2**63)
    torch.cuda.manual_seed_all(seed % 2**63)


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
