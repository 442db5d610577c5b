import csv
from statistics import fmean

import pytest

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
