"""The critical temperatures of one weighted graph."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy import optimize

from ksse.affinity import PaperAffinity
from ksse.arrays import as_tensor, positive_number, whole_number
from ksse.errors import ConvergenceError, InputError
from ksse.graph import Graph
from ksse.graph.general import checked_pairs
from ksse.solver.backends import make_operator
from ksse.solver.driver import MAX_ROUNDS, Search, Status
from ksse.solver.operator import Batch

# lambda_min is far flatter at the last crossing than at the first, so that one needs float64.
_DEFAULT_TOL = {"first": 1e-4, "last": 1e-7}
_FLAT_SLOPE = {"first": 0.1, "last": 1e-4}


@dataclass(frozen=True)
class CriticalPoint:
    """`beta` is NaN where no crossing was found. Trust it only if `status` is converged."""

    beta: float
    vector: torch.Tensor  # (N,) the Bethe-Hessian's unit null vector, S v / ||S v||
    status: Status
    beta_sg: float  # infinite for a graph too sparse to have a spin-glass phase
    residual: float  # ||L v||
    slope: float  # d lambda_min / d ln beta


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

    `edges` is (E, 2), each edge once, and `couplings` (E,) are used as given.
    """
    if crossing not in _DEFAULT_TOL:
        raise InputError(f"crossing must be 'first' or 'last', not {crossing!r}")
    tol = _DEFAULT_TOL[crossing] if tol is None else positive_number(tol, "tol")
    graph, values = _weighted_graph(edges, couplings, size)
    operator = make_operator(backend, graph, PaperAffinity(), values, tol)
    # Beta scales inversely with the couplings, so work where the largest is 1.
    unit = float(values.abs().max())
    scaled = values.cpu().double() / unit
    beta_sg = _spin_glass_beta(scaled.numpy(), graph.branching)

    noise = np.random.default_rng(whole_number(seed, "seed", minimum=0)).standard_normal((1, size))
    iterate = torch.from_numpy(noise + 1).to(operator.device, operator.dtype)
    ones, row = np.ones(1), np.zeros(1, dtype=np.int64)
    batch = Batch(scaled[None].to(iterate), 0 * ones, ones, iterate, iterate.clone(), given=True)
    settings: dict[str, Any] = {"tol": tol, "max_rounds": whole_number(max_rounds, "max_rounds")}

    # Structure shows as a negative eigenvalue at beta_SG, which then parts the two crossings.
    search = Search(operator, batch, min(beta_sg, 1e9) * ones, ones, fixed=True, **settings)
    search.settle(row, sign_only=True)
    if np.isfinite(beta_sg) and search.eigenvalue[0] < 0:
        rising = crossing == "last"
        start = beta_sg if rising else 1 / (graph.branching * float(scaled.abs().mean()))
        search = Search(
            operator,
            batch,
            min(start, beta_sg) * ones,
            ones,
            rising=rising,
            flat_slope=_FLAT_SLOPE[crossing],
            **settings,
        )
        (search.below if rising else search.above)[0] = beta_sg
        search.solve(row, 0 * ones, seed + 1)
    elif search.status[0] == Status.CONVERGED or not np.isfinite(beta_sg):
        search.status[0] = Status.NO_CROSSING

    if search.status[0] == Status.NOT_CONVERGED:
        raise ConvergenceError(
            f"the {crossing} crossing did not converge to tol={tol:g} in {max_rounds} rounds "
            f"(residual {search.residual[0]:.2g}); raise max_rounds or tol"
        )
    vector = iterate[0].to(values.device) / iterate.norm().item()
    return CriticalPoint(
        beta=np.nan if search.status[0] == Status.NO_CROSSING else float(search.beta[0]) / unit,
        vector=-vector if vector.sum() < 0 else vector,
        status=search.status[0],
        beta_sg=beta_sg / unit,
        residual=float(search.residual[0]),
        slope=float(search.slope[0]),
    )


def _weighted_graph(edges: Any, couplings: Any, size: int) -> tuple[Graph, torch.Tensor]:
    """The graph, and the couplings in the order of its edges."""
    pairs, values = checked_pairs(edges, size), as_tensor(couplings, "couplings")
    if values.shape != (len(pairs),):
        raise InputError(
            f"{len(pairs)} edges need couplings of shape ({len(pairs)},), not {tuple(values.shape)}"
        )
    if not values.isfinite().all() or not values.any():
        raise InputError("couplings must be finite, and not all zero")
    graph = Graph.from_edges(pairs, size)
    if graph.edge_count != len(pairs):
        raise InputError("edges must name each edge once, in one direction, and hold no self-loop")
    return graph, values[np.argsort(pairs[:, 0] * size + pairs[:, 1])]


def _spin_glass_beta(couplings: np.ndarray, branching: float) -> float:
    """Where c Phi mean(tanh(beta J)^2) = 1."""
    c_phi = branching + 1

    def excess(log_beta: float) -> float:
        return float(c_phi * np.mean(np.tanh(np.exp(log_beta) * couplings) ** 2) - 1)

    return float(np.exp(optimize.brentq(excess, -20, 20))) if excess(20) > 0 else np.inf
