"""`ksse resume` mends a damaged sweep, and other commands say so."""

import shutil

import pytest

from ksse.runs.sweep import open_runs
from tests.runs.harness import Command, assert_same_predictions


@pytest.fixture(scope="module")
def whole(quick, tmp_path_factory):
    cwd = tmp_path_factory.mktemp("whole")
    grid = [*quick, "methods.linear_probe={_target_:ksse.LinearProbe}", "seed=0,1"]
    Command(["-m", *grid, "hydra.sweep.dir=sweep"], cwd).wait().succeeded()
    return cwd / "sweep"


def cut_short(path):
    path.write_bytes(path.read_bytes()[:40] + b"\xff")


def flip_bytes(path):
    data = bytearray(path.read_bytes())
    for position in range(100, len(data) // 2, 50):
        data[position] ^= 0xFF
    path.write_bytes(data)


def remove(path):
    path.unlink()


@pytest.mark.parametrize(
    ("patterns", "damage", "blocks_the_report"),
    [
        (["sweep.json"], cut_short, True),
        (["sweep.json"], remove, True),
        (["1/run.json"], cut_short, True),
        (["1/run.json", "1/results.json"], remove, True),
        (["1/results.json", "1/split.json", "1/config.yaml", "1/metrics.jsonl"], cut_short, True),
        (["1/model.pt", "1/predictions.pt", "shared/*.pt"], flip_bytes, False),
    ],
)
def test_resume_mends(ksse, whole, tmp_path, patterns, damage, blocks_the_report):
    sweep = shutil.copytree(whole, tmp_path / "sweep")
    damaged = [path for pattern in patterns for path in sweep.glob(pattern)]
    for path in damaged:
        damage(path)
    if blocks_the_report:
        ksse("report", "sweep").refused("ksse resume")
    ksse("resume", "sweep").succeeded()
    mended = open_runs(sweep)
    assert mended.choices == open_runs(whole).choices
    assert mended.jobs[1].results["methods"] == open_runs(whole).jobs[1].results["methods"]
    assert_same_predictions(sweep / "1", whole / "1")
    assert all(path.exists() for path in damaged if path.parent.name != "shared")
    assert len(mended.jobs[0].record["attempts"]) == 1


def test_one_job_is_mended_from_its_sweeps_plan(ksse, whole, tmp_path):
    sweep = shutil.copytree(whole, tmp_path / "sweep")
    cut_short(sweep / "1/run.json")
    ksse("resume", "sweep/1").succeeded()
    assert open_runs(sweep).jobs[1].state == "finished"


def test_the_advice_for_a_run_without_a_record_works(ksse, whole, tmp_path):
    cut_short(shutil.copytree(whole / "1", tmp_path / "run") / "run.json")
    advice = ksse("resume", "run").refused("ksse --from").err.split("`")[1]
    ksse(*advice.split()[1:], "test=false", "hydra.run.dir=again").succeeded()
    assert_same_predictions(tmp_path / "again", whole / "1")
