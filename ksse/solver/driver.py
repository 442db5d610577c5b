"""The one search for beta and the eigenvector: brackets, convergence and status for a batch."""

from enum import StrEnum

import numpy as np
import torch

from ksse.solver.operator import LARGEST_STRENGTH, RESIDUAL_SHARE, Batch, Operator

MAX_ROUNDS = 200
FLAT_SLOPE = 0.1  # below this |d lambda / d ln beta|, a small residual no longer fixes beta
_BETA_ERROR_PER_TOL = 5  # beta's relative error is at most this many times tol
_SAFETY = 0.9  # leaves room for rounding in the residual itself
_LINEAR_STRENGTH = 0.25  # up to this beta |J|, the slope follows from ||S v|| alone
_LARGEST_STEP = 1.5  # the most by which one round multiplies or divides beta
_STEEPEST_SLOPE = 20
_SAFE_GAP = 0.15
_MOST_SPREAD = 10  # N sum v^4, which is 1 for an even vector and 3 for a Gaussian one
_MOST_RIVALS = 8


class Status(StrEnum):
    CONVERGED = "converged"
    CONSTANT = "constant"
    ILL_CONDITIONED = "ill_conditioned"
    NO_CROSSING = "no_crossing"
    NOT_CONVERGED = "not_converged"


class Search:
    """Moves each row of a batch to a zero of lambda_min(L) by guarded Newton steps on beta.

    `largest_coupling` bounds |J| in each row. `below` and `above` bracket the crossing, where
    lambda_min falls, or with `rising` rises. With `fixed`, beta stays and only the vector moves.
    """

    def __init__(
        self,
        operator: Operator,
        batch: Batch,
        beta: np.ndarray,
        largest_coupling: np.ndarray,
        *,
        tol: float,
        max_rounds: int = MAX_ROUNDS,
        fixed: bool = False,
        rising: bool = False,
        flat_slope: float = FLAT_SLOPE,
    ) -> None:
        self.operator, self.batch, self.largest_coupling = operator, batch, largest_coupling
        self.tol, self.max_rounds = tol, max_rounds
        self.fixed, self.rising, self.flat_slope = fixed, rising, flat_slope
        self.ceiling = LARGEST_STRENGTH / largest_coupling
        self.beta = np.minimum(beta, self.ceiling)
        count = len(beta)
        self.below, self.above = np.zeros(count), np.full(count, np.inf)
        self.eigenvalue, self.slope, self.vector_residual = np.zeros((3, count))
        self.gap = np.full(count, np.inf)  # the least seen; it can only be an overestimate
        self.status = np.full(count, Status.NOT_CONVERGED, dtype=object)

    @property
    def residual(self) -> np.ndarray:
        """||L v||."""
        return np.hypot(self.eigenvalue, self.vector_residual)

    def solve(self, rows: np.ndarray, expected_gap: np.ndarray, seed: int) -> None:
        """Settle `rows`, and confirm from a second start each one that could hide a lower state."""
        self.settle(rows)
        rows = self._doubtful(rows, expected_gap)
        for attempt in range(_MOST_RIVALS):
            rows = self._adopt_lower_states(rows, seed + attempt)
            if not len(rows):
                return
            self.settle(rows)
        self.status[rows] = Status.NOT_CONVERGED

    def settle(self, rows: np.ndarray, *, sign_only: bool = False) -> None:
        """Iterate each row until it has a status. With `sign_only`, a clearly positive one ends."""
        self.status[rows] = Status.NOT_CONVERGED
        for round_number in range(self.max_rounds):
            if round_number and not self.fixed:
                self._move_beta(rows)
            if not len(rows):
                return
            self._measure(rows)
            if self.fixed:
                self._judge_vector(rows, sign_only)
            else:
                self._judge_crossing(rows)
            broken = ~np.isfinite(self.residual[rows])
            rows = rows[(self.status[rows] == Status.NOT_CONVERGED) & ~broken]

    def _enough(self, rows: np.ndarray) -> np.ndarray:
        """The residual at which both the vector and beta are known well enough."""
        steepness = np.abs(self.slope[rows])
        share = np.minimum(1, _BETA_ERROR_PER_TOL * steepness)
        return _SAFETY * self.tol * np.where(self.fixed | (steepness < self.flat_slope), 1, share)

    def _measure(self, rows: np.ndarray) -> None:
        beta = self.beta[rows]
        found = self.operator.lanczos(self.batch, rows, beta, _SAFETY * self._enough(rows))
        self.eigenvalue[rows], self.vector_residual[rows] = 1 - found.theta, found.residual
        self.gap[rows] = np.minimum(self.gap[rows], found.theta - found.runner_up)
        if self.fixed:
            return
        # For weak couplings W grows as beta and Lam - 1 as beta^2, which gives the slope for free.
        slope = found.theta * (2 * found.weight - 1)
        strong = beta * self.largest_coupling[rows] > _LINEAR_STRENGTH
        if strong.any():
            slope[strong] = self.operator.slope(
                self.batch, rows[strong], beta[strong], found.theta[strong]
            )
        self.slope[rows] = -slope

    def _judge_vector(self, rows: np.ndarray, sign_only: bool) -> None:
        enough = self._enough(rows)
        if sign_only:
            enough = np.maximum(enough, RESIDUAL_SHARE * np.abs(self.eigenvalue[rows]))
        self.status[rows[self.vector_residual[rows] <= enough]] = Status.CONVERGED

    def _judge_crossing(self, rows: np.ndarray) -> None:
        height, descent = self._oriented(rows)
        at_zero = self.residual[rows] <= self._enough(rows)
        flat = np.abs(descent) < self.flat_slope
        at_ceiling = (self.beta[rows] >= self.ceiling[rows]) & (height > self.vector_residual[rows])
        self.status[rows[at_ceiling]] = Status.NO_CROSSING
        self.status[rows[at_zero & flat]] = Status.ILL_CONDITIONED
        self.status[rows[at_zero & ~flat & (descent > 0)]] = Status.CONVERGED

    def _oriented(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """lambda_min and its slope, signed to be positive on the way to the crossing sought."""
        sign = -1 if self.rising else 1
        return sign * self.eigenvalue[rows], -sign * self.slope[rows]

    def _move_beta(self, rows: np.ndarray) -> None:
        beta, eigenvalue = self.beta[rows], self.eigenvalue[rows]
        height, descent = self._oriented(rows)
        # A Ritz value bounds lambda_min from above, so only a negative one is proof.
        known = (eigenvalue < 0) | (self.vector_residual[rows] < eigenvalue / 2)
        wrong_crossing = (descent <= -self.flat_slope) & (self.residual[rows] <= self.tol)
        past = (known & (height < 0)) | wrong_crossing
        below = np.where(known & ~past, beta, self.below[rows])
        above = np.where(past, beta, self.above[rows])
        # A bracket too narrow to hold the remaining height was set by a missed eigenvalue.
        refuted = (eigenvalue < 0) & (above < below * (1 - eigenvalue / _STEEPEST_SLOPE))
        if self.rising:
            above[refuted] = np.inf
        else:
            below[refuted] = 0
        self.below[rows], self.above[rows] = below, above

        with np.errstate(divide="ignore", invalid="ignore"):
            newton = beta * (1 + height / descent)
            middle = (below + above) / 2
        usable = (descent > 0) & (newton > below) & (newton < above)
        moved = np.clip(
            np.where(usable, newton, middle), beta / _LARGEST_STEP, beta * _LARGEST_STEP
        )
        # While the vector is the larger error, lambda_min says too little about beta.
        waiting = np.abs(eigenvalue) < np.maximum(
            np.square(self.vector_residual[rows]), self._enough(rows) / 4
        )
        waiting = (waiting | ~(known | usable)) & ~wrong_crossing
        self.beta[rows] = np.where(waiting, beta, np.minimum(moved, self.ceiling[rows]))

    def _doubtful(self, rows: np.ndarray, expected_gap: np.ndarray) -> np.ndarray:
        """Rows with a small gap, strong couplings or a localised vector."""
        vectors = (self.batch.iterate / self.batch.scale).square_().square_()
        spread = vectors.sum(dim=1).cpu().numpy() * vectors.shape[1]
        doubtful = (
            (np.minimum(self.gap, expected_gap) < _SAFE_GAP)
            | (self.beta * self.largest_coupling > _LINEAR_STRENGTH)
            | (spread > _MOST_SPREAD)
        )
        return rows[doubtful[rows]]

    def _adopt_lower_states(self, rows: np.ndarray, seed: int) -> np.ndarray:
        """Search again from noise orthogonal to v; return the rows where that went lower."""
        rows = rows[self.status[rows] != Status.NOT_CONVERGED]
        if not len(rows):
            return rows
        rivals = self.batch.copy_of(rows)
        vectors = rivals.iterate.div_(rivals.scale)
        noise = torch.from_numpy(np.random.default_rng(seed).standard_normal(vectors.shape[1]))
        noise = noise.to(vectors)
        overlap = (vectors * noise).sum(dim=1, keepdim=True)
        vectors.mul_(-overlap).add_(noise).mul_(rivals.scale)
        second = Search(
            self.operator,
            rivals,
            self.beta[rows],
            self.largest_coupling[rows],
            tol=self.tol,
            max_rounds=self.max_rounds,
            fixed=True,
        )
        second.settle(np.arange(len(rows)), sign_only=True)
        self.status[rows[second.status == Status.NOT_CONVERGED]] = Status.NOT_CONVERGED
        lower = second.eigenvalue < self.eigenvalue[rows] - self._enough(rows) / 2
        self.batch.iterate[rows[lower]] = rivals.iterate[np.flatnonzero(lower)]
        return rows[lower]
