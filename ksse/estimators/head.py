"""The linear head that KSSE and the probe share, with one way to choose its penalty."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from ksse.estimators.dense import gather, inner_products, row_chunks
from ksse.estimators.labelled import LabelledRows
from ksse.estimators.logistic import LogisticProblem
from ksse.estimators.scaling import ChannelScale

# Turns labelled rows into the head's input, a chunk at a time and in order.
Encoder = Callable[[LabelledRows], Iterable[torch.Tensor]]

_HALF_DECADES = range(-6, 13)  # penalties from 1e-3 to 1e6
_PATH_TOLERANCE = 1e-4
_LEAST_GAIN = 1e-3  # in held-out loss, for another penalty to count as better
_UNTUNED_PENALTY = 1.0  # when every class has one row, nothing can be held out


@dataclass(frozen=True)
class LinearHead:
    scale: ChannelScale
    parameters: torch.Tensor  # (K, D + 1): each class's coefficients, then its intercept
    penalty: float | None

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

    def state(self) -> dict[str, Any]:
        return {"scale": self.scale.state(), "parameters": self.parameters, "penalty": self.penalty}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        return cls(ChannelScale(**state["scale"]), state["parameters"], state["penalty"])


def fit_head(
    encode: Encoder,
    train: LabelledRows,
    validation: LabelledRows | None,
    classes: int,
    penalty: float | None,
    device: torch.device,
) -> LinearHead:
    """Converged logistic regression on all of `train`, encoded and standardised.

    Without a `penalty`, it is chosen on `validation`, or else on a held-out part of `train`.
    """
    kept = len(train)
    if penalty is None and validation is None:
        train, kept = train.with_held_out_last()
    rows, labels = encoded(encode, train, device)
    scale = ChannelScale.of_rows(rows)
    _scale_in_place(rows, scale)
    problem, start = LogisticProblem(rows, labels, classes, device), None
    if penalty is None and validation is not None:
        held_rows, held_labels = encoded(encode, validation, device)
        _scale_in_place(held_rows, scale)
        penalty, start = choose_penalty(problem, held_rows, held_labels)
    elif kept < len(train):
        part = LogisticProblem(rows[:kept], labels[:kept], classes, device)
        penalty, start = choose_penalty(part, rows[kept:], labels[kept:])
    penalty = penalty or _UNTUNED_PENALTY
    return LinearHead(scale, problem.solve(penalty, start).cpu(), penalty)


def encoded(
    encode: Encoder, labelled: LabelledRows, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    shape = len(labelled), labelled.features.shape[1]
    return gather(encode(labelled), shape, device), torch.from_numpy(labelled.labels)


def choose_penalty(
    problem: LogisticProblem, rows: torch.Tensor, labels: torch.Tensor
) -> tuple[float, torch.Tensor]:
    """The penalty that does best on held-out `rows`, and its parameters.

    Walks down a grid of half decades from about the number of channels, each fit starting from
    the last, until the loss has stopped improving; then up, if the first was the best.
    """
    first = min(round(2 * math.log10(problem.rows.shape[1])), _HALF_DECADES[-1])
    best_loss, best, best_parameters = math.inf, first, None
    for steps in range(first, _HALF_DECADES[0] - 1, -1), range(first + 1, _HALF_DECADES.stop):
        if best != first:
            break
        for step, parameters in _path(problem, steps, best_parameters):
            loss = _held_out_loss(parameters, rows, labels)
            if loss < best_loss - _LEAST_GAIN:
                best_loss, best, best_parameters = loss, step, parameters
            elif abs(step - best) >= 2:
                break
    return 10 ** (best / 2), torch.as_tensor(best_parameters)


def _path(
    problem: LogisticProblem, steps: range, start: torch.Tensor | None
) -> Iterator[tuple[int, torch.Tensor]]:
    previous = start
    for step in steps:
        found = problem.solve(10 ** (step / 2), start, _PATH_TOLERANCE)
        yield step, found
        # The path is nearly straight in log penalty, so going on along it halves the work.
        start, previous = found if previous is None else 2 * found - previous, found


def _held_out_loss(parameters: torch.Tensor, rows: torch.Tensor, labels: torch.Tensor) -> float:
    """Log loss: on a few hundred rows, accuracy is too noisy to choose by."""
    coefficients, total = parameters[:, :-1].contiguous(), 0.0
    for chunk, truth in zip(rows.split(4096), labels.split(4096), strict=True):
        logits = inner_products(chunk.to(parameters.device), coefficients) + parameters[:, -1]
        total += float(cross_entropy(logits, truth.to(logits.device), reduction="sum"))
    return total / len(rows)


def _scale_in_place(rows: torch.Tensor, scale: ChannelScale) -> None:
    for chunk in row_chunks(rows):
        chunk.copy_(scale(chunk))
