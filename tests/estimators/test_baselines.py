import numpy as np
import pytest
import torch
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from ksse.estimators import dense, neighbours
from ksse.estimators.baselines import LinearProbe, WeightedKNN
from ksse.estimators.scaling import ChannelScale
from tests.estimators.samples import blobs


def reference_probe(penalty):
    return make_pipeline(StandardScaler(), LogisticRegression(C=1 / penalty, tol=1e-8))


def twin(probe, X, y, queries):
    """scikit-learn's probabilities, with the penalty and sharpness that `probe` chose."""
    chosen = probe.summary()
    logits = reference_probe(chosen["penalty"]).fit(X, y).decision_function(queries)
    return softmax(logits * chosen["sharpness"], axis=1)


def test_probe_is_standardised_logistic_regression_on_every_row():
    (X, y), (queries, _) = blobs(40), blobs(10, seed=1)
    X, queries = X * np.arange(1, 25) + 50, queries * np.arange(1, 25) + 50
    fixed = LinearProbe(3).fit(X, y).predict_proba(queries)
    np.testing.assert_allclose(
        fixed, reference_probe(3).fit(X, y).predict_proba(queries), atol=2e-3
    )
    tuned = LinearProbe().fit(X, y)
    np.testing.assert_allclose(tuned.predict_proba(queries), twin(tuned, X, y, queries), atol=4e-3)


@pytest.mark.parametrize("spread", [0.08, 0.3, 0.7])
def test_probe_finds_the_best_penalty_and_sharpness_on_validation(spread):
    train, (X_val, y_val) = blobs(40, spread=spread), blobs(100, seed=1, spread=spread)

    def objective(probabilities, sharpness):
        smoothed = np.eye(4)[y_val] * 401 / 402 + 1 / 402 / 4
        return (np.log2(sharpness) ** 2 - (smoothed * np.log(probabilities)).sum()) / 400

    least = min(
        objective(softmax(logits.astype(float) * sharpness, axis=1) + 1e-300, sharpness)
        for penalty in 10 ** (np.arange(-6, 13) / 2)
        for logits in [reference_probe(penalty).fit(*train).decision_function(X_val)]
        for sharpness in np.geomspace(1 / 16, 64, 60)
    )
    probe = LinearProbe().fit(*train, X_val=X_val, y_val=y_val)
    assert objective(probe.predict_proba(X_val), probe.summary()["sharpness"]) < 1.01 * least


def test_a_few_easy_held_out_rows_do_not_make_the_probe_certain():
    probe = LinearProbe().fit(*blobs(10, spread=3))
    confidence = probe.predict_proba(blobs(50, seed=1, spread=3)[0]).max(1)
    assert 0.8 < np.median(confidence) < 0.99


def test_validation_rows_are_never_trained_on():
    train, (X_val, y_val) = blobs(20), blobs(20, seed=1)
    tuned = LinearProbe().fit(*train, X_val=X_val, y_val=y_val)
    np.testing.assert_allclose(tuned.predict_proba(X_val), twin(tuned, *train, X_val), atol=4e-3)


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


@pytest.mark.parametrize("unit", [1e-200, 1, 1e200])
def test_scale_measured_in_chunks_is_the_mean_and_std(unit, monkeypatch):
    monkeypatch.setattr(dense, "_VALUES_PER_CHUNK", 24 * 7)
    X = blobs(25)[0].astype(np.float64) * np.geomspace(0.01, 100, 100)[:, None]
    scale = ChannelScale.of_rows(torch.tensor(X * unit))
    np.testing.assert_allclose(scale.centre / unit, X.mean(0), rtol=1e-9)
    np.testing.assert_allclose(scale.factor * unit, 1 / X.std(0), rtol=1e-9)
