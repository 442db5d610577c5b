import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn import metrics
from sklearn.metrics import recall_score, top_k_accuracy_score

from ksse.evaluation.predictions import top_classes, voted_classes
from ksse.evaluation.scores import paired_difference, score, wilson_interval


@pytest.mark.parametrize(("correct", "count"), [(0, 7), (7, 7), (1, 1), (41, 60), (2170, 3000)])
def test_wilson_interval_matches_scipy(correct, count):
    expected = binomtest(correct, count).proportion_ci(method="wilson")
    assert wilson_interval(correct, count) == pytest.approx(100 * np.array(expected), abs=1e-9)


@pytest.mark.parametrize(("count", "win", "loss"), [(60, 0.08, 0.02), (1000, 0.03, 0.05)])
def test_paired_interval_covers_the_true_difference(count, win, loss):
    draws = np.random.default_rng(0).random((2000, count))
    covered = []
    for draw in draws:
        both = draw > 0.4
        _, (low, high) = paired_difference(both | (draw < win), both | (draw > 0.4 - loss))
        covered.append(low <= 100 * (win - loss) <= high)
    assert 0.935 <= np.mean(covered) <= 0.985


def test_scores_match_scikit_learn_when_a_class_is_missing():
    generator = np.random.default_rng(1)
    labels = generator.integers(0, 8, 300)
    ours, probe = generator.random((2, 300, 9)) + 0.4 * np.eye(9)[labels]
    ranked, probe_ranked = (
        top_classes(p, np.arange(9), np.arange(9))["classes"].numpy() for p in (ours, probe)
    )
    scores = score(ranked, labels, 9, probe_ranked)

    def accuracy(values, k):
        return 100 * top_k_accuracy_score(labels, values, k=k, labels=range(9))

    assert scores["top1"] == pytest.approx(accuracy(ours, 1))
    assert scores["top5"] == pytest.approx(accuracy(ours, 5))
    assert scores["probe_difference"] == pytest.approx(accuracy(ours, 1) - accuracy(probe, 1))
    recalls = recall_score(labels, ours.argmax(1), labels=range(8), average=None)
    assert scores["per_class"][:8] == pytest.approx(100 * recalls)
    assert scores["per_class"][8] is None


def test_columns_map_to_the_classes_seen_in_training():
    kept = top_classes(np.array([[0.2, 0.4, 0.4]]), np.array([1, 5, 6]), np.arange(7))
    assert kept["classes"].tolist() == [[5, 6, 1]]


def test_ties_follow_the_precedence_and_a_class_without_a_vote_is_not_ranked():
    kept = top_classes([[0.5, 0, 0.5, 0], [0, 0, 0, 1]], np.arange(4), np.array([3, 2, 1, 0]))
    assert voted_classes(kept).tolist() == [[2, 0, -1, -1], [3, -1, -1, -1]]


def uneven_sample(rng, count, accuracy):
    labels = rng.choice(4, count, p=[0.6, 0.25, 0.1, 0.05])
    right = rng.random(count) < np.array(accuracy)[labels]
    return np.where(right, labels, (labels + rng.integers(1, 4, count)) % 4)[:, None], labels


def test_balanced_scores_match_scikit_learn():
    ranked, labels = uneven_sample(np.random.default_rng(0), 300, [0.9, 0.8, 0.6, 0.4])
    ranked[:5] = 5  # a class that is predicted, but absent
    scores = score(ranked, labels, 7, None)
    recall = metrics.recall_score(labels, ranked, labels=range(4), average="macro")
    assert scores["balanced_accuracy"] == pytest.approx(100 * recall)
    f1 = metrics.f1_score(labels, ranked, average="macro")
    assert scores["macro_f1"] == pytest.approx(100 * f1)


def test_balanced_intervals_cover_the_truth():
    rng, covered = np.random.default_rng(0), []

    def scores(count):
        ranked, labels = uneven_sample(rng, count, [0.9, 0.8, 0.6, 0.4])
        probe = np.where(rng.random((count, 1)) < 0.2, labels[:, None], ranked)
        return score(ranked, labels, 4, probe)

    truth, names = scores(400_000), ("balanced_accuracy", "macro_f1", "balanced_probe_difference")
    for found in (scores(400) for _ in range(500)):
        intervals = [found[f"{name}_interval"] for name in names]
        covered.append(
            [a <= truth[name] <= b for name, (a, b) in zip(names, intervals, strict=True)]
        )
    assert (np.mean(covered, 0) > 0.91).all() and (np.mean(covered, 0) < 1).all()
