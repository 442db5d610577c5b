import dataclasses

import numpy as np
import pytest
from scipy import stats

from ksse import InputError, load_results
from ksse.report.findings import condition_notes, findings, notes
from ksse.report.names import Names
from ksse.report.selection import look_count, looks, select_winners
from ksse.runs.directory import RESULTS
from ksse.runs.sweep import open_runs
from tests.report.conftest import study_of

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


def said(study):
    return " ".join(line for grid in study.grids for line in findings(grid, Names()))


def weights(cells):
    return [cell.settings["weight"] for cell in cells]


def edit_results(job, edit):
    results = job.results
    edit(results)
    RESULTS.save(job.path / "results.json", results)


def test_ranks_by_the_validation_mean_with_both_sources_of_error(make_study):
    [grid] = make_study(jobs(test=True)).grids
    assert weights(grid.ranked) == ["48", "28"]
    over_seeds = stats.ttest_1samp(VALIDATION[48], 0).confidence_interval().high - 73
    for metric, mean, over_samples in (("top1", 73, 5), ("probe_difference", 3, 1)):
        radius = np.hypot(over_seeds, over_samples)
        found = dataclasses.astuple(grid.ranked[0].estimate("ksse", "val", metric))
        np.testing.assert_allclose(found, [mean, mean - radius, mean + radius])
    assert dataclasses.astuple(grid.ranked[0].estimate("linear_probe", "val")) == (70, 65, 75)


@pytest.mark.parametrize("key", ["data", "data.path", "backbone.name", "labels_per_class"])
def test_each_condition_has_its_own_winner(make_study, key):
    top1 = {("easy", 28): 90, ("easy", 48): 91, ("hard", 28): 41, ("hard", 48): 40}
    study = make_study([({key: c, "weight": w}, {"val": top1[c, w]}) for c, w in top1])
    assert [grid.condition for grid in study.grids] == [{key: "easy"}, {key: "hard"}]
    assert weights(select_winners(study)) == ["48", "28"]
    assert [look_count(grid) for grid in study.grids] == [1, 1]


def test_an_axis_that_changes_the_data_under_another_name_is_a_condition(make_sweep):
    sweep = make_sweep([({"notes.set": name}, {"val": 50.0}) for name in "ab"])
    sweep.jobs[1].update(config={"labels_per_class": 3})
    assert study_of(sweep).conditions == ["notes.set"]


def test_uneven_classes_are_ranked_by_balanced_accuracy(make_sweep):
    sweep = make_sweep([({"weight": 28}, {"val": 90.0}), ({"weight": 48}, {"val": 85.0})])
    for job, score in zip(sweep.jobs, (50.0, 70.0), strict=True):
        balanced = {"balanced_accuracy": score, "balanced_accuracy_interval": [40, 80]}
        edit_results(job, lambda results: results["data"].update(uneven=True))
        edit_results(job, lambda results, b=balanced: results["methods"]["ksse"]["val"].update(b))
    assert "weight=48. Balanced accuracy of ksse on validation: 70.00" in said(study_of(sweep))


def test_a_baseline_whose_settings_are_swept_gets_its_best(make_sweep):
    sweep = make_sweep([({"methods.linear_probe.penalty": p}, {"val": 80.0}) for p in (1, 2)])
    edit_results(sweep.jobs[1], lambda r: r["methods"]["linear_probe"]["val"].update(top1=74.0))
    assert study_of(sweep).grids[0].best.settings == {"methods.linear_probe.penalty": "2"}


def test_gain_from_choosing_on_test_needs_every_cell(make_study):
    assert "would have picked weight=28 and gained 2.50 points" in said(make_study(jobs(test=True)))
    assert make_study(jobs()[:3] + jobs(test=True)[3:], name="other").grids[0].test_gain() is None


def test_a_lucky_seed_cannot_win_for_a_configuration_whose_others_failed(make_study):
    study = make_study([(c, "failed" if c["weight"] == 28 and c["seed"] else o) for c, o in jobs()])
    ranks, cells = zip(*study.grids[0].rows, strict=True)
    assert (ranks, weights(cells)) == ((1, None), ["48", "28"])
    assert weights(select_winners(study)) == ["48"]


def test_a_seed_that_was_added_for_one_configuration_does_not_rank(make_study):
    study = make_study([*jobs(), ({"weight": 28, "seed": 3}, {"val": 99.0})])
    assert weights(study.grids[0].ranked) == ["48", "28"]
    assert "Ranks use the 3 seed(s)" in said(study)


def test_no_winner_is_chosen_while_jobs_are_waiting(make_study):
    study = make_study([*jobs(), ({"weight": 34, "seed": 0}, None)])
    with pytest.raises(InputError, match="1 of 7 jobs have yet to finish"):
        select_winners(study)
    assert looks(study.grids[0]) == []


def test_a_second_winner_among_the_same_jobs_is_refused(make_sweep):
    sweep = make_sweep(jobs())
    select_winners(study_of(sweep))
    before = (sweep.path / "selection.json").read_text()
    [look] = looks(study_of(sweep).grids[0])
    assert look.record["choices"] == {"weight": "48"} and look.record["jobs"] == ["3", "4", "5"]
    assert weights(select_winners(study_of(sweep))) == ["48"]
    with pytest.raises(InputError, match="already used for weight=48"):
        select_winners(study_of(sweep, method="linear_probe"))
    assert (sweep.path / "selection.json").read_text() == before


def test_a_choice_across_two_sweeps_counts_the_look_in_either(make_sweep):
    first, second = make_sweep(jobs()[:3]), make_sweep(jobs()[2:], name="second")
    select_winners(study_of(first))
    both = study_of(first, second)
    assert weights(select_winners(both)) == ["48"]
    assert "second look" in said(both) and "second look" in said(study_of(second))
    assert "1 job(s) repeat" in notes(both)[0]
    assert len(both.grids[0].ranked[1].jobs) == 3


def test_sweeps_on_different_data_under_one_name_are_not_averaged(make_sweep):
    first, second = make_sweep(jobs()[:1]), make_sweep(jobs()[1:2], name="second")
    edit_results(second.jobs[0], lambda results: results["data"].update(source_fingerprint="new"))
    assert len(study_of(first, second).grids) == 2


def test_an_unknown_method_is_named(make_sweep):
    with pytest.raises(InputError, match="no job ran 'svm'; the methods are linear_probe, ksse"):
        study_of(make_sweep(jobs()), method="svm")


def test_one_job_of_a_sweep_cannot_be_chosen_for_test(make_sweep):
    alone = open_runs(make_sweep(jobs()).jobs[0].path)
    with pytest.raises(InputError, match="one job of a sweep"):
        select_winners(study_of(alone))


def test_a_lead_within_the_noise_is_found_by_a_paired_test(make_study):
    top1 = {"best": [60, 70, 80], "steadily behind": [59, 68.9, 79.1], "erratic": [64, 60, 79]}
    planned = [({"c": c, "seed": n}, {"val": top1[c][n]}) for c in top1 for n in range(3)]
    study = make_study(planned[:3] + planned[:2:-1])
    level = [c for c in list(top1)[1:] if stats.ttest_rel(top1["best"], top1[c]).pvalue > 0.05]
    assert (
        [cell.choices["c"] for cell in study.grids[0].level_with_winner()] == level == ["erratic"]
    )
    assert "over 1 of the other 2 is within" in said(study)


def test_unsolved_channels_and_mixed_versions_are_pointed_out(make_sweep):
    sweep = make_sweep(jobs())
    sweep.jobs[0].update(attempts=[{"versions": {"ksse": "0.2.0"}}])
    assert notes(study_of(sweep)) == ["Of the 48 channels that the jobs fitted: 6 no_crossing."]
    sweep.jobs[1].update(attempts=[{"versions": {"ksse": "0.1.0"}}])
    assert "different versions of ksse (0.1.0, 0.2.0)" in notes(study_of(sweep))[0]


def test_a_remark_on_one_conditions_data_stays_with_it(make_sweep):
    sweep = make_sweep([({"labels_per_class": count}, {"val": 50.0}) for count in (1, 2)])
    for job, own in zip(sweep.jobs, "ab", strict=True):
        edit_results(job, lambda results, own=own: results["data"].update(notes=[own, "both"]))
    study = study_of(sweep)
    assert notes(study)[:-1] == ["both"]
    assert [condition_notes(study, grid) for grid in study.grids] == [["a"], ["b"]]


def test_the_table_of_jobs_leaves_out_unfinished_ones(make_sweep):
    table = load_results(
        [make_sweep([*jobs(test=True), ({"weight": 34, "seed": 0}, "failed")]).path]
    )
    own = table[table.method == "ksse"]
    assert own[own.split == "test"].groupby("weight").top1.agg(list).to_dict() == TEST
    assert len(table) == 6 * 2 * 2 and table.macro_f1.isna().all()
    assert load_results(make_sweep([({"weight": 1}, None)], name="empty").path).empty
