import os
import shutil
import signal

import pytest
import torch

from ksse.cli.commands.report import score_on_test
from ksse.runs.model import load_model
from ksse.runs.sweep import open_runs
from tests.runs.harness import (
    HEAD,
    ROOT,
    assert_same_predictions,
    read_json,
    run_fresh,
    wait_until,
)

LEDGER = [HEAD, "+methods.own.ledger_path=ledger"]
OWN_GRAPH = [
    "graph.family._target_=tests.runs.outside.random_matchings",
    "+graph.family.ledger_path=ledger",
]


def states(path):
    return [job.state for job in open_runs(path).jobs]


def test_a_sweep_scores_validation_until_the_winner_is_asked_for(ksse, tiny, reference, tmp_path):
    outcome = ksse("-m", *tiny, "graph.column_weight=null,6", "seed=0,1", "hydra.sweep.dir=sweep")
    assert "Jobs: 4 finished" in outcome.succeeded().out
    sweep = open_runs(shutil.move(tmp_path / "sweep", tmp_path / "moved"))
    assert sweep.axes == {"graph.column_weight": ["null", "6"], "seed": ["0", "1"]}
    for job in sweep.jobs:
        assert job.test_reason is None
        assert all("test" not in method for method in job.results["methods"].values())
    assert not list(sweep.path.rglob("*.test*"))
    assert sweep.jobs[2].results["methods"]["ksse"]["details"]["column_weight"] == 6

    winner = sweep.jobs[0]
    score_on_test(winner)
    assert (winner.state, winner.test_reason) == ("finished", "winner")
    single = read_json(reference[0] / "results.json")["methods"]
    for name, method in winner.results["methods"].items():
        assert method["test"] == single[name]["test"]
    score_on_test(winner)
    assert len(winner.record["attempts"]) == 2


def test_scoring_every_cell_is_a_recorded_switch(ksse, tiny, reference, tmp_path):
    ksse("-m", "--from", reference[0], "seed=0,1", "hydra.sweep.dir=plain").succeeded()
    assert [job.test_reason for job in open_runs(tmp_path / "plain").jobs] == [None, None]
    ksse("-m", *tiny, "seed=0,1", "test=true", "hydra.sweep.dir=sweep").succeeded()
    assert [job.test_reason for job in open_runs(tmp_path / "sweep").jobs] == ["every_cell"] * 2
    assert_same_predictions(tmp_path / "sweep/0", reference[0])


def test_failed_jobs_stop_no_other_and_keep_their_own_causes(ksse, tiny, tmp_path):
    grid = ["+methods.own.mood=dies,raises,calm", "graph.size=10,null"]
    outcome = ksse("-m", *tiny, HEAD, *grid, "hydra.sweep.dir=sweep")
    outcome.refused("5 of 6 jobs did not finish")
    jobs = open_runs(tmp_path / "sweep").jobs
    assert [job.state for job in jobs] == ["failed"] * 5 + ["finished"]
    assert "InputError" in jobs[0].traceback
    assert "SIGKILL" in jobs[1].error
    assert "ZeroDivisionError" in jobs[3].traceback
    for number, job in enumerate(jobs[:5]):
        assert f"Job {number} failed: {job.error}" in outcome.out


@pytest.mark.parametrize(
    ("kind", "write"),
    [
        (signal.SIGKILL, "1/run.json"),  # while the jobs' folders are being made
        (signal.SIGKILL, "shared/linear_probe.val-*"),
        (signal.SIGTERM, "1/stages/ksse.test.block-1.pt"),
        (signal.SIGINT, "1/model.pt"),
    ],
)
def test_a_stopped_sweep_resumes_after_a_move(ksse, tiny, reference, tmp_path, kind, write):
    grid = ["seed=1,0,2", "test=true", "hydra.sweep.dir=sweep"]
    assert ksse("-m", *tiny, *grid, fault=(write, kind)).code in (-kind, 128 + kind)
    moved = shutil.move(tmp_path / "sweep", tmp_path / "moved")
    assert not (moved / "2/stages").exists()
    ksse("resume", moved, cwd=tmp_path.parent).succeeded()
    assert states(moved) == ["finished"] * 3
    assert_same_predictions(moved / "1", reference[0])
    attempts = [len(job.record["attempts"]) for job in open_runs(moved).jobs]
    assert sum(attempts) == (3 if write == "1/run.json" else 4)


def test_a_dead_jobs_lock_blocks_nobody(ksse, start, tiny, tmp_path):
    grid = ["graph.column_weight=6,7", "+methods.own.wait_path=go", "hydra.sweep.dir=sweep"]
    doomed = start("-m", *tiny, *LEDGER, *grid)
    wait_until((tmp_path / "ledger").exists)  # job 0 now holds the shared baseline's lock
    waiter = start("resume", "sweep/1")
    wait_until((tmp_path / "sweep/1/stages/ksse_inductive.val.pt").exists)
    doomed.process.kill()
    wait_until(lambda: states(tmp_path / "sweep")[0] == "interrupted")
    (tmp_path / "go").touch()
    waiter.wait().succeeded()
    ksse("resume", "sweep").succeeded()
    assert (tmp_path / "ledger").read_text() == "fit 96\n" * 2


def test_concurrent_jobs_share_an_outside_graph_and_baselines(tiny, tmp_path):
    grid = [
        *OWN_GRAPH,
        *LEDGER,
        "affinity._target_=tests.runs.outside.CauchyAffinity",
        "graph.column_weight=6",
        "affinity.width=1,2,3,4",
    ]
    joblib = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]
    run_fresh(["-m", *tiny, *grid, *joblib, "hydra.sweep.dir=sweep"], tmp_path).succeeded()
    assert (tmp_path / "ledger").read_text() == "graph\nfit 96\n"
    results = [job.results for job in open_runs(tmp_path / "sweep").jobs]
    assert sum("linear_probe.fit" in result["seconds"] for result in results) == 1
    assert len({tuple(result["solver"]["beta"]) for result in results}) == 4
    assert all(result["methods"]["ksse"]["val"]["top1"] > 50 for result in results)


def test_submitit_requeues_a_preempted_job(start, tiny, tmp_path):
    (tmp_path / "pause.py").write_text(
        "import os, pathlib\n"
        "from tests.runs.outside import Head\n"
        "def head(**settings):\n"
        f"    pathlib.Path({str(tmp_path / 'task')!r}).write_text(str(os.getppid()))\n"
        "    return Head(**settings)\n"
    )
    own = ["+methods.own._target_=pause.head", LEDGER[1], "+methods.own.wait_path=go"]
    launcher = ["hydra/launcher=submitit_local", "hydra.sweep.dir=sweep"]
    env = {"PYTHONPATH": f"{ROOT}{os.pathsep}{tmp_path}"}
    sweep = start("-m", *tiny, *own, *launcher, env=env)
    ledger = tmp_path / "ledger"
    wait_until(ledger.exists)
    solved = (tmp_path / "sweep/0/stages/ksse.val.pt").stat().st_mtime_ns
    os.kill(int((tmp_path / "task").read_text()), signal.SIGUSR2)
    wait_until(lambda: ledger.read_text().count("fit") == 2)
    (tmp_path / "go").touch()
    sweep.wait().succeeded()
    assert len(read_json(tmp_path / "sweep/0/run.json")["attempts"]) == 2
    assert (tmp_path / "sweep/0/stages/ksse.val.pt").stat().st_mtime_ns == solved


def test_backbones_are_swept_and_each_is_extracted_once(ksse, pictures, tmp_path):
    grid = ["backbone.name=test_resnet,test_efficientnet", "seed=0,1", "hydra.sweep.dir=sweep"]
    outcome = ksse("-m", *pictures, *grid).succeeded()
    assert outcome.err.count("Extracting 80 images") == 2
    names = [load_model(job.path).backbone["name"] for job in open_runs(tmp_path / "sweep").jobs]
    assert [name.partition(".")[0] for name in names[1:3]] == ["test_resnet", "test_efficientnet"]


def test_jobs_that_start_later_must_find_the_same_data(ksse, tiny, make_features, tmp_path):
    make_features(tmp_path / "mine.npz")
    grid = ["data.path=mine.npz", "seed=0,1", "hydra.sweep.dir=sweep"]
    ksse("-m", *tiny, *grid, fault=("0/results.json", signal.SIGKILL))
    (tmp_path / "mine.npz").rename(tmp_path / "moved.npz")
    make_features(tmp_path / "other.npz", seed=1)
    ksse("resume", "sweep/1", "data.path=other.npz").refused("data have changed")
    ksse("resume", "sweep/1", "data.path=moved.npz").succeeded()


def test_resume_waits_for_a_job_that_is_still_running(start, tiny, tmp_path):
    first = start("-m", *tiny, *LEDGER, "+methods.own.wait_path=go", "hydra.sweep.dir=sweep")
    wait_until((tmp_path / "ledger").exists)
    second = start("resume", "sweep")
    wait_until(lambda: "Waiting for job 0" in second.read(".err"))
    (tmp_path / "go").touch()
    assert first.wait().succeeded().out == second.wait().succeeded().out
    assert (tmp_path / "ledger").read_text() == "fit 96\n"


@pytest.mark.parametrize(
    ("overrides", "env", "phrase"),
    [
        (["extraction.devices=2"], {}, "ksse extract"),
        ([], {"RANK": "1", "WORLD_SIZE": "2"}, "one process"),
        (["hydra/launcher=submitit_local", "hydra.launcher.tasks_per_node=2"], {}, "one process"),
        (["affinity=paper,gauss"], {}, "affinity/gauss"),
        (["hydra.sweep.subdir=same"], {}, "its own folder"),
    ],
)
def test_a_bad_sweep_is_refused_before_it_starts(ksse, tiny, tmp_path, overrides, env, phrase):
    ksse("-m", *tiny, "seed=0,1", *overrides, "hydra.sweep.dir=sweep", env=env).refused(phrase)
    assert not (tmp_path / "sweep").exists()


def test_two_ranks_continue_a_run_and_match_one(ksse, tiny, reference, tmp_path):
    ksse(*tiny, "hydra.run.dir=run", fault=("split.json", signal.SIGKILL))
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    done = run_fresh(["resume", "run"], tmp_path, runner=[*torchrun, "--nproc-per-node=2"])
    assert done.succeeded().out == reference[1].out
    assert read_json(tmp_path / "run/run.json")["attempts"][-1]["hardware"]["ranks"] == 2
    ours, theirs = (torch.load(run / "predictions.pt") for run in (tmp_path / "run", reference[0]))
    torch.testing.assert_close(ours["test"], theirs["test"], atol=1e-3, rtol=0)
