"""Spins on a nearest-neighbour graph, and their linear response to a field."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from scipy import sparse
from torch.nn.functional import embedding_bag

from ksse.errors import ConvergenceError
from ksse.estimators.neighbours import approximate_neighbours, nearest_neighbours
from ksse.estimators.self_consistent.geometry import TINY
from ksse.solver import critical_point

OPERATORS = ("bethe_hessian", "laplacian")
_KERNEL_DECAY = 4.0
_ONE_SIDED_SHARE = 0.2  # an edge that only one end chose mostly leads to a hub of another class
# Couplings are normalised, so a graph with cycles turns critical a little above beta = 1. One
# that is nearly a forest may never, and is then held at this.
_LARGEST_BETA = 2.0
_CRITICAL_TOLERANCE = 5e-3
_MAX_STEPS = 1_000


def shortlist(
    points: torch.Tensor, count: int, exact: bool = True
) -> tuple[torch.Tensor, torch.Tensor]:
    """Cosines and rows (N, count) of each unit row's nearest other rows, nearest first."""
    if exact:
        cosines, rows = nearest_neighbours(points, points, count + 1, points.device)
    else:
        cosines, rows = approximate_neighbours(points, count + 1)
    itself = rows == torch.arange(len(rows), device=rows.device)[:, None]
    itself[:, -1] |= ~itself.any(1)  # a row with many duplicates may not find itself
    return cosines[~itself].view(len(rows), -1), rows[~itself].view(len(rows), -1)


def neighbour_weights(cosines: torch.Tensor) -> torch.Tensor:
    """A Gaussian kernel whose width is each row's own distance to its last neighbour."""
    distances = (1 - cosines).clamp_(min=1e-6)
    return (-_KERNEL_DECAY * distances / distances[:, -1:]).exp_()


def couplings(cosines: torch.Tensor, neighbours: torch.Tensor) -> sparse.csr_array:
    """Symmetric J, divided by the root of both ends' degrees so that no mode sits on a hub."""
    size, count = neighbours.shape
    weights = neighbour_weights(cosines).flatten().cpu().numpy()
    starts = np.arange(size + 1) * count
    chosen = sparse.csr_array((weights, neighbours.flatten().cpu().numpy(), starts), (size, size))
    chosen = chosen.sorted_indices()
    mirrored = chosen.T.tocsr()
    joined = _ONE_SIDED_SHARE * chosen.maximum(mirrored)
    joined += (1 - _ONE_SIDED_SHARE) * chosen.minimum(mirrored)
    return _scaled(joined, joined.sum(1) ** -0.5)


def critical_beta(coupling: sparse.csr_array, backend: str) -> float:
    upper = sparse.triu(coupling, format="coo")
    edges = np.stack([upper.row, upper.col], 1).astype(np.int64)
    found = critical_point(
        edges, upper.data, coupling.shape[0], tol=_CRITICAL_TOLERANCE, backend=backend
    )
    return float(np.fmin(found.beta, _LARGEST_BETA))


def bond_weights(operator: str, scaled_couplings: torch.Tensor) -> torch.Tensor:
    """W in H = diag(Lam) - W, from beta J."""
    return scaled_couplings if operator == "laplacian" else (2 * scaled_couplings).sinh() / 2


@dataclass(frozen=True)
class Response:
    """Solves H m = field, where H = diag(Lam) - W is held as S H S = I - S W S."""

    beta: float
    scaling: torch.Tensor  # (N, 1): S = Lam^(-1/2)
    starts: torch.Tensor  # S W S in compressed rows
    columns: torch.Tensor
    values: torch.Tensor

    @classmethod
    def below_critical(
        cls,
        coupling: sparse.csr_array,
        fraction: float,
        operator: str,
        backend: str,
        device: torch.device,
    ) -> Self:
        """H at `fraction` of the beta where it stops being positive definite."""
        if operator == "laplacian":  # I - beta J, whose critical beta is 1
            beta, diagonal = fraction, np.ones(coupling.shape[0], dtype=np.float32)
        else:
            beta = fraction * critical_beta(coupling, backend)
            diagonal = 1 + (beta * coupling).sinh().power(2).sum(1)
        bonds = coupling.copy()
        bonds.data = bond_weights(operator, torch.from_numpy(beta * coupling.data)).numpy()
        bonds = _scaled(bonds, diagonal**-0.5)
        arrays = diagonal[:, None] ** -0.5, bonds.indptr, bonds.indices, bonds.data
        return cls(beta, *(torch.from_numpy(array).to(device) for array in arrays))

    def __call__(
        self, field: torch.Tensor, tol: float, start: torch.Tensor | None = None, groups: int = 1
    ) -> torch.Tensor:
        """m (N, classes) to a relative residual of `tol`. It may overwrite `start`.

        The classes are solved in `groups` parts, which divides the working memory.
        """
        if groups == 1:
            return self._conjugate_gradients(field, tol, start)
        result = torch.empty_like(field) if start is None else start
        for part, out in zip(field.chunk(groups, 1), result.chunk(groups, 1), strict=True):
            out.copy_(self._conjugate_gradients(part, tol, None if start is None else out))
        return result

    def _conjugate_gradients(
        self, field: torch.Tensor, tol: float, start: torch.Tensor | None
    ) -> torch.Tensor:
        target = field * self.scaling
        solution = target.clone() if start is None else start / self.scaling
        residual = target - self._apply(solution)
        direction, error = residual.clone(), _dot(residual, residual)
        goal = tol**2 * _dot(target, target)
        for _ in range(_MAX_STEPS):
            if error <= goal:
                return solution.mul_(self.scaling)
            image = self._apply(direction)
            step = error / max(_dot(direction, image), TINY)
            solution.add_(direction, alpha=step)
            residual.sub_(image, alpha=step)
            previous, error = error, _dot(residual, residual)
            torch.add(residual, direction, alpha=error / previous, out=direction)
        raise ConvergenceError(f"the graph's response did not converge in {_MAX_STEPS} steps")

    def _apply(self, vectors: torch.Tensor) -> torch.Tensor:
        # This is a sparse product. Unlike torch.sparse's, it sums in a fixed order on a GPU.
        pulled = embedding_bag(
            self.columns, vectors, self.starts[:-1], mode="sum", per_sample_weights=self.values
        )
        return torch.sub(vectors, pulled, out=pulled)


def _scaled(matrix: sparse.csr_array, factors: np.ndarray) -> sparse.csr_array:
    """diag(factors) @ matrix @ diag(factors)."""
    data = matrix.data * (np.repeat(factors, np.diff(matrix.indptr)) * factors[matrix.indices])
    return sparse.csr_array((data, matrix.indices, matrix.indptr), matrix.shape)


def _dot(left: torch.Tensor, right: torch.Tensor) -> float:
    return float(torch.vdot(left.flatten(), right.flatten()))
