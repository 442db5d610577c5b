import networkx as nx
import numpy as np
import pytest
from scipy import optimize, special

from ksse import InputError, qc_graph
from ksse.analysis import (
    belief_propagation,
    bethe_free_energy,
    bethe_hessian,
    log_partition,
    loop_error,
    loop_error_by_length,
)
from tests import truth
from tests.analysis import brute_force as brute


@pytest.mark.parametrize("seed", range(6))
def test_belief_propagation_and_the_free_energy_are_exact_on_trees(seed):
    tree, rng = (
        brute.from_networkx(nx.random_labeled_tree(11, seed=seed)),
        np.random.default_rng(seed),
    )
    weights, field = brute.random_weights(tree, seed, spread=1.5), rng.standard_normal(11)
    log_z, magnetisation = brute.exact_ising(tree, weights, field)
    beliefs = belief_propagation(tree, weights, field, start=rng.uniform(-1, 1, (3, 11)))
    assert beliefs.converged.all()
    np.testing.assert_allclose(beliefs.magnetisation, np.tile(magnetisation, (3, 1)), atol=1e-9)
    assert bethe_free_energy(tree, weights, magnetisation, field) == pytest.approx(-log_z)


def test_a_hub_does_not_overflow():
    star = brute.from_networkx(nx.star_graph(3000))
    field = np.r_[0, np.resize([3.0, -3.0], 3000)]
    field[0] = 0.5
    beliefs = belief_propagation(star, np.full(3000, 0.9), field)
    assert beliefs.magnetisation[0] == pytest.approx(np.tanh(0.5))


def test_a_regular_ferromagnet_has_the_bethe_lattices_magnetisation():
    graph, t = qc_graph(50, 2), 0.4
    message = optimize.brentq(lambda u: np.arctanh(t * np.tanh(3 * u)) - u, 0.01, 5)
    beliefs = belief_propagation(graph, np.full(100, t), start=np.full(50, 0.1))
    np.testing.assert_allclose(beliefs.magnetisation, np.tanh(4 * message), atol=1e-8)
    stopped = belief_propagation(graph, np.full(100, t), start=np.full(50, 0.1), max_sweeps=3)
    assert not stopped.converged and stopped.sweeps == 3


def test_with_cycles_a_fixed_point_is_stationary_and_the_hessian_is_the_second_derivative():
    graph, rng = brute.random_graph(8, 16, 0), np.random.default_rng(0)
    weights, field = brute.random_weights(graph, 0, spread=0.4), rng.normal(0, 0.4, 8)
    m, steps = belief_propagation(graph, weights, field).magnetisation, 1e-4 * np.eye(8)

    def slopes(point):
        above, below = (
            np.array([bethe_free_energy(graph, weights, point + s * e, field) for e in steps])
            for s in (1, -1)
        )
        return (above - below) / 2e-4

    np.testing.assert_allclose(slopes(m), 0, atol=1e-6)
    second = [(slopes(m + step) - slopes(m - step)) / 2e-4 for step in steps]
    np.testing.assert_allclose(bethe_hessian(graph, weights, m).toarray(), second, atol=1e-5)


def test_at_zero_magnetisation_the_hessian_is_the_solvers():
    graph = brute.random_graph(20, 50, 1)
    weights = brute.random_weights(graph, 1)
    laplacian, scale = truth.laplacian(graph.edges().numpy(), np.arctanh(weights), 1.0, 20)
    hessian = bethe_hessian(graph, weights).toarray()
    np.testing.assert_allclose(scale[:, None] * hessian * scale, laplacian.toarray(), atol=1e-12)


@pytest.mark.parametrize("seed", range(8))
def test_the_loop_series_closes_the_gap_to_the_sum_over_spins(seed):
    graph = brute.random_graph(11, 7 + 2 * seed, seed)
    weights = brute.random_weights(graph, seed)
    log_z = brute.exact_ising(graph, weights, np.zeros(11))[0]
    gap = (log_z + bethe_free_energy(graph, weights)) / 11
    assert loop_error(graph, weights) == pytest.approx(gap, abs=1e-12)


def test_channels_are_separable():
    graph, spins = brute.random_graph(5, 8, 0), brute.all_spins(15)
    weights = np.column_stack([brute.random_weights(graph, seed) for seed in range(3)])
    joint = sum(brute.log_weights(graph, weights[:, k], spins[:, k::3]) for k in range(3))
    assert log_partition(graph, weights) == pytest.approx(special.logsumexp(joint))


def test_the_cycle_estimate_is_exact_where_cycles_share_no_edge():
    cactus = nx.Graph()
    for cycle in ([0, 1, 2], [2, 3, 4, 5], [5, 6, 7, 8, 9]):
        nx.add_cycle(cactus, cycle)
    graph = brute.from_networkx(cactus)
    weights = brute.random_weights(graph, 0, spread=1.5)
    estimate = sum(loop_error_by_length(graph, weights).values())
    assert estimate == pytest.approx(loop_error(graph, weights))


def test_the_cycle_estimate_improves_with_length_for_weak_weights():
    graph = qc_graph(15, 2)
    weights = brute.random_weights(graph, 0, mean=0.12, spread=0.03)
    terms = loop_error_by_length(graph, weights, longest=8)
    errors = np.abs(np.cumsum(list(terms.values())) / loop_error(graph, weights) - 1)
    assert errors[-1] < 0.01 < errors[1]


def test_bad_input_is_named():
    graph = qc_graph(30, 3)
    with pytest.raises(InputError, match="independent cycles"):
        loop_error(graph, np.zeros(90))
    with pytest.raises(InputError, match="between -1 and 1"):
        bethe_hessian(graph, np.ones(90))
    with pytest.raises(InputError, match="magnetisations"):
        bethe_free_energy(graph, np.zeros(90), np.ones(30))
    with pytest.raises(InputError, match="start"):
        belief_propagation(graph, np.zeros(90), start=np.full(30, np.nan))
