import dataclasses
from functools import partial

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.preprocessing import normalize

import ksse
from ksse import InputError, KSSEClassifier, memory
from ksse.estimators.embedding.placement import plan_shape
from ksse.estimators.linear.adamw import AdamWRecipe
from tests import truth
from tests.estimators.samples import blobs

TRAIN, QUERIES = blobs(50, channels=6), blobs(15, channels=6, seed=1)[0]
SMALL = {"graph_size": 120, "column_weight": 20, "thawed_per_class": 6}


class RecordingSolver:
    def __init__(self):
        self.calls = []

    def __call__(self, features, graph, **options):
        solution = ksse.solve_channels(features, graph, **options)
        self.calls.append((features.clone(), solution))
        return solution


def test_a_blocks_signs_are_aligned_with_the_fit():
    def contrary(features, graph, **options):
        solution = ksse.solve_channels(features, graph, **options)
        signs = torch.tensor([-1, 1, -1, -1, 1, 1] if "start" in options else 1)
        return dataclasses.replace(
            solution, embedding=solution.embedding * signs.to(solution.embedding)
        )

    expected = ksse.KSSEEmbedding(**SMALL).fit(*TRAIN).transform(QUERIES)
    found = ksse.KSSEEmbedding(solver=contrary, **SMALL).fit(*TRAIN).transform(QUERIES)
    np.testing.assert_array_equal(found, expected)


def test_finished_blocks_are_skipped_and_give_the_same_bits():
    solver, finished = RecordingSolver(), {}
    model = KSSEClassifier(solver=solver, **SMALL).fit(*TRAIN)
    whole = model.predict_blocks(QUERIES, finished)
    assert list(finished) == [0, 1, 2] and len(solver.calls) == 4
    resumed = model.predict_blocks(QUERIES, {0: finished[0], 2: finished[2]})
    assert len(solver.calls) == 5
    np.testing.assert_array_equal(resumed.probabilities, whole.probabilities)
    assert resumed.summary() == whole.summary()
    stale = model.predict_blocks(QUERIES + 1, finished)
    np.testing.assert_array_equal(stale.probabilities, model.predict_proba(QUERIES + 1))


def test_reused_beta_is_kept_and_its_drift_is_the_true_one():
    solver = RecordingSolver()
    exact = KSSEClassifier().fit(*TRAIN).predict_blocks(QUERIES).blocks[0]
    model = KSSEClassifier(reuse_beta=True, solver=solver).fit(*TRAIN)
    reused = model.predict_blocks(QUERIES).blocks[0]
    np.testing.assert_array_equal(solver.calls[1][1].beta, model.solution_.beta)
    assert exact["beta_drift"].max() > 3e-3
    np.testing.assert_allclose(reused["beta_drift"], exact["beta_drift"], rtol=0.1, atol=3e-4)


def test_modes_share_one_solve_without_changing_the_result():
    solver = RecordingSolver()
    first = KSSEClassifier(solver=solver, **SMALL).fit(*TRAIN)
    second = KSSEClassifier("inductive", solver=solver, **SMALL)
    shared = second.fit(*TRAIN, share=first).predict_proba(QUERIES)
    assert len(solver.calls) == 1
    np.testing.assert_array_equal(shared, second.fit(*TRAIN).predict_proba(QUERIES))
    with pytest.raises(InputError, match="same data"):
        second.fit(TRAIN[0], TRAIN[1][::-1], share=first)
    with pytest.raises(InputError, match="same settings"):
        clone(second).set_params(affinity=ksse.GaussianAffinity()).fit(*TRAIN, share=first)
    with pytest.raises(InputError, match="same settings"):
        second.set_params(graph=ksse.qc_graph(120, 20, seed=4)).fit(*TRAIN, share=first)
    first.set_params(graph=partial(ksse.qc_graph, blocks=1)).fit(*TRAIN)
    with pytest.raises(InputError, match="same settings"):
        second.set_params(graph=partial(ksse.qc_graph, blocks=2)).fit(*TRAIN, share=first)


@pytest.mark.parametrize(
    ("name", "one", "other"),
    [
        ("graph", lambda **_: ksse.qc_graph(120, 20, 1), lambda **_: ksse.qc_graph(120, 20, 2)),
        ("graph_transform", lambda g, *_: (g, {}), lambda *_: (ksse.qc_graph(120, 9), {})),
    ],
)
def test_a_fit_with_another_lambda_is_not_shared(name, one, other):
    first = KSSEClassifier(**SMALL, **{name: one}).fit(*TRAIN)
    assert clone(first).fit(*TRAIN, share=first).solution_ is first.solution_
    with pytest.raises(InputError, match="same settings"):
        KSSEClassifier(**SMALL, **{name: other}).fit(*TRAIN, share=first)


def test_a_shared_solve_does_not_bring_another_penalty_with_it():
    first = KSSEClassifier(penalty=1000, **SMALL).fit(*TRAIN)
    second = KSSEClassifier("inductive", penalty=0.1, **SMALL)
    shared = second.fit(*TRAIN, share=first).predict_proba(QUERIES)
    np.testing.assert_array_equal(shared, second.fit(*TRAIN).predict_proba(QUERIES))


def test_a_graph_too_large_for_memory_is_refused_before_it_is_built(monkeypatch):
    monkeypatch.setattr(memory, "_room", lambda: 10**8)
    model = KSSEClassifier(graph_size=1_000_000, graph=lambda **_: 1 / 0, device="cpu")
    with pytest.raises(InputError, match=r"1,000,000 nodes.*graph_size.*GB of memory"):
        model.fit(*TRAIN)


def test_default_protocol_learns_from_rows_that_are_not_on_the_graph():
    model = KSSEClassifier(**SMALL).fit(*TRAIN)
    np.testing.assert_array_equal(model.training_rows_, np.arange(200))
    X, y = blobs(500, channels=6)
    X_test, y_test = blobs(100, channels=6, seed=1)
    tiny = {"graph_size": 60, "column_weight": 29, "mode": "inductive"}
    X, X_test = (np.c_[A, blobs(len(A), 1, 100, seed=len(A))[0]] for A in (X, X_test))
    every_row = KSSEClassifier(**tiny).fit(X, y).score(X_test, y_test)
    assert every_row > KSSEClassifier(**tiny).fit(X[::34], y[::34]).score(X_test, y_test) + 0.1


def test_paper_protocol_uses_raw_frozen_rows_and_adamw():
    X, y = TRAIN
    model = KSSEClassifier(protocol="paper", **SMALL)
    rows = model.training_rows(X, y)
    solution = model.fit(X, y).solution_
    np.testing.assert_array_equal(rows, model.training_rows_)
    assert np.bincount(y[rows]).tolist() == [24] * 4
    frozen = np.delete(np.arange(120), solution.thawed)
    nodes = [frozen[(solution.features[frozen].cpu().numpy() == x).all(1)].item() for x in X[rows]]

    layer = torch.nn.Linear(6, 4)
    for parameter in layer.parameters():
        parameter.data.zero_()
    optimizer = torch.optim.AdamW(layer.parameters(), lr=1e-3, weight_decay=1e-5)
    for _ in range(10):  # 96 rows make one batch an epoch
        optimizer.zero_grad()
        logits = layer(solution.embedding[nodes])
        torch.nn.functional.cross_entropy(logits, torch.tensor(y[rows])).backward()
        optimizer.step()
    np.testing.assert_allclose(model.head_.parameters[:, :-1], layer.weight.data, atol=1e-5)


def test_family_transform_and_affinity_reach_the_solver():
    seen = {}

    def family(size, column_weight, seed):
        seen["asked"] = size, column_weight, seed
        return ksse.qc_graph(size, column_weight, seed)

    def transform(graph, features, affinity):
        seen["features"], seen["graph"] = features, ksse.qc_graph(graph.size, 25, seed=8)
        return ksse.Graph.from_edges(seen["graph"].edges(), graph.size), {"moves": 3}

    affinity = ksse.GaussianAffinity(2.0)
    settings = {"graph": family, "graph_transform": transform, "affinity": affinity}
    settings["backend"] = "torch"  # Numba would spend ten seconds compiling this affinity
    model = KSSEClassifier(random_state=5, **settings, **SMALL).fit(*TRAIN)
    assert seen["asked"] == (120, 20, 5)
    assert model.summary()["graph_transform"] == {"moves": 3}
    expected = ksse.solve_channels(
        seen["features"], seen["graph"], backend="torch", affinity=affinity
    )
    np.testing.assert_allclose(model.solution_.beta, expected.beta, rtol=1e-3)


def features_of_kind(kind, per_class, seed):
    X, y = blobs(per_class, 10, 150, seed, spread=0.25)
    rng = np.random.default_rng(seed)
    if kind == "heavy tails":
        X = X * rng.gamma(4, 1 / 4, (len(X), 1)) * np.geomspace(3, 0.3, 150)
    if kind == "sparse":
        rates = np.random.default_rng(9).dirichlet(np.full(600, 0.3), 10) * 8
        X = normalize(rng.poisson(rates[y]).astype(float))
    return X, y


@pytest.mark.parametrize("kind", ["gaussian", "heavy tails", "sparse"])
def test_both_modes_stay_near_the_probe_on_symmetric_and_sparse_channels(kind):
    train, test = features_of_kind(kind, 60, 0), features_of_kind(kind, 200, 1)
    probe, first = ksse.LinearProbe().fit(*train).score(*test), KSSEClassifier().fit(*train)
    assert 0.6 < probe < 0.97
    assert bool(first.summary()["mixed_channels"]) == (kind == "sparse")
    assert KSSEClassifier("inductive").fit(*train, share=first).score(*test) > probe - 0.01
    assert first.score(*test) > probe - 0.02  # one seed; the benchmark holds the mean to 0.01


def test_a_querys_company_costs_it_little():
    train, (X, y) = blobs(40, 10, 100, spread=0.4), blobs(100, 10, 100, seed=1, spread=0.4)
    model = KSSEClassifier().fit(*train)
    inductive = KSSEClassifier("inductive").fit(*train, share=model).predict(X) == y
    one_class = np.concatenate([model.predict(X[y == label]) for label in range(10)]) == y
    strangers = blobs(900, 10, 100, seed=2, spread=0)[0] + 2
    crowded = model.predict(np.r_[X, strangers])[: len(X)] == y
    assert min(one_class.mean(), crowded.mean()) > inductive.mean() - 0.015


def test_eigenvalue_curves_match_dense_eigenvalues():
    model = KSSEClassifier(protocol="paper", **SMALL).fit(*TRAIN)
    curves, edges = model.eigenvalue_curves(), model.graph_.edges().numpy()
    assert sorted(curves["channels"]) == list(range(6))
    coupling = truth.couplings(model.node_features_.cpu()[:, curves["channels"][2]], edges)
    expected = [truth.lowest_eigenvalue(edges, coupling, beta, 120) for beta in curves["beta"][2]]
    np.testing.assert_allclose(curves["eigenvalue"][2], expected, atol=5e-3)


@pytest.mark.parametrize(
    ("given", "frozen", "thawed"),
    [
        ((50, 10, None, None), 400, 100),
        ((4_000, 100, None, None), 4_000, 1_000),
        ((4_000, 100, None, 5), 4_000, 500),
        ((1_281_167, 1_000, None, None), 36_000, 9_000),
        ((1_281_167, 1_000, 45_000, 5), 40_000, 5_000),
    ],
)
def test_graph_is_fitted_to_the_data(given, frozen, thawed):
    assert dataclasses.astuple(plan_shape(*given)) == (frozen, thawed)


TWO_RINGS = ksse.Graph.from_edges([(i, (i + 2) % 40) for i in range(40)], 40)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"graph": TWO_RINGS}, r"disconnected \(2 components\)"),
        ({"graph_size": 40, "graph_transform": lambda *_: (TWO_RINGS, {})}, "disconnected"),
        ({"graph": TWO_RINGS, "graph_size": 50}, "40 nodes, but graph_size is 50"),
        ({"graph": TWO_RINGS, "column_weight": 5}, "its own column weight"),
        ({"graph": "graph.txt"}, "must be a ksse.Graph"),
        ({"graph": lambda **_: None}, "expected a ksse.Graph"),
        ({"graph_size": 50, "column_weight": 48}, "needs at least 97 nodes"),
        ({"graph_size": 100, "thawed_per_class": 25}, "cannot hold 100 thawed"),
        ({"graph_size": 10**12}, "past the limit"),
        ({"thawed_per_class": 0}, "thawed_per_class must be"),
        ({"mode": "inductve"}, "mode must be"),
        ({"protocol": "ours"}, "protocol must be"),
        ({"affinity": "gaussian"}, "affinity must be"),
        ({"penalty": -1}, "penalty must be"),
        ({"penalty": 1, "recipe": AdamWRecipe()}, "takes no penalty"),
        ({"backend": "gpu"}, "backend must be"),
        ({"device": "cuda:99"}, "not available"),
        ({"random_state": -1}, "random_state must be"),
    ],
)
def test_impossible_settings_are_refused_before_any_solve(settings, message):
    solver = RecordingSolver()
    with pytest.raises(InputError, match=message):
        KSSEClassifier(solver=solver, **settings).fit(*TRAIN)
    assert not solver.calls
