import copy

import numpy as np
import pytest
import torch
from scipy import stats

from ksse.audit.claims import Evidence, findings
from ksse.audit.design import AuditGrid
from ksse.audit.verdicts import beats, paired_interval, within
from tests.audit.audits import read_audit, read_stages

LEAKY_STAGES = ("sorted", "sorted_short", "sorted_fft")


def test_with_one_source_of_noise_the_interval_is_students():
    values = np.random.default_rng(0).normal(1, 2, 7)
    expected = tuple(stats.ttest_1samp(values, 0).confidence_interval())
    table = np.tile(values, (5, 1))
    assert paired_interval(table) == pytest.approx(expected)
    assert paired_interval(table.T) == pytest.approx(expected)


@pytest.mark.parametrize(("by_seed", "by_query"), [(0, 0), (0.3, 0), (0, 2), (0.2, 2)])
def test_the_interval_covers_the_truth_whatever_the_noise(by_seed, by_query):
    rng, covered = np.random.default_rng(0), 0
    for _ in range(400):
        shared = rng.normal(0, by_seed, (5, 1)) + rng.normal(0, by_query, 100)
        low, high = paired_interval(shared + rng.standard_normal((5, 100)))
        covered += low < 0 < high
    assert covered > 0.92 * 400


def test_a_difference_is_judged_by_its_whole_interval():
    rival = np.tile(np.arange(1000) < 500, (5, 1))
    better, barely = np.tile(np.arange(1000) < 600, (5, 1)), np.tile(np.arange(1000) < 502, (5, 1))
    assert beats("", "", better, rival).value == pytest.approx(10)
    for hits, other, by, verdict in (
        (better, rival, 0, "supported"),
        (rival, better, 0, "contradicted"),
        (barely, rival, 0, "undecided"),
        (rival, rival, 0, "undecided"),
        (better, rival, 10, "undecided"),
        (better, rival, 15, "contradicted"),
        (rival, barely, -1, "supported"),
    ):
        assert beats("", "", hits, other, by=by).verdict == verdict


def test_a_bound_is_judged_on_every_seed():
    for values, verdict in (
        ([1, 2], "supported"),
        ([1, 3], "undecided"),
        ([3, 0], "contradicted"),
        ([1, None], "not measured"),
    ):
        assert within("", "", values, "{}", least=1, most=2).verdict == verdict


@pytest.fixture
def judge(audit_of_classes):
    """Findings from a real audit's measurements, after `change` has rewritten each seed's."""
    grid = AuditGrid(**read_audit(audit_of_classes)["grid"])
    seeds = [read_stages(audit_of_classes, seed) for seed in (0, 1)]

    def judged(change, channels=1792, parameters=17_000_000):
        changed = copy.deepcopy(seeds)
        for stages in changed:
            change(stages, grid)
        return {row.key: row for row in findings(Evidence(changed, grid, channels, parameters))}

    return judged


def accuracy(percent):
    return torch.arange(200) < 2 * percent


def world(holds):
    """Measurements in which every claim holds, or every claim fails."""

    def pick(for_the_paper, against):
        return for_the_paper if holds else against

    def change(stages, grid):
        high, low = accuracy(pick(70, 30)), accuracy(50)
        for cell in grid.cells:
            stages[cell.name] |= {"hits": low, "validation": 1.0, "probe": accuracy(pick(10, 90))}
        stages["default"] = {"hits": high, "balanced": accuracy(pick(90, 10))}
        stages["default"] |= dict.fromkeys(["probe", "knn", "inductive"], low)
        stages[grid.best.name] |= {"hits": high, "validation": 0.0, "probe": low, "knn": low}
        stages[grid.best.name] |= {
            "beta_spread": pick(0.004, 0.006),
            **dict.fromkeys(["beta_drift_median", "beta_drift_max"], pick(0.009, 0.011)),
            **dict.fromkeys(["dobrushin", "dobrushin_clipped"], pick(0.24, 0.26)),
            "loop_error": pick(0.009, 0.011),
            "tanner_girth": pick(6, 4),
        }
        stages["girth"] = dict.fromkeys(["tanner", "interaction"], pick(6, 5))
        stages[grid.best.name]["size"], stages["surgery"]["moves"] = 45_000, 1
        stages["exact"]["hits"] = stages["short"]["hits"] = low
        for name in ("fft", "fft_at_exact_beta", "surgery", "sorted", "sorted_short"):
            stages[name] |= {"hits": high, "residual": pick(9e-7, 2e-6)}
        stages["sorted_fft"]["hits"] = accuracy(pick(90, 10))

    return change


def test_every_verdict_follows_the_measurements(judge):
    true, false = judge(world(True), channels=100), judge(world(False), parameters=20_000_000)
    assert {(row.leak, row.verdict) for row in true.values()} == {
        (False, "supported"),
        (True, "inflates"),
    }
    # The best cell on test cannot lose on test to the best on validation.
    assert false.pop("leak_grid_on_test").verdict == "no clear effect"
    assert {row.verdict for row in false.values()} == {"contradicted", "lowers"}


def test_short_shifts_have_their_own_control_and_idle_surgery_gets_no_verdict(judge):
    def change(stages, grid):
        stages["sorted_short"]["hits"], stages["short"]["hits"] = accuracy(90), accuracy(40)
        stages["surgery"]["moves"] = 0

    found = judge(change)
    assert found["leak_sorted_short"].value == 50 and found["surgery"].verdict == "not measured"


def test_parameters_are_counted_at_the_papers_shape_or_not_at_all(judge):
    found = judge(lambda *_: None)
    assert found["parameters"].value == pytest.approx(17 + 1.793)
    assert found["stored_values"].value == pytest.approx(17 + 1.793 + 40 * 1.792)
    assert judge(lambda *_: None, parameters=None)["parameters"].verdict == "not measured"


def test_a_row_is_marked_as_a_leak_exactly_if_leaky_measurements_reach_it(judge):
    def flip_leaks(stages, grid):
        stages["default"]["balanced"] = ~stages["default"]["balanced"]
        for name in LEAKY_STAGES:
            stages[name]["hits"] = ~stages[name]["hits"]

    before, after = judge(lambda *_: None), judge(flip_leaks)
    reached = {key for key in before if before[key] != after[key]}
    assert {key for key, row in before.items() if row.leak} == reached | {"leak_grid_on_test"}
