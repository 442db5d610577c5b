"""Accuracies with 95% intervals, all in percent."""

import math
from statistics import NormalDist
from typing import Any

import numpy as np

_Z = NormalDist().inv_cdf(0.975)
_UNEVEN = 1.5  # the largest class's size over the smallest's


def wilson_interval(correct: float, count: float) -> list[float]:
    centre = (correct + _Z**2 / 2) / (count + _Z**2)
    radius = _Z * math.sqrt(correct * max(0, count - correct) / count + _Z**2 / 4) / (count + _Z**2)
    return [max(0.0, 100 * (centre - radius)), min(100.0, 100 * (centre + radius))]


def paired_difference(
    correct: np.ndarray, reference: np.ndarray, weights: np.ndarray | None = None
) -> tuple[float, list[float]]:
    """The difference in accuracy on the same samples, and its interval. `weights` average 1.

    Bonett and Price's interval adds one sample to each kind of disagreement, so it keeps its
    coverage on small sets and has a width even where the two methods agree everywhere.
    """
    count = len(correct)
    weights = np.ones(count) if weights is None else weights
    gains, added = (correct.astype(int) - reference) * weights, float((weights**2).mean())
    total = count + 2 * added
    centre, square = float(gains.sum()) / total, (float(gains @ gains) + 2 * added**2) / total
    radius = _Z * math.sqrt((square - centre**2) / total)
    interval = [100 * max(-1.0, centre - radius), 100 * min(1.0, centre + radius)]
    return 100 * float(gains.sum()) / count, interval


def is_uneven(labels: np.ndarray) -> bool:
    sizes = np.unique(labels, return_counts=True)[1]
    return bool(sizes.max() > _UNEVEN * sizes.min())


def macro_f1(predicted: np.ndarray, labels: np.ndarray, class_count: int) -> tuple[float, float]:
    """The mean F1 of the classes that occur or are predicted, and its variance (delta method)."""
    right = predicted == labels
    mentions = np.bincount(np.r_[labels, predicted], minlength=class_count)
    share = 1 / mentions.clip(min=1)
    f1 = 2 * np.bincount(labels[right], minlength=class_count) * share
    influence = 2 * right * share[labels] - (f1 * share)[labels] - (f1 * share)[predicted]
    present = np.count_nonzero(mentions)
    return float(f1.sum() / present), float(influence @ influence / present**2)


def score(
    ranked: np.ndarray, labels: np.ndarray, class_count: int, probe_ranked: np.ndarray | None
) -> dict[str, Any]:
    """`ranked` is (samples, up to 5): each sample's most probable classes, best first."""
    hits = ranked == labels[:, None]
    top1, count = hits[:, 0], len(labels)
    scores: dict[str, Any] = {"count": count}
    for name, correct in (("top1", int(top1.sum())), ("top5", int(hits.sum()))):
        scores[name] = 100 * correct / count
        scores[f"{name}_interval"] = wilson_interval(correct, count)

    sizes = np.bincount(labels, minlength=class_count)
    weights = count / np.count_nonzero(sizes) / sizes[labels]  # every class counts the same
    effective = count / float((weights**2).mean())  # Kish's effective sample size
    f1, variance = macro_f1(ranked[:, 0], labels, class_count)
    for name, value, size in (
        ("balanced_accuracy", min(1.0, float((top1 * weights).mean())), effective),
        (
            "macro_f1",
            f1,
            min(effective, f1 * (1 - f1) / variance) if variance > 1e-20 else effective,
        ),
    ):
        scores[name], scores[f"{name}_interval"] = 100 * value, wilson_interval(value * size, size)

    if probe_ranked is not None:
        probe = probe_ranked[:, 0] == labels
        for name, each in ("probe_difference", None), ("balanced_probe_difference", weights):
            scores[name], scores[f"{name}_interval"] = paired_difference(top1, probe, each)
    right = np.bincount(labels[top1], minlength=class_count).tolist()
    pairs = zip(right, sizes.tolist(), strict=True)
    return scores | {"per_class": [100 * hit / size if size else None for hit, size in pairs]}
