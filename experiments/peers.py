"""What a user would write without ksse: one sparse eigenproblem at a time.

`newton` is the tuned recipe: a float32 matrix updated in place, warm starts, a loose first solve
and guarded Newton steps on beta. It runs on NumPy or CuPy, and takes any eigensolver.
"""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy import sparse
from scipy.sparse import linalg

from ksse import Affinity, GaussianAffinity, Graph, PaperAffinity, QCGraph

Array = Any  # NumPy's or CuPy's
Eigensolver = Callable[["CsrProblem", Array, float], tuple[float, Array]]
_PAPER = PaperAffinity()


def couplings(difference: Array, affinity: Affinity, xp: Any = np) -> Array:
    """J from the differences of features in units of the width, under a shipped affinity."""
    if isinstance(affinity, GaussianAffinity):
        similarity = xp.expm1(-0.5 * difference * difference)
    else:
        distance = xp.abs(difference)
        similarity = -distance / (1 + distance)
    standard = (similarity - similarity.mean()) / similarity.std()
    return standard.clip(-affinity.clip, affinity.clip) if affinity.clip else standard


class CsrProblem:
    """S W S for one channel after another, on a pattern that is built once."""

    def __init__(
        self, graph: Graph, affinity: Affinity = _PAPER, xp: Any = np, sp: Any = sparse
    ) -> None:
        self.xp, self.size, self.degree = xp, graph.size, graph.degrees().mean()
        self.affinity = affinity
        self.low, self.high = xp.asarray(graph.edges().numpy().T.copy())
        numbered = graph.adjacency(np.arange(1, graph.edge_count + 1))
        self.edge_of_entry = xp.asarray(numbered.data - 1)
        self.matrix = sp.csr_matrix(sparse.csr_matrix(numbered.astype(np.float32)))
        self.ones = xp.ones(graph.size, dtype=np.float32)

    def set_channel(self, x: Array) -> None:
        standard = couplings(x.take(self.low) - x.take(self.high), self.affinity, self.xp)
        self.couplings = standard.take(self.edge_of_entry)

    def set_beta(self, beta: float) -> None:
        xp, data = self.xp, self.matrix.data
        strength = self.couplings * float(beta)
        xp.square(xp.sinh(strength, out=data), out=data)
        self.scale = 1 / xp.sqrt(1 + self.row_sums())
        strength *= 2
        xp.sinh(strength, out=data)  # 2 W; `multiply` halves it

    def row_sums(self) -> Array:
        if self.xp is np:
            return np.add.reduceat(self.matrix.data, self.matrix.indptr[:-1])
        return self.matrix @ self.ones

    def multiply(self, v: Array) -> Array:
        return 0.5 * self.scale * (self.matrix @ (self.scale * v.ravel()))

    def operator(self, kind: Any = linalg.LinearOperator) -> Any:
        return kind((self.size, self.size), matvec=self.multiply, dtype=self.ones.dtype)


class DiagonalProblem(CsrProblem):
    """One circulant in SciPy's diagonal format, whose product needs no index array."""

    def __init__(self, graph: QCGraph, affinity: Affinity = _PAPER) -> None:
        self.xp, self.size, self.degree = np, graph.size, graph.degrees().mean()
        self.shifts, self.affinity = graph.diagonals[:, 2], affinity
        data = np.zeros((len(self.shifts), graph.size), dtype=np.float32)
        # A circulant's diagonal wraps around: two matrices read the two parts of the same data.
        self.matrix = sparse.dia_array((data, self.shifts), shape=(graph.size, graph.size))
        self.wrapped = sparse.dia_array((data, self.shifts - graph.size), shape=self.matrix.shape)
        self.ones = np.ones(graph.size, dtype=np.float32)

    def set_channel(self, x: Array) -> None:
        far = np.stack([np.roll(x, shift) for shift in self.shifts])
        self.couplings = couplings(x - far, self.affinity)

    def row_sums(self) -> Array:
        return self.matrix.data.sum(axis=0)

    def multiply(self, v: Array) -> Array:
        y = self.scale * v.ravel()
        return 0.5 * self.scale * (self.matrix @ y + self.wrapped @ y)


def arpack(basis_size: int) -> Eigensolver:
    def solve(problem: CsrProblem, start: Array, tol: float) -> tuple[float, Array]:
        found = linalg.eigsh(problem.operator(), 1, which="LA", v0=start, ncv=basis_size, tol=tol)
        return float(found[0][0]), found[1][:, 0]

    return solve


def cupy_lanczos(basis_size: int) -> Eigensolver:
    from cupyx.scipy.sparse.linalg import LinearOperator, eigsh

    def solve(problem: CsrProblem, start: Array, tol: float) -> tuple[float, Array]:
        operator = problem.operator(LinearOperator)
        values, vectors = eigsh(operator, 1, which="LA", v0=start.copy(), ncv=basis_size, tol=tol)
        return float(values[0]), vectors[:, 0]

    return solve


def primme(problem: CsrProblem, start: Array, tol: float) -> tuple[float, Array]:
    from primme import eigsh

    values, vectors = eigsh(
        problem.operator(), 1, which="LA", v0=start[:, None], tol=tol, method="PRIMME_GD_plusK"
    )
    return float(values[0]), vectors[:, 0]


def lobpcg(problem: CsrProblem, start: Array, tol: float) -> tuple[float, Array]:
    matrix, scale = problem.matrix, problem.scale
    entries = 0.5 * matrix.data * scale.repeat(np.diff(matrix.indptr)) * scale[matrix.indices]
    with warnings.catch_warnings(action="ignore"):
        parts = map(torch.from_numpy, (matrix.indptr, matrix.indices, entries))
        scaled = torch.sparse_csr_tensor(*parts, size=matrix.shape)
    values, vectors = torch.lobpcg(scaled, X=torch.from_numpy(start)[:, None], tol=tol / 2)
    return float(values[0]), vectors[:, 0].numpy()


def newton(
    problem: CsrProblem, x: Array, eigensolver: Eigensolver, tol: float = 1e-4
) -> tuple[float, Array]:
    problem.set_channel(x / problem.affinity.width)
    beta, below, above = 1.45 / problem.degree, 0.0, np.inf
    vector, accuracy = x - x.mean(), 3e-2
    for _ in range(50):
        problem.set_beta(beta)
        theta, vector = eigensolver(problem, vector, accuracy)
        if abs(1 - theta) < tol:
            residual = problem.xp.linalg.norm(problem.multiply(vector) - vector)
            if residual < 0.95 * tol:
                break
        if accuracy < abs(1 - theta) / 2:
            below, above = (beta, above) if theta < 1 else (below, beta)
        slope = theta * (2 * float(((problem.scale * vector) ** 2).sum()) - 1)
        step = beta * (1 + (1 - theta) / max(slope, 0.1))
        beta = step if below < step < above else min((below + above) / 2, 1.5 * beta)
        # The next eigenvalue will be about the square of this one; solve no finer than it needs.
        accuracy = tol / 2 if abs(1 - theta) < 0.02 else 3e-3
    return beta, vector


def bisection(graph: Graph, affinity: Affinity, x: np.ndarray) -> tuple[float, np.ndarray]:
    """The paper's recipe: 17 bisection steps, each with a rebuilt matrix and a cold `eigsh`."""
    low, high = graph.edges().numpy().T
    standard = couplings((x[low] - x[high]).astype(np.float64) / affinity.width, affinity)
    below, above = 0.0, 4 / graph.degrees().mean()
    for _ in range(17):
        beta = (below + above) / 2
        t = np.tanh(beta * standard)
        diagonal = 1 + graph.adjacency(t * t / (1 - t * t)).sum(axis=1)
        scale = sparse.diags_array(diagonal**-0.5)
        laplacian = sparse.eye_array(graph.size) - scale @ graph.adjacency(t / (1 - t * t)) @ scale
        values, vectors = linalg.eigsh(laplacian, 1, which="SA")
        below, above = (beta, above) if values[0] > 0 else (below, beta)
    return beta, vectors[:, 0]
