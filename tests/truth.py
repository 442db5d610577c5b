"""The method as its definition states it, in float64 NumPy and SciPy, sharing no code with ksse."""

import numpy as np
from scipy import optimize, sparse
from scipy.sparse.linalg import eigsh


def paper_similarity(distance):
    return -distance / (1 + distance)


def couplings(x, edges, similarity=paper_similarity, clip=None):
    x = np.asarray(x, dtype=np.float64)
    s = similarity(np.abs(x[edges[:, 0]] - x[edges[:, 1]]))
    standard = (s - s.mean()) / s.std()
    return standard if clip is None else standard.clip(-clip, clip)


def laplacian(edges, coupling, beta, size):
    """Sparse L, and the diagonal of S."""

    def symmetric(values):
        upper = sparse.csr_array((values, tuple(edges.T)), shape=(size, size))
        return upper + upper.T

    t = beta * coupling
    scale = (1 + symmetric(np.sinh(t) ** 2).sum(axis=1)) ** -0.5
    s = sparse.diags_array(scale)
    return sparse.eye_array(size) - s @ symmetric(np.sinh(2 * t) / 2) @ s, scale


def lowest_eigenvalue(edges, coupling, beta, size):
    matrix = laplacian(edges, coupling, beta, size)[0]
    if size <= 600:
        return np.linalg.eigvalsh(matrix.toarray())[0]
    start = np.random.default_rng(0).standard_normal(size)
    return 1 - eigsh(sparse.eye_array(size) - matrix, 2, which="LA", v0=start, tol=1e-8)[0].max()


def first_crossing(edges, coupling, size):
    def eigenvalue(beta):
        return lowest_eigenvalue(edges, coupling, beta, size)

    beta = 0.5 / np.bincount(edges.ravel(), np.abs(coupling).repeat(2)).max()
    while eigenvalue(1.3 * beta) > 0:
        beta *= 1.3
    return optimize.brentq(eigenvalue, beta, 1.3 * beta, rtol=1e-9)


def check_solution(solution, features, graph, tol=1e-4, **affinity):
    """Assert all that `converged` promises, and that other channels are finite."""
    edges, size = graph.edges().numpy(), graph.size
    assert solution.embedding.isfinite().all() and solution.eigenvectors.isfinite().all()
    for channel, status in enumerate(solution.status):
        if status != "converged":
            continue
        x, beta = np.asarray(features[:, channel], np.float64), float(solution.beta[channel])
        v = solution.eigenvectors[:, channel].double().cpu().numpy()
        coupling = couplings(x, edges, **affinity)
        matrix, scale = laplacian(edges, coupling, beta, size)
        residual = np.linalg.norm(matrix @ v)
        assert residual <= tol, f"channel {channel}: residual {residual}"
        assert abs(residual - float(solution.residual[channel])) < tol / 10
        assert abs(np.linalg.norm(v) - 1) < 1e-5
        assert v @ (x - x.mean()) >= -1e-5 * np.linalg.norm(x - x.mean())
        embedding = solution.embedding[:, channel].cpu().numpy()
        np.testing.assert_allclose(embedding, size**0.5 * scale * v, rtol=1e-4, atol=1e-6)
        below, above = (
            lowest_eigenvalue(edges, coupling, beta * (1 + sign * 10 * tol), size)
            for sign in (-1, 1)
        )
        assert below > 0 > above, f"channel {channel}: no lowest crossing near beta"
