"""The real client, offline. Each test reads back the file that `wandb sync` would upload."""

import json
import shutil
import signal
import struct
from collections import defaultdict

import pytest
from wandb.proto.wandb_internal_pb2 import Record

from tests.runs.harness import HEAD, read_json

BLOCK, HEADER = 32768, 7
KEY = "0123456789abcdef" * 2 + "01234567"


@pytest.fixture
def offline(tmp_path):
    folders = {
        f"WANDB_{kind}_DIR": str(tmp_path / "client") for kind in ("CACHE", "CONFIG", "DATA")
    }
    return folders | {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_API_KEY": KEY,
    }


def read_back(folder):
    """Records by kind. The file is a LevelDB log: fragments that never cross a block's end."""
    (path,) = folder.glob("*.wandb")
    data, position, pending, records = path.read_bytes(), HEADER, b"", defaultdict(list)
    while position + HEADER <= len(data):
        if BLOCK - position % BLOCK < HEADER:
            position += BLOCK - position % BLOCK
            continue
        _, length, part = struct.unpack_from("<IHB", data, position)
        pending += data[position + HEADER : position + HEADER + length]
        position += HEADER + length
        if part in (1, 4):  # a whole record, or the last fragment of one
            record, pending = Record.FromString(pending), b""
            kind = record.WhichOneof("record_type")
            records[kind].append(getattr(record, kind))
    return records


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def history(records):
    return [values(row.item) for row in records["history"]]


def test_a_sweep_gives_one_complete_run_a_job(ksse, tiny, offline, tmp_path):
    grid = [HEAD, "+methods.own.mood=calm,raises,dies", "hydra.sweep.dir=sweep"]
    ksse("-m", *tiny, "logger=wandb", *grid, env=offline).refused("2 of 3")
    folder = tmp_path / "sweep/0/wandb/latest-run"
    good, crashed = read_back(folder), read_back(tmp_path / "sweep/1/wandb/latest-run")
    assert good["run"][0].run_id != crashed["run"][0].run_id
    name = read_json(tmp_path / "sweep/sweep.json")["name"]
    assert good["run"][0].run_group == crashed["run"][0].run_group == name
    assert (good["exit"][0].exit_code, crashed["exit"][0].exit_code) == (0, 1)
    killed = read_back(tmp_path / "sweep/2/wandb/latest-run")
    assert killed["exit"][0].exit_code == 1
    assert len(history(killed)) == len(history(crashed)) > 0
    assert values(good["run"][0].config.update)["graph.thawed_per_class"] == 5

    results, last = read_json(tmp_path / "sweep/0/results.json"), history(good)[-1]
    assert last["ksse/val/top1"] == results["methods"]["ksse"]["val"]["top1"]
    assert last["seconds/solve"] == results["seconds"]["solve"]
    for name in ("beta", "residual"):
        assert sum(last[f"solver/{name}.values"]) == 12
        assert last[f"solver/{name}.bins"][-1] == pytest.approx(max(results["solver"][name]))
    table = read_json(folder / "files" / last["methods.path"])["data"]
    assert {row[0]: row[2] for row in table} == {
        name: method["val"]["top1"] for name, method in results["methods"].items()
    }
    cells = read_json(folder / "files" / last["confusion/val_table.path"])["data"]
    right = sum(count for actual, predicted, count in cells if actual == predicted)
    assert 100 * right / 24 == pytest.approx(last["ksse/val/top1"])
    (model,) = (artifact for artifact in good["artifact"] if artifact.type == "model")
    (entry,) = model.manifest.contents
    assert entry.size == (tmp_path / "sweep/0/model.pt").stat().st_size

    for path in (tmp_path / "sweep").rglob("*"):
        assert not path.is_file() or KEY.encode() not in path.read_bytes(), path


def test_a_killed_run_keeps_its_id_and_its_points(ksse, tiny, offline, tmp_path):
    fault = ("model.pt", signal.SIGKILL)
    ksse(*tiny, "logger=wandb", "hydra.run.dir=run", env=offline, fault=fault)
    run = shutil.move(tmp_path / "run", tmp_path / "moved")
    (first,) = run.glob("wandb/offline-run-*")
    before = (run / "metrics.jsonl").read_text().splitlines()
    assert before
    with (run / "metrics.jsonl").open("a") as journal:
        journal.write('{"cut sho')
    ksse("resume", run, env=offline).succeeded()

    records = read_back(run / "wandb/latest-run")
    assert first.name.endswith(records["run"][0].run_id)
    journal = (run / "metrics.jsonl").read_text().splitlines()
    assert journal[: len(before)] == before
    rows = history(records)
    assert [row["_step"] for row in rows] == list(range(len(journal)))
    for row, line in zip(rows, journal, strict=True):
        assert json.loads(line).items() <= row.items()


def test_the_default_logger_leaves_wandb_alone(reference):
    assert not (reference[0] / "wandb").exists()
    last = json.loads((reference[0] / "metrics.jsonl").read_text().splitlines()[-1])
    methods = read_json(reference[0] / "results.json")["methods"]
    assert last["knn/test/top1"] == methods["knn"]["test"]["top1"]
