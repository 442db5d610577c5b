from functools import partial

import numpy as np
import torch

from ksse import KSSEClassifier, QCGraph, SelfConsistentClassifier, solve_channels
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


class PlacedInRowOrder(KSSEClassifier):
    """The planted leak: nodes follow the rows' order, which is the classes' order."""

    def _place(self, train, shape):
        by_row = np.argsort(train.rows)
        rows = by_row[np.arange(shape.size) * len(train) // shape.size]
        return Placement(rows, np.arange(0, shape.size, shape.size // shape.thawed))

    def _blocks(self, distinct):
        return [(np.argsort(distinct), self.solution_.thawed)]


def test_noise_scores_chance_on_a_graph_that_would_carry_a_leak():
    short_shifts = QCGraph(1000, 1, torch.tensor([(0, 0, shift) for shift in range(1, 13)]))
    settings = {"graph": short_shifts, "solver": partial(solve_channels, strict=False)}
    train, test = noise(80, channels=256), noise(20, channels=256, seed=1)
    assert PlacedInRowOrder(**settings).fit(*train).score(*test) > 0.35
    # Chance is 0.1, with a standard error of 0.021.
    assert KSSEClassifier(**settings).fit(*train).score(*test) < 0.17
