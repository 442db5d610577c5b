import resource
import shutil
import signal
import subprocess
import sys

import pytest
import torch

from ksse.runs.directory import RunDirectory
from tests.runs.harness import HEAD, ROOT, assert_same_predictions, read_json, wait_until

KILL_POINTS = 24
FAULTS = {
    signal.SIGKILL: (-signal.SIGKILL, "interrupted"),
    signal.SIGTERM: (143, "interrupted"),
    signal.SIGINT: (130, "interrupted"),
    "full disk": (1, "interrupted"),
}


def checkpoints(run):
    return {path.name: path.stat().st_mtime_ns for path in run.glob("stages/[!.]*.pt")}


def without_times(run):
    return read_json(run / "results.json") | {"seconds": None}


@pytest.mark.parametrize("point", range(KILL_POINTS))
def test_a_stopped_and_moved_run_ends_as_if_never_stopped(ksse, tiny, reference, tmp_path, point):
    complete, _, writes = reference
    # From the first write of the attempt proper to the very last.
    write = 4 + round(point * (writes - 4) / (KILL_POINTS - 1))
    kind, (code, state) = list(FAULTS.items())[point % len(FAULTS)]
    stopped = ksse(*tiny, "hydra.run.dir=run", fault=(write, kind))
    assert stopped.code == code
    assert "Traceback" not in stopped.err
    if kind == "full disk":
        stopped.refused("No space left")

    moved = shutil.move(tmp_path / "run", tmp_path / "moved")
    assert RunDirectory(moved).state == state
    before = checkpoints(moved)
    (tmp_path / "elsewhere").mkdir()
    resumed = ksse("resume", "../moved", cwd=tmp_path / "elsewhere").succeeded()

    assert_same_predictions(moved, complete)
    assert without_times(moved) == without_times(complete)
    assert all(before[name] == time for name, time in checkpoints(moved).items() if name in before)
    assert ("Fitting ksse\n" in resumed.err) == (not before.keys() & {"ksse.fit.pt", "ksse.val.pt"})
    assert not list(moved.rglob(".partial-*"))


def test_solved_blocks_are_read_back_and_not_solved_again(ksse, tiny, reference, tmp_path):
    run = tmp_path / "run"
    ksse(*tiny, "hydra.run.dir=run", fault=("ksse.test.block-1.pt", signal.SIGKILL))
    block = run / "stages/ksse.test.block-0.pt"
    # Poison the block: only a run that trusts its checkpoint can be affected.
    stored = torch.load(block)
    stored["value"]["probabilities"] = stored["value"]["probabilities"].roll(1, 1)
    torch.save(stored, block)
    ksse("resume", run).succeeded()
    ours, theirs = (without_times(path)["methods"] for path in (run, reference[0]))
    assert ours["ksse"]["test"]["top1"] < theirs["ksse"]["test"]["top1"]
    assert ours["ksse"]["val"] == theirs["ksse"]["val"]


def test_a_write_that_the_system_really_refuses(ksse, tiny, reference, tmp_path):
    limit = (reference[0] / "model.pt").stat().st_size - 100
    stopped = subprocess.run(
        [sys.executable, "-m", "ksse", *tiny, f"hydra.run.dir={tmp_path}/run"],
        cwd=ROOT,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
        capture_output=True,
        text=True,
    )
    assert stopped.returncode == 1
    assert stopped.stderr.endswith("cannot write (File too large): free some disk space\n")
    ksse("resume", "run").succeeded()
    assert_same_predictions(tmp_path / "run", reference[0])


def test_changed_data_is_refused_and_moved_data_is_followed(
    ksse, tiny, reference, make_features, tmp_path
):
    make_features(tmp_path / "mine.npz")
    ksse(*tiny, "data.path=mine.npz", "hydra.run.dir=run", fault=("ksse.val.pt", signal.SIGKILL))
    (tmp_path / "mine.npz").rename(tmp_path / "moved.npz")
    make_features(tmp_path / "mine.npz", seed=1)
    ksse("resume", "run").refused("data have changed")
    ksse("resume", "run", "seed=1").refused("cannot change seed")
    ksse("resume", "run", "data.path=moved.npz").succeeded()
    assert_same_predictions(tmp_path / "run", reference[0])


def test_an_edited_config_is_refused(ksse, tiny, tmp_path):
    ksse(*tiny, "hydra.run.dir=run", fault=("ksse.val.pt", signal.SIGKILL))
    config = tmp_path / "run/config.yaml"
    config.write_text(config.read_text().replace("thawed_per_class: 5", "thawed_per_class: 6"))
    ksse("resume", "run").refused("was edited")


def test_a_finished_run_is_neither_redone_nor_overwritten(ksse, tiny, reference, tmp_path):
    run = shutil.copytree(reference[0], tmp_path / "run")

    def contents():
        return {path: path.read_bytes() for path in run.rglob("[!.]*") if path.is_file()}

    before = contents()
    ksse(*tiny, "seed=1", "hydra.run.dir=run").refused("already holds a run")
    ksse("-m", *tiny, "hydra.sweep.dir=run").refused("already holds a run")
    assert ksse("resume", "run").succeeded().out == reference[1].out
    assert contents() == before


def test_a_live_run_cannot_be_resumed(ksse, start, tiny, tmp_path):
    waiting = [HEAD, "+methods.own.ledger_path=ledger", "+methods.own.wait_path=go"]
    live = start(*tiny, *waiting, "hydra.run.dir=run")
    wait_until((tmp_path / "ledger").exists)
    assert RunDirectory(tmp_path / "run").state == "running"
    ksse("resume", "run").refused("in use")
    (tmp_path / "go").touch()
    live.wait().succeeded()


def test_a_script_that_slurm_requeues_resumes(ksse, tiny, reference, tmp_path):
    ksse(*tiny, "hydra.run.dir=run", fault=("ksse.val.pt", signal.SIGTERM))
    requeued = {"SLURM_RESTART_COUNT": "1"}
    ksse(*tiny, "seed=1", "hydra.run.dir=run", env=requeued).refused("already holds a run")
    assert "Fitting ksse\n" not in ksse(*tiny, "hydra.run.dir=run", env=requeued).succeeded().err
    assert_same_predictions(tmp_path / "run", reference[0])


@pytest.mark.parametrize(("name", "phrase"), [("absent", "does not exist"), (".", "holds no")])
def test_nothing_to_resume(ksse, name, phrase):
    ksse("resume", name).refused(phrase)
