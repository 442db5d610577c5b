import numpy as np
import pytest
import torch
from scipy.special import log_softmax
from sklearn.linear_model import LogisticRegression

from ksse import ConvergenceError
from ksse.estimators.linear import logistic
from ksse.estimators.linear.logistic import LogisticProblem
from tests.estimators.samples import blobs

CPU = torch.device("cpu")


def loss(parameters, X, y, penalty, weights=1.0):
    coefficients, intercepts = np.hsplit(np.asarray(parameters, np.float64), [-1])
    log_p = log_softmax(X @ coefficients.T + intercepts.T, axis=1)
    return -(weights * log_p[np.arange(len(y)), y]).sum() + penalty / 2 * (coefficients**2).sum()


def least_loss(X, y, penalty, weights=None):
    model = LogisticRegression(C=1 / penalty, solver="newton-cg", tol=1e-10, max_iter=1000)
    model.fit(X.astype(np.float64), y, sample_weight=weights)
    parameters = np.c_[model.coef_, model.intercept_]
    return loss(parameters, X, y, penalty, 1.0 if weights is None else weights)


def correlated(per_class, channels):
    X, y = blobs(per_class, classes=5, channels=channels, spread=0.3)
    X = X + 2 * X[:, :1] + np.roll(X, 1, axis=1)
    return (X - X.mean(0)) / X.std(0), y


@pytest.mark.parametrize("penalty", [0.01, 1, 1000])
@pytest.mark.parametrize(("per_class", "channels"), [(60, 10), (10, 300), (100, 200)])
def test_reaches_the_minimum(per_class, channels, penalty):
    X, y = correlated(per_class, channels)
    found = LogisticProblem(torch.tensor(X), torch.tensor(y), 5, CPU).solve(penalty)
    assert loss(found, X, y, penalty) == pytest.approx(least_loss(X, y, penalty), rel=5e-5)


def test_chunks_and_a_sampled_hessian_reach_the_same_minimum(monkeypatch):
    monkeypatch.setattr(logistic, "_ROWS_PER_CHUNK", 37)
    monkeypatch.setattr(logistic, "_SAMPLE_ROWS", 74)
    X, y = correlated(60, 20)
    order = np.random.default_rng(0).permutation(len(y))
    found = LogisticProblem(torch.tensor(X[order]), torch.tensor(y[order]), 5, CPU).solve(1)
    assert loss(found, X, y, 1) == pytest.approx(least_loss(X, y, 1), rel=5e-5)


@pytest.mark.parametrize("channels", [8, 400])
def test_rows_may_be_weighted(channels):
    X, y = correlated(20, channels)
    weights = np.random.default_rng(0).uniform(0, 2, len(X))
    problem = LogisticProblem(
        torch.tensor(X), torch.tensor(y), 5, CPU, torch.tensor(weights).float()
    )
    found, least = problem.solve(0.5), least_loss(X, y, 0.5, weights)
    assert loss(found, X, y, 0.5, weights) == pytest.approx(least, rel=5e-5)


def test_without_information_it_predicts_the_class_shares():
    labels = torch.tensor([0] * 6 + [1] * 3 + [2])
    found = LogisticProblem(torch.zeros(10, 3), labels, 3, CPU).solve(1)
    np.testing.assert_allclose(found[:, -1].softmax(0), [0.6, 0.3, 0.1], atol=1e-3)


def test_running_out_of_iterations_is_an_error(monkeypatch):
    monkeypatch.setattr(logistic, "_MAX_ITERATIONS", 2)
    X, y = correlated(20, 8)
    with pytest.raises(ConvergenceError, match="larger penalty"):
        LogisticProblem(torch.tensor(X), torch.tensor(y), 5, CPU).solve(0.01)
