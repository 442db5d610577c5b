import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from ksse.estimators import dense, neighbours
from ksse.estimators.baselines import LinearProbe, WeightedKNN
from tests.estimators.samples import blobs


def reference_probe(penalty):
    return make_pipeline(StandardScaler(), LogisticRegression(C=1 / penalty, tol=1e-8))


def test_probe_is_standardised_logistic_regression_on_every_row():
    (X, y), (queries, _) = blobs(40), blobs(10, seed=1)
    X, queries = X * np.arange(1, 25) + 50, queries * np.arange(1, 25) + 50
    probe = LinearProbe().fit(X, y)
    expected = reference_probe(probe.summary()["penalty"]).fit(X, y).predict_proba(queries)
    np.testing.assert_allclose(probe.predict_proba(queries), expected, atol=2e-3)


@pytest.mark.parametrize("spread", [0.08, 0.3, 0.7])
def test_probe_finds_the_best_penalty_on_validation(spread):
    train, (X_val, y_val) = blobs(40, spread=spread), blobs(100, seed=1, spread=spread)
    grid = 10 ** (np.arange(-6, 13) / 2)
    losses = [log_loss(y_val, reference_probe(p).fit(*train).predict_proba(X_val)) for p in grid]
    probe = LinearProbe().fit(*train, X_val=X_val, y_val=y_val)
    assert log_loss(y_val, probe.predict_proba(X_val)) < 1.01 * min(losses)


def test_validation_rows_are_never_trained_on():
    train, (X_val, y_val) = blobs(20), blobs(20, seed=1)
    tuned = LinearProbe().fit(*train, X_val=X_val, y_val=y_val)
    fixed = LinearProbe(tuned.summary()["penalty"]).fit(*train)
    np.testing.assert_allclose(tuned.predict_proba(X_val), fixed.predict_proba(X_val), atol=2e-3)


@pytest.mark.parametrize("kind", [LinearProbe, WeightedKNN])
def test_rows_kept_in_a_file_give_the_same_model(kind, monkeypatch):
    (X, y), (queries, _) = blobs(30), blobs(5, seed=1)
    expected = kind().fit(X, y).predict_proba(queries)
    monkeypatch.setattr(dense, "HOST_MEMORY_LIMIT", 0)
    np.testing.assert_allclose(kind().fit(X, y).predict_proba(queries), expected, atol=1e-9)


def test_knn_matches_scikit_learn():
    (X, y), (queries, _) = blobs(40), blobs(10, seed=1)
    voters = KNeighborsClassifier(7, weights=lambda d: np.exp((1 - d) / 0.1), metric="cosine")
    expected = make_pipeline(StandardScaler(), voters).fit(X, y).predict_proba(queries)
    found = WeightedKNN(7, temperature=0.1).fit(X, y).predict_proba(queries)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_knn_chooses_its_best_count_on_validation():
    train, validation = blobs(50, spread=0.3), blobs(50, seed=1, spread=0.3)
    scores = [
        WeightedKNN(k, temperature=0.15).fit(*train).score(*validation)
        for k in (1, 3, 5, 10, 20, 50, 100, 200)
    ]
    chosen = WeightedKNN(temperature=0.15).fit(*train, *validation)
    assert chosen.score(*validation) == max(scores) > scores[0]


@pytest.mark.parametrize("count", [1, 9, 30, 500])
def test_tiled_search_equals_brute_force(count, monkeypatch):
    monkeypatch.setattr(neighbours, "_QUERIES_PER_TILE", 7)
    monkeypatch.setattr(neighbours, "_KEYS_PER_TILE", 13)
    keys, queries = torch.tensor(blobs(25)[0]), torch.tensor(blobs(5, seed=1)[0])
    values, rows = neighbours.nearest_neighbours(queries, keys, count, torch.device("cpu"))
    expected = (queries.double() @ keys.double().T).sort(descending=True)
    np.testing.assert_array_equal(rows, expected.indices[:, :count])
    np.testing.assert_allclose(values, expected.values[:, :count], atol=1e-4)
