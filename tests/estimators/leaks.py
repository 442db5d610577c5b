"""What no classifier may do. Subclass `LeakContract` as `TestX`, and write the static `make`."""

import numpy as np
import pytest

from tests.estimators.samples import blobs, noise


def with_duplicates(features, labels):
    """Repeat some rows under their own label, and some under another."""
    again, disputed = np.arange(0, len(labels), 7), np.arange(3, len(labels), 11)
    other = (labels[disputed] + 1) % (labels.max() + 1)
    return (
        np.concatenate([features, features[again], features[disputed]]),
        np.concatenate([labels, labels[again], other]),
    )


class LeakContract:
    # How far probabilities may move when rows are reordered: 0 demands the same bits.
    tolerance = 0.0

    @staticmethod
    def make():
        raise NotImplementedError

    @pytest.fixture(scope="class")
    @classmethod
    def problem(cls):
        X, y = with_duplicates(*blobs(30, spread=0.8))
        queries, truth = with_duplicates(*blobs(60, seed=1, spread=0.8))
        model = cls.make().fit(X, y)
        return X, y, queries, truth, model, model.predict_proba(queries)

    def assert_same(self, found, expected):
        np.testing.assert_allclose(found, expected, rtol=0, atol=self.tolerance)

    def test_it_learns(self, problem):
        """Without this, a classifier that ignored its input would pass the rest."""
        *_, truth, _, probabilities = problem
        assert (probabilities.argmax(1) == truth).mean() > 0.7

    def test_order_of_training_rows_changes_nothing(self, problem):
        X, y, queries, _, _, expected = problem
        order = np.random.default_rng(0).permutation(len(y))
        self.assert_same(self.make().fit(X[order], y[order]).predict_proba(queries), expected)

    def test_order_of_queries_changes_nothing(self, problem):
        _, _, queries, _, model, expected = problem
        order = np.random.default_rng(1).permutation(len(queries))
        self.assert_same(model.predict_proba(queries[order]), expected[order])

    def test_order_of_validation_rows_changes_nothing(self, problem):
        X, y, queries, *_ = problem
        X_val, y_val = blobs(10, seed=2)
        forward = self.make().fit(X, y, X_val=X_val, y_val=y_val)
        backward = self.make().fit(X, y, X_val=X_val[::-1], y_val=y_val[::-1])
        self.assert_same(backward.predict_proba(queries), forward.predict_proba(queries))

    def test_identical_queries_get_one_answer(self, problem):
        _, _, queries, _, _, probabilities = problem
        _, first, place = np.unique(queries, axis=0, return_index=True, return_inverse=True)
        assert len(first) < len(queries)
        self.assert_same(probabilities, probabilities[first][place])

    def test_noise_in_class_order_scores_chance(self):
        # Chance is 0.1, with a standard error of 0.013.
        assert self.make().fit(*noise(40)).score(*noise(50, seed=1)) < 0.15

    @pytest.mark.parametrize("factor", [1000, 0.001])
    def test_units_do_not_matter(self, factor):
        # Other bytes give another placement, so only the accuracies are comparable.
        (X, y), (queries, truth) = blobs(60, channels=100), blobs(150, channels=100, seed=1)
        expected = self.make().fit(X, y).score(queries, truth)
        found = self.make().fit(X * factor, y).score(queries * factor, truth)
        assert expected > 0.9 and abs(found - expected) < 0.01


class InductiveContract(LeakContract):
    def test_a_prediction_ignores_the_other_queries(self, problem):
        _, _, queries, _, model, expected = problem
        alone = np.concatenate([model.predict_proba(query[None]) for query in queries[:5]])
        beside_outliers = model.predict_proba(np.concatenate([queries[:5], queries[5:] * 100]))
        np.testing.assert_allclose(alone, expected[:5], rtol=0, atol=max(self.tolerance, 1e-12))
        self.assert_same(beside_outliers[:5], expected[:5])
