"""The logistic-regression head against scikit-learn's, to the same loss.

Both get the same standardised float32 rows and start from nothing. Each is timed at the loosest
of its own tolerances that ends within --gap of the minimum, and scikit-learn with each solver.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from scipy.special import log_softmax
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import scale

from experiments.synthetic_classes import synthetic_classes
from experiments.workloads import hardware, timed
from ksse.estimators.linear.logistic import TOLERANCE, LogisticProblem

TOLERANCES = 10 ** -np.arange(2, 8.5, 0.5)


def ours(X: np.ndarray, y: np.ndarray, penalty: float, tol: float) -> np.ndarray:
    problem = LogisticProblem(torch.tensor(X), torch.tensor(y), y.max() + 1, torch.device("cpu"))
    return problem.solve(penalty, tol=tol).numpy()


def theirs(solver: str, X: np.ndarray, y: np.ndarray, penalty: float, tol: float) -> np.ndarray:
    model = LogisticRegression(C=1 / penalty, solver=solver, tol=tol, max_iter=10_000).fit(X, y)
    return np.c_[model.coef_, model.intercept_]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--features", type=Path, help=".npz with train_features and train_labels")
    parser.add_argument("--shape", type=int, nargs=3, default=[20_000, 200, 512], help="N K D")
    parser.add_argument("--penalty", type=float, default=10)
    parser.add_argument("--gap", type=float, default=1e-3, help="relative, in the loss")
    arguments = parser.parse_args()
    if arguments.features:
        X, y = (np.load(arguments.features)[f"train_{part}"] for part in ("features", "labels"))
    else:
        X, y = synthetic_classes(*arguments.shape, seed=0)
    order, penalty = np.random.default_rng(0).permutation(len(y)), arguments.penalty
    X, y = scale(X[order].astype(np.float64)).astype(np.float32), y[order].astype(np.int64)

    def loss(parameters: np.ndarray) -> float:
        coefficients, intercepts = np.hsplit(parameters.astype(np.float64), [-1])
        log_p = log_softmax(X @ coefficients.T + intercepts.T, axis=1)
        return -log_p[np.arange(len(y)), y].sum() + penalty / 2 * np.square(coefficients).sum()

    def race(name: str, fit: Callable[..., np.ndarray]) -> float:
        for tol in TOLERANCES:
            seconds, parameters = timed(partial(fit, X, y, penalty, tol))
            if (gap := loss(parameters) / least - 1) <= arguments.gap:
                break
        print(f"{name}: {seconds:.2f} s at tol {tol:.0e}, {gap:.1e} above the minimum", flush=True)
        return seconds

    print(hardware(), f"{X.shape} rows and channels, {y.max() + 1} classes")
    least = loss(ours(X, y, penalty, 1e-8))
    seconds, parameters = timed(partial(ours, X, y, penalty, TOLERANCE))
    print(
        f"ksse, as it runs: {seconds:.2f} s, {loss(parameters) / least - 1:.1e} above the minimum"
    )
    own = race("ksse", ours)
    best = min(race(solver, partial(theirs, solver)) for solver in ("lbfgs", "newton-cg"))
    print(f"{best / own:.1f} times as fast as scikit-learn's better solver")


if __name__ == "__main__":
    main()
