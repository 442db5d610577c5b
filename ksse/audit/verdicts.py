"""From measurements over seeds to a finding. This is the only place that gives a verdict."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import stats

SUPPORTED, CONTRADICTED, UNDECIDED = "supported", "contradicted", "undecided"
NOT_MEASURED = "not measured"
# A leak is no claim of the paper's, so its verdict must not read as one.
LEAK_VERDICTS = {SUPPORTED: "inflates", CONTRADICTED: "lowers", UNDECIDED: "no clear effect"}


@dataclass(frozen=True)
class Finding:
    key: str
    claim: str
    measured: str
    verdict: str
    value: float | None = None
    interval: tuple[float, float] | None = None  # 95% for a difference; else the seeds' range
    leak: bool = False  # test labels were used, so no accuracy in this row is a result
    group: str = ""

    def noting(self, remark: str) -> "Finding":
        return replace(self, measured=f"{self.measured}; {remark}")


def paired_interval(differences: np.ndarray) -> tuple[float, float]:
    """A 95% interval for the mean of a (seeds, queries) table.

    Seeds share their queries, so the spread over seeds alone would miss the luck of the test set.
    The two variances are added, with Welch and Satterthwaite's degrees of freedom.
    """
    counts, mean = np.array(differences.shape), float(differences.mean())
    freedom = np.maximum(counts - 1, 1)
    parts = np.array([differences.mean(axis=1).var(), differences.mean(axis=0).var()]) / freedom
    if not parts.any():
        return mean, mean
    radius = stats.t.ppf(0.975, parts.sum() ** 2 / (parts**2 / freedom).sum()) * parts.sum() ** 0.5
    return mean - float(radius), mean + float(radius)


def beats(
    key: str,
    claim: str,
    hits: np.ndarray,
    reference: np.ndarray,
    *,
    by: float = 0.0,
    leak: bool = False,
) -> Finding:
    """The claim that `hits` is more accurate than `reference`, by more than `by` points."""
    differences = 100 * (hits.astype(np.float64) - reference)
    value, (low, high) = float(differences.mean()), paired_interval(differences)
    verdict = SUPPORTED if low > by else CONTRADICTED if high < by else UNDECIDED
    measured = (
        f"{100 * hits.mean():.1f} vs {100 * reference.mean():.1f}: "
        f"{value:+.2f} ({low:+.2f} to {high:+.2f})"
    )
    verdict = LEAK_VERDICTS[verdict] if leak else verdict
    return Finding(key, claim, measured, verdict, value, (low, high), leak)


def within(
    key: str,
    claim: str,
    values: Sequence[Any],
    style: str,
    *,
    least: float = -np.inf,
    most: float = np.inf,
) -> Finding:
    """The claim that every seed's value lies from `least` to `most`. `style` formats one."""
    if None in values:
        return Finding(key, claim, "a seed gave no value", NOT_MEASURED)
    met = [least <= value <= most for value in values]
    verdict = SUPPORTED if all(met) else UNDECIDED if any(met) else CONTRADICTED
    mean, low, high = float(np.mean(values)), float(min(values)), float(max(values))
    measured, ends = style.format(mean), (style.format(low), style.format(high))
    if ends[0] != ends[1]:
        measured += " ({} to {})".format(*ends)
    return Finding(key, claim, measured, verdict, mean, (low, high))
