import dataclasses

import numpy as np
import pytest
from scipy import stats

from ksse import InputError
from ksse.report.findings import findings, notes
from ksse.report.grid import Grid
from ksse.report.selection import recorded_selection, select_winner
from ksse.runs.sweep import open_runs

# Weight 28 has the best single job and the best test scores; 48 has the best validation mean.
VALIDATION = {28: [80.0, 60.0, 64.0], 48: [71.0, 72.0, 76.0]}
TEST = {28: [75.0, 74.0, 76.0], 48: [72.0, 73.0, 72.5]}


def jobs(test=False):
    return [
        (
            {"weight": weight, "seed": seed},
            {"val": VALIDATION[weight][seed]} | ({"test": TEST[weight][seed]} if test else {}),
        )
        for weight in VALIDATION
        for seed in range(3)
    ]


def test_ranks_by_the_validation_mean_with_students_interval(make_sweep):
    grid = Grid(make_sweep(jobs(test=True)))
    assert [cell.choices for cell in grid.ranked] == [{"weight": "48"}, {"weight": "28"}]
    interval = stats.ttest_1samp(VALIDATION[48], 0).confidence_interval()
    found = grid.ranked[0].estimate("ksse", "val")
    np.testing.assert_allclose(dataclasses.astuple(found), [73, *interval])
    difference = grid.ranked[0].estimate("ksse", "val", "probe_difference")
    np.testing.assert_allclose(dataclasses.astuple(difference), np.array([73, *interval]) - 70)


def test_one_seed_keeps_its_own_interval(make_sweep):
    grid = Grid(make_sweep([({"weight": 28}, {"val": 60.0})]))
    assert dataclasses.astuple(grid.ranked[0].estimate("ksse", "val")) == (60, 55, 65)


def test_gain_from_choosing_on_test_needs_every_cell(make_sweep):
    text = " ".join(findings(Grid(make_sweep(jobs(test=True)))))
    assert "would have picked weight=28 and gained 2.50 points" in text
    assert Grid(make_sweep(jobs()[:3] + jobs(test=True)[3:], name="other")).test_gain() is None


def test_a_lucky_seed_cannot_win_for_a_configuration_whose_others_failed(make_sweep):
    planned = [(c, "failed" if c["weight"] == 28 and c["seed"] else o) for c, o in jobs()]
    grid = Grid(make_sweep(planned))
    assert [(rank, cell.label) for rank, cell in grid.rows] == [
        (1, "weight=48"),
        (None, "weight=28"),
    ]
    assert select_winner(grid).label == "weight=48"


def test_no_winner_is_chosen_while_jobs_are_waiting(make_sweep):
    sweep = make_sweep([*jobs(), ({"weight": 34, "seed": 0}, None)])
    with pytest.raises(InputError, match="1 of 7 jobs have yet to finish"):
        select_winner(Grid(sweep))
    assert recorded_selection(sweep) is None


def test_a_second_winner_is_refused(make_sweep):
    sweep = make_sweep(jobs())
    select_winner(Grid(sweep))
    record = recorded_selection(sweep)
    assert record["choices"] == {"weight": "48"} and record["jobs"] == ["3", "4", "5"]
    assert select_winner(Grid(sweep)).choices == record["choices"]
    with pytest.raises(InputError, match="already used for weight=48"):
        select_winner(Grid(sweep, "linear_probe"))
    assert recorded_selection(sweep) == record


def test_an_unknown_method_is_named(make_sweep):
    with pytest.raises(InputError, match="no job ran 'svm'; the methods are linear_probe, ksse"):
        Grid(make_sweep(jobs()), "svm")


def test_one_job_of_a_sweep_cannot_be_chosen_for_test(make_sweep):
    alone = open_runs(make_sweep(jobs()).jobs[0].path)
    with pytest.raises(InputError, match="one job of a sweep"):
        select_winner(Grid(alone))


def test_a_lead_within_the_noise_is_found_by_a_paired_test(make_sweep):
    top1 = {"best": [60, 70, 80], "steadily behind": [59, 68.9, 79.1], "erratic": [64, 60, 79]}
    planned = [({"c": c, "seed": n}, {"val": top1[c][n]}) for c in top1 for n in range(3)]
    grid = Grid(make_sweep(planned[:3] + planned[:2:-1]))
    level = [c for c in list(top1)[1:] if stats.ttest_rel(top1["best"], top1[c]).pvalue > 0.05]
    assert [cell.choices["c"] for cell in grid.level_with_winner()] == level == ["erratic"]
    assert "over 1 of the other 2 is within" in " ".join(findings(grid))


def test_channels_that_were_not_solved_are_pointed_out(make_sweep):
    [note] = notes(Grid(make_sweep(jobs())))
    assert note == "Of the 48 channels that the jobs fitted: 6 no_crossing."
