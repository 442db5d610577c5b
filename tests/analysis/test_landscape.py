import networkx as nx
import numpy as np
import pytest

from ksse import InputError, qc_graph
from ksse.analysis import (
    ChannelWeights,
    belief_propagation,
    bethe_hessian,
    correlation_dimension,
    descents,
    star_domain,
)
from tests.analysis import brute_force as brute


def known_sets(count=1500):
    rng = np.random.default_rng(0)
    angle, halves = rng.uniform(0, 2 * np.pi, count), 0.5 ** np.arange(1, 25)
    corners = np.array([[0, 0], [1, 0], [0.5, 0.75**0.5]])
    yield rng.standard_normal((4, 9))[rng.integers(4, size=count)], 0
    yield rng.integers(2, size=(count, 24)) @ 3.0 ** -np.arange(24)[:, None], np.log(2) / np.log(3)
    yield np.column_stack([np.cos(angle), np.sin(angle)]), 1
    yield halves @ corners[rng.integers(3, size=(count, 24))], np.log(3) / np.log(2)
    for dimension in (2, 4):
        sphere = rng.standard_normal((count, dimension + 1))
        yield sphere / np.linalg.norm(sphere, axis=1, keepdims=True), dimension


@pytest.mark.parametrize(("points", "dimension"), list(known_sets()))
def test_d2_of_sets_of_known_dimension(points, dimension):
    assert correlation_dimension(points) == pytest.approx(dimension, rel=0.05)


def test_d2_needs_points():
    with pytest.raises(InputError, match="12 points"):
        correlation_dimension(np.eye(5))


def test_descent_tells_a_ferromagnets_basins_from_a_spin_glass():
    graph = brute.from_networkx(nx.random_regular_graph(6, 200, seed=0))
    ordered = descents(graph, np.full(600, 0.25))
    assert (ordered.dimension, ordered.converged) == (0, 1) and ordered.distances.max() > 1
    glass = descents(graph, np.random.default_rng(0).choice([-0.9, 0.9], 600), max_sweeps=50)
    assert glass.dimension > 3


@pytest.mark.parametrize("size", [40, 400])
def test_the_hessian_stays_above_half_its_least_value_within_the_star_radius(size):
    graph, rng = qc_graph(size, 8), np.random.default_rng(size)
    channel = ChannelWeights.at_crossing(rng.standard_normal((size, 1)), graph)
    weights = channel.on_edges(graph, 0, beta_factor=1.1)
    m = belief_propagation(graph, weights, start=rng.uniform(-1, 1, size)).magnetisation
    domain, hessian = star_domain(graph, weights, m), bethe_hessian(graph, weights, m).toarray()
    values, vectors = np.linalg.eigh(hessian)
    assert domain.curvature == pytest.approx(values[0])
    assert 0 < domain.radius == pytest.approx(domain.curvature / (2 * domain.third_derivative))

    rates, sharpest = [], np.eye(size)[np.abs(m).argmax()]
    for direction in (vectors[:, 0], -m, rng.standard_normal(size), sharpest, -sharpest):
        point = m + domain.radius * direction / np.linalg.norm(direction)
        moved = bethe_hessian(graph, weights, point).toarray()
        assert np.linalg.eigvalsh(moved)[0] >= domain.curvature / 2
        rates.append(np.abs(np.linalg.eigvalsh(moved - hessian)).max() / domain.radius)
    assert domain.third_derivative / 5 < max(rates) <= domain.third_derivative


def test_a_saddle_has_no_star_domain():
    domain = star_domain(qc_graph(30, 3), np.full(90, 0.5), np.zeros(30))
    assert domain.curvature < 0 and domain.radius == 0
