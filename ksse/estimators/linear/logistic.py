"""L2-regularised multinomial logistic regression, by preconditioned L-BFGS, on any device.

The loss is sum_i weight_i * cross_entropy_i + penalty / 2 * |coefficients|^2, which is
scikit-learn's multinomial loss with penalty = 1 / C. Plain L-BFGS is slow on it for two reasons,
and the preconditioner removes both: features are correlated, and the rows that are uncertain
about a class lie far from the origin, which couples its coefficients to its intercept.
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch.nn.functional import cross_entropy

from ksse.errors import ConvergenceError
from ksse.onednn import inner_products

TOLERANCE = 1e-6
_MAX_ITERATIONS = 10_000
_HISTORY = 10
_ROWS_PER_CHUNK = 4_096
_LOGITS_PER_GPU_CHUNK = 1 << 25
_SAMPLE_ROWS = 65_536  # enough to estimate the Hessian from
_RANK = 128

_Preconditioner = Callable[[torch.Tensor], torch.Tensor]
_History = deque[tuple[torch.Tensor, torch.Tensor, float]]  # step, gradient change, their product


class _Point(NamedTuple):
    parameters: torch.Tensor
    loss: float
    gradient: torch.Tensor
    curvature: float  # sum over rows and classes of p (1 - p)


@dataclass
class LogisticProblem:
    """Float32 `rows` (N, D), with class numbers `labels` (N,).

    Rows should be roughly centred and in no special order. They may stay on the host, or in a
    mapped file, while `device` does the work a chunk at a time. Parameters are (K, D + 1): each
    class's coefficients, then its intercept.
    """

    rows: torch.Tensor
    labels: torch.Tensor
    classes: int
    device: torch.device
    weights: torch.Tensor | None = None

    def __post_init__(self) -> None:
        self.labels = self.labels.to(self.device)
        self.weights = None if self.weights is None else self.weights.to(self.device)

    def solve(
        self,
        penalty: float,
        start: torch.Tensor | None = None,
        tol: float = TOLERANCE,
        curve: list[float] | None = None,
    ) -> torch.Tensor:
        """Parameters at which one more step would gain under `tol` of the loss.

        The loss for each row, after each step, is appended to `curve`.
        """
        if self._span is not None:
            basis, reduced = self._span
            start = None if start is None else _rotated(start.to(self.device), basis)
            return _rotated(reduced.solve(penalty, start, tol, curve), basis.T)
        parameters = self._first_guess(penalty) if start is None else start.to(self.device)
        point = self._evaluate(parameters, penalty)
        history: _History = deque(maxlen=_HISTORY)
        known_curvature, age = float("inf"), 0
        for iteration in range(_MAX_ITERATIONS):
            if curve is not None:
                curve.append(point.loss / len(self.rows))
            if not 2 / 3 < point.curvature / known_curvature < 3 / 2 or iteration > 2 * age + 4:
                precondition = self._preconditioner(point.parameters, penalty)
                known_curvature, age = point.curvature, iteration
            direction = _lbfgs_direction(point.gradient, history, precondition)
            slope = -_dot(point.gradient, direction)
            if slope <= tol * point.loss:
                return point.parameters
            better = self._line_search(point, direction, slope, penalty)
            if better is None:
                if not history:  # not even the gradient helps: float32 can tell no more
                    return point.parameters
                history.clear()
                continue
            step, change = better.parameters - point.parameters, better.gradient - point.gradient
            if (agreement := _dot(step, change)) > 0:
                history.append((step, change, agreement))
            point = better
        raise ConvergenceError(
            f"logistic regression did not converge at penalty {penalty:g}; use a larger penalty"
        )

    @cached_property
    def _span(self) -> tuple[torch.Tensor, "LogisticProblem"] | None:
        """The minimum lies in the span of the rows, so a few rows make a smaller problem."""
        if 3 * len(self.rows) > self.rows.shape[1]:
            return None
        basis, triangle = torch.linalg.qr(self.rows.to(self.device).T)
        return basis, replace(self, rows=triangle.T.contiguous())

    def _first_guess(self, penalty: float) -> torch.Tensor:
        """Newton's step from zero, at the best length: the full step overshoots up to K times."""
        zeros = torch.zeros(self.classes, self.rows.shape[1] + 1).to(self.device, torch.float32)
        step = -self._preconditioner(zeros, penalty)(self._evaluate(zeros, penalty).gradient)
        rows, labels, weights = next(self._chunks())
        logits = logits_by_class(step, rows).T.contiguous()
        cost = penalty / 2 * step[:, :-1].square().sum() * len(rows) / len(self.rows)

        def loss(length: float) -> float:
            losses = cross_entropy(logits * length, labels, reduction="none")
            return float((losses * weights).sum() + cost * length**2)

        return step * min((2.0**power for power in range(-8, 3)), key=loss)

    def _line_search(
        self, point: _Point, direction: torch.Tensor, slope: float, penalty: float
    ) -> _Point | None:
        length = 1.0
        while length * slope > 1e-8 * point.loss:
            trial = self._evaluate(point.parameters.add(direction, alpha=length), penalty)
            gain = point.loss - trial.loss
            if gain >= 1e-4 * length * slope:
                return trial
            # The minimum of the parabola through both ends, but no less than a tenth.
            length *= max(0.1, 0.5 / (1 - gain / (length * slope)))
        return None

    def _evaluate(self, parameters: torch.Tensor, penalty: float) -> _Point:
        gradient = parameters * penalty
        gradient[:, -1] = 0
        loss = (gradient * parameters).sum(1).double().sum() / 2
        curvature = torch.zeros_like(loss)
        for rows, labels, weights in self._chunks():
            logits = logits_by_class(parameters, rows)  # (K, n)
            own = logits.sub_(logits.amax(0)).gather(0, labels[None])
            errors, total = _softmax_in_place(logits)
            log_likelihood = own - total.log()
            loss -= (log_likelihood * weights).double().sum()
            curvature += ((1 - errors.square().sum(0)) * weights).sum()
            errors.scatter_(0, labels[None], log_likelihood.expm1())
            if self.weights is not None:
                errors *= weights
            gradient[:, :-1] += inner_products(errors, rows.T)
            gradient[:, -1] += errors.sum(1)
        return _Point(parameters, float(loss), gradient, max(float(curvature), 1e-9))

    def _preconditioner(self, parameters: torch.Tensor, penalty: float) -> _Preconditioner:
        """Invert, for each class, curvature * covariance + penalty about that class's centre."""
        curvature = torch.full_like(parameters[:, -1:], 1e-6)  # (K, 1)
        centres = torch.zeros_like(parameters[:, :-1])
        for rows, _, weights in self._chunks(_SAMPLE_ROWS):
            logits = logits_by_class(parameters, rows)
            p, _ = _softmax_in_place(logits.sub_(logits.amax(0)))
            doubt = p.addcmul_(p, p, value=-1).mul_(weights)
            curvature += doubt.sum(1, keepdim=True)
            centres += inner_products(doubt, rows.T)
        centres /= curvature
        curvature *= max(1, len(self.rows) / _SAMPLE_ROWS)
        axes, variances = self._principal_axes
        elsewhere = 1 / (curvature * variances[0] + penalty)
        along_axes = 1 / (curvature * variances + penalty) - elsewhere

        def precondition(gradient: torch.Tensor) -> torch.Tensor:
            centred = torch.addcmul(gradient[:, :-1], gradient[:, -1:], centres, value=-1)
            slopes = inner_products(inner_products(centred, axes) * along_axes, axes.T)
            slopes.addcmul_(centred, elsewhere)
            intercepts = gradient[:, -1:] / curvature - (slopes * centres).sum(1, keepdim=True)
            step = torch.cat([slopes, intercepts], 1)
            return step.sub_(step.mean(0))  # a shift common to all classes changes no probability

        return precondition

    @cached_property
    def _principal_axes(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The leading axes of the rows (R, D) and their variances, rising, by a random sketch."""
        count, channels = min(len(self.rows), _SAMPLE_ROWS), self.rows.shape[1]

        def times_covariance(vectors: torch.Tensor) -> torch.Tensor:
            total = torch.zeros_like(vectors)
            for rows, _, _ in self._chunks(count):
                total += inner_products(inner_products(vectors, rows), rows.T)
            return total / count

        generator = torch.Generator().manual_seed(0)
        shape = min(_RANK, channels, count), channels
        sketch = torch.randn(shape, generator=generator, dtype=torch.float32).to(self.device)
        basis = torch.linalg.qr(times_covariance(sketch).T).Q.T.contiguous()
        # In float64, because the float32 routine can fail to converge on a matrix of low rank.
        small = inner_products(times_covariance(basis), basis).double()
        variances, rotation = (part.float() for part in torch.linalg.eigh(small))
        return rotation.T @ basis, variances.clamp(min=1e-5 * float(variances[-1]))

    def _chunks(
        self, limit: int | None = None
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor | float]]:
        step = _ROWS_PER_CHUNK
        if self.device.type == "cuda":
            step = max(step, _LOGITS_PER_GPU_CHUNK // max(self.classes, self.rows.shape[1]))
        for start in range(0, count := len(self.rows[:limit]), step):
            part = slice(start, min(start + step, count))
            weights = 1.0 if self.weights is None else self.weights[part]
            yield self.rows[part].to(self.device), self.labels[part], weights


def logits_by_class(parameters: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """(K, N), in which layout the CPU's vector units are full even with few classes."""
    return inner_products(parameters[:, :-1].contiguous(), rows).add_(parameters[:, -1:])


def _softmax_in_place(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Probabilities and normalisers of (K, N) logits whose columns each have a maximum of 0."""
    total = logits.clamp_(min=-40).exp_().sum(0)  # the floor keeps slow subnormal numbers out
    return logits.div_(total), total


def _rotated(parameters: torch.Tensor, basis: torch.Tensor) -> torch.Tensor:
    return torch.cat([parameters[:, :-1] @ basis, parameters[:, -1:]], 1)


def _lbfgs_direction(
    gradient: torch.Tensor, history: _History, precondition: _Preconditioner
) -> torch.Tensor:
    direction = -gradient
    shares = []
    for step, change, agreement in reversed(history):
        shares.append(_dot(step, direction) / agreement)
        direction.sub_(change, alpha=shares[-1])
    direction = precondition(direction)
    if history:
        _, change, agreement = history[-1]
        direction *= agreement / _dot(change, precondition(change))
    for (step, change, agreement), share in zip(history, reversed(shares), strict=True):
        direction.add_(step, alpha=share - _dot(change, direction) / agreement)
    return direction


def _dot(left: torch.Tensor, right: torch.Tensor) -> float:
    return float(torch.vdot(left.flatten(), right.flatten()))
