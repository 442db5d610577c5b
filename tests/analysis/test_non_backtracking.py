import networkx as nx
import numpy as np
import pytest

from ksse import PaperAffinity, qc_graph
from ksse.analysis import (
    ChannelWeights,
    bethe_hessian,
    dobrushin_number,
    non_backtracking_operator,
    non_backtracking_radius,
)
from tests.analysis import brute_force as brute


@pytest.mark.parametrize("seed", range(6))
def test_the_operator_is_the_definitions_matrix_and_obeys_ihara_bass(seed):
    graph = brute.random_graph(12, 12 + 3 * seed, seed)
    weights, identity = brute.random_weights(graph, seed), np.eye(2 * graph.edge_count)
    matrix = non_backtracking_operator(graph, weights) @ identity
    np.testing.assert_allclose(
        matrix, brute.non_backtracking_matrix(graph.edges().tolist(), weights), atol=1e-15
    )
    hessian = bethe_hessian(graph, weights).toarray()
    assert np.linalg.det(identity - matrix) == pytest.approx(
        np.linalg.det(hessian) * np.prod(1 - weights**2)
    )


@pytest.mark.parametrize(("size", "edges"), [(30, 36), (40, 45), (90, 190), (150, 230)])
@pytest.mark.parametrize("seed", range(2))
def test_radii_match_dense_eigenvalues_and_are_gauge_invariant(size, edges, seed):
    graph = brute.random_graph(size, edges, seed)
    weights, pairs = brute.random_weights(graph, seed), graph.edges().numpy()
    weights[::17] = 0
    matrix = brute.non_backtracking_matrix(pairs.tolist(), weights)
    flipped = weights * np.random.default_rng(seed).choice([-1, 1], size)[pairs].prod(axis=1)
    for gauge in (weights, flipped):
        assert non_backtracking_radius(graph, gauge) == pytest.approx(brute.radius(matrix))
    assert dobrushin_number(graph, weights) == pytest.approx(brute.radius(np.abs(matrix)))


def test_the_trichotomy_holds_on_every_connected_graph_of_up_to_six_nodes():
    graphs = [g for g in nx.graph_atlas_g()[:209] if len(g) > 1 and nx.is_connected(g)]
    assert len(graphs) == 142
    for graph in graphs:
        found = non_backtracking_radius(brute.from_networkx(graph))
        cycles = graph.number_of_edges() - len(graph) + 1
        assert found > 1.01 if cycles > 1 else found == cycles
        matrix = brute.non_backtracking_matrix(list(graph.edges), np.ones(len(graph.edges)))
        assert found == pytest.approx(brute.radius(matrix))


def test_large_trees_rings_and_regular_graphs_have_their_closed_forms():
    assert non_backtracking_radius(brute.from_networkx(nx.balanced_tree(2, 10))) == 0
    assert non_backtracking_radius(brute.from_networkx(nx.tadpole_graph(500, 300))) == 1
    assert non_backtracking_radius(qc_graph(1000, 5)) == pytest.approx(9)
    bipartite = brute.from_networkx(nx.complete_bipartite_graph(10, 26))
    assert non_backtracking_radius(bipartite) == pytest.approx(15)


@pytest.mark.parametrize("clip", [None, 1.0, 0.1])
def test_no_clip_brings_the_dobrushin_number_under_one_at_the_crossing(clip):
    graph, features = qc_graph(200, 10), np.random.default_rng(0).standard_normal((200, 1))
    weights = ChannelWeights.at_crossing(features, graph, PaperAffinity(clip=clip)).on_edges(
        graph, 0
    )
    assert dobrushin_number(graph, weights) >= non_backtracking_radius(graph, weights) > 0.999
