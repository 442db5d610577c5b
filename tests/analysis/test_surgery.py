import itertools
import json

import numpy as np
import pytest

from ksse import Graph, InputError, QCGraph, qc_graph, solve_channels
from ksse.analysis import ChannelWeights, Surgery, tanner_graph
from ksse.analysis.potential import Potential
from tests import truth
from tests.analysis import brute_force as brute


def features(size):
    return np.random.default_rng(size).standard_normal((size, 6))


def test_the_potential_is_what_an_exhaustive_search_counts():
    graph = QCGraph(23, 1, [(0, 0, shift) for shift in (1, 2, 3, 9)])
    weights = ChannelWeights.at_crossing(features(23), graph, channels=[0])
    table, tanner = graph.adjacency(weights.on_edges(graph, 0)).toarray(), tanner_graph(graph)
    on_tanner = table[tuple(tanner.edges().numpy().T % 23)]
    products = [brute.cycle_products(tanner, on_tanner, length) for length in (4, 6)]
    terms = list(Potential(graph, weights, longest_cycle=5, seed=0).terms(graph))
    assert terms[0] == len(products[0]) > 0
    assert terms[1] == pytest.approx(sum((p < 0).sum() for p in products) / 10, abs=2)
    for length, term in zip((3, 4, 5), terms[2:], strict=True):
        listed = brute.cycle_products(graph, weights.on_edges(graph, 0), length)
        assert term == pytest.approx(-listed[listed < 0].sum())


@pytest.mark.parametrize("blocks", [1, 2])
def test_surgery_lowers_the_potential_and_keeps_the_graphs_kind(blocks):
    entries = [
        (a, b, 1 + a + 5 * k + 40 * b) for a, b, k in np.ndindex(blocks, blocks, 6 // blocks)
    ]
    graph, x = QCGraph(211, blocks, entries), features(211 * blocks)
    surgery = Surgery(proposals=100, channels=2)
    result, record = surgery(graph, x)
    before, after = record["before"], record["after"]
    assert after["potential"] < before["potential"] and record["ending"] == "budget"
    assert after["graph"]["tanner_four_cycles"] == result.tanner_four_cycles() == 0
    assert (before["graph"]["tanner_girth"], after["graph"]["tanner_girth"]) == (4, 6)
    assert result.expansion >= graph.expansion
    assert after["channels"][0]["dobrushin_number"] >= 1
    assert json.loads(json.dumps(record, allow_nan=False)) == record
    np.testing.assert_array_equal(result.entries[:, :2], graph.entries[:, :2])
    np.testing.assert_array_equal(result.degrees(), graph.degrees())
    np.testing.assert_array_equal(surgery(graph, x)[0].entries, result.entries)
    truth.check_solution(solve_channels(x[:, :2], result, backend="numba"), x, result)


def test_no_single_move_improves_a_local_minimum():
    graph = qc_graph(29, 4)
    potential = Potential(graph, ChannelWeights.at_crossing(features(29), graph), 4, seed=0)
    result, record = Surgery(proposals=10**5).search(graph, potential)
    assert record["ending"] == "local_minimum"
    terms, rivals = list(potential.terms(result)), 0
    for entry, shift in itertools.product(range(4), set(range(29)) - set(result.entries[:, 2])):
        entries = result.entries.copy()
        entries[entry, 2] = shift
        rival = QCGraph(29, 1, entries)
        if rival.edge_count == graph.edge_count and rival.expansion >= graph.expansion:
            rivals += 1
            assert list(potential.terms(rival)) >= terms
    assert rivals


def test_bad_input_is_named():
    graph = qc_graph(30, 3)
    with pytest.raises(InputError, match="quasi-cyclic"):
        Surgery()(Graph.from_edges(graph.edges(), 30), features(30))
    with pytest.raises(InputError, match="constant"):
        Surgery()(graph, np.ones((30, 4)))
    with pytest.raises(InputError, match="31 rows"):
        Surgery()(graph, features(31))
    with pytest.raises(InputError, match="proposals"):
        Surgery(proposals=0)
