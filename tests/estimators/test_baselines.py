import numpy as np
import pytest
import torch
from scipy.special import softmax
from sklearn.datasets import load_digits, load_wine
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer, StandardScaler, normalize

from ksse import KSSEClassifier, arrays
from ksse.estimators import dense, neighbours
from ksse.estimators.baselines import LinearProbe, WeightedKNN
from ksse.estimators.linear import search
from ksse.estimators.scaling import ChannelScale
from tests.estimators.samples import blobs


def reference_probe(penalty):
    return make_pipeline(StandardScaler(), LogisticRegression(C=1 / penalty, tol=1e-8))


def unit_length_twin(probe, X, y, queries):
    """The documented scaling, then scikit-learn, with the settings that `probe` chose."""
    chosen, (X, queries) = probe.summary(), (normalize(A.astype(float)) for A in (X, queries))
    assert chosen["scaling"] == "unit_length"
    damped = X.var(0) + (1 + (60 / len(X)) ** 2) * X.var(0).mean()
    factor = (damped * (X.var(0) / damped).mean()) ** -0.5
    model = LogisticRegression(C=1 / chosen["penalty"], tol=1e-8).fit((X - X.mean(0)) * factor, y)
    logits = model.decision_function((queries - X.mean(0)) * factor)
    return softmax(logits * chosen["sharpness"], axis=1)


def test_a_given_penalty_is_scikit_learns_on_standardised_features():
    (X, y), (queries, _) = blobs(40), blobs(10, seed=1)
    X, queries = X * np.arange(1, 25) + 50, queries * np.arange(1, 25) + 50
    fixed = LinearProbe(3).fit(X, y).predict_proba(queries)
    expected = reference_probe(3).fit(X, y).predict_proba(queries)
    np.testing.assert_allclose(fixed, expected, atol=2e-3)


@pytest.mark.parametrize("class_weight", ["balanced", {0: 5, 3: 0.2}])
def test_class_weights_are_scikit_learns(class_weight):
    (X, y), (queries, _) = blobs([60, 30, 10, 5]), blobs(10, seed=1)
    reference = reference_probe(3).set_params(logisticregression__class_weight=class_weight)
    found = LinearProbe(3, class_weight=class_weight).fit(X, y).predict_proba(queries)
    np.testing.assert_allclose(found, reference.fit(X, y).predict_proba(queries), atol=4e-3)


@pytest.mark.parametrize(("per_class", "channels"), [(40, 24), (3, 200)])
def test_the_tuned_probe_is_logistic_regression_on_unit_length_rows(per_class, channels):
    (X, y), (queries, _) = blobs(per_class, 4, channels), blobs(10, 4, channels, seed=1)
    tuned = LinearProbe().fit(X, y)
    expected = unit_length_twin(tuned, X, y, queries)
    np.testing.assert_allclose(tuned.predict_proba(queries), expected, atol=4e-3)


@pytest.mark.parametrize("shots", [1, 2, 5])
def test_few_labels_do_as_well_as_the_simple_baselines(shots):
    X, y = load_digits(return_X_y=True)
    scores = []
    for seed in range(12):
        split = train_test_split(X, y, train_size=10 * shots, stratify=y, random_state=seed)
        simple = (make_pipeline(Normalizer(), m) for m in (LogisticRegression(C=10), ClassMeans()))
        models = LinearProbe(), KSSEClassifier("inductive"), *simple
        scores.append([m.fit(*split[::2]).score(*split[1::2]) for m in models])
    probe, ksse, *baselines = np.mean(scores, 0)
    assert probe > max(baselines) - 0.005 and ksse > probe - 0.01


class ClassMeans(KNeighborsClassifier):
    def fit(self, X, y):
        self.n_neighbors = 1
        return super().fit([X[y == label].mean(0) for label in np.unique(y)], np.unique(y))


@pytest.mark.parametrize("kind", [LinearProbe, KSSEClassifier])
def test_channels_in_unlike_units_are_standardised(kind):
    X, y = load_wine(return_X_y=True)
    model = kind().fit(X[::2], y[::2])
    assert model.summary()["scaling"] == "standardised" and model.score(X[1::2], y[1::2]) > 0.93


def test_the_penalty_follows_the_data():
    noisy = LinearProbe().fit(*blobs(100, channels=300, spread=0.12)).summary()["penalty"] / 300
    X, y = blobs(100, channels=30, spread=0.3)
    nuisance = blobs(100, channels=3, seed=5, spread=0)[0] @ blobs(1, 3, 30, seed=6)[0] * 30
    assert LinearProbe().fit(X + nuisance, y).summary()["penalty"] / 30 < 0.02 < 0.2 <= noisy


def test_a_search_on_some_classes_is_as_good_as_on_all(monkeypatch):
    train, test = blobs(12, 60, 64, spread=0.5), blobs(30, 60, 64, seed=1, spread=0.5)
    whole = LinearProbe().fit(*train).score(*test)
    monkeypatch.setattr(search, "_MOST_CLASSES", 15)
    assert LinearProbe().fit(*train).score(*test) > whole - 0.01


@pytest.mark.parametrize("kind", [LinearProbe, WeightedKNN, KSSEClassifier])
def test_tuned_settings_are_kept(kind):
    chosen = kind().fit(*blobs(100, spread=0.15)).summary()
    names = chosen.keys() & {"penalty", "sharpness", "scaling", "n_neighbours", "temperature"}
    easy = blobs(8, spread=2)
    kept, searched = kind().fit(*easy, tuned=chosen).summary(), kind().fit(*easy).summary()
    assert all(kept[name] == chosen[name] for name in names)
    assert any(searched[name] != chosen[name] for name in names)


def test_a_few_easy_held_out_rows_do_not_make_the_probe_certain():
    probe = LinearProbe().fit(*blobs(10, spread=3))
    confidence = probe.predict_proba(blobs(50, seed=1, spread=3)[0]).max(1)
    assert 0.8 < np.median(confidence) < 0.99


def test_validation_rows_are_never_trained_on():
    train, (X_val, y_val) = blobs(20), blobs(20, seed=1)
    tuned = LinearProbe().fit(*train, X_val=X_val, y_val=y_val)
    np.testing.assert_allclose(
        tuned.predict_proba(X_val), unit_length_twin(tuned, *train, X_val), atol=4e-3
    )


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
    monkeypatch.setattr(arrays, "_VALUES_PER_CHUNK", 24 * 7)
    X = blobs(25)[0].astype(np.float64) * np.geomspace(0.01, 100, 100)[:, None]
    scale = ChannelScale.of_rows(torch.tensor(X * unit))
    np.testing.assert_allclose(scale.centre / unit, X.mean(0), rtol=1e-9)
    np.testing.assert_allclose(scale.factor * unit, 1 / X.std(0), rtol=1e-9)


def test_the_search_follows_the_data_all_the_way_to_a_weak_penalty():
    """The classes differ only in a direction that is 100 times thinner than the others."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1600, 4))
    y = (X[:, 0] > 0).astype(int)
    X[:, 0] = X[:, 1] + X[:, 0] / 100
    model = LinearProbe().fit(X[:600], y[:600])
    assert model.summary()["penalty"] < 1e-3 and model.score(X[600:], y[600:]) > 0.97
