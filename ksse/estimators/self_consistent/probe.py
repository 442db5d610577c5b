"""The linear probe that the loop falls back to, with its scores on rows that it has not seen."""

from dataclasses import dataclass
from typing import Self

import torch

from ksse.estimators.dense import inner_products
from ksse.estimators.head import choose_penalty
from ksse.estimators.labelled import LabelledRows
from ksse.estimators.logistic import LogisticProblem
from ksse.estimators.scaling import ChannelScale
from ksse.estimators.self_consistent.geometry import typical

_UNTUNED_PENALTY = 100.0  # with one row a class, it changes little but the logits' scale
_TOLERANCE = 1e-4
_PRIOR_ROWS = 20

Encoded = tuple[torch.Tensor, torch.Tensor]  # standardised rows, and their class numbers


def cautious_scale(train: LabelledRows) -> ChannelScale:
    """Standardises, but a channel that is quiet on only a few rows is not blown up."""
    standard = ChannelScale.of_rows(train.features, train.rows)
    relative = standard.factor / typical(standard.factor)
    damping = (1 + relative.square() * _PRIOR_ROWS / len(train)).rsqrt()
    return ChannelScale(standard.centre, standard.factor * damping)


@dataclass(frozen=True)
class Probe:
    parameters: torch.Tensor  # (K, D + 1): each class's coefficients, then its intercept
    penalty: float

    @classmethod
    def fit(
        cls, train: Encoded, kept: int, held: Encoded | None, device: torch.device
    ) -> tuple[Self, Self]:
        """The probe on all of `train`, and the one on its first `kept` rows.

        The second chooses the penalty on `held`, as `LinearProbe` does.
        """
        rows, labels = train
        classes, span = int(labels.max()) + 1, _Span.of_rows(rows, device)
        rows = span.coordinates(rows)
        whole = LogisticProblem(rows, labels, classes, device)
        penalty, trial = _UNTUNED_PENALTY, None
        if held is not None:
            part = LogisticProblem(rows[:kept], labels[:kept], classes, device)
            problem = whole if kept == len(rows) else part
            choice = choose_penalty(problem, span.coordinates(held[0]), held[1])
            penalty, trial = choice.penalty, choice.parameters
        probe = cls(span.parameters(whole.solve(penalty, trial, _TOLERANCE)), penalty)
        return probe, probe if trial is None else cls(span.parameters(trial), penalty)

    def with_factors(self, factors: torch.Tensor) -> Self:
        """The same probe, for rows that have not been multiplied by `factors` (D,)."""
        parameters = self.parameters.clone()
        parameters[:, :-1] *= factors
        return type(self)(parameters, self.penalty)

    def logits(self, rows: torch.Tensor) -> torch.Tensor:
        parameters = self.parameters.to(rows)
        return inner_products(rows, parameters[:, :-1].contiguous()).add_(parameters[:, -1])


@dataclass(frozen=True)
class _Span:
    """A fit lies in the span of its rows. If they are few, it is the same there, and quicker."""

    basis: torch.Tensor | None  # (N, D) orthonormal rows

    @classmethod
    def of_rows(cls, rows: torch.Tensor, device: torch.device) -> Self:
        if 3 * len(rows) > 2 * rows.shape[1]:
            return cls(None)
        rows = rows.to(device)
        gram = inner_products(rows, rows).double()
        gram.diagonal().add_(1e-6 * float(gram.trace()) + 1e-12)  # over float32's rounding
        inverse = torch.linalg.solve_triangular(
            torch.linalg.cholesky(gram), torch.eye(len(gram)).to(gram), upper=False
        )
        return cls(inner_products(inverse.float().contiguous(), rows.T))

    def coordinates(self, rows: torch.Tensor) -> torch.Tensor:
        return rows if self.basis is None else inner_products(rows.to(self.basis), self.basis)

    def parameters(self, fitted: torch.Tensor) -> torch.Tensor:
        if self.basis is not None:
            fitted = torch.cat([fitted[:, :-1] @ self.basis, fitted[:, -1:]], 1)
        return fitted.cpu()
