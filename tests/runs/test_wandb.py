"""W&B's real client, against the stand-in server on localhost."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch
import yaml

from ksse import WandbLogger
from ksse.evaluation.predictions import PREDICTIONS
from ksse.runs.attempts import logging_to
from ksse.runs.directory import RunDirectory, new_record
from ksse.runs.run import Run
from tests.runs.harness import HEAD, PATIENCE, ROOT, read_json
from tests.runs.wandb_server import ENTITY, Refusal, Server

KEY = "0123456789abcdef" * 2 + "01234567"
HERE = ["logger=wandb", "hydra.run.dir=run"]


@pytest.fixture
def server(tmp_path, monkeypatch):
    server = Server()
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    for kind in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{kind}_DIR", str(tmp_path / "client"))
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("WANDB_BASE_URL", server.url)
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    yield server
    server.close()


def wandb(*arguments, cwd):
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])  # noqa: PTH120
    done = subprocess.run(
        [sys.executable, "-m", "wandb", *map(str, arguments)],
        cwd=cwd,
        env=os.environ | {"PATH": path, "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert done.returncode == 0, done.stderr


def assert_has_each_point_once(stored, run):
    journal = (run / "metrics.jsonl").read_text().splitlines()
    assert [row["_step"] for row in stored.history] == list(range(len(journal)))
    for row, line in zip(stored.history, journal, strict=True):
        assert json.loads(line).items() <= row.items()
    for name, method in read_json(run / "results.json")["methods"].items():
        for split in method.keys() & {"val", "test"}:
            assert stored.summary[f"{name}/{split}/top1"] == method[split]["top1"]


def table(server, name, key):
    return json.loads(server.files[f"{name}/{server.runs[name].summary[key]['path']}"])["data"]


def models(server):
    return [made["runName"] for made in server.artifacts if made["artifactTypeName"] == "model"]


def test_a_sweep_gives_one_run_a_job_and_saves_the_winners_model(ksse, tiny, server, tmp_path):
    grid = [HEAD, "+methods.own.mood=calm,raises,dies", "hydra.sweep.dir=sweep"]
    kin = {"WANDB_PROJECT": "mine", "WANDB_TAGS": "a,b", "WANDB_RUN_ID": "not-for-a-sweep"}
    ksse("-m", *tiny, "logger=wandb", *grid, env=kin).refused("2 of 3")
    ids = [read_json(tmp_path / f"sweep/{n}/run.json")["id"] for n in range(3)]
    good = server.runs[ids[0]]
    assert [server.runs[name].exit_code for name in ids] == [0, 1, 1]
    group = read_json(tmp_path / "sweep/sweep.json")["name"]
    assert {run.fields["groupName"] for run in server.runs.values()} == {group}
    assert (good.fields["project"], good.fields["tags"]) == ("mine", ["a", "b"])
    assert good.config["graph"]["thawed_per_class"] == 5
    assert good.config["options"]["data"] == "features"
    assert models(server) == []

    results, last = read_json(tmp_path / "sweep/0/results.json"), good.history[-1]
    assert sum(last["solver/beta"]["values"]) == 12
    assert {row[0]: row[2] for row in table(server, ids[0], "methods")} == {
        name: method["val"]["top1"] for name, method in results["methods"].items()
    }

    ksse("report", "sweep", "--test").succeeded()
    assert_has_each_point_once(good, tmp_path / "sweep/0")
    assert good.fields["project"] == "mine" and models(server) == [ids[0]]
    assert server.files["model.pt"] == (tmp_path / "sweep/0/model.pt").read_bytes()
    for path in (tmp_path / "sweep").rglob("*"):
        assert not path.is_file() or KEY.encode() not in path.read_bytes(), path


def test_a_large_confusion_matrix_and_the_training_curve_arrive_whole(server, tmp_path):
    directory = RunDirectory.create(tmp_path / "run", new_record("run", {}, []))
    labels, predicted = torch.cartesian_prod(torch.arange(101), torch.arange(-1, 101)).T
    stored = {"labels": labels, "methods": {"own": {"classes": predicted[:, None]}}}
    PREDICTIONS.save(directory.path / "predictions.pt", {"val": stored})
    classes, methods = list(map(str, range(101))), {"own": {"details": {"training_curve": [2, 1]}}}
    with logging_to(WandbLogger(), run := Run(directory)):
        run.write_results({"data": {"classes": classes}, "methods": methods})
    [name] = server.runs
    cells = table(server, name, "confusion/val_table")
    assert len(cells) == 101 * 102 and cells[0] == ["0", "(no vote)", 1]
    assert table(server, name, "training_curve/own_table") == [[1, 2], [2, 1]]


@pytest.mark.parametrize(
    ("call", "fault", "cause"),
    [
        (".", Refusal(401, "the key has expired"), "the key has expired"),
        (".", "hang", "deadline|no answer"),
        ("file_stream", Refusal(500, "out of order"), "out of order"),
        ("file_stream", Refusal(404, "no such run"), "no such run"),
        ("upload", Refusal(403, "over quota"), "over quota"),
    ],
)
def test_a_fault_costs_no_job_and_a_resume_sends_it(
    ksse, quick, server, tmp_path, call, fault, cause
):
    server.faults = {call: fault}
    seconds = 3 if fault == "hang" or fault.args[0] == 500 else 30
    warning = ksse(*quick, *HERE, f"logger.timeout={seconds}").succeeded().err
    assert "W&B lacks" in warning and any(words in warning for words in cause.split("|")), warning
    assert RunDirectory(tmp_path / "run").state == "finished"
    server.faults = {}
    sent = ksse("resume", "run", "logger.timeout=30").succeeded().err
    assert "W&B lacks" not in sent and "Fitting" not in sent
    [(name, stored)] = server.runs.items()
    assert_has_each_point_once(stored, tmp_path / "run")
    assert table(server, name, "methods")
    assert "Sending" not in ksse("resume", "run").succeeded().err


def test_a_missing_key_is_named_and_a_sweep_is_sent_later(ksse, quick, server, tmp_path):
    grid = ["-m", *quick, "logger=wandb", "hydra.sweep.dir=sweep"]
    warning = ksse(*grid, env={"WANDB_API_KEY": ""}).succeeded().err
    assert "API key" in warning and "1 finished job(s) were not sent" in warning
    assert "not sent" not in ksse("resume", "sweep").succeeded().err
    assert_has_each_point_once(*server.runs.values(), tmp_path / "sweep/0")


def test_a_deleted_run_does_not_block_a_resume(ksse, quick, server, tmp_path):
    ksse(*quick, *HERE, "test=false", "logger.timeout=10").succeeded()
    server.deleted.add(server.runs.popitem()[0])
    assert "W&B lacks" not in ksse("report", "run", "--test").succeeded().err
    assert_has_each_point_once(*server.runs.values(), tmp_path / "run")


def test_offline_attempts_sync_without_repeats(ksse, quick, server, tmp_path):
    fault = ("results.json", signal.SIGKILL)
    ksse(*quick, *HERE, "test=false", "logger.mode=offline", fault=fault)
    run = shutil.move(tmp_path / "run", tmp_path / "moved")
    with (run / "metrics.jsonl").open("a") as journal:
        journal.write('{"cut sho')
    ksse("resume", run).succeeded()
    assert not server.runs
    wandb("sync", *run.glob("wandb/offline-run-*"), cwd=tmp_path)
    assert_has_each_point_once(*server.runs.values(), run)
    ksse("report", run, "--test").succeeded()
    wandb("sync", run / "wandb/latest-run", cwd=tmp_path)
    assert_has_each_point_once(*server.runs.values(), run)
    assert "Sending" not in ksse("resume", run, "logger.mode=online").succeeded().err


def test_a_resume_online_sends_an_offline_run(ksse, quick, server, tmp_path):
    ksse(*quick, *HERE, env={"WANDB_MODE": "offline"}).succeeded()
    ksse("resume", "run").succeeded()
    assert_has_each_point_once(*server.runs.values(), tmp_path / "run")
    assert not list(tmp_path.glob("run/wandb/offline-run-*"))


def test_an_agent_drives_the_shipped_sweep_file(tiny, server, tmp_path):
    sweep = yaml.safe_load((ROOT / "configs/wandb_sweep.yml").read_text())
    sweep["command"][-1:-1] = tiny
    proposal = {
        key: space.get("min") or space["values"][0] for key, space in sweep["parameters"].items()
    }
    server.sweep, server.proposals = yaml.safe_dump(sweep), [proposal | {"graph.size": None}]
    wandb("agent", "--count", 1, f"{ENTITY}/mine/sweep", cwd=tmp_path)
    [run] = tmp_path.glob("outputs/*/*")
    stored = server.runs["proposed"]
    assert (stored.fields["sweep"], stored.exit_code) == ("sweep", 0)
    assert_has_each_point_once(stored, run)
    assert sweep["metric"]["name"] in stored.summary and "ksse/test/top1" not in stored.summary
    assert RunDirectory(run).config["affinity"]["width"] == proposal["affinity.width"]
    assert models(server) == []


def test_an_agents_default_arguments_are_understood(ksse):
    shown = ksse("--graph.size=50", "--seed=None", "--cfg=job", env={"WANDB_SWEEP_ID": "sweep"})
    config = yaml.safe_load(shown.succeeded().out)
    assert (config["graph"]["size"], config["seed"], config["test"]) == (50, None, False)
    assert config["logger"]["_target_"] == "ksse.WandbLogger"


def test_the_default_logger_leaves_wandb_alone(reference):
    assert not (reference[0] / "wandb").exists()
    last = json.loads((reference[0] / "metrics.jsonl").read_text().splitlines()[-1])
    methods = read_json(reference[0] / "results.json")["methods"]
    assert last["knn/test/top1"] == methods["knn"]["test"]["top1"]
