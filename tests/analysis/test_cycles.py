import math

import networkx as nx
import numpy as np
import pytest

from ksse import Graph, InputError, QCGraph, qc_graph
from ksse.analysis import ChannelWeights, frustration, girth, short_cycles, tanner_graph
from tests import truth
from tests.analysis import brute_force as brute


def random_qc_graph(seed):
    """Loops, mirrored shifts and half turns included."""
    rng = np.random.default_rng(seed)
    side, blocks = int(rng.integers(4, 13)), int(rng.integers(1, 4))
    entries = rng.integers(0, (blocks, blocks, side), (2 * blocks, 3))
    return QCGraph(side, blocks, np.unique(np.vstack([entries, [0, 0, 1]]), axis=0))


@pytest.mark.parametrize("seed", range(25))
def test_both_girths_match_networkx(seed):
    quasi_cyclic = random_qc_graph(seed)
    rows, columns = quasi_cyclic.parity_check().nonzero()
    tanner = nx.Graph(zip(rows, columns + quasi_cyclic.size, strict=True))
    assert (girth(tanner_graph(quasi_cyclic)) or math.inf) == nx.girth(tanner)
    for graph in (quasi_cyclic, brute.random_graph(40, 15 + seed, seed)):
        assert (girth(graph) or math.inf) == nx.girth(brute.to_networkx(graph))


def test_a_long_ring_has_its_length_as_girth_and_a_tree_has_none():
    assert girth(brute.from_networkx(nx.cycle_graph(20_000))) == 20_000
    assert girth(brute.from_networkx(nx.balanced_tree(3, 5))) is None


def test_tanner_girth_six_leaves_shorter_cycles_in_the_interaction_graph():
    graph = qc_graph(500, 6)
    assert girth(tanner_graph(graph)) == 6 and girth(graph) <= 4


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("length", [3, 4, 5, 6])
def test_counts_and_frustration_match_an_exhaustive_search(seed, length):
    quasi_cyclic = random_qc_graph(seed)
    for graph in (quasi_cyclic, tanner_graph(quasi_cyclic), brute.random_graph(14, 28, seed)):
        weights = brute.random_weights(graph, seed)
        products, found = brute.cycle_products(graph, weights, length), short_cycles(graph, length)
        assert found.exact and found.count == pytest.approx(len(products))
        assert found.total(found.products(graph, weights)) == pytest.approx(products.sum())
        share = (products < 0).sum() / max(len(products), 1)
        assert frustration(graph, weights, length) == pytest.approx(share)


def test_flipping_spins_changes_no_cycles_flux():
    graph = qc_graph(60, 4)
    weights, spins = brute.random_weights(graph, 0), np.random.default_rng(1).choice([-1, 1], 60)
    flipped = weights * spins[graph.edges().numpy()].prod(axis=1)
    cycles = short_cycles(graph, 5)
    products = cycles.products(graph, weights)
    assert (products < 0).any() and (np.sign(flipped) != np.sign(weights)).any()
    np.testing.assert_allclose(cycles.products(graph, flipped), products)


@pytest.mark.parametrize("general", [False, True])
def test_a_limited_search_says_so_and_is_unbiased(general):
    graph = qc_graph(300, 8, blocks=2)
    graph = Graph.from_edges(graph.edges(), 300) if general else graph
    weights = brute.random_weights(graph, 0, mean=0.7)
    whole = short_cycles(graph, 5, samples=10**6)
    parts = [short_cycles(graph, 5, samples=1000, limit=3000, seed=seed) for seed in range(20)]
    assert whole.exact and not any(part.exact or len(part.nodes) > 1000 for part in parts)
    assert np.mean([part.count for part in parts]) == pytest.approx(whole.count, rel=0.03)
    totals = [part.total(part.products(graph, weights)) for part in parts]
    assert np.mean(totals) == pytest.approx(whole.total(whole.products(graph, weights)), rel=0.06)


def test_channel_weights_are_those_of_the_method_at_its_crossing():
    graph = qc_graph(80, 8)
    features = np.random.default_rng(0).standard_normal((80, 3))
    features[:, 0] = 1
    weights, edges = ChannelWeights.at_crossing(features, graph), graph.edges().numpy()
    couplings = truth.couplings(features[:, 2], edges)
    expected = np.tanh(truth.first_crossing(edges, couplings, 80) * couplings)
    assert weights.channels == [1, 2]
    np.testing.assert_allclose(weights.on_edges(graph, 1), expected, atol=1e-3)
    assert frustration(graph, weights, 4)[1] == pytest.approx(frustration(graph, expected, 4)[0])
    assert not weights(np.arange(5), np.arange(5)).any()


def test_bad_input_is_named():
    graph = brute.random_graph(10, 20, 0)
    with pytest.raises(InputError, match="quasi-cyclic"):
        tanner_graph(graph)
    with pytest.raises(InputError, match="length"):
        short_cycles(graph, 2)
    with pytest.raises(InputError, match="20 finite numbers"):
        frustration(graph, np.ones(19), 3)
