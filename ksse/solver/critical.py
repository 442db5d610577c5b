"""The critical temperatures of one weighted graph."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy import optimize, sparse
from scipy.sparse import csgraph

from ksse.affinity import PaperAffinity
from ksse.arrays import as_tensor, positive_number, whole_number
from ksse.errors import ConvergenceError, InputError
from ksse.graph import Graph
from ksse.graph.general import checked_pairs
from ksse.solver.backends import FLOAT32_TOLERANCE, make_operator, resolve_backend
from ksse.solver.driver import FLAT_SLOPE, MAX_ROUNDS, Search, Status
from ksse.solver.operator import Batch, Operator

_QUICK_TOL, _PRECISE_TOL = 1e-4, 1e-6  # float32 serves a steep crossing; a flat one needs float64
# Where lambda_min is flatter than this, a few extreme couplings decide where it crosses.
_LEAST_SLOPE = 3e-5
_NOISE_COPIES = 24
_NOISE_DEVIATIONS = 4.5
# A spectrum's edge wanders by about N^(-2/3). This many times that needs no closer look.
_CLEAR_MARGIN = 10


@dataclass(frozen=True)
class CriticalPoint:
    """Trust `beta` only if `status` is converged; otherwise `reason` says what happened."""

    beta: float  # NaN where there is no crossing, or the last one cannot be resolved
    vector: torch.Tensor  # (N,) the Bethe-Hessian's unit null vector, S v / ||S v||
    status: Status
    beta_sg: float  # infinite for a graph too sparse to have a spin-glass phase
    residual: float  # ||L v||
    slope: float  # d lambda_min / d ln beta
    reason: str


def critical_point(
    edges: Any,
    couplings: Any,
    size: int,
    crossing: str = "first",
    *,
    tol: float | None = None,
    backend: str = "auto",
    max_rounds: int = MAX_ROUNDS,
    seed: int = 0,
) -> CriticalPoint:
    """The first (ferromagnetic) or last (Nishimori) zero of the Bethe-Hessian's lowest eigenvalue.

    `edges` is (E, 2), each edge once, and `couplings` (E,) are used as given. Frustrated couplings
    have a crossing only if lambda_min at beta_SG is negative, and clearly lower than with random
    signs. Without a crossing, `vector` is the lowest eigenvector at beta_SG, or zeros if there is
    none to look for. By default `tol` is 1e-4, and where the crossing is flat, 1e-6 in float64.
    """
    if crossing not in ("first", "last"):
        raise InputError(f"crossing must be 'first' or 'last', not {crossing!r}")
    first_tol = _QUICK_TOL if tol is None else positive_number(tol, "tol")
    resolve_backend(backend, first_tol)
    problem = _Problem(*_weighted_graph(edges, couplings, size), backend, max_rounds, seed)
    last = crossing == "last"

    if not _has_two_cycles_in_a_component(problem.graph):
        return problem.without_crossing("no connected part of the graph has two cycles")
    probe = None
    if not np.isfinite(problem.beta_sg) or not _is_frustrated(problem.graph, problem.couplings):
        if last:
            return problem.without_crossing(
                "the couplings have no spin-glass phase, so no crossing lies above one"
            )
    else:
        # Structure shows as a negative eigenvalue at beta_SG, which then parts the two crossings.
        probe = problem.at_spin_glass(problem.couplings)
        if not problem.stands_out(probe):
            return problem.without_crossing(
                "the couplings are below the detectability threshold: at beta_SG, lambda_min "
                f"({probe.eigenvalue[0]:.2g}) is not clearly below zero and below that of noise",
                probe,
            )

    search = problem.crossing(first_tol, last, probe, probe)
    if tol is None and search.status[0] != Status.CONVERGED:
        search = problem.crossing(_PRECISE_TOL, last, search, probe)
    if search.status[0] == Status.CONVERGED:
        return problem.result(search, Status.CONVERGED, "")
    if search.status[0] == Status.NO_CROSSING:
        return problem.without_crossing("lambda_min keeps its sign at every usable beta", probe)
    if abs(search.slope[0]) >= search.flat_slope:
        raise ConvergenceError(
            f"the {crossing} crossing did not converge to tol={search.tol:g} in {max_rounds} "
            f"rounds (residual {search.residual[0]:.2g}); raise max_rounds or tol"
        )
    reason = (
        f"lambda_min is too flat (slope {search.slope[0]:.1g}) to fix the crossing at "
        f"tol={search.tol:g}"
    )
    shown = probe if last and probe is not None else search
    return problem.result(shown, Status.ILL_CONDITIONED, reason, resolved=not last)


class _Problem:
    """Beta scales inversely with the couplings, so all work is done where the largest is 1."""

    def __init__(
        self, graph: Graph, couplings: torch.Tensor, backend: str, max_rounds: int, seed: int
    ) -> None:
        self.graph, self.device = graph, couplings.device
        self.max_rounds = whole_number(max_rounds, "max_rounds")
        self.rng = np.random.default_rng(whole_number(seed, "seed", minimum=0))
        self.unit = float(couplings.abs().max())
        self.couplings = couplings.cpu().numpy() / self.unit
        self.beta_sg = _spin_glass_beta(self.couplings, graph.branching)
        # The CUDA kernel gives a problem one block of threads, so a lone one gains little there.
        backend = "numba" if backend == "auto" and couplings.is_cpu else backend
        self._quick = make_operator(backend, graph, PaperAffinity(), couplings, _QUICK_TOL)

    @cached_property
    def _precise(self) -> Operator:
        data = torch.zeros(1, dtype=torch.float64, device=self._quick.device)
        return make_operator("torch", self.graph, PaperAffinity(), data, _PRECISE_TOL)

    def _search(
        self, couplings: np.ndarray, start: torch.Tensor, beta: float, tol: float, **settings: Any
    ) -> Search:
        operator = self._precise if tol < FLOAT32_TOLERANCE else self._quick
        iterate, ones = start.to(operator.device, operator.dtype, copy=True), np.ones(1)
        values = torch.from_numpy(couplings)[None].to(iterate)
        batch = Batch(values, 0 * ones, ones, ones, iterate, iterate.clone(), given=True)
        return Search(operator, batch, beta * ones, tol=tol, max_rounds=self.max_rounds, **settings)

    def _fresh_start(self) -> torch.Tensor:
        return torch.from_numpy(1 + self.rng.standard_normal((1, self.graph.size)))

    def at_spin_glass(self, couplings: np.ndarray) -> Search:
        search = self._search(couplings, self._fresh_start(), self.beta_sg, _QUICK_TOL, fixed=True)
        search.iterate(np.arange(1), sign_only=True)
        if search.status[0] != Status.CONVERGED:
            raise ConvergenceError(
                f"lambda_min at beta_SG did not converge in {self.max_rounds} rounds; "
                "raise max_rounds"
            )
        return search

    def stands_out(self, probe: Search) -> bool:
        """Whether lambda_min at beta_SG is more negative than a finite spin glass makes it."""

        def noise() -> float:
            signs = self.rng.choice([-1.0, 1.0], len(self.couplings))
            return float(self.at_spin_glass(signs * self.couplings).eigenvalue[0])

        lowest = probe.eigenvalue[0]
        if lowest > -_QUICK_TOL:
            return False
        if lowest < noise() - _CLEAR_MARGIN * self.graph.size ** (-2 / 3):
            return True
        samples = [noise() for _ in range(_NOISE_COPIES)]
        return bool(lowest < np.mean(samples) - _NOISE_DEVIATIONS * np.std(samples, ddof=1))

    def crossing(
        self, tol: float, last: bool, earlier: Search | None, probe: Search | None
    ) -> Search:
        """Search on the chosen side of the probe, going on from an `earlier` search."""
        beta = 1 / (max(self.graph.branching, 1) * np.abs(self.couplings).mean())
        if earlier is not None:
            beta = earlier.beta[0] if last or earlier is not probe else min(beta, earlier.beta[0])
        start = self._fresh_start() if earlier is None else earlier.batch.iterate
        flat_slope = _LEAST_SLOPE if tol < FLOAT32_TOLERANCE else FLAT_SLOPE
        search = self._search(self.couplings, start, beta, tol, rising=last, flat_slope=flat_slope)
        if probe is not None:
            (search.below if last else search.above)[0] = probe.beta[0]
        search.solve(np.arange(1), np.zeros(1), int(self.rng.integers(1 << 31)))
        return search

    def without_crossing(self, reason: str, probe: Search | None = None) -> CriticalPoint:
        return self.result(probe, Status.NO_CROSSING, reason, resolved=False)

    def result(
        self, search: Search | None, status: Status, reason: str, *, resolved: bool = True
    ) -> CriticalPoint:
        vector = torch.zeros(self.graph.size, dtype=torch.float64, device=self.device)
        beta = residual = slope = np.nan
        if search is not None:
            vector = torch.nn.functional.normalize(search.batch.iterate.to(vector), eps=0)[0]
            vector = -vector if vector.sum() < 0 else vector
        if search is not None and resolved:
            beta, residual, slope = search.beta.item(), search.residual.item(), search.slope.item()
        return CriticalPoint(
            beta / self.unit, vector, status, self.beta_sg / self.unit, residual, slope, reason
        )


def _weighted_graph(edges: Any, couplings: Any, size: int) -> tuple[Graph, torch.Tensor]:
    """The graph of the nonzero couplings, and those in the order of its edges."""
    pairs, values = checked_pairs(edges, size), as_tensor(couplings, "couplings").double()
    if values.shape != (len(pairs),):
        raise InputError(
            f"{len(pairs)} edges need couplings of shape ({len(pairs)},), not {tuple(values.shape)}"
        )
    if not values.isfinite().all() or not values.any():
        raise InputError("couplings must be finite, and not all zero")
    keys = pairs[:, 0] * size + pairs[:, 1]
    order = np.argsort(keys)
    if (pairs[:, 0] == pairs[:, 1]).any() or not np.diff(keys[order]).all():
        raise InputError("edges must name each edge once, in one direction, and hold no self-loop")
    order = order[values.cpu().numpy()[order] != 0]
    return Graph(int(size), pairs[order]), values[order]


def _has_two_cycles_in_a_component(graph: Graph) -> bool:
    if graph.edge_count > graph.size:
        return True
    parts = csgraph.connected_components(graph.adjacency(), directed=False)[1]
    return bool((np.bincount(parts, graph.degrees()) > 2 * np.bincount(parts)).any())


def _is_frustrated(graph: Graph, couplings: np.ndarray) -> bool:
    """A cycle of negative product joins a node's two spin values in the graph's double cover."""
    if (couplings > 0).all():
        return False
    low, high = 2 * graph.edges().numpy().T
    ends = np.r_[low, low + 1], np.r_[high + (couplings < 0), high + (couplings > 0)]
    cover = sparse.csr_array((np.ones(len(ends[0])), ends), shape=(2 * graph.size,) * 2)
    parts = csgraph.connected_components(cover, directed=False)[1]
    return bool((parts[::2] == parts[1::2]).any())


def _spin_glass_beta(couplings: np.ndarray, branching: float) -> float:
    """Where branching * mean(tanh(beta J)^2) = 1, and the bulk of the spectrum touches zero.

    The branching, mean(d^2) / mean(d) - 1, is the c Phi of a random graph's expected degrees.
    """

    def excess(log_beta: float) -> float:
        return float(branching * np.mean(np.tanh(np.exp(log_beta) * couplings) ** 2) - 1)

    # tanh(x) <= x, so the excess is negative below this.
    least = -0.5 * np.log(max(branching, 1) * np.mean(couplings**2)) - 0.01
    if excess(least + 40) <= 0:
        return np.inf
    most = least + (1 if excess(least + 1) > 0 else 40)
    return float(np.exp(optimize.brentq(excess, least, most)))
