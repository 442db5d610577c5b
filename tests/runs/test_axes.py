"""Which cells a sweep's overrides give, and what each is labelled with."""

from collections import Counter

import pytest
from scipy import stats

from ksse import InputError
from ksse.cli import axes
from ksse.cli.arguments import in_hydras_grammar
from ksse.cli.compose import hydra_session
from ksse.runs.sweep import open_runs


@pytest.fixture
def parse():
    with hydra_session("run") as loader:
        yield lambda *lines: axes.effective_overrides(list(map(in_hydras_grammar, lines)), loader)


@pytest.mark.parametrize(
    ("axis", "later", "overrides"),
    [
        ("labels_per_class=1,2", "++labels_per_class=20", ["++labels_per_class=20"]),
        ("labels_per_class=1,2", "+labels_per_class=20", ["+labels_per_class=20"]),
        ("++seed=1,2", "seed=5", ["seed=5"]),
        ("+notes.a=1,2", "notes.a=5", ["+notes.a=5"]),
        ("graph.size=50,60", "graph={size:70}", ["graph={size:70}"]),
        ("+methods.knn.n_neighbours=1,2", "methods.knn=null", ["methods.knn=null"]),
        ("+methods.knn.n_neighbours=1,2", "~methods.knn", ["~methods.knn"]),
        ("logger=local,wandb", "~logger", ["~logger"]),
    ],
)
def test_a_later_override_replaces_an_axis(parse, axis, later, overrides):
    assert axes.grid_cells(parse(axis, later)) == [axes.Cell(overrides, {})]


def test_an_axis_outlives_overrides_that_leave_its_key_alone(parse):
    cells = axes.grid_cells(parse("affinity.width=1,2", "affinity=gaussian", "affinity={clip:3}"))
    assert [cell.choices for cell in cells] == [{"affinity.width": "1"}, {"affinity.width": "2"}]
    cells = axes.grid_cells(parse("seed=0,1,2", "++seed=4,4,5"))
    assert [cell.choices for cell in cells] == [{"seed": "4"}, {"seed": "5"}]
    with pytest.raises(InputError, match="part of the axis"):
        parse("graph={size:50,column_weight:4},{size:60,column_weight:5}", "graph.size=70")


@pytest.mark.parametrize(
    "values",
    ["é (1).npz,it's.npz", "choice(é (1).npz, it's.npz)", "choice('é (1).npz',\"it's.npz\")"],
)
def test_paths_are_swept_as_typed(parse, values):
    cells = axes.grid_cells(parse(f"data.path={values}"))
    assert [cell.choices["data.path"] for cell in cells] == ["é (1).npz", "it's.npz"]


def test_jobs_use_the_values_that_they_are_labelled_with(ksse, quick, tmp_path):
    grid = ["experiment=few_labels", "++labels_per_class=20", "++seed=3,4", "hydra.sweep.dir=sweep"]
    ksse(*quick, *grid).succeeded()
    sweep = open_runs(tmp_path / "sweep")
    assert sweep.choices == [{"seed": "3"}, {"seed": "4"}]
    used = [(job.config["labels_per_class"], job.config["seed"]) for job in sweep.jobs]
    assert used == [(20, 3), (20, 4)]


def test_a_random_search_crosses_each_draw_with_every_seed_and_condition(parse):
    space = parse("graph.size=range(50,90)", "labels_per_class=1,5", "seed=0,1,2")
    cells = axes.random_cells(space, budget=20, seed=0)
    assert sorted(Counter(cell.choices["graph.size"] for cell in cells).values()) == [6, 6, 6]
    assert len({tuple(cell.overrides) for cell in cells}) == 18
    assert axes.random_cells(space, budget=60, seed=0)[:18] == cells
    assert axes.random_cells(space, budget=20, seed=1) != cells
    assert len(axes.random_cells(parse("graph.size=50,60,70"), budget=9, seed=0)) == 3
    with pytest.raises(InputError, match="each draw takes 6"):
        axes.random_cells(space, budget=5, seed=0)


def test_intervals_are_drawn_evenly_on_their_scale(parse):
    space = parse("a=interval(2,4)", "b=tag(log,interval(0.01,100))", "c=int(interval(1,4))")
    cells = axes.random_cells(space, budget=400, seed=0)
    a, b, c = ([float(cell.choices[key]) for cell in cells] for key in "abc")
    assert stats.kstest(a, stats.uniform(2, 2).cdf).pvalue > 0.01
    assert stats.kstest(b, stats.loguniform(0.01, 100).cdf).pvalue > 0.01
    assert set(c) == {1, 2, 3, 4} and stats.chisquare(list(Counter(c).values())).pvalue > 0.01
    with pytest.raises(InputError, match="hydra/sweeper=random"):
        axes.grid_cells(space)
