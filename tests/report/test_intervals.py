"""Coverage by simulation, where the truth is a normal probability. `pytest -s` prints it."""

import dataclasses

import numpy as np
import pytest
import torch
from scipy import stats

from ksse.evaluation.predictions import PREDICTIONS
from ksse.evaluation.scores import paired_difference, wilson_interval
from ksse.report.intervals import Estimate, correlation, influence, over_seeds
from ksse.runs.directory import SPLIT
from tests.report.conftest import study_of

TRIALS = 2000
SKILL, PROBE_SKILL, DISAGREEMENT = 1.0, 0.9, 0.3


def trial(generator, seeds, count, pool, seed_spread, noise):
    """A sample is right when skill, plus the seed's luck and noise, exceeds its difficulty."""
    difficulty = generator.normal(size=pool)
    probe = difficulty + DISAGREEMENT * generator.normal(size=pool) < PROBE_SKILL
    samples, scores, gaps, hits, differences = [], [], [], [], []
    for luck in seed_spread * generator.normal(size=seeds):
        rows = np.arange(pool) if count == pool else generator.permutation(pool)[:count]
        right = difficulty[rows] + noise * generator.normal(size=count) < SKILL + luck
        gap, interval = paired_difference(right, probe[rows])
        scores.append(Estimate(100 * right.mean(), *wilson_interval(right.sum(), count)))
        gaps.append(Estimate(gap, *interval))
        hits.append(influence(right * 1.0))
        differences.append(influence(right * 1.0 - probe[rows]))
        samples.append(rows)
    return (
        over_seeds(scores, correlation(hits, samples)),
        over_seeds(gaps, correlation(differences, samples), least=-100),
    )


@pytest.mark.parametrize(
    ("seeds", "count", "pool", "seed_spread", "noise"),
    [
        pytest.param(6, 1000, 1000, 0, 0, id="a method that ignores the seed"),
        pytest.param(6, 1000, 1000, 0.01, 0.2, id="the samples matter most"),
        pytest.param(5, 1000, 1000, 0.2, 0.5, id="the seeds matter most"),
        pytest.param(3, 200, 200, 0.08, 0.3, id="both matter"),
        pytest.param(3, 200, 1000, 0.03, 0.2, id="each seed cuts its own validation split"),
        pytest.param(2, 1000, 1000, 0.03, 0.2, id="two seeds"),
    ],
)
def test_intervals_cover_about_95_percent(seeds, count, pool, seed_spread, noise):
    generator = np.random.default_rng(0)
    accuracy = 100 * stats.norm.cdf(SKILL / np.sqrt(1 + seed_spread**2 + noise**2))
    probe = 100 * stats.norm.cdf(PROBE_SKILL / np.hypot(1, DISAGREEMENT))
    covered = np.zeros(2)
    for _ in range(TRIALS):
        found = trial(generator, seeds, count, pool, seed_spread, noise)
        truths = accuracy, accuracy - probe
        covered += [e.low <= truth <= e.high for e, truth in zip(found, truths, strict=True)]
    print("accuracy {:.1%}, difference {:.1%}".format(*covered / TRIALS))
    assert all(0.93 <= share <= 0.975 for share in covered / TRIALS)


def test_the_influences_give_the_variance_of_a_balanced_accuracy():
    labels, rates = np.repeat([0, 2], [400, 50]), np.repeat([0.9, 0.6], [400, 50])
    right = np.concatenate([np.arange(400) < 360, np.arange(50) < 30])
    assert right.mean() == pytest.approx(rates.mean())
    variance = (0.9 * 0.1 / 400 + 0.6 * 0.4 / 50) / 4
    assert np.sum(influence(right * 1.0, labels) ** 2) == pytest.approx(variance)


@pytest.mark.parametrize(
    ("second_rows", "radius"), [(range(200), 5), (range(200, 400), 5 / 2**0.5)]
)
def test_a_report_matches_samples_across_seeds(make_sweep, second_rows, radius):
    sweep = make_sweep([({"seed": seed}, {"val": 70.0}) for seed in (0, 1)])
    predicted = {"classes": (torch.arange(200) >= 140).long()[:, None]}
    stored = {"labels": torch.zeros(200).long(), "methods": {"ksse": predicted}}
    for job, rows in zip(sweep.jobs, (range(200), second_rows), strict=True):
        PREDICTIONS.save(job.path / "predictions.pt", {"val": stored})
        SPLIT.save(job.path / "split.json", {"validation_indices": list(rows)})
    found = study_of(sweep).grids[0].best.estimate("ksse", "val")
    np.testing.assert_allclose(dataclasses.astuple(found), [70, 70 - radius, 70 + radius])
