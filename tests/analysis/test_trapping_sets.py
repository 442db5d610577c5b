import itertools

import networkx as nx
import numpy as np
import pytest

from ksse import InputError, QCGraph, qc_graph
from ksse.analysis import find_trapping_sets, spectral_test
from tests.analysis import brute_force as brute

GRAPHS = {
    "girth 6": QCGraph(19, 1, [(0, 0, 1), (0, 0, 3), (0, 0, 8)]),
    "girth 4": QCGraph(12, 1, [(0, 0, 0), (0, 0, 1), (0, 0, 6), (0, 0, 7)]),
    "blocks": qc_graph(18, 3, blocks=2),
    "uneven": QCGraph(7, 2, [(0, 0, 1), (0, 0, 3), (0, 1, 2), (1, 0, 4), (1, 1, 1), (1, 0, 5)]),
}


def subgraph(matrix, columns):
    return nx.Graph((("row", r), ("column", c)) for c in columns for r in matrix[:, c].nonzero()[0])


def orbit(columns, side):
    return frozenset(
        frozenset(c // side * side + (c + k) % side for c in columns) for k in range(side)
    )


@pytest.mark.parametrize("name", GRAPHS)
def test_growth_finds_each_orbit_of_an_exhaustive_search_once(name):
    graph = GRAPHS[name]
    matrix, expected = graph.parity_check().toarray(), {}
    for size in (2, 3, 4):
        for columns in itertools.combinations(range(graph.size), size):
            part = subgraph(matrix, columns)
            if len(part.edges) >= len(part) and nx.is_connected(part):
                odd_rows = (matrix[:, columns].sum(axis=1) % 2).sum()
                expected[orbit(columns, graph.circulant_size)] = odd_rows
    found = find_trapping_sets(graph, 4, limit=1000)
    assert len(found) == len(expected) > 0
    assert {orbit(columns, graph.circulant_size): b for columns, b in found} == expected


def test_a_codeword_is_found_first_by_a_narrow_beam():
    assert find_trapping_sets(GRAPHS["girth 4"], 2, limit=1) == [((0, 6), 0)]


@pytest.mark.parametrize("name", GRAPHS)
def test_the_spectral_test_matches_the_whole_subgraphs_dense_matrix(name):
    graph, side = GRAPHS[name], GRAPHS[name].circulant_size
    weights, matrix = brute.random_weights(graph, 0), graph.parity_check().toarray()
    table, outcomes = graph.adjacency(weights).toarray(), set()
    for columns in [(0,), (0, 1), *(found.columns for found in find_trapping_sets(graph, limit=5))]:
        tested = spectral_test(graph, columns, weights, offsets=[0, 3])
        for place, offset in enumerate([0, 3]):
            part = subgraph(matrix, [c // side * side + (c + offset) % side for c in columns])
            values = {e: table[max(e)[1], min(e)[1]] for e in map(frozenset, part.edges)}
            listed = [values[frozenset(edge)] for edge in part.edges]
            radius = brute.radius(brute.non_backtracking_matrix(list(part.edges), listed))
            frustrated = any(
                np.prod([values[frozenset(e)] for e in nx.utils.pairwise(cycle, cyclic=True)]) < 0
                for cycle in nx.simple_cycles(part)
            )
            assert tested.radius[place, 0] == pytest.approx(radius, abs=1e-9)
            assert tested.frustrated[place, 0] == frustrated
            outcomes.add(frustrated)
    assert outcomes == {False, True}


@pytest.mark.parametrize("columns", [(0, 0), (0, 19), (-1, 2), (0.5, 1)])
def test_impossible_columns_are_refused(columns):
    with pytest.raises(InputError, match="columns"):
        spectral_test(GRAPHS["girth 6"], columns, np.zeros(57))
