"""The linear head that KSSE and the probe share."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch

from ksse.arrays import row_chunks
from ksse.estimators.dense import fill
from ksse.estimators.linear.inputs import STANDARDISED, HeadInput
from ksse.estimators.linear.search import Choice, Sample, choose, head_input, rough_start
from ksse.estimators.scaling import ChannelScale


@dataclass(frozen=True)
class LinearHead:
    inputs: HeadInput
    parameters: torch.Tensor  # (K, D + 1): each class's coefficients, then its intercept
    penalty: float | None
    logit_scale: float = 1.0  # `parameters` are the penalty's minimiser times this
    curve: list[float] = field(default_factory=list)  # the mean training loss, by step or epoch

    def logits(self, rows: torch.Tensor) -> torch.Tensor:
        """In float64, so that rounding ties no row's result to the rows beside it."""
        parameters = self.parameters.to(rows.device, torch.float64)
        pieces = [self.inputs(chunk).double() @ parameters[:, :-1].T for chunk in row_chunks(rows)]
        return torch.cat(pieces).add_(parameters[:, -1])

    def probabilities(self, chunks: Iterable[torch.Tensor], count: int) -> np.ndarray:
        result = torch.from_numpy(np.empty((count, len(self.parameters))))
        return fill(result, (self.logits(chunk).softmax(1) for chunk in chunks)).numpy()

    def summary(self) -> dict[str, Any]:
        return {"penalty": self.penalty, "sharpness": self.logit_scale, "scaling": self.inputs.name}

    def state(self) -> dict[str, Any]:
        return {
            **self.inputs.state(),
            "parameters": self.parameters,
            "penalty": self.penalty,
            "sharpness": self.logit_scale,
            "curve": self.curve,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        fields = (state[name] for name in ("parameters", "penalty", "sharpness", "curve"))
        return cls(HeadInput.from_state(state), *fields)

    @staticmethod
    def from_version_1(state: dict[str, Any]) -> dict[str, Any]:
        return {**state, "unscale": None, "curve": []}


def given_choice(penalty: float | None, tuned: Mapping[str, Any] | None) -> Choice | None:
    """What a `penalty`, or the summary of an earlier fit, leaves no need to search for."""
    if penalty is not None:
        return Choice(STANDARDISED, float(penalty))
    if tuned and tuned.get("scaling") and tuned.get("penalty"):
        return Choice(tuned["scaling"], tuned["penalty"], tuned["sharpness"])
    return None


def fit_head(
    train: Sample,
    validation: Sample | None,
    units: ChannelScale,
    choice: Choice | None,
    device: torch.device,
) -> LinearHead:
    """Converged logistic regression on all of `train`, whose rows are overwritten.

    The rows are in hash order, and `units` has scaled them. Without a `choice`, the settings are
    chosen on `validation`, or else by cross-validation.
    """
    choice = choice or choose(train, validation, units, device)
    inputs = head_input(choice.scaling, train.rows, units)
    for chunk in row_chunks(train.rows):
        chunk.copy_(inputs(chunk))
    problem, curve = train.problem(int(train.labels.max()) + 1, device), list[float]()
    start = rough_start(problem, choice.penalty) if choice.start is None else choice.start
    parameters = problem.solve(choice.penalty, start, curve=curve).cpu()
    scaled = parameters * choice.logit_scale
    return LinearHead(inputs, scaled, choice.penalty, choice.logit_scale, curve)
