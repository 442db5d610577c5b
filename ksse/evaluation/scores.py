"""Accuracies with 95% intervals, all in percent."""

import math
from statistics import NormalDist
from typing import Any

import numpy as np

_Z = NormalDist().inv_cdf(0.975)


def wilson_interval(correct: int, count: int) -> list[float]:
    centre = (correct + _Z**2 / 2) / (count + _Z**2)
    radius = _Z * math.sqrt(correct * (count - correct) / count + _Z**2 / 4) / (count + _Z**2)
    return [max(0.0, 100 * (centre - radius)), min(100.0, 100 * (centre + radius))]


def paired_difference(correct: np.ndarray, reference: np.ndarray) -> tuple[float, list[float]]:
    """The difference in accuracy on the same samples, and its interval.

    Bonett and Price's interval adds one sample to each kind of disagreement, so it keeps its
    coverage on small sets and has a width even where the two methods agree everywhere.
    """
    wins, losses = int((correct & ~reference).sum()), int((~correct & reference).sum())
    count = len(correct)
    win, loss = (wins + 1) / (count + 2), (losses + 1) / (count + 2)
    radius = _Z * math.sqrt((win + loss - (win - loss) ** 2) / (count + 2))
    interval = [100 * max(-1.0, win - loss - radius), 100 * min(1.0, win - loss + radius)]
    return 100 * (wins - losses) / count, interval


def score(
    ranked: np.ndarray, labels: np.ndarray, class_count: int, probe_ranked: np.ndarray | None
) -> dict[str, Any]:
    """`ranked` is (samples, up to 5): each sample's likeliest classes, best first."""
    hits = ranked == labels[:, None]
    top1, count = hits[:, 0], len(labels)
    scores: dict[str, Any] = {"count": count}
    for name, correct in (("top1", int(top1.sum())), ("top5", int(hits.sum()))):
        scores[name] = 100 * correct / count
        scores[f"{name}_interval"] = wilson_interval(correct, count)
    if probe_ranked is not None:
        difference, interval = paired_difference(top1, probe_ranked[:, 0] == labels)
        scores |= {"probe_difference": difference, "probe_difference_interval": interval}
    sizes = np.bincount(labels, minlength=class_count).tolist()
    right = np.bincount(labels[top1], minlength=class_count).tolist()
    scores["per_class"] = [100 * r / n if n else None for r, n in zip(right, sizes, strict=True)]
    return scores
