import numpy as np
import pytest
import torch

from ksse import Graph, InputError, PaperAffinity, qc_graph, solve_channels
from ksse.solver.fft import FFTSolver
from tests import truth


def shift_invariant_features(graph, seed):
    """Each block alternates about its own level, so |x_i - x_j| is the same along a diagonal."""
    rng = np.random.default_rng(seed)
    alternating = np.tile((-1.0) ** np.arange(graph.size), (4, 1)).T * rng.uniform(0.3, 2, 4)
    if graph.blocks == 1:
        return alternating
    return rng.standard_normal((graph.blocks, 4)).repeat(graph.circulant_size, axis=0)


@pytest.mark.parametrize(("size", "weight", "blocks"), [(120, 7, 1), (150, 6, 3), (124, 9, 4)])
@pytest.mark.parametrize("k_mode", [1, 5])
def test_it_is_exact_on_shift_invariant_weights(size, weight, blocks, k_mode):
    graph = qc_graph(size, weight, blocks=blocks)
    features = shift_invariant_features(graph, seed=size)
    solution = FFTSolver(k_mode)(features, graph, tol=1e-8)
    assert solution.status == ["converged"] * 4
    truth.check_solution(solution, features, graph, tol=1e-8)
    edges = graph.edges().numpy()
    expected = [truth.first_crossing(edges, truth.couplings(x, edges), size) for x in features.T]
    np.testing.assert_allclose(solution.beta, expected, rtol=1e-7)


@pytest.mark.parametrize("blocks", [1, 3])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_on_data_it_reports_the_true_residual_and_no_convergence(blocks, dtype, caplog):
    graph = qc_graph(150, 8, blocks=blocks)
    features = np.random.default_rng(0).standard_normal((150, 5)).astype(dtype)
    solution = FFTSolver()(features, graph, affinity=PaperAffinity(clip=2))
    assert "converged" not in solution.status and "missed" in caplog.text
    edges = graph.edges().numpy()
    for channel, x in enumerate(features.T):
        couplings = truth.couplings(x, edges, clip=2)
        matrix, scale = truth.laplacian(edges, couplings, float(solution.beta[channel]), 150)
        v = solution.eigenvectors[:, channel].double().numpy()
        assert solution.residual[channel] == pytest.approx(np.linalg.norm(matrix @ v), rel=1e-4)
        assert solution.eigenvalue[channel] == pytest.approx(v @ matrix @ v, abs=1e-4)
        assert solution.residual[channel] > 0.1 and v @ (x - x.mean()) >= 0
        np.testing.assert_allclose(solution.embedding[:, channel], 150**0.5 * scale * v, atol=1e-4)


def test_beta_is_the_zero_of_the_first_rows_transform():
    graph = qc_graph(101, 6)
    x = np.random.default_rng(1).standard_normal((101, 1))
    edges, beta = graph.edges().numpy(), float(FFTSolver()(x, graph).beta)
    matrix = truth.laplacian(edges, truth.couplings(x[:, 0], edges), beta, 101)[0].toarray()
    assert np.fft.fft(matrix[0]).real.min() == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize("blocks", [1, 2])
def test_with_every_mode_it_finds_the_lowest_eigenvalue_of_any_weights(blocks):
    graph = qc_graph(40, 5, blocks=blocks)
    features = np.random.default_rng(2).standard_normal((40, 3))
    exact = solve_channels(features, graph, beta=0.1, tol=1e-9)
    found = FFTSolver(k_mode=1000)(features, graph, beta=0.1)
    torch.testing.assert_close(found.eigenvalue, exact.eigenvalue)
    torch.testing.assert_close(found.mean, exact.mean)
    torch.testing.assert_close(found.std, exact.std)


def test_constant_tiny_and_nearly_empty_channels_stay_finite():
    features = np.zeros((60, 4), dtype=np.float32)
    features[:, 1] = 1e-25 * np.random.default_rng(0).standard_normal(60)
    features[7, 2] = features[0, 3] = 1
    solution = FFTSolver()(features, qc_graph(60, 4))
    assert solution.status[0] == "constant" and not solution.embedding[:, 0].any()
    assert "converged" not in solution.status and solution.std[1] > 0
    assert solution.embedding.isfinite().all() and solution.residual.isfinite().all()
    assert FFTSolver()(features[:, :1], qc_graph(60, 4)).status == ["constant"]


def test_bad_input_is_named():
    features = np.random.default_rng(0).standard_normal((20, 2))
    with pytest.raises(InputError, match="quasi-cyclic"):
        FFTSolver()(features, Graph.from_edges([[0, 1]], 20))
    with pytest.raises(InputError, match="20 rows"):
        FFTSolver()(features, qc_graph(30, 3))
    with pytest.raises(InputError, match="beta"):
        FFTSolver()(features, qc_graph(20, 3), beta=-1.0)
    with pytest.raises(InputError, match="k_mode"):
        FFTSolver(0)
