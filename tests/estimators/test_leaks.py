from functools import partial

import numpy as np
import torch
from sklearn.pipeline import make_pipeline

from ksse import KSSEClassifier, KSSEEmbedding, QCGraph, SelfConsistentClassifier, solve_channels
from ksse.estimators.baselines import LinearProbe, WeightedKNN
from ksse.estimators.embedding.placement import Placement
from tests.estimators.leaks import InductiveContract, LeakContract
from tests.estimators.samples import blobs, noise


class TestTransductive(LeakContract):
    @staticmethod
    def make():
        return KSSEClassifier()


class TestTransductiveWithRowsLeftOffTheGraph(LeakContract):
    @staticmethod
    def make():
        return KSSEClassifier(graph_size=120, column_weight=30, reuse_beta=True)


class TestInductive(InductiveContract):
    tolerance = 1e-12

    @staticmethod
    def make():
        return KSSEClassifier("inductive")


class TestSelfConsistent(LeakContract):
    @staticmethod
    def make():
        return SelfConsistentClassifier()


class TestSelfConsistentInductive(InductiveContract):
    tolerance = 1e-12

    @staticmethod
    def make():
        return SelfConsistentClassifier("inductive")


class WithUnlabelledRows(SelfConsistentClassifier):
    """Without any, an inductive answer is the probe's alone, and the loop would go untested."""

    def fit(self, X, y, X_val=None, y_val=None):
        unlabelled = blobs(50, channels=X.shape[1], seed=3)[0] * np.abs(X).max() / 4
        return super().fit(X, y, X_val, y_val, unlabelled)


class TestSelfConsistentInductiveLoop(InductiveContract):
    tolerance = 1e-12

    @staticmethod
    def make():
        return WithUnlabelledRows("inductive")


class TestProbe(InductiveContract):
    tolerance = 1e-12

    @staticmethod
    def make():
        return LinearProbe()


class TestKNN(InductiveContract):
    tolerance = 1e-5  # float32 cosines

    @staticmethod
    def make():
        return WeightedKNN()


def placed_in_row_order(self, train):
    """The planted leak: nodes follow the rows' order, which is the classes' order."""
    rows = np.argsort(train.rows)[np.arange(1000) * len(train) // 1000]
    return Placement(rows, np.arange(0, 1000, 5))


def test_noise_scores_chance_on_a_graph_that_would_carry_a_leak(monkeypatch):
    short_shifts = QCGraph(1000, 1, torch.tensor([(0, 0, shift) for shift in range(1, 13)]))
    settings = {"graph": short_shifts, "solver": partial(solve_channels, strict=False)}
    train, test = noise(80, channels=256), noise(20, channels=256, seed=1)

    def scores():
        pipeline = make_pipeline(KSSEEmbedding(**settings), LinearProbe())
        models = KSSEClassifier(protocol="paper", **settings), pipeline
        return [model.fit(*train).score(*test) for model in models]

    # Chance is 0.1, with a standard error of 0.021.
    assert max(*scores(), KSSEClassifier(**settings).fit(*train).score(*test)) < 0.17
    monkeypatch.setattr(KSSEEmbedding, "place", placed_in_row_order)
    monkeypatch.setattr(
        KSSEEmbedding, "_cut", lambda self, rows: [(np.argsort(rows), self.solution_.thawed)]
    )
    assert min(scores()) > 0.25
