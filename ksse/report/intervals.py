"""95% intervals for a mean over seeds, which count both the seeds and the scored samples.

Seeds are scored on the same samples, so averaging over seeds removes only the part of the sampling
error that they do not share. The seeds' own variance is what their spread shows beyond that part.
The two are added as in Graybill and Wang's modified large-sample interval, each with its own
quantile: the normal one for the samples, and Student's for the seeds.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from scipy.special import stdtrit

Z = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class Estimate:
    """A score in percent, and its 95% interval."""

    mean: float
    low: float
    high: float


def over_seeds(runs: Sequence[Estimate], correlation: float, least: float = 0) -> Estimate:
    """From each run's interval over its samples, and the correlation of those sampling errors."""
    if len(runs) == 1:
        return runs[0]
    count = len(runs)
    scores, lows, highs = np.array([(run.mean, run.low, run.high) for run in runs]).T
    sampling_variance = np.mean(((highs - lows) / (2 * Z)) ** 2)
    seed_variance = max(0.0, scores.var(ddof=1) - (1 - correlation) * sampling_variance)
    from_seeds = stdtrit(count - 1, 0.975) ** 2 * seed_variance / count
    kept = correlation + (1 - correlation) / count
    # Each side has its own radius, because a run's interval is not symmetric near 0 and 100.
    down, up = (
        math.sqrt(kept * np.mean(radii**2) + from_seeds)
        for radii in (scores - lows, highs - scores)
    )
    mean = float(scores.mean())
    return Estimate(mean, max(least, mean - down), min(100.0, mean + up))


def influence(values: np.ndarray, classes: np.ndarray | None = None) -> np.ndarray:
    """Each sample's share in the error of the mean of `values`, or of the mean over `classes`."""
    if classes is None:
        return (values - values.mean()) / len(values)
    sizes = np.bincount(classes)
    means = np.bincount(classes, values) / sizes.clip(min=1)
    return (values - means[classes]) / (sizes[classes] * np.count_nonzero(sizes))


def correlation(influences: Sequence[np.ndarray], samples: Sequence[np.ndarray]) -> float:
    """Between two runs' sampling errors, on average. `samples` numbers each run's samples."""
    own = sum(float(shares @ shares) for shares in influences)
    if own == 0 or len(influences) < 2:
        return 1.0
    summed = np.bincount(np.concatenate(samples), np.concatenate(influences))
    shared = (float(summed @ summed) - own) / (len(influences) - 1)
    return min(1.0, max(0.0, shared / own))
