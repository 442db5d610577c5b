"""What every back end must do, against dense float64."""

import numpy as np
import pytest
import torch
from scipy import optimize

import ksse
from ksse import Affinity, GaussianAffinity, Graph, PaperAffinity, QCGraph, qc_graph, solve_channels
from ksse.solver import lowest_eigenvalue
from tests import truth
from tests.solver.problems import GRAPHS, irregular_graph, mixed_channels


@pytest.mark.parametrize("name", GRAPHS)
def test_matches_dense_float64(backend, name):
    graph = GRAPHS[name]()
    features = mixed_channels(graph.size)
    solution = solve_channels(features, graph, backend=backend)
    truth.check_solution(solution, features, graph)
    assert solution.backend == backend
    assert solution.status.count("converged") >= (3 if name in ("weight-3", "tiny") else 5)


def test_beta_is_the_first_crossing_and_the_slope_is_right(backend):
    graph = qc_graph(120, 5)
    features, edges = mixed_channels(graph.size)[:, :3], graph.edges().numpy()
    solution = solve_channels(features, graph, backend=backend)
    for x, beta, slope in zip(features.T, solution.beta, solution.slope, strict=True):
        coupling = truth.couplings(x, edges)
        exact = truth.first_crossing(edges, coupling, graph.size)
        assert float(beta) == pytest.approx(exact, rel=1e-3)
        beyond = truth.lowest_eigenvalue(edges, coupling, exact * (1 + 1e-5), graph.size)
        assert float(slope) == pytest.approx(beyond / 1e-5, abs=0.03)


@pytest.mark.parametrize(
    ("affinity", "definition"),
    [
        (PaperAffinity(clip=1.5), {"clip": 1.5}),
        (GaussianAffinity(width=0.7), {"similarity": lambda d: np.exp(-((d / 0.7) ** 2) / 2)}),
        (
            Affinity("exp(-sqrt(d)) - tanh(d) ** 2 / (1 + log1p(d))"),
            {"similarity": lambda d: np.exp(-np.sqrt(d)) - np.tanh(d) ** 2 / (1 + np.log1p(d))},
        ),
    ],
)
def test_affinities(backend, affinity, definition):
    graph = qc_graph(150, 12)
    features = mixed_channels(graph.size)[:, :3]
    solution = solve_channels(features, graph, backend=backend, affinity=affinity)
    assert set(solution.status) == {"converged"}
    truth.check_solution(solution, features, graph, **definition)


def test_extreme_scales_and_offsets(backend):
    graph = qc_graph(150, 12)
    x = mixed_channels(graph.size)[:, :1].astype(np.float64)
    features = np.hstack([1e-25 * x, 1e-3 * x, 30 * x, x + 1e9, 1 + 1e-9 * x])
    solution = solve_channels(features, graph, backend=backend)
    assert set(solution.status) == {"converged"}
    truth.check_solution(solution, features, graph)


def test_degenerate_channels_say_so_and_spare_the_others(backend):
    graph = qc_graph(150, 12)
    x = mixed_channels(graph.size)[:, 0]
    one_ulp = np.where(x > 0, np.float32(7), np.nextafter(np.float32(7), np.float32(8)))
    lone = np.eye(graph.size, 1, dtype=np.float32)[:, 0]
    features = np.stack([0 * x, one_ulp, 1e12 * x, 1e37 * x, lone, x], axis=1)
    solution = solve_channels(features, graph, backend=backend)
    assert solution.status == ["constant"] * 2 + ["ill_conditioned"] * 3 + ["converged"]
    assert not solution.embedding[:, :2].any() and solution.beta.isfinite().all()
    truth.check_solution(solution, features, graph)


@pytest.mark.parametrize(
    "graph",
    [
        QCGraph(300, 1, [(0, 0, shift) for shift in range(1, 13)]),
        QCGraph(240, 1, [(0, 0, shift) for shift in (1, 7, 19, 33, 51, 77, 95, 109)]),
        QCGraph(100, 2, [(b, b, shift) for b in (0, 1) for shift in (1, 5, 12, 22, 41, 47)]),
    ],
    ids=["short shifts", "bipartite", "disconnected"],
)
def test_finds_the_lowest_state_on_poor_expanders(backend, graph):
    features = mixed_channels(graph.size, seed=1)
    solution = solve_channels(features, graph, backend=backend)
    assert solution.status.count("converged") >= 4
    truth.check_solution(solution, features, graph)


def test_a_start_on_the_second_eigenvector_is_not_accepted(backend):
    """It has a zero residual at its own crossing; only the second start can reject it."""
    graph = QCGraph(60, 2, [(b, b, shift) for b in (0, 1) for shift in (1, 4, 9, 15, 22, 27)])
    features, half = mixed_channels(120)[:, :1], graph.edges().numpy()[:360]
    coupling = truth.couplings(features[:, 0], graph.edges().numpy()).reshape(2, -1)
    crossings = [truth.first_crossing(half, part, 60) for part in coupling]
    later = int(np.argmax(crossings))
    matrix, scale = truth.laplacian(half, coupling[later], crossings[later], 60)
    decoy = np.zeros((2, 60))
    decoy[later] = scale * np.linalg.eigh(matrix.toarray())[1][:, 0]
    start = [crossings[later]], decoy.reshape(-1, 1)
    solution = solve_channels(features, graph, backend=backend, start=start)
    assert float(solution.beta) == pytest.approx(min(crossings), rel=1e-3)


def test_a_misleading_start_is_not_accepted_where_the_gap_is_wide(backend):
    graph = qc_graph(400, 48)
    x, edges = mixed_channels(graph.size)[:, :1], graph.edges().numpy()
    coupling = truth.couplings(x[:, 0], edges)

    def second_state(beta):
        matrix, scale = truth.laplacian(edges, coupling, beta, graph.size)
        values, vectors = np.linalg.eigh(matrix.toarray())
        return values[1], scale * vectors[:, 1]

    first = truth.first_crossing(edges, coupling, graph.size)
    second = optimize.brentq(lambda beta: second_state(beta)[0], first, 3 * first)
    for beta in (second, 1000 * first):
        start = [beta], second_state(second)[1][:, None]
        solution = solve_channels(x, graph, backend=backend, start=start)
        assert solution.status == ["converged"]
        assert float(solution.beta) == pytest.approx(first, rel=1e-3)


def test_a_tree_has_no_crossing_to_converge_to(backend):
    tree = Graph.from_edges([(node, (node - 1) // 2) for node in range(1, 40)], 40)
    solution = solve_channels(mixed_channels(40)[:, :2], tree, backend=backend)
    assert set(solution.status) <= {"no_crossing", "ill_conditioned"}
    assert solution.embedding.isfinite().all()


def test_fixed_beta_gives_the_lowest_eigenvalue(backend):
    graph = qc_graph(150, 6)
    features, edges = mixed_channels(graph.size), graph.edges().numpy()
    beta = np.array([0, 0.03, 0.1, 0.2, 0.6])
    expected = [
        truth.lowest_eigenvalue(edges, truth.couplings(x, edges), b, graph.size)
        for x, b in zip(features.T, beta, strict=True)
    ]
    found = lowest_eigenvalue(features, graph, beta, backend=backend)
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_fixed_beta_is_never_silently_another(backend):
    graph = qc_graph(150, 6)
    features = mixed_channels(graph.size)[:, :2] * [1, 0]
    found = lowest_eigenvalue(features, graph, 100, backend=backend)
    assert found[0].isnan() and found[1] == 1


def test_given_couplings(backend):
    graph = irregular_graph()
    order = np.random.default_rng(0).permutation(graph.edge_count)
    edges = graph.edges().numpy()[order]
    coupling = np.random.default_rng(1).normal(1, 1, len(edges))
    found = ksse.critical_point(edges[:, ::-1], coupling, graph.size, backend=backend)
    assert found.beta == pytest.approx(truth.first_crossing(edges, coupling, graph.size), rel=1e-3)


def test_same_input_same_bits_and_batching_changes_nothing_else(backend):
    graph = qc_graph(150, 12)
    features = mixed_channels(graph.size)
    first, second = (solve_channels(features, graph, backend=backend) for _ in range(2))
    assert torch.equal(first.embedding, second.embedding) and torch.equal(first.beta, second.beta)
    one_by_one = solve_channels(features, graph, backend=backend, memory_budget=1)
    torch.testing.assert_close(one_by_one.embedding, first.embedding, atol=5e-3, rtol=0)
    torch.testing.assert_close(one_by_one.beta, first.beta, atol=0, rtol=5e-4)


def test_warm_start_reaches_the_cold_answer(backend):
    graph = qc_graph(200, 16)
    before, after = mixed_channels(graph.size), mixed_channels(graph.size, seed=1)
    after[20:] = before[20:]
    before[:, 0] = 0
    earlier = solve_channels(before, graph, backend=backend)
    warm = solve_channels(after, graph, backend=backend, start=(earlier.beta, earlier.embedding))
    assert set(warm.status) == {"converged"}
    truth.check_solution(warm, after, graph)


def test_non_convergence_raises_unless_told_not_to(backend):
    graph = qc_graph(150, 6)
    features = mixed_channels(graph.size)
    with pytest.raises(ksse.ConvergenceError, match="max_rounds"):
        solve_channels(features, graph, backend=backend, max_rounds=1)
    lenient = solve_channels(features, graph, backend=backend, max_rounds=1, strict=False)
    assert "not_converged" in lenient.status and lenient.residual.max() > 1e-4
