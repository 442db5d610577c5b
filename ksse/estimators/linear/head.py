"""The linear head that KSSE and the probe share, with one way to choose its penalty."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from torch.nn.functional import cross_entropy

from ksse.arrays import row_chunks
from ksse.estimators.dense import gather
from ksse.estimators.labelled import LabelledRows
from ksse.estimators.linear.logistic import LogisticProblem
from ksse.estimators.scaling import ChannelScale
from ksse.onednn import inner_products

# Turns labelled rows into the head's input, a chunk at a time and in order.
Encoder = Callable[[LabelledRows], Iterable[torch.Tensor]]

_HALF_DECADES = range(-6, 13)  # penalties from 1e-3 to 1e6
_PATH_TOLERANCE = 1e-4
_LEAST_GAIN = 1e-3  # in held-out loss, for another penalty to count as better
_SHARPNESS_POWERS = (-4, 6)  # of two
_UNTUNED_PENALTY = 1.0  # when every class has one row, nothing can be held out


@dataclass(frozen=True)
class LinearHead:
    scale: ChannelScale
    parameters: torch.Tensor  # (K, D + 1): each class's coefficients, then its intercept
    penalty: float | None
    sharpness: float = 1.0  # `parameters` are the penalty's minimiser times this

    def probabilities(self, chunks: Iterable[torch.Tensor], count: int) -> np.ndarray:
        """In float64, so that rounding ties no row's result to the rows beside it."""
        result = torch.empty(count, len(self.parameters), dtype=torch.float64)
        parameters, start = self.parameters.double(), 0
        for chunk in chunks:
            parameters = parameters.to(chunk.device)
            logits = self.scale(chunk).double() @ parameters[:, :-1].T + parameters[:, -1]
            result[start : start + len(chunk)] = logits.softmax(1)
            start += len(chunk)
        return result.numpy()

    def summary(self) -> dict[str, Any]:
        return {"penalty": self.penalty, "sharpness": self.sharpness}

    def state(self) -> dict[str, Any]:
        return {"scale": self.scale.state(), "parameters": self.parameters, **self.summary()}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        return cls(**{**state, "scale": ChannelScale(**state["scale"])})


def fit_head(
    encode: Encoder,
    train: LabelledRows,
    validation: LabelledRows | None,
    classes: int,
    penalty: float | None,
    device: torch.device,
) -> LinearHead:
    """Converged logistic regression on all of `train`, encoded and standardised.

    Without a `penalty`, it is chosen on `validation`, or else on a held-out part of `train`, and
    the logits are scaled to be calibrated there.
    """
    kept = len(train)
    if penalty is None and validation is None:
        train, kept = train.with_held_out_last()
    rows, labels = encoded(encode, train, device)
    scale = ChannelScale.of_rows(rows)
    _scale_in_place(rows, scale)
    problem = LogisticProblem(rows, labels, classes, device)
    choice = _Choice(penalty or _UNTUNED_PENALTY)
    if penalty is None and validation is not None:
        held_rows, held_labels = encoded(encode, validation, device)
        _scale_in_place(held_rows, scale)
        choice = choose_penalty(problem, held_rows, held_labels)
    elif kept < len(train):
        part = LogisticProblem(rows[:kept], labels[:kept], classes, device)
        choice = choose_penalty(part, rows[kept:], labels[kept:])
    parameters = problem.solve(choice.penalty, choice.parameters).cpu()
    return LinearHead(scale, parameters * choice.sharpness, choice.penalty, choice.sharpness)


def encoded(
    encode: Encoder, labelled: LabelledRows, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    shape = len(labelled), labelled.features.shape[1]
    return gather(encode(labelled), shape, device), torch.from_numpy(labelled.labels)


class _Choice(NamedTuple):
    penalty: float
    parameters: torch.Tensor | None = None
    loss: float = math.inf
    sharpness: float = 1.0


def choose_penalty(problem: LogisticProblem, rows: torch.Tensor, labels: torch.Tensor) -> _Choice:
    """The penalty that does best on held-out `rows`.

    Walks down a grid of half decades from about the number of channels, each fit starting from
    the last, until the loss has stopped improving; then up, if the first was the best.
    """
    first = min(round(2 * math.log10(problem.rows.shape[1])), _HALF_DECADES[-1])
    best_step, best = first, _Choice(10 ** (first / 2))
    for steps in range(first, _HALF_DECADES[0] - 1, -1), range(first + 1, _HALF_DECADES.stop):
        if best_step != first:
            break
        for step, parameters in _path(problem, steps, best.parameters):
            loss, sharpness = _calibrated_loss(parameters, rows, labels)
            if loss < best.loss - _LEAST_GAIN:
                best_step, best = step, _Choice(10 ** (step / 2), parameters, loss, sharpness)
            elif abs(step - best_step) >= 2:
                break
    return best


def _path(
    problem: LogisticProblem, steps: range, start: torch.Tensor | None
) -> Iterator[tuple[int, torch.Tensor]]:
    previous = start
    for step in steps:
        found = problem.solve(10 ** (step / 2), start, _PATH_TOLERANCE)
        yield step, found
        # The path is nearly straight in log penalty, so going on along it halves the work.
        start, previous = found if previous is None else 2 * found - previous, found


def _calibrated_loss(
    parameters: torch.Tensor, rows: torch.Tensor, labels: torch.Tensor
) -> tuple[float, float]:
    """The log loss with the logits scaled by their best factor, and that factor.

    Accuracy on a few hundred rows is too noisy to choose by. Plain log loss prefers a penalty
    weaker than accuracy does, because a weak one makes the logits large.
    """
    device, coefficients = parameters.device, parameters[:, :-1].contiguous()
    products = [inner_products(chunk.to(device), coefficients) for chunk in rows.split(4096)]
    logits, labels = torch.cat(products).add_(parameters[:, -1]), labels.to(device)
    # As in Platt scaling: n rows that are all right do not justify certainty beyond 1 - 1 / n.
    smoothing = 1 / (len(labels) + 2)

    def loss(power: float) -> float:
        # A prior about 1. Too strong a penalty costs accuracy, so a few rows must not choose one.
        prior = power**2 / len(labels)
        return float(cross_entropy(logits * 2**power, labels, label_smoothing=smoothing)) + prior

    found = minimize_scalar(loss, bounds=_SHARPNESS_POWERS, options={"xatol": 0.03})
    return float(found.fun), float(2**found.x)


def _scale_in_place(rows: torch.Tensor, scale: ChannelScale) -> None:
    for chunk in row_chunks(rows):
        chunk.copy_(scale(chunk))
