import numpy as np
import pytest
import torch
from scipy.optimize import brentq
from sklearn.datasets import load_digits

from ksse import InputError, LinearProbe, SelfConsistentClassifier
from ksse.estimators.self_consistent import spins
from ksse.estimators.self_consistent.discriminant import Discriminant, second_moments
from ksse.estimators.self_consistent.trust import Trust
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
    np.testing.assert_array_equal(spins.nearest_of(points, candidates, 5)[1], candidates[:, :5])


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


def test_trust_goes_to_whichever_is_right():
    generator, labels = torch.Generator().manual_seed(0), torch.arange(500) % 5
    right, wrong = torch.randn(2, 500, 5, generator=generator)
    right += 3 * torch.nn.functional.one_hot(labels)
    assert Trust.measure(right, wrong, labels, 0.0).share > 0.8
    assert Trust.measure(wrong, right, labels, 0.0).share < 0.2


def test_one_label_a_class_goes_far_beyond_the_probe():
    assert lead_over_the_probe(1) > 10


def test_many_labels_keep_the_probes_accuracy():
    assert lead_over_the_probe(50) > -0.5


@pytest.mark.parametrize("asked", [TRUTH < 5, (TRUTH == 3) | (np.arange(len(TRUTH)) % 10 == 0)])
def test_no_class_balance_is_assumed(asked):
    assert lead_over_the_probe(5, asked) > -1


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
