"""The linear probe that the loop falls back to, with its scores on rows that it has not seen."""

from dataclasses import asdict, dataclass
from typing import Any, Self

import torch

from ksse.arrays import row_chunks
from ksse.estimators.linear.logistic import LogisticProblem
from ksse.estimators.linear.search import Sample, choose_penalty
from ksse.estimators.self_consistent.geometry import on_sphere, sphere_height, typical
from ksse.onednn import inner_products

_UNTUNED_PENALTY = 100.0  # with one row a class, it changes little but the logits' scale
_TOLERANCE = 1e-4
_ROWS_TO_STANDARDISE = 200  # the variances of fewer are mostly chance

Encoded = tuple[torch.Tensor, torch.Tensor]  # rows in a `ProbeView`, and their class numbers


@dataclass(frozen=True)
class ProbeView:
    """Rows of one length, standardised as far as their number allows.

    With a few labels a class, plainly standardised rows score two or three points lower.
    """

    factor: torch.Tensor  # (D,)
    height: float

    @classmethod
    def of_channels(cls, inverse_std: torch.Tensor, count: int) -> Self:
        """`inverse_std` is from `count` rows. It is 1 in a typical channel, and 0 if constant."""
        damping = (1 + (inverse_std * _ROWS_TO_STANDARDISE / count).square()).rsqrt()
        damping = damping.where(inverse_std > 0, 0)
        unit = typical(damping)
        height = sphere_height(float((damping / unit).square().sum()), len(damping))
        return cls(inverse_std * damping / unit, height)

    def __call__(self, rows: torch.Tensor) -> torch.Tensor:
        """Centred `rows` become (N, D + 1), with values of about unit size."""
        return on_sphere(rows * self.factor.to(rows), self.height).mul_(rows.shape[1] ** 0.5)


@dataclass(frozen=True)
class Probe:
    view: ProbeView
    parameters: torch.Tensor  # (K, D + 2): each class's coefficients, then its intercept
    penalty: float

    @classmethod
    def fit(
        cls, view: ProbeView, train: Encoded, kept: int, held: Encoded | None, device: torch.device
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
            scored = Sample(span.coordinates(held[0]), held[1].numpy())
            choice = choose_penalty(problem, scored, len(view.factor))
            penalty, trial = choice.penalty, choice.start
        probe = cls(view, span.parameters(whole.solve(penalty, trial, _TOLERANCE)), penalty)
        return probe, probe if trial is None else cls(view, span.parameters(trial), penalty)

    def logits(self, rows: torch.Tensor) -> torch.Tensor:
        parameters = self.parameters.to(rows)
        coefficients = parameters[:, :-1].contiguous()
        products = [inner_products(self.view(chunk), coefficients) for chunk in row_chunks(rows)]
        return torch.cat(products).add_(parameters[:, -1])

    def state(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        return cls(**{**state, "view": ProbeView(**state["view"])})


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
