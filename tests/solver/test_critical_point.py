import networkx as nx
import numpy as np
import pytest

from ksse import ConvergenceError, Graph, InputError, critical_point
from ksse.analysis import non_backtracking_radius
from tests import truth
from tests.analysis import brute_force as brute


def planted(size, degree, mean, spread=1.0, seed=0):
    """Edges, couplings N(mean, spread^2) within a group and their negatives across, and groups."""
    rng = np.random.default_rng(seed)
    edges = Graph.from_edges(rng.integers(size, size=(size * degree // 2, 2)), size).edges().numpy()
    groups = rng.choice([-1, 1], size)
    return edges, rng.normal(mean, spread, len(edges)) * groups[edges].prod(axis=1), groups


def overlap(found, groups):
    return abs(np.mean(np.sign(found.vector.numpy()) * groups))


@pytest.mark.parametrize(
    ("degree", "mean", "spread"),
    [
        (40, 0.3, 1),
        (10, 0.6, 1),
        (5, 1, 1),
        (20, 1.5, 1),
        (10, 6, 4),
        (15, 0.375, 0.5),
        (8, 1e4, 1e4),
    ],
)
def test_the_last_crossing_is_the_nishimori_temperature(degree, mean, spread):
    estimates = []
    for seed in range(3):
        edges, couplings, groups = planted(2000, degree, mean, spread, seed)
        found = critical_point(edges, couplings, 2000, crossing="last")
        assert found.status == "converged" and found.beta > found.beta_sg
        assert overlap(found, groups) > 0.8
        estimates.append(found.beta)
    assert np.median(estimates) == pytest.approx(mean / spread**2, rel=0.08)


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize(("degree", "mean"), [(4, 1.2), (12, 0.8)])
def test_both_crossings_are_zeros_of_the_dense_lowest_eigenvalue(backend, degree, mean):
    edges, couplings, groups = planted(300, degree, mean)
    order = np.random.default_rng(0).permutation(len(edges))
    for crossing, sign in (("first", 1), ("last", -1)):
        found = critical_point(edges[order, ::-1], couplings[order], 300, crossing, backend=backend)
        below, above = (
            truth.lowest_eigenvalue(edges, couplings, found.beta * factor, 300)
            for factor in (0.999, 1.001)
        )
        assert found.status == "converged" and sign * below > 0 > sign * above
        assert sign * (found.beta_sg - found.beta) > 0 and overlap(found, groups) > 0.6
        matrix, scale = truth.laplacian(edges, couplings, found.beta, 300)
        v = found.vector.numpy() / scale
        assert np.linalg.norm(matrix @ v) / np.linalg.norm(v) < 1e-4


@pytest.mark.parametrize(("size", "degree", "mean"), [(60, 6, 0), (300, 20, 0.12), (1000, 4, 0.3)])
def test_below_the_detectability_threshold_there_is_no_crossing(size, degree, mean):
    for seed in range(30):
        edges, couplings, _ = planted(size, degree, mean, seed=seed)
        found = critical_point(edges, couplings, size, ("first", "last")[seed % 2])
        assert found.status == "no_crossing" and np.isnan(found.beta)
        assert "detectability" in found.reason


def test_a_dip_below_zero_that_noise_also_makes_is_no_crossing():
    dips = 0
    for seed in range(40):
        edges, couplings, _ = planted(200, 30, 0, seed=seed)
        found = critical_point(edges, couplings, 200)
        dips += truth.lowest_eigenvalue(edges, couplings, found.beta_sg, 200) < -1e-3
        assert found.status == "no_crossing"
    assert dips


@pytest.mark.parametrize("mean", [2, 2.5, 3])
def test_a_flat_crossing_is_reported_and_the_groups_still_found(mean):
    edges, couplings, groups = planted(600, 10, mean)
    found = critical_point(edges, couplings, 600, crossing="last")
    assert found.status == "ill_conditioned" and np.isnan(found.beta) and "flat" in found.reason
    assert overlap(found, groups) > 0.99


def test_beta_sg_is_where_a_spin_glasses_spectrum_reaches_the_unit_circle():
    """With mean(d^2) / mean(d) in place of the branching, the radius here would be 0.82."""
    graph = brute.from_networkx(nx.random_regular_graph(3, 300, seed=0))
    couplings = np.random.default_rng(0).choice([-1.0, 1.0], 450)
    beta_sg = critical_point(graph.edges(), couplings, 300).beta_sg
    assert beta_sg == pytest.approx(np.arctanh(0.5**0.5))
    assert non_backtracking_radius(graph, np.tanh(beta_sg * couplings)) == pytest.approx(
        1, abs=0.01
    )


@pytest.mark.parametrize("size", [4, 30])
def test_an_unfrustrated_graph_has_a_first_crossing_however_small_and_no_last(size):
    edges = brute.from_networkx(nx.random_regular_graph(3, size, seed=0)).edges().numpy()
    couplings = 2.0 * np.resize([1, -1, -1], size)[edges].prod(axis=1)
    assert critical_point(edges, couplings, size).beta == pytest.approx(np.arctanh(0.5) / 2, 1e-3)
    assert critical_point(edges, couplings, size, "last").status == "no_crossing"


def test_trees_and_rings_never_cross_but_a_small_dense_part_does():
    for graph in (nx.star_graph(20), nx.cycle_graph(9), nx.path_graph(2)):
        edges = np.array(graph.edges)
        assert critical_point(edges, np.ones(len(edges)), len(graph)).status == "no_crossing"
    edges = np.vstack([nx.complete_graph(4).edges, np.arange(4, 104).reshape(-1, 2), [[0, 5]]])
    found = critical_point(edges, np.r_[np.ones(56), 0], 110)
    assert found.beta == pytest.approx(np.arctanh(0.5), rel=1e-3) and found.beta_sg == np.inf


def test_running_out_of_rounds_raises():
    edges, couplings, _ = planted(300, 10, 1)
    with pytest.raises(ConvergenceError, match="max_rounds"):
        critical_point(edges, np.abs(couplings), 300, tol=1e-10, max_rounds=1)


@pytest.mark.parametrize(
    ("edges", "couplings", "options", "cause"),
    [
        ([[0, 1], [1, 0]], [1, 1], {}, "each edge once"),
        ([[0, 1], [2, 2]], [1, 1], {}, "self-loop"),
        ([[0, 1]], [1, 1], {}, "shape"),
        ([[0, 1]], [np.nan], {}, "finite"),
        ([[0, 1]], [0], {}, "not all zero"),
        ([[0, 3]], [1], {}, "nodes 0 to 2"),
        ([[0, 1]], [1], {"crossing": "middle"}, "'first' or 'last'"),
        ([[0, 1]], [1], {"backend": "numba", "tol": 1e-9}, "float32"),
    ],
)
def test_bad_input_is_named(edges, couplings, options, cause):
    with pytest.raises(InputError, match=cause):
        critical_point(edges, couplings, 3, **options)
