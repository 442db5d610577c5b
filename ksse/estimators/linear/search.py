"""Choose the head's input scaling, penalty and logit scale on held-out rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch
from scipy.optimize import minimize_scalar

from ksse.arrays import ranks_in_class, row_chunks
from ksse.estimators.dense import gather
from ksse.estimators.linear.inputs import STANDARDISED, UNIT_LENGTH, HeadInput
from ksse.estimators.linear.logistic import LogisticProblem, logits_by_class
from ksse.estimators.scaling import ChannelScale

# The penalty for each channel that varies. From 1 to 30 labels per class, on eight sets of
# features, this alone is within half a point of the best simple baseline.
_DEFAULT_PENALTY = 0.2
_STEP = 4  # between neighbouring penalties
_STEPS = range(-9, 6)
_TOLERANCE = 1e-3
_LEAST_GAIN = 1e-3  # in held-out loss, for another penalty to count as better
# Priors, in nats over all held-out rows, so that a few rows cannot overrule the defaults.
_STEP_PRIOR, _SCALING_PRIOR = 1.0, 5.0
_DOUBTED_STEPS = 3  # the prior stops growing here, because the rows have refuted the default
_LOGIT_POWERS = (-4, 6)  # of two
_FOLDS, _ENOUGH_HELD_OUT = 5, 600
# The best penalty depends on the rows per class and hardly on the number of classes.
_MOST_CLASSES, _MOST_ROWS = 100, 32_768
_FEWEST_CHANNELS_FOR_UNIT_LENGTH = 8  # it discards one dimension


@dataclass(frozen=True)
class Choice:
    scaling: str
    penalty: float
    logit_scale: float = 1.0
    start: torch.Tensor | None = None  # parameters near the final ones


@dataclass(frozen=True)
class Sample:
    rows: torch.Tensor
    labels: np.ndarray
    class_weights: torch.Tensor | None = None

    def __getitem__(self, mask: np.ndarray) -> Self:
        if mask.all():
            return self
        return replace(self, rows=self.rows[np.flatnonzero(mask)], labels=self.labels[mask])

    @property
    def weights(self) -> torch.Tensor | None:
        return None if self.class_weights is None else self.class_weights[self.labels]

    def scaled(self, inputs: HeadInput, device: torch.device) -> Self:
        chunks = (inputs(chunk.to(device)) for chunk in row_chunks(self.rows))
        return replace(self, rows=gather(chunks, self.rows.shape, device))

    def problem(self, classes: int, device: torch.device) -> LogisticProblem:
        labels = torch.from_numpy(self.labels)
        return LogisticProblem(self.rows, labels, classes, device, self.weights)

    def of_classes(self, classes: np.ndarray) -> Self:
        """The first rows of these sorted classes, renumbered."""
        kept = np.isin(self.labels, classes)
        part = self[kept & (ranks_in_class(self.labels) < _MOST_ROWS // len(classes))]
        weights = None if self.class_weights is None else self.class_weights[classes]
        return replace(part, labels=np.searchsorted(classes, part.labels), class_weights=weights)


def head_input(scaling: str, rows: torch.Tensor, units: ChannelScale) -> HeadInput:
    if scaling == STANDARDISED:
        return HeadInput.standardised(rows)
    return HeadInput.unit_length(rows, units)


def choose(
    train: Sample, validation: Sample | None, units: ChannelScale, device: torch.device
) -> Choice:
    """Choose on `validation`, or else by cross-validation. Rows are in hash order.

    The scalings are compared at the default penalty. The penalty then moves down, or else up, for
    as long as the held-out loss improves.
    """
    channels = max(1, int(units.factor.count_nonzero()))
    scalings = [UNIT_LENGTH, STANDARDISED][channels < _FEWEST_CHANNELS_FOR_UNIT_LENGTH :]
    all_classes = int(train.labels.max()) + 1
    classes = _search_classes(train.labels, validation)
    train, validation = train.of_classes(classes), validation and validation.of_classes(classes)
    folds = _folds(train.labels) if validation is None else []
    if validation is None and not folds:
        return Choice(scalings[0], _DEFAULT_PENALTY * channels)

    def trial(scaling: str) -> _Trial:
        inputs = head_input(scaling, train.rows, units)
        rows = train.scaled(inputs, device)
        parts = [(rows[~fold], rows[fold]) for fold in folds]
        if validation is not None:
            parts = [(rows, validation.scaled(inputs, device))]
        return _Trial(
            scaling,
            _DEFAULT_PENALTY * channels,
            0 if scaling == scalings[0] else _SCALING_PRIOR,
            [fitted.problem(len(classes), device) for fitted, _ in parts],
            [held for _, held in parts],
        )

    choice = min(map(trial, scalings), key=lambda each: each.loss(0)).best()
    return choice if len(classes) == all_classes else replace(choice, start=None)


def rough_start(problem: LogisticProblem, penalty: float) -> torch.Tensor | None:
    """A start for a weak penalty, from rough fits on the way down to it. That saves a fifth."""
    stride, default = _STEP**2, _DEFAULT_PENALTY * problem.rows.shape[1]
    start: torch.Tensor | None = None
    last: torch.Tensor | None = None
    for power in range(int(math.log(default / penalty, stride)), 0, -1):
        fit = problem.solve(penalty * stride**power, start, 10 * _TOLERANCE)
        start, last = fit if last is None else 2 * fit - last, fit
    return start


def _search_classes(labels: np.ndarray, validation: Sample | None) -> np.ndarray:
    """Those that come first in hash order, so that their names and order play no part."""
    classes, first = np.unique(labels, return_index=True)
    scored = np.bincount(labels) > 1 if validation is None else np.isin(classes, validation.labels)
    return np.sort(classes[np.lexsort((first, ~scored))[:_MOST_CLASSES]])


def _folds(labels: np.ndarray) -> list[np.ndarray]:
    """Masks of as many stratified folds as it takes. A class's only row is never held out."""
    size = np.bincount(labels)[labels]
    count = min(_FOLDS, int(size.max()))
    folds: list[np.ndarray] = []
    for number in range(count if count > 1 else 0):
        if sum(fold.sum() for fold in folds) < _ENOUGH_HELD_OUT:
            folds.append((ranks_in_class(labels) % count == number) & (size > 1))
    return folds


@dataclass
class _Trial:
    """One scaling's fits along the grid of penalties, each started from its neighbour."""

    scaling: str
    default_penalty: float
    prior: float
    problems: list[LogisticProblem]
    held: list[Sample]
    _fits: dict[int, list[torch.Tensor]] = field(default_factory=dict)
    _scores: dict[int, tuple[float, float]] = field(default_factory=dict)

    def loss(self, step: int) -> float:
        if step not in self._fits:
            self._fits[step] = [
                problem.solve(self._penalty(step), self._start(step, fold), _TOLERANCE)
                for fold, problem in enumerate(self.problems)
            ]
            self._scores[step] = _calibrated_loss(self._fits[step], self.held)
        count = sum(len(part.labels) for part in self.held)
        prior = self.prior + _STEP_PRIOR * min(abs(step), _DOUBTED_STEPS) ** 2
        return self._scores[step][0] + prior / count

    def best(self) -> Choice:
        step = 0
        for direction in -1, 1:
            while step + direction in _STEPS and (
                self.loss(step) - self.loss(step + direction) > _LEAST_GAIN
            ):
                step += direction
        return Choice(self.scaling, self._penalty(step), self._scores[step][1], self._fits[step][0])

    def _penalty(self, step: int) -> float:
        return self.default_penalty * _STEP**step

    def _start(self, step: int, fold: int) -> torch.Tensor | None:
        if step == 0:
            return None
        back = int(math.copysign(1, step))
        last, before = self._fits[step - back], self._fits.get(step - 2 * back)
        # The path is nearly straight in log penalty, so going on along it halves the work.
        return last[fold] if before is None else 2 * last[fold] - before[fold]


def _calibrated_loss(fits: Sequence[torch.Tensor], held: Sequence[Sample]) -> tuple[float, float]:
    """The log loss with the logits scaled by their best factor, and that factor.

    Accuracy on a few hundred rows is too noisy to choose by. Plain log loss prefers a penalty
    weaker than accuracy does, because a weak one makes the logits large.
    """
    device = fits[0].device
    pairs = zip(fits, held, strict=True)
    logits = torch.cat([logits_by_class(fit, part.rows.to(device)) for fit, part in pairs], 1)
    labels = torch.from_numpy(np.concatenate([part.labels for part in held])).to(device)
    weights = torch.ones(len(labels), device=device)
    if (class_weights := held[0].class_weights) is not None:
        weights = class_weights.to(device)[labels].clamp(min=1e-30)
    logits -= logits.amax(0)
    # As in Platt scaling: n rows that are all right do not justify certainty beyond 1 - 1 / n.
    target = logits.gather(0, labels[None])[0].lerp(logits.mean(0), 1 / (len(labels) + 2))

    def loss(power: float) -> float:
        normalisers = (logits * 2**power).clamp_(min=-40).exp_().sum(0).log_()
        return float(normalisers.sub_(target, alpha=2**power) @ weights / weights.sum())

    # The factor has a prior about 1, so that a few rows cannot make the head very sure or unsure.
    found = minimize_scalar(
        lambda power: loss(power) + power**2 / len(labels),
        bounds=_LOGIT_POWERS,
        options={"xatol": 0.03},
    )
    return loss(found.x), float(2**found.x)
