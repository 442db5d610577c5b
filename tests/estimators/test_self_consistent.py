from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.optimize import brentq
from sklearn.datasets import load_digits

from ksse import InputError, LinearProbe, SelfConsistentClassifier
from ksse.estimators.base import restore_estimator
from ksse.estimators.neighbours import approximate_neighbours, nearest_of
from ksse.estimators.self_consistent import loop, spins
from ksse.estimators.self_consistent.blend import Blend
from ksse.estimators.self_consistent.discriminant import Discriminant, second_moments
from tests.estimators.samples import blobs

CPU = torch.device("cpu")
DIGITS, DIGIT_LABELS = load_digits(return_X_y=True)
QUERIES, TRUTH = DIGITS[1000:], DIGIT_LABELS[1000:]


def labelled_digits(per_class, seed):
    rng = np.random.default_rng(seed)
    classes = (np.flatnonzero(DIGIT_LABELS[:1000] == digit) for digit in range(10))
    rows = np.concatenate([rng.choice(members, per_class, replace=False) for members in classes])
    return DIGITS[rows], DIGIT_LABELS[rows]


def lead_over_the_probe(per_class, asked=slice(None)):
    leads = []
    for seed in range(3):
        ours, probe = (
            kind().fit(*labelled_digits(per_class, seed)).score(QUERIES[asked], TRUTH[asked])
            for kind in (SelfConsistentClassifier, LinearProbe)
        )
        leads.append(ours - probe)
    return 100 * np.mean(leads)


@pytest.fixture(scope="module")
def points():
    return torch.nn.functional.normalize(torch.tensor(blobs(40)[0]))


def test_neighbours_equal_brute_force(points):
    cosines = (points.double() @ points.double().T).fill_diagonal_(-2)
    candidates = spins.shortlist(points, 20)[1]
    np.testing.assert_array_equal(candidates, cosines.topk(20).indices)
    np.testing.assert_array_equal(nearest_of(points, points, candidates, 5)[1], candidates[:, :5])


def test_the_approximate_search_finds_nearly_all_neighbours():
    rows = torch.tensor(DIGITS - DIGITS.mean(0)).float()[np.random.default_rng(0).permutation(1797)]
    rows = torch.nn.functional.normalize(rows)
    cosines, found = approximate_neighbours(rows, 13, candidates=150)
    exact = rows.double() @ rows.double().T
    torch.testing.assert_close(cosines, exact.gather(1, found).float())
    assert (found.sort(1).values.diff(dim=1) > 0).all()
    assert (found[:, :, None] == exact.topk(13).indices[:, None]).any(2).float().mean() > 0.98


def test_the_approximate_search_copes_with_equal_rows():
    cosines, found = approximate_neighbours(torch.eye(3).repeat(200, 1), 5, candidates=50)
    assert (cosines == 1).all() and (found % 3 == torch.arange(600)[:, None] % 3).all()


def test_the_paths_for_many_rows_give_the_same_answers(monkeypatch):
    model = SelfConsistentClassifier().fit(*labelled_digits(3, 0))
    expected = model.predict(QUERIES)
    monkeypatch.setattr(loop, "_EXACT_SEARCH_ROWS", 0)
    monkeypatch.setattr(loop, "_VALUES_PER_GROUP", 2500)
    assert (model.predict(QUERIES) == expected).mean() > 0.99


@pytest.mark.parametrize("operator", spins.OPERATORS)
def test_response_solves_the_dense_system_below_its_critical_beta(points, operator):
    coupling = spins.couplings(*spins.shortlist(points, 12))
    J = coupling.toarray().astype(np.float64)

    def hessian(beta):
        if operator == "laplacian":
            return np.eye(len(J)) - beta * J
        return np.diag(1 + (np.sinh(beta * J) ** 2).sum(1)) - np.sinh(2 * beta * J) / 2

    critical = brentq(lambda beta: np.linalg.eigvalsh(hessian(beta))[0], 0.1, 2)
    respond = spins.Response.below_critical(coupling, 0.9, operator, "auto", CPU)
    assert respond.beta == pytest.approx(0.9 * critical, rel=0.025)
    field = torch.rand(len(J), 3, generator=torch.Generator().manual_seed(0))
    expected = np.linalg.solve(hessian(respond.beta), field.numpy())
    np.testing.assert_allclose(respond(field, 1e-6), expected, rtol=1e-3)


def test_a_row_is_taken_out_of_its_own_class_mean(points):
    members = torch.nn.functional.one_hot(torch.tensor(blobs(40)[1])).float()
    head = Discriminant.fit(points, members, second_moments(points, members.sum(1)))
    whitened = head.whiten(points)
    row, others = head.directions(whitened[:1]), head.directions(whitened[1:40].mean(0)[None])
    assert head.cosines(whitened, members)[0, 0] == pytest.approx(float(row @ others.T), abs=1e-5)


def test_the_blend_favours_whichever_is_right():
    generator, labels = torch.Generator().manual_seed(0), torch.arange(500) % 5
    right, wrong = torch.randn(2, 500, 5, generator=generator)
    right += 3 * torch.nn.functional.one_hot(labels)
    assert Blend.measure(right, wrong, labels, 0.0).share > 0.8
    assert Blend.measure(wrong, right, labels, 0.0).share < 0.2


def test_one_label_per_class_goes_far_beyond_the_probe():
    assert lead_over_the_probe(1) > 10


def test_many_labels_keep_the_probes_accuracy():
    assert lead_over_the_probe(50) > -0.5


@pytest.mark.parametrize("asked", [TRUTH < 5, (TRUTH == 3) | (np.arange(len(TRUTH)) % 10 == 0)])
def test_no_class_balance_is_assumed(asked):
    assert lead_over_the_probe(5, asked) > -1


@pytest.mark.parametrize("call", ["one class", "one image", "mostly unknown"])
def test_bad_company_is_no_worse_than_none(call):
    """The model knows five digits, from one label each."""
    known, leads = np.flatnonzero(TRUTH < 5), []
    calls = {
        "one class": [np.flatnonzero(digit == TRUTH) for digit in range(5)],
        "one image": known[:10, None],
        "mostly unknown": [np.r_[known[:45], np.flatnonzero(TRUTH >= 5)]],
    }[call]
    rows = np.concatenate(calls)
    for seed in range(4):
        X, y = (part[:5] for part in labelled_digits(1, seed))
        model = SelfConsistentClassifier().fit(X, y)
        together = np.concatenate([model.predict(QUERIES[each]) for each in calls])
        alone = SelfConsistentClassifier("inductive").fit(X, y).predict(QUERIES[rows])
        right = (np.stack([together, alone]) == TRUTH[rows])[:, TRUTH[rows] < 5].mean(1)
        leads.append(right[0] - right[1])
    assert np.mean(leads) > -0.01


@pytest.mark.parametrize("mode", ["transductive", "inductive"])
def test_class_weights_multiply_the_probabilities(mode):
    X, y = labelled_digits(3, 0)
    plain = SelfConsistentClassifier(mode).fit(X, y).predict_proba(QUERIES[:100])
    model = SelfConsistentClassifier(mode, class_weight={3: 5, 4: 0}).fit(X, y)
    expected = plain * [1, 1, 1, 5, 0, 1, 1, 1, 1, 1]
    for each in model, restore_estimator(model.state()):
        found = each.predict_proba(QUERIES[:100])
        np.testing.assert_allclose(found, expected / expected.sum(1, keepdims=True), atol=1e-9)


def test_its_probe_is_the_linear_probe():
    given = *labelled_digits(8, 0), QUERIES[:200], TRUTH[:200]
    ours, probe = SelfConsistentClassifier().fit(*given), LinearProbe().fit(*given)
    found = ours.probe_.logits(ours.scale_(torch.tensor(QUERIES))).softmax(1)
    np.testing.assert_allclose(found, probe.predict_proba(QUERIES), atol=0.01)


@pytest.mark.parametrize("mode", ["transductive", "inductive"])
def test_a_model_of_version_1_keeps_its_predictions(mode):
    """The file was written by release 0.1.0, and must not be written again."""
    stored = torch.load(Path(__file__).with_name("self_consistent_version_1.pt"))
    model, queries = restore_estimator(stored[mode]["state"]), stored["queries"]
    for each in model, restore_estimator(model.state()):
        np.testing.assert_allclose(each.predict_proba(queries), stored[mode]["all"], atol=1e-4)
        np.testing.assert_allclose(
            each.predict_proba(queries[:1]), stored[mode]["first"], atol=1e-4
        )


def test_unlabelled_rows_help_the_inductive_mode_however_they_are_given():
    (X, y), extra = labelled_digits(2, 0), DIGITS[:1000]
    alone = SelfConsistentClassifier("inductive").fit(X, y)
    apart = SelfConsistentClassifier("inductive").fit(X, y, X_unlabelled=extra)
    marked = SelfConsistentClassifier("inductive").fit(np.r_[X, extra], np.r_[y, [-1] * 1000])
    assert apart.score(QUERIES, TRUTH) > alone.score(QUERIES, TRUTH) + 0.05
    assert marked.classes_.tolist() == list(range(10))
    np.testing.assert_array_equal(marked.predict_proba(QUERIES), apart.predict_proba(QUERIES))


def test_minus_one_marks_unlabelled_rows_among_names_but_is_a_class_beside_plus_one():
    X, y = blobs(20, classes=3, spread=2)
    named = SelfConsistentClassifier().fit(X, np.array(["cat", "dog", -1], dtype=object)[y])
    assert named.classes_.tolist() == ["cat", "dog"] and named.n_unlabelled_ == 20
    signed = SelfConsistentClassifier().fit(X, np.array([-1, 1, 1])[y])
    assert signed.classes_.tolist() == [-1, 1]


def test_queries_beyond_max_rows_go_in_blocks():
    model = SelfConsistentClassifier(max_rows=50).fit(*blobs(30, spread=1))
    assert model.n_labelled_ == 50
    assert model.score(*blobs(40, seed=1, spread=1)) > 0.95


@pytest.mark.parametrize("setting", [{"mode": "x"}, {"operator": "x"}, {"n_neighbours": 0}])
def test_a_bad_setting_is_named(setting):
    with pytest.raises(InputError, match=next(iter(setting))):
        SelfConsistentClassifier(**setting).fit(*blobs(5))
