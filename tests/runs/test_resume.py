import resource
import shutil
import signal

import numpy as np
import pytest
import torch

from ksse import load_model
from ksse.runs.directory import RunDirectory
from tests.runs.harness import HEAD, assert_same_predictions, read_json, run_fresh, wait_until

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


@pytest.mark.parametrize(
    ("per_class", "validation", "points"),
    [
        (320, "held_out", ["ksse.refit.pt", "ksse.test.pt", "linear_probe.final_fit-*"]),
        (12, "cross_validated", ["ksse.val.pt", "ksse.final_fit.pt", "predictions.csv"]),
    ],
)
def test_a_run_that_fits_again_resumes_from_each_fit(
    ksse, make_features, tmp_path, per_class, validation, points
):
    make_features(tmp_path / "x.npz", train=per_class)
    dropped = [f"methods.{name}=null" for name in ("ksse_inductive", "self_consistent")]
    settings = ["data=features", "data.path=x.npz", "graph.column_weight=6", *dropped]
    ksse(*settings, "hydra.run.dir=whole").succeeded()
    assert without_times(tmp_path / "whole")["data"]["validation"] == validation
    arguments, said = [*settings, "hydra.run.dir=run"], []
    for point in points:
        stopped = ksse(*arguments, fault=(point, signal.SIGKILL))
        assert stopped.code == -signal.SIGKILL
        arguments, said = ["resume", "run"], [*said, stopped.err]
    assert "Fitting ksse" not in ksse(*arguments).succeeded().err
    assert "Fitting ksse\n" not in "".join(said[1:])
    assert_same_predictions(tmp_path / "run", tmp_path / "whole")
    assert without_times(tmp_path / "run") == without_times(tmp_path / "whole")
    ours, theirs = (load_model(tmp_path / run) for run in ("run", "whole"))
    queries = np.load(tmp_path / "x.npz")["train_features"][::7] + 0.1
    np.testing.assert_array_equal(ours.predict_proba(queries), theirs.predict_proba(queries))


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
    run_fresh(
        [*tiny, "hydra.run.dir=run"],
        tmp_path,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
    ).refused("cannot write (File too large): free some disk space")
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


def test_a_run_stopped_during_extraction_resumes_with_other_machine_settings(
    ksse, pictures, tmp_path
):
    pictures.append("device=cpu")  # another device would give other bits
    ksse(*pictures, "cache_dir=other", "hydra.run.dir=whole").succeeded()
    for number, kind in enumerate(FAULTS):
        run, cache = tmp_path / f"run-{number}", f"cache-{number}"
        fault = (f"{cache}/features/*/*", kind)
        stopped = ksse(*pictures, f"cache_dir={cache}", f"hydra.run.dir={run}", fault=fault)
        assert stopped.code == FAULTS[kind][0]
        assert not (run / "split.json").exists()
        ksse("resume", run, "extraction.workers=0", "solver.backend=numba").succeeded()
        assert RunDirectory(run).config["extraction"]["workers"] == 0
        assert_same_predictions(run, tmp_path / "whole")


@pytest.mark.parametrize(
    ("stage", "settings"),
    [
        ("surgery", ["surgery=star_domain", "surgery.proposals=30", "surgery.channels=2"]),
        ("fft", ["solver=fft"]),
        ("paper", ["protocol=paper", "protocol.recipe.epochs=2"]),
    ],
)
def test_the_papers_options_run_as_stages(ksse, tiny, tmp_path, stage, settings):
    settings = [*tiny, "graph.size=110", "graph.column_weight=5", *settings]
    ksse(*settings, "hydra.run.dir=whole").succeeded()
    for point in ("ksse.fit.pt", "ksse.test.block-1.pt"):
        arguments = ["resume", "run"] if "block" in point else [*settings, "hydra.run.dir=run"]
        stopped = ksse(*arguments, fault=(point, signal.SIGKILL))
        assert stopped.code == -signal.SIGKILL
        assert ("Surgery kept" in stopped.err) == (stage == "surgery" and "fit" in point)
    ksse("resume", "run").succeeded()
    assert_same_predictions(tmp_path / "run", tmp_path / "whole")

    results = without_times(tmp_path / "run")
    details = results["methods"]["ksse"]["details"]
    assert ("graph_transform" in details) == (stage == "surgery")
    if stage == "surgery":
        record = details["graph_transform"]
        assert record["proposed"] == 30
        assert record["after"]["potential"] <= record["before"]["potential"]
    assert (np.median(results["solver"]["residual"]) > 0.01) == (stage == "fft")


def test_an_outside_head_that_draws_and_scribbles_resumes_alike(ksse, tiny, tmp_path):
    careless = [
        *tiny,
        HEAD,
        "+methods.own.mood=careless",
        "+methods.again._target_=${..own._target_}",
    ]
    ksse(*careless, "hydra.run.dir=whole").succeeded()
    ksse(*careless, "hydra.run.dir=run", fault=("again.val-*", signal.SIGKILL))
    ksse("resume", "run").succeeded()
    assert_same_predictions(tmp_path / "run", tmp_path / "whole")


def test_ctrl_c_inside_lightning_exits_130_without_its_banner(start, tiny, tmp_path):
    recipe = "protocol.recipe._target_=tests.runs.outside.recipe_with_ctrl_c"
    stopped = start(*tiny, "protocol=paper", recipe, "hydra.run.dir=run").wait()
    assert stopped.code == 130
    assert (tmp_path / "pressed").exists()
    assert stopped.err.splitlines()[-1] == "ksse: interrupted"
    for banner in ("GPU available", "TPU available", "KeyboardInterrupt", "graceful", "Tip"):
        assert banner not in stopped.out + stopped.err
    assert RunDirectory(tmp_path / "run").state == "interrupted"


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
