import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse import csgraph

from ksse import Graph, InputError, QCGraph, qc_graph, read_qc, write_qc
from ksse.graph.construction import restore_graph

quick = settings(max_examples=60, deadline=None, derandomize=True, database=None)


@st.composite
def shift_matrices(draw):
    side, blocks = draw(st.integers(2, 12)), draw(st.integers(1, 4))
    block, shift = st.integers(0, blocks - 1), st.integers(0, side - 1)
    entries = draw(st.sets(st.tuples(block, block, shift), max_size=12))
    return QCGraph(side, blocks, list(entries | {(0, blocks - 1, 1)}))


def dense_parity_check(graph):
    side = graph.circulant_size
    matrix = np.zeros((graph.blocks, side, graph.blocks, side), dtype=int)
    for row, column, shift in graph.entries:
        matrix[row, :, column] += np.roll(np.eye(side, dtype=int), shift, axis=1)
    return matrix.reshape(graph.size, graph.size)


def count_four_cycles(parity_check):
    shared = parity_check @ parity_check.T
    shared = shared - shared * np.eye(shared.shape[0], dtype=int)
    return int((shared * shared - shared).sum()) // 4


@quick
@given(shift_matrices())
def test_everything_agrees_with_the_dense_matrix(graph):
    matrix = dense_parity_check(graph)
    adjacency = ((matrix + matrix.T) > 0) & ~np.eye(graph.size, dtype=bool)
    np.testing.assert_array_equal(graph.parity_check().toarray(), matrix)
    np.testing.assert_array_equal(graph.edges(), np.argwhere(np.triu(adjacency)))
    np.testing.assert_array_equal(graph.adjacency().toarray(), adjacency)
    np.testing.assert_array_equal(graph.degrees(), adjacency.sum(axis=0))
    assert graph.column_weight == matrix.sum(axis=0).max()
    assert graph.tanner_four_cycles() == count_four_cycles(matrix)
    assert graph.components == csgraph.connected_components(adjacency)[0]
    expansion = 0
    if graph.components == 1:
        root = np.sqrt(adjacency.sum(axis=0))
        expansion = 1 - np.sort(np.abs(np.linalg.eigvalsh(adjacency / np.outer(root, root))))[-2]
    assert graph.expansion == pytest.approx(expansion, abs=1e-9)
    general = Graph.from_edges(graph.edges(), graph.size)
    assert general.expansion == pytest.approx(expansion, abs=0.02)
    for original in (graph, general):
        assert torch.equal(restore_graph(original.state()).edges(), graph.edges())


@quick
@given(st.integers(1, 20), st.integers(1, 300), st.integers(0, 9))
def test_any_size_is_regular_and_connected(column_weight, spare, seed):
    graph = qc_graph(2 * column_weight + spare, column_weight, seed)
    adjacency = graph.adjacency()
    assert set(adjacency.sum(axis=0)) == {2 * column_weight}
    assert csgraph.connected_components(adjacency)[0] == 1


@pytest.mark.parametrize(
    ("size", "column_weight", "blocks"),
    [(128, 8, 1), (1500, 28, 1), (4600, 48, 1), (20_000, 48, 1), (3000, 12, 4), (6000, 15, 50)],
)
def test_girth_six_and_expansion_where_the_size_allows(size, column_weight, blocks):
    graph = qc_graph(size, column_weight, blocks=blocks)
    matrix = graph.parity_check()
    assert set(matrix.sum(axis=0)) == set(matrix.sum(axis=1)) == {column_weight}
    shared = (matrix @ matrix.T).tocoo()
    assert shared.data[shared.row != shared.col].max() == 1
    assert graph.expansion > 0.3


def test_the_seed_decides_the_graph():
    first, again, other = (qc_graph(500, 8, seed).entries for seed in (0, 0, 1))
    assert (first == again).all() and (first != other).any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((96, 48), "at least 97 nodes"),
        ((100, 0), "column_weight"),
        ((100.5, 4), "size"),
        ((100, 4, 0, 3), "divide"),
        ((10**12, 48), "limit"),
    ],
)
def test_impossible_graphs(arguments, message):
    with pytest.raises(InputError, match=message):
        qc_graph(*arguments)


def test_from_edges_ignores_direction_repeats_and_loops():
    assert Graph.from_edges([(2, 1), (1, 2), (0, 0), (3, 0)], 5).edges().tolist() == [
        [0, 3],
        [1, 2],
    ]
    for edges in ([(0, 5)], [(-1, 2)], [(0.5, 1)], [(1, 1)], [], [(0, 1, 2)]):
        with pytest.raises(InputError):
            Graph.from_edges(edges, 5)


@quick
@given(
    shift_matrices(),
    st.sampled_from(["\n", "\r\n", "\r", " \t\r\n\r\n"]),
    st.sampled_from(["\t", " ", "  \t"]),
    st.sampled_from(["&", " & "]),
    st.sampled_from(["utf-8", "utf-8-sig"]),
)
def test_files_round_trip_however_they_are_saved(tmp_path_factory, graph, end, gap, join, encoding):
    path = tmp_path_factory.getbasetemp() / "round-trip.txt"
    write_qc(graph, path)
    text = path.read_text().replace("\t", gap).replace("&", join).replace("\n", end)
    path.write_bytes(text.encode(encoding))
    np.testing.assert_array_equal(dense_parity_check(read_qc(path)), dense_parity_check(graph))


@quick
@given(st.sampled_from(["", "1 1 5\n", "2 2 3\n"]), st.text("0123-& \n\tx\u0663", max_size=12))
def test_any_text_is_a_graph_or_a_clear_error(tmp_path_factory, header, body):
    path = tmp_path_factory.getbasetemp() / "fuzzed.txt"
    path.write_text(header + body, encoding="utf-8")
    try:
        assert read_qc(path).edge_count > 0
    except InputError as error:
        assert path.name in str(error) and "\n" not in str(error)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("2 1 5\n1 2", "square"),
        ("2 2 5\n1 2", "2 block rows, but 1"),
        ("2 2 5\n1 2\n\n3", "line 4 has 1 entries"),
        ("1 1 5\n5", "line 2.*0 to 4"),
        ("1 1 5\n2&2", "different shifts"),
        ("1 1 99999999999\n1", "limit"),
    ],
)
def test_bad_files_name_the_line(tmp_path, text, message):
    (tmp_path / "bad.txt").write_text(text)
    with pytest.raises(InputError, match=message):
        read_qc(tmp_path / "bad.txt")
