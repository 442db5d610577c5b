import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import kneighbors_graph
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import ksse
from ksse import InputError, KSSEClassifier, KSSEEmbedding
from ksse.estimators.embedding.channels import NodeValues, Readout
from tests import truth
from tests.estimators.samples import blobs
from tests.estimators.test_classifier import QUERIES, SMALL, TRAIN, RecordingSolver

MODES = ["transductive", "inductive"]


def wide_gaussian(distance):
    return np.expm1(-((distance / 2) ** 2) / 2)


def node_values(rows):
    """The documented conditioning, for channels that need no mixing."""
    X = TRAIN[0].astype(np.float64)
    std = X.std(0)
    typical = np.sort(std)[len(std) // 2]
    std = std * np.maximum(typical / std, 1) ** (10 / (len(X) + 10))
    return np.tanh((rows - X.mean(0)) / std / 2) * 2 / 3


def dense_embedding(x, graph):
    edges = graph.edges().numpy()
    coupling = truth.couplings(x, edges, similarity=wide_gaussian)
    beta = truth.first_crossing(edges, coupling, graph.size)
    matrix, scale = truth.laplacian(edges, coupling, beta, graph.size)
    return graph.size**0.5 * scale * np.linalg.eigh(matrix.toarray())[1][:, 0]


def test_a_block_is_the_exact_solution_with_queries_on_the_thawed_nodes():
    solver, queries = RecordingSolver(), QUERIES[:17]
    model = KSSEEmbedding(solver=solver, **SMALL).fit(*TRAIN)
    found = model.transform(queries)

    fitted, block = (features.cpu().numpy() for features, _ in solver.calls)
    distances = np.abs(block - node_values(queries)[:, None]).max(2)
    assert distances.min(1).max() < 1e-6
    nodes, changed = distances.argmin(1), (block != fitted).any(1)
    assert set(np.flatnonzero(changed)) == set(nodes) <= set(model.solution_.thawed.tolist())
    exact = np.stack([dense_embedding(x, model.graph_) for x in block.T], axis=1)
    exact *= np.sign((exact * model.solution_.embedding.cpu().numpy())[~changed].sum(0))
    np.testing.assert_allclose(found, exact[nodes], atol=3e-3)


def test_inductive_embedding_is_the_querys_row_of_the_bethe_hessian():
    model = KSSEEmbedding("inductive", **SMALL).fit(*TRAIN)
    near = {name: np.asarray(value) for name, value in model.neighbourhood_.state().items()}
    assert len(near["features"]) == 2 * SMALL["column_weight"]
    distance = np.abs(node_values(QUERIES)[:, None] - near["features"])
    t = near["beta"] * (wide_gaussian(distance) - near["mean"]) / near["std"]
    y = (np.sinh(2 * t) / 2 * near["embedding"]).sum(1) / (1 + (np.sinh(t) ** 2).sum(1))
    np.testing.assert_allclose(model.transform(QUERIES), y, atol=1e-4)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("graph_size", [None, 150], ids=["all rows on the graph", "some"])
def test_rows_come_back_in_input_order_with_or_without_labels(mode, graph_size):
    X, y = blobs(80, channels=5)
    order, model = np.random.default_rng(0).permutation(len(X)), KSSEEmbedding(mode)
    model.set_params(graph_size=graph_size)
    for labels in y, None:
        embedded = model.fit_transform(X, labels)
        for given, result in (X, embedded), (X + 0.1, model.transform(X + 0.1)):
            assert np.diag(np.corrcoef(given.T, result.T), 5).min() > 0.9
        shuffled = model.fit_transform(X[order], None if labels is None else labels[order])
        np.testing.assert_array_equal(shuffled, embedded[order])


def test_a_row_on_the_graph_is_read_off_its_node_with_no_solve():
    solver = RecordingSolver()
    model = KSSEEmbedding(solver=solver)
    embedded = model.fit_transform(TRAIN[0])
    np.testing.assert_array_equal(model.transform(TRAIN[0][::-3]), embedded[::-3])
    assert len(solver.calls) == 1


@pytest.mark.parametrize("mode", MODES)
def test_a_pipeline_is_level_with_the_classifier(mode):
    X, y = load_digits(return_X_y=True)
    pipeline = make_pipeline(KSSEEmbedding(mode), StandardScaler(), LogisticRegression())
    scores = [
        m.fit(X[::2], y[::2]).score(X[1::2], y[1::2]) for m in (pipeline, KSSEClassifier(mode))
    ]
    assert min(scores) > 0.94 and abs(scores[0] - scores[1]) < 0.015


def test_it_feeds_a_regressor_and_names_its_columns():
    X = pd.DataFrame(TRAIN[0], columns=list("abcdef"))
    pipeline = make_pipeline(KSSEEmbedding().set_output(transform="pandas"), Ridge())
    assert pipeline.fit(X, X["a"] - X["b"]).score(X, X["a"] - X["b"]) > 0.85
    assert list(pipeline[0].transform(X))[:2] == ["ksseembedding0", "ksseembedding1"]
    with pytest.raises(InputError, match="thawed_per_class needs class labels"):
        KSSEEmbedding(thawed_per_class=5).fit(X)


@pytest.mark.parametrize("mode", MODES)
def test_the_classifiers_embedding_is_this_one_and_can_be_stored(mode):
    model = KSSEEmbedding(mode, **SMALL).fit(*TRAIN)
    classifier = ksse.restore_estimator(KSSEClassifier(mode, **SMALL).fit(*TRAIN).state())
    rows = np.r_[QUERIES, TRAIN[0]]
    for twin in classifier.embedding_, ksse.restore_estimator(model.state()):
        np.testing.assert_array_equal(twin.transform(rows), model.transform(rows))


@pytest.mark.parametrize("kind", [KSSEEmbedding, KSSEClassifier])
@pytest.mark.parametrize("extra", [0, 60], ids=["of the training rows", "with the queries"])
def test_a_graph_built_from_the_data_is_refused_not_scrambled(kind, extra):
    rows = np.r_[TRAIN[0], QUERIES[:extra]]
    graph = ksse.Graph.from_edges(np.c_[kneighbors_graph(rows, 10).nonzero()], len(rows))
    with pytest.raises(InputError, match=r"similar rows.*solve_channels"):
        kind(graph=graph).fit(*TRAIN)
    blind = ksse.Graph.from_edges(ksse.qc_graph(len(rows), 20).edges(), len(rows))
    assert kind(graph=blind).fit(*TRAIN).graph_ is blind


def test_mixing_is_a_rotation_that_can_be_undone():
    rng = np.random.default_rng(0)
    X = torch.tensor(np.c_[rng.poisson(0.01, (2000, 40)), rng.normal(size=(2000, 5))])
    values = NodeValues.conditioned(X, np.arange(2000), seed=0)
    assert values.mixed.tolist() == list(range(40))
    mixed = values.unsquashed(values(X))
    assert (mixed != 0).all() and mixed.std(0).sub(1 / 3).abs().max() < 0.05
    np.testing.assert_allclose(values.unmixed(mixed.float()), values.scale(X), atol=1e-3)


def test_the_readout_is_the_least_squares_polynomial():
    rng = np.random.default_rng(0)
    embedding = rng.normal(size=(300, 3)).astype(np.float32)
    values = np.sinh(embedding) + rng.normal(size=(300, 3))
    found = Readout.fit(torch.tensor(embedding), torch.tensor(values))(torch.tensor(embedding))
    for y, x, column in zip(embedding.T, values.T, found.T, strict=True):
        np.testing.assert_allclose(column, np.polynomial.Polynomial.fit(y, x, 5)(y), atol=2e-3)
