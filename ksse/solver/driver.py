"""The one search for beta and the eigenvector: brackets, convergence and status for a batch."""

from dataclasses import replace
from enum import StrEnum
from typing import Any

import numpy as np
import torch

from ksse.solver.operator import LARGEST_STRENGTH, SAFE_GAP, Batch, Operator, Round, StoppingRule
from ksse.solver.threads import cached_pieces, empty_rows

MAX_ROUNDS = 200
FLAT_SLOPE = 0.1  # below this |d lambda / d ln beta|, a small residual no longer fixes beta
_BETA_ERROR_PER_TOL = 5  # beta's relative error is at most this many times tol
# While beta is still moving, a residual of this share of |lambda_min| is enough: the move will
# disturb the vector by about as much. It is also enough to trust the sign of lambda_min.
_RESIDUAL_SHARE = 0.05
_SAFETY = 0.9  # leaves room for rounding in the residual itself
_LINEAR_STRENGTH = 0.25  # up to this beta |J|, the slope follows from ||S v|| alone
_LARGEST_STEP = 1.5  # the most by which one round multiplies or divides beta
_STEEPEST_SLOPE = 20
_SLOPE_REUSE = 0.02  # while beta and the free estimate move less, an exact slope still holds
_MOST_SPREAD = 10  # N sum v^4, which is 1 for an even vector and 3 for a Gaussian one
_MAX_SECOND_STARTS = 8
_MISS_CHANCE = 0.003  # roughly, that a second start overlooks a lower state which is there


class Status(StrEnum):
    CONVERGED = "converged"
    CONSTANT = "constant"
    ILL_CONDITIONED = "ill_conditioned"
    NO_CROSSING = "no_crossing"
    NOT_CONVERGED = "not_converged"


class Search:
    """Moves each row of a batch to a zero of lambda_min(L) by guarded Newton steps on beta.

    `below` and `above` bracket the crossing, where lambda_min falls, or with `rising` rises.
    With `fixed`, beta stays and only the vector moves.
    """

    def __init__(
        self,
        operator: Operator,
        batch: Batch,
        beta: np.ndarray,
        *,
        tol: float,
        max_rounds: int = MAX_ROUNDS,
        fixed: bool = False,
        rising: bool = False,
        flat_slope: float = FLAT_SLOPE,
    ) -> None:
        self.operator, self.batch = operator, batch
        self.tol, self.max_rounds = tol, max_rounds
        self.fixed, self.rising, self.flat_slope = fixed, rising, flat_slope
        self.ceiling = LARGEST_STRENGTH / batch.largest
        self.beta = np.minimum(beta, self.ceiling)
        count = len(beta)
        self.below, self.above = np.zeros(count), np.full(count, np.inf)
        self.eigenvalue, self.slope, self.vector_residual, self._model_error = np.zeros((4, count))
        self._doubtful = np.zeros(count, dtype=bool)
        self._awaited = np.full(count, np.inf)  # the residual that beta is waiting for
        # Where the slope was last computed exactly: beta, the free estimate, and its error.
        self._exact_at, self._estimate_there, self._estimate_error = np.zeros((3, count))
        self.status = np.full(count, Status.NOT_CONVERGED, dtype=object)

    @property
    def residual(self) -> np.ndarray:
        """||L v||."""
        return np.hypot(self.eigenvalue, self.vector_residual)

    def solve(self, rows: np.ndarray, expected_gap: np.ndarray, seed: int) -> None:
        """Solve `rows`, and confirm from a second start each one that could hide a lower state."""
        self.iterate(rows)
        rows = rows[(self._doubtful | (expected_gap < SAFE_GAP) | self._strong())[rows]]
        for attempt in range(_MAX_SECOND_STARTS):
            rows = self._adopt_lower_states(rows, seed + attempt)
            if not len(rows):
                return
            self.iterate(rows)
        self.status[rows] = Status.NOT_CONVERGED

    def iterate(self, rows: np.ndarray, *, sign_only: bool = False) -> None:
        """Iterate each row until it has a status. With `sign_only`, a clearly positive one ends."""
        self.status[rows], self._exact_at[rows] = Status.NOT_CONVERGED, 0
        self._awaited[rows] = np.inf
        for round_number in range(self.max_rounds):
            if round_number and not self.fixed:
                self._restart(self._move_beta(rows), seed=round_number)
            if not len(rows):
                return
            self._measure(rows, share=0 if self.fixed and not sign_only else _RESIDUAL_SHARE)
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

    def _strong(self) -> np.ndarray:
        return self.beta * self.batch.largest > _LINEAR_STRENGTH

    def _measure(self, rows: np.ndarray, **other_rules: Any) -> Round:
        residual = np.minimum(_SAFETY * self._enough(rows), self._awaited[rows])
        may_move = not (self.fixed or self.rising)
        rule = StoppingRule.of(len(rows), residual, may_move=may_move, **other_rules)
        found = self.operator.lanczos(self.batch, rows, self.beta[rows], rule)
        self.beta[rows] *= found.ratio
        self._model_error[rows] = found.model_error
        self.eigenvalue[rows], self.vector_residual[rows] = 1 - found.theta, found.residual
        localised = found.quartic * self.operator.graph.size > _MOST_SPREAD
        self._doubtful[rows] |= localised | (found.crowded != 0)
        if not self.fixed:
            self._update_slope(rows, found)
        return found

    def _update_slope(self, rows: np.ndarray, found: Round) -> None:
        # For weak couplings W grows as beta and Lam - 1 as beta^2, which gives the slope for free.
        beta, estimate = self.beta[rows], found.theta * (1 - 2 * found.weight)
        moved = np.maximum(
            np.abs(self._exact_at[rows] / beta - 1), np.abs(estimate - self._estimate_there[rows])
        )
        strong = self._strong()[rows]
        stale = strong & ((moved > _SLOPE_REUSE) | (np.abs(self.slope[rows]) < 2 * FLAT_SLOPE))
        if len(due := rows[stale]):
            exact = -self.operator.slope(self.batch, due, beta[stale], found.theta[stale])
            self._exact_at[due], self._estimate_there[due] = beta[stale], estimate[stale]
            self._estimate_error[due] = estimate[stale] - exact
        self.slope[rows] = estimate - strong * self._estimate_error[rows]

    def _judge_vector(self, rows: np.ndarray, sign_only: bool) -> None:
        enough = self._enough(rows)
        if sign_only:
            enough = np.maximum(enough, _RESIDUAL_SHARE * np.abs(self.eigenvalue[rows]))
        self.status[rows[self.vector_residual[rows] <= enough]] = Status.CONVERGED

    def _judge_crossing(self, rows: np.ndarray) -> None:
        height, descent = self._oriented(rows)
        at_zero = self.residual[rows] + self._model_error[rows] <= self._enough(rows)
        flat = np.abs(descent) < self.flat_slope
        at_ceiling = (self.beta[rows] >= self.ceiling[rows]) & (height > self.vector_residual[rows])
        self.status[rows[at_ceiling]] = Status.NO_CROSSING
        self.status[rows[at_zero & flat]] = Status.ILL_CONDITIONED
        self.status[rows[at_zero & ~flat & (descent > 0)]] = Status.CONVERGED

    def _oriented(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """lambda_min and its slope, signed to be positive on the way to the crossing sought."""
        sign = -1 if self.rising else 1
        return sign * self.eigenvalue[rows], -sign * self.slope[rows]

    def _move_beta(self, rows: np.ndarray) -> np.ndarray:
        """Returns the rows whose vector has lost the state that closed their bracket."""
        beta, eigenvalue = self.beta[rows], self.eigenvalue[rows]
        height, descent = self._oriented(rows)
        # A Ritz value bounds lambda_min from above, so only a negative one is proof.
        known = (eigenvalue < 0) | (self.vector_residual[rows] < eigenvalue / 2)
        wrong_crossing = (descent <= -self.flat_slope) & (self.residual[rows] <= self.tol)
        past = (known & (height < 0)) | wrong_crossing
        below = np.where(known & ~past, beta, self.below[rows])
        above = np.where(past, beta, self.above[rows])
        # A bracket too narrow to hold the remaining height was set by a missed eigenvalue.
        too_narrow = known & (above < below * (1 + np.abs(eigenvalue) / _STEEPEST_SLOPE))
        refuted = too_narrow & (eigenvalue < 0)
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
        finer = np.maximum(self.vector_residual[rows] / 2, self._enough(rows) / 10)
        self._awaited[rows] = np.where(waiting, finer, np.inf)
        return rows[too_narrow & ~refuted]

    def _noise(self, seed: int) -> torch.Tensor:
        noise = np.random.default_rng(seed).standard_normal(self.operator.graph.size)
        return torch.from_numpy(noise).to(self.batch.iterate)

    def _restart(self, rows: np.ndarray, seed: int) -> None:
        if len(rows):
            self.batch.iterate[rows] = self.batch.scale[rows] * self._noise(seed)

    def _adopt_lower_states(self, rows: np.ndarray, seed: int) -> np.ndarray:
        """Search again from noise orthogonal to v; return the rows where that went lower."""
        rows = rows[self.status[rows] != Status.NOT_CONVERGED]
        if not len(rows):
            return rows
        batch, size, noise = self.batch, self.operator.graph.size, self._noise(seed)
        # Beta stays, so the second search can share everything but the iterate.
        starts = empty_rows(len(batch.iterate), size, batch.iterate.dtype, batch.iterate.device)
        for piece in cached_pieces(len(rows), 2 * size, starts.device):
            some = torch.from_numpy(rows[piece]).to(starts.device)
            scale = batch.scale.index_select(0, some)
            vectors = batch.iterate.index_select(0, some).div_(scale)
            # Not a matrix product, which a caller's autocast or TF32 setting would round.
            overlap = (vectors * noise).sum(dim=1, keepdim=True)
            starts.index_copy_(0, some, vectors.mul_(-overlap).add_(noise).mul_(scale))
        second = Search(
            self.operator,
            replace(batch, iterate=starts),
            self.beta,
            tol=self.tol,
            max_rounds=self.max_rounds,
            fixed=True,
        )
        # Noise overlaps any vector by about 1 / sqrt(N). Most rows soon show that it overlaps no
        # lower state nearly that much; the others must follow the noise to where it converges.
        bar, needed = self.eigenvalue[rows] - self._enough(rows) / 2, size**0.5 / _MISS_CHANCE
        growth = second._measure(rows, share=_RESIDUAL_SHARE, level=1 - bar, growth=needed).growth
        second._judge_vector(rows, sign_only=True)
        unclear = rows[~(growth > needed) & (second.status[rows] == Status.NOT_CONVERGED)]
        second.iterate(unclear, sign_only=True)
        self.status[unclear[second.status[unclear] == Status.NOT_CONVERGED]] = Status.NOT_CONVERGED
        lower = rows[second.eigenvalue[rows] < bar]
        batch.iterate[lower] = starts[lower]
        return lower
