"""What all classifiers promise about their input, their stored state and scikit-learn."""

import json
import pickle

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer
from sklearn.utils.estimator_checks import parametrize_with_checks

import ksse
from ksse import InputError, KSSEClassifier, KSSEEmbedding, SelfConsistentClassifier
from ksse.estimators.base import restore_estimator
from ksse.estimators.baselines import LinearProbe, WeightedKNN
from ksse.storage import Format
from tests.estimators.samples import blobs

FIXED_BY_TRAINING = [
    *(KSSEClassifier(), KSSEClassifier("inductive"), LinearProbe(), WeightedKNN()),
    SelfConsistentClassifier("inductive"),
]
ESTIMATORS = [*FIXED_BY_TRAINING, SelfConsistentClassifier()]  # which learns channels from queries
# Values that every dtype holds exactly.
X, Y = blobs(20, channels=10, spread=2)
X, QUERIES = (A.astype(np.float16).astype(np.float32) for A in (X, blobs(5, 4, 10, 1, 2)[0]))


def expected_failures(estimator):
    if isinstance(estimator, WeightedKNN):
        return {
            "check_methods_subset_invariance": "float32 cosines round by batch, to 2e-7",
            "check_class_weight_classifiers": "no weight helps a class that is not a neighbour",
        }
    if getattr(estimator, "mode", None) != "transductive" or isinstance(estimator, KSSEEmbedding):
        return {}
    return {"check_methods_subset_invariance": "a query's embedding depends on its whole block"}


@parametrize_with_checks(
    [*ESTIMATORS, KSSEEmbedding(), KSSEEmbedding("inductive")],
    expected_failed_checks=expected_failures,
)
def test_scikit_learn_contract(estimator, check):
    check(estimator)


@pytest.fixture(params=ESTIMATORS, ids=repr)
def model(request):
    return clone(request.param)


def read_only(values):
    values = values.copy()
    values.flags.writeable = False
    return values


def test_the_same_values_give_the_same_bits_in_any_container(model, tmp_path):
    def mapped(values):
        np.save(path := tmp_path / f"{len(values)}.npy", values)
        return np.load(path, mmap_mode="r")

    expected = model.fit(X, Y).predict_proba(QUERIES)
    for form in (
        lambda A: A.astype(np.float16),
        lambda A: A.astype(np.float64),
        lambda A: A.astype(">f4"),
        lambda A: A.repeat(2, axis=1)[:, ::2],
        lambda A: A[::-1].copy()[::-1],
        lambda A: torch.tensor(A, requires_grad=True),
        lambda A: A.tolist(),
        np.asfortranarray,
        read_only,
        mapped,
    ):
        found = model.fit(form(X), torch.tensor(Y)).predict_proba(form(QUERIES))
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_inputs_are_neither_changed_nor_kept(model, dtype):
    given = [X.astype(dtype), Y.copy(), QUERIES.astype(dtype), Y[::4].copy()]
    expected = model.fit(*given).predict_proba(given[2])
    for array, original in zip(given, [X, Y, QUERIES, Y[::4]], strict=True):
        np.testing.assert_array_equal(array, original)
        array[:] = 0
    np.testing.assert_array_equal(model.predict_proba(QUERIES), expected)


@pytest.mark.parametrize(
    "names", [["ant", "bée", "cat", "犬"], np.array(list("abcd"), "T"), [-5, 3, 40, 10**12]]
)
def test_labels_are_only_names(model, names):
    expected = np.array(names)[model.fit(X, Y).predict(QUERIES)]
    np.testing.assert_array_equal(model.fit(X, np.array(names)[Y]).predict(QUERIES), expected)


def test_a_class_with_one_row_is_learned(model):
    lone = np.full((1, 10), 6, dtype=np.float32)
    model.fit(np.concatenate([X, lone]), np.append(Y, 9))
    assert model.classes_.tolist() == [0, 1, 2, 3, 9]
    assert model.predict_proba(lone)[0, -1] > 10 * model.predict_proba(QUERIES)[:, -1].mean()


def test_duplicate_rows_and_a_single_query(model):
    model.fit(X.repeat(3, axis=0), Y.repeat(3))
    assert [model.predict(query[None]).item() for query in X[::20]] == [0, 1, 2, 3]


def test_one_row_in_every_class(model):
    assert model.fit(X[::20], Y[::20]).predict(X[::20]).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "model", [*FIXED_BY_TRAINING, KSSEClassifier(protocol="paper")], ids=repr, indirect=True
)
def test_a_constant_channel_is_ignored_even_when_a_query_varies_in_it(model):
    model.fit(np.c_[X, np.full(len(X), 0.1), np.zeros(len(X))], Y)
    same = model.predict_proba(np.c_[QUERIES, np.full(20, 0.1), np.zeros(20)])
    varied = model.predict_proba(np.c_[QUERIES, np.arange(20), np.full(20, 1e30)])
    assert (same.argmax(1) == Y[::4]).mean() > 0.8
    np.testing.assert_allclose(varied, same, rtol=0, atol=1e-6)


def test_only_constant_channels_give_finite_probabilities(model):
    probabilities = model.fit(np.ones((8, 3)), [0, 1] * 4).predict_proba(np.ones((1, 3)))
    # A neighbour graph must break the ties between identical rows somehow.
    ties = isinstance(model, SelfConsistentClassifier)
    np.testing.assert_allclose(probabilities, 0.5, atol=0.25 if ties else 1e-3)


@pytest.mark.parametrize("change", [lambda A: A + 1e9, lambda A: A * 1e-200, lambda A: A * 1e200])
def test_float64_features_keep_their_digits(model, change):
    model.fit(change(X.astype(np.float64)), Y)
    assert model.score(change(QUERIES.astype(np.float64)), Y[::4]) > 0.8


def test_a_wild_query_leaves_the_others_right(model):
    probabilities = model.fit(X, Y).predict_proba(np.r_[QUERIES, np.full((1, 10), 1e200)])
    assert np.isfinite(probabilities).all()
    assert (probabilities[:-1].argmax(1) == Y[::4]).mean() > 0.8


def test_validation_may_hold_classes_that_training_lacks(model):
    expected = model.fit(X, Y, QUERIES, Y[::4]).summary()
    assert model.fit(X, Y, np.r_[QUERIES, X[:3]], np.r_[Y[::4], [7] * 3]).summary() == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.where(X[7, 2] == X, np.nan, X), Y), "NaN or infinite.*row 7, column 2"),
        ((torch.tensor(X) / 0, Y), "NaN or infinite"),
        ((X, Y[1:]), "79 labels for 80 rows"),
        ((X[:, 0], Y), "Expected 2D array"),
        ((X, Y * 0), "one class"),
        ((X, Y + 0.5), "Unknown label type"),
        ((X, np.array(["a", "b", None, "c"])[Y]), "all strings, with none missing"),
        ((X, Y, QUERIES), "both X_val and y_val"),
        ((X, Y, QUERIES[:, 1:], Y[::4]), "9 features"),
        ((X, Y, QUERIES, Y[::4].astype(str)), "none of the classes"),
    ],
)
def test_bad_data_gets_one_line_and_leaves_no_half_fitted_model(model, arguments, message):
    with pytest.raises(InputError, match=message) as raised:
        model.fit(*arguments)
    assert "\n" not in str(raised.value)
    with pytest.raises(NotFittedError):
        model.predict(QUERIES)


def stored_and_restored(model, path, **settings):
    file = Format("test", 1)
    file.save(path / "model.pt", model.state())
    return restore_estimator(file.load(path / "model.pt"), **settings)


def test_stored_state_predicts_the_same_bits(model, tmp_path):
    model.set_params(random_state=np.int64(3)).fit(X, np.array(list("abcd"), dtype=object)[Y])
    for twin in stored_and_restored(model, tmp_path), pickle.loads(pickle.dumps(model)):
        np.testing.assert_array_equal(twin.predict_proba(QUERIES), model.predict_proba(QUERIES))
        np.testing.assert_array_equal(twin.predict(QUERIES), model.predict(QUERIES))
        assert twin.summary() == json.loads(json.dumps(model.summary(), allow_nan=False))


def test_stored_state_keeps_a_custom_graph_and_affinity_and_asks_for_its_solver(tmp_path):
    graph = ksse.Graph.from_edges(ksse.qc_graph(90, 20).edges(), 90)
    affinity = ksse.Affinity("-tanh(d)", np.float64(2), clip=3)
    unstored = {"solver": ksse.solve_channels, "backend": "torch"}
    model = KSSEClassifier(graph=graph, affinity=affinity, **unstored).fit(X, Y)
    with pytest.raises(InputError, match="its own solver"):
        stored_and_restored(model, tmp_path).predict(QUERIES)
    twin = stored_and_restored(model, tmp_path, **unstored)
    np.testing.assert_array_equal(twin.predict_proba(QUERIES), model.predict_proba(QUERIES))


@pytest.mark.parametrize("change", [{"estimator": "os.system"}, {"state_version": 3}])
def test_an_unknown_state_is_refused(change):
    with pytest.raises(InputError, match="cannot restore"):
        restore_estimator(LinearProbe().fit(X, Y).state() | change)


def test_grid_search_over_a_pipeline():
    pipeline = make_pipeline(Normalizer(), KSSEClassifier())
    grid = {"ksseclassifier__column_weight": [16, 48], "ksseclassifier__affinity__width": [0.7]}
    search = GridSearchCV(pipeline, grid, cv=2).fit(X, Y)
    assert search.best_score_ > 0.8
    assert search.best_estimator_[-1].solution_.affinity.width == 0.7


@pytest.mark.parametrize(
    "model",
    [KSSEClassifier(), KSSEClassifier(protocol="paper"), LinearProbe(), WeightedKNN(20)],
    ids=repr,
    indirect=True,
)
def test_balanced_class_weights_help_the_rare_class(model):
    train, (queries, truth) = blobs([200, 12], 2, 8, spread=0.5), blobs(100, 2, 8, 1, 0.5)
    plain = model.fit(*train).score(queries, truth)
    assert (
        model.set_params(class_weight="balanced").fit(*train).score(queries, truth) > plain + 0.05
    )
