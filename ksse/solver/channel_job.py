"""One batch of feature columns: from raw values, through the driver, to signed eigenvectors."""

from dataclasses import dataclass

import numpy as np
import torch

from ksse.graph import Graph
from ksse.solver.conventions import is_constant, signs
from ksse.solver.driver import Search, Status
from ksse.solver.mean_field import mean_field
from ksse.solver.operator import SAFE_GAP, Batch, Operator
from ksse.solver.threads import cached_pieces

STATISTICS = ("beta", "residual", "eigenvalue", "slope", "mean", "std")
_FARTHEST_START = 3  # as a factor on the mean field's beta; far above, lambda_min flattens out
_LEAST_RESEMBLANCE = 0.5  # the cosine between a trustworthy start and the mean field's vector
_CODES = {status: code for code, status in enumerate(Status)}


@dataclass(frozen=True)
class ChannelJob:
    operator: Operator
    features: torch.Tensor  # (N, D)
    width: float
    tol: float
    max_rounds: int
    seed: int
    beta: np.ndarray | None  # (D,) where to start, or with `fixed` where to stay
    embedding: torch.Tensor | None  # (N, D) where to start
    fixed: bool

    def solve(
        self,
        columns: slice,
        buffer: torch.Tensor,
        eigenvectors: torch.Tensor,
        embedding: torch.Tensor,
    ) -> torch.Tensor:
        """Fill the two (C, N) results, and return each channel's `STATISTICS` and status code.

        `buffer` is working memory on the operator's device, of at least C rows.
        """
        graph, values = self.operator.graph, buffer[: len(embedding)]
        low, high, constant = self._load(columns, values)
        mean, std = self.operator.moments(values)
        # Where the similarities differ by little more than rounding, so do the couplings.
        blurred = ~(4 * self.tol * std > torch.finfo(values.dtype).eps * np.abs(mean))
        empty = constant | ~(std > torch.finfo(values.dtype).eps * np.abs(mean))
        empty |= std < torch.finfo(values.dtype).tiny
        mean, std = np.where(empty, 0, mean), np.where(empty, 1, std)

        in_place = embedding.device == values.device
        iterate = embedding if in_place else torch.empty_like(values)
        scale = eigenvectors if in_place else torch.empty_like(values)
        guess = mean_field(self.operator, values, low, high, out=iterate)
        beta, expected_gap = _expectations(guess.spectrum, graph)
        extreme = np.abs((guess.similarity_range - mean) / std).max(axis=0)
        largest = np.minimum(np.fmax(extreme, 1), self.operator.affinity.limit)
        self._use_given_start(columns, beta, iterate, scale, expected_gap)
        search = Search(
            self.operator,
            Batch(values, mean, std, largest, iterate, scale),
            beta,
            tol=self.tol,
            max_rounds=self.max_rounds,
            fixed=self.fixed,
        )
        search.solve(np.flatnonzero(~empty), expected_gap, self.seed)

        status = search.status
        unreliable = blurred | (self.fixed & (beta > search.ceiling))
        status[empty | (unreliable & (status == Status.CONVERGED))] = Status.ILL_CONDITIONED
        status[constant] = Status.CONSTANT
        search.beta[empty] = 0
        void = empty | ~np.isfinite(search.residual)
        for rows in cached_pieces(len(values), graph.size, values.device):
            _finish_vectors(values[rows], iterate[rows], scale[rows], void[rows])
        if not in_place:
            embedding.copy_(iterate)
            eigenvectors.copy_(scale)
        found = search.beta, search.residual, search.eigenvalue, search.slope
        codes = [_CODES[entry] for entry in status]
        return torch.from_numpy(np.stack([*found, mean, np.where(empty, 0, std), codes], axis=1))

    def _load(
        self, columns: slice, values: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, np.ndarray]:
        """Fill `values` in units of the width. Returns its rows' extremes and the constant rows."""
        # Half-precision values are exact in float32, whose resolution is what matters here.
        exact = torch.promote_types(self.features.dtype, torch.float32)
        rows = values if exact == values.dtype else torch.empty_like(values, dtype=exact)
        _transpose(self.features[:, columns], rows)
        low, high = rows.amin(dim=1), rows.amax(dim=1)
        constant = is_constant(low, high)
        if exact.itemsize > values.dtype.itemsize or self.width != 1:
            # Only differences matter: drop the offset before anything is rounded.
            centre = rows.mean(dim=1)
            rows = rows.sub_(centre[:, None]).to(torch.promote_types(exact, values.dtype))
            rows.div_(self.width)
            low, high = (low - centre) / self.width, (high - centre) / self.width
        values.copy_(rows)
        return low.to(values.dtype), high.to(values.dtype), constant.cpu().numpy()

    def _use_given_start(
        self,
        columns: slice,
        beta: np.ndarray,
        iterate: torch.Tensor,
        spare: torch.Tensor,
        expected_gap: np.ndarray,
    ) -> None:
        """A channel that was constant in the earlier problem keeps the mean-field start."""
        if self.beta is not None:
            given = self.beta[columns]
            near = given.clip(beta / _FARTHEST_START, beta * _FARTHEST_START)
            beta[:] = given if self.fixed else np.where(given > 0, near, beta)
        if self.embedding is None:
            return
        _transpose(self.embedding[:, columns], spare)
        # A wide gap spares the second start, so there a start near another state must not be used.
        least = iterate.new_tensor(np.where(expected_gap < SAFE_GAP, 0, _LEAST_RESEMBLANCE))
        for rows in cached_pieces(len(iterate), iterate.shape[1], iterate.device):
            earlier, guess = spare[rows], iterate[rows]
            cosine = (earlier * guess).sum(dim=1) / earlier.norm(dim=1) / guess.norm(dim=1)
            if (usable := cosine.abs() > least[rows]).all():
                guess.copy_(earlier)  # several times faster than the choice below
            else:
                torch.where(usable[:, None], earlier, guess, out=guess)


def _transpose(columns: torch.Tensor, rows: torch.Tensor) -> None:
    """Copy (N, C) `columns` to (C, N) `rows`, on any device and in any precision."""
    if columns.T.is_contiguous():
        rows.copy_(columns.T)
        return
    for piece in cached_pieces(len(columns), 2 * len(rows), rows.device):
        rows[:, piece] = columns[piece].to(rows.device).contiguous().T


def _expectations(spectrum: np.ndarray, graph: Graph) -> tuple[np.ndarray, np.ndarray]:
    """Beta, and the gap above lambda_min, from the mean-field kernel's eigenvalues."""
    branching = max(graph.branching, 1)
    # A kernel eigenvalue below this would put the guess past the spin-glass temperature.
    top = np.maximum(spectrum[:, -1], branching**-0.5)
    # The second eigenvalue is the kernel's next mode, the bulk's edge, or any mode modulated by a
    # slow mode of the graph.
    modulated = (1 - graph.expansion) * np.abs(spectrum).max(axis=1)
    second = np.maximum(np.maximum(spectrum[:, -2], modulated), 2 * branching**-0.5)
    # Hubs carry localised states, which a mean field misses. The threshold lies above the largest
    # degree of a random graph.
    has_hubs = graph.degrees().max() > branching + max(branching, 6 * branching**0.5) + 2
    return 1 / (branching * top), np.zeros_like(top) if has_hubs else 1 - second / top


def _finish_vectors(
    values: torch.Tensor, iterate: torch.Tensor, scale: torch.Tensor, empty: np.ndarray
) -> None:
    """Turn y and S, in place, into sqrt(N) y and v, with sum v_i (x_i - mean x) >= 0."""
    vectors = torch.div(iterate, scale, out=scale)
    sign = signs(values, vectors)
    vectors.mul_(sign)
    iterate.mul_(sign * values.shape[1] ** 0.5)
    if empty.any():
        iterate[np.flatnonzero(empty)] = vectors[np.flatnonzero(empty)] = 0
