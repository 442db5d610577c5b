import csv
from statistics import fmean

import pandas as pd
import pytest

from ksse import load_results
from ksse.report.jobs import read_jobs
from ksse.report.names import ReadableNames
from ksse.report.provenance import what_was_run
from ksse.report.study import Study
from tests.runs.conftest import save_features
from tests.runs.harness import Command, read_json


def test_a_real_sweep_is_ranked_and_only_its_winner_meets_test(tmp_path):
    def ksse(*arguments):
        return Command(arguments, tmp_path).wait()

    def top1(split):
        methods = [read_json(tmp_path / f"sweep/{n}/results.json")["methods"] for n in range(4)]
        return [found["ksse"].get(split, {}).get("top1") for found in methods]

    data = "data=features", f"data.path={save_features(tmp_path / 'x.npz')}", "cache_dir=cache"
    grid = "graph.column_weight=20,48,5000", "seed=0,1"
    assert ksse("-m", *data, *grid, "hydra.sweep.dir=sweep").code != 0

    first = ksse("report", "sweep").succeeded()
    assert "4 finished, 2 failed" in first.out and "Test has not been scored" in first.out
    assert top1("test") == [None] * 4
    assert "needs at least 10001 nodes" in (tmp_path / "sweep/report/report.html").read_text()

    ksse("report", "sweep", "--test").succeeded()
    winner = int(fmean(top1("val")[2:]) > fmean(top1("val")[:2]))
    assert [score is not None for score in top1("test")] == [winner == n // 2 for n in range(4)]
    with (tmp_path / "sweep/report/results.csv").open() as file:
        [row] = [r for r in csv.DictReader(file) if (r["method"], r["split"]) == ("ksse", "test")]
    assert (row["rank"], row["graph.column_weight"]) == ("1", ["20", "48"][winner])
    assert float(row["top1"]) == pytest.approx(fmean(top1("test")[2 * winner : 2 * winner + 2]))

    records = [*tmp_path.glob("sweep/*/results.json"), tmp_path / "sweep/selection.json"]
    before = [path.stat().st_mtime_ns for path in records]
    assert "was chosen for test" in ksse("report", "sweep", "--test").succeeded().out
    assert [path.stat().st_mtime_ns for path in records] == before

    assert "linear_probe" in ksse("report", "sweep/0", "--output", "one").succeeded().out
    ksse("report", "nowhere").refused("does not exist")


def test_seeds_that_cross_validate_the_same_samples_do_not_narrow_the_interval(tmp_path):
    save_features(tmp_path / "x.npz", train=[60, 30, 20, 10], test=15)
    dropped = [f"methods.{name}=null" for name in ("ksse", "ksse_inductive", "self_consistent")]
    grid = "data=features", "data.path=x.npz", *dropped, "seed=range(4)", "hydra.sweep.dir=sweep"
    swept = Command(["-m", *grid], tmp_path).wait().succeeded()
    assert "validation balanced accuracy" in swept.out

    study = Study(read_jobs([tmp_path / "sweep"]), "linear_probe")
    assert study.grids[0].measure.score == "balanced_accuracy"
    for job in study.jobs:
        assert job.results["data"]["validation"] == "cross_validated"
        table = pd.read_csv(job.directory.path / "predictions.csv")
        rows = table.path.str.extract(r"(\d+)\D*$")[0].astype(int)
        assert job.outcomes["val"].samples.tolist() == rows.tolist()
    assert what_was_run(study.grids[0], ReadableNames({}))["Validation samples"] == "120"
    low, high = study.jobs[0].scores("linear_probe", "val")["top1_interval"]
    found = study.grids[0].best.estimate("linear_probe", "val")
    assert found.high - found.low > 0.8 * (high - low)  # independent samples would halve it


def test_a_study_grows_by_a_data_set_and_a_value(tmp_path):
    def ksse(*arguments):
        return Command(arguments, tmp_path).wait().succeeded()

    def sweep(place, *grid):
        dropped = [f"methods.{name}=null" for name in ("ksse", "ksse_inductive", "self_consistent")]
        ksse("-m", "data=features", "seed=0,1", *dropped, *grid, f"hydra.sweep.dir={place}")

    for seed, name in enumerate("abc"):
        save_features(tmp_path / f"{name}.npz", seed)
    test = "--test", "--method", "knn"
    sweep("one", "data.path=a.npz", "+methods.knn.n_neighbours=1")
    ksse("report", "one", *test)
    sweep("one", "data.path=a.npz,b.npz", "+methods.knn.n_neighbours=1")
    assert "second look" not in ksse("report", "one", *test).out
    sweep("one", "data.path=a.npz", "+methods.knn.n_neighbours=1,15")
    assert "second look" in ksse("report", "one", *test).out
    looks = read_json(tmp_path / "one/selection.json")["selections"]
    assert [(look["look"], look["jobs"]) for look in looks] == [
        (1, ["0", "1"]),
        (1, ["2", "3"]),
        (2, ["4", "5"]),
    ]
    assert (tmp_path / "one/report/methods.tex").read_text().count("second look") == 1

    sweep("two", "data.path=c.npz", "+methods.knn.n_neighbours=3")
    assert "3 conditions" in ksse("report", "one", "two", "--method", "knn").out
    table = load_results(tmp_path / "one", tmp_path / "two")
    assert list(table.columns[:3]) == ["method", "split", "seed"]
    rows = table[(table.method == "knn") & (table.split == "val")]
    assert rows["data.path"].tolist() == [f"{name}.npz" for name in "aabbaacc"]
    assert rows["methods.knn.n_neighbours"].tolist() == [1, 1, 1, 1, 15, 15, 3, 3]
    assert rows.seed.tolist() == [0, 1] * 4
    for row in table.itertuples():
        stored = read_json(f"{row.sweep}/{row.job}/results.json")["methods"][row.method][row.split]
        assert [row.top1, row.top1_low, row.top1_high] == [stored["top1"], *stored["top1_interval"]]
    written = pd.read_csv(tmp_path / "report/jobs.csv")
    assert list(written.columns) == list(table.columns)
    assert written.top1.tolist() == pytest.approx(table.top1.tolist())
