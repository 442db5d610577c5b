"""Files that version 1 wrote must open in every later release. Never write the archives again."""

import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
import xxhash

from ksse import load_model
from ksse.cli.compose import build
from ksse.data import CIFAR10, Digits, saved_backbone
from ksse.data.survey import FILE_DIGESTS
from ksse.diagnose.diagnosis import DIAGNOSIS
from ksse.features.load import load_features
from ksse.modules.pretraining.encoder import Encoder
from ksse.runs.directory import RunDirectory
from tests.runs.harness import assert_same_predictions, read_json


@pytest.fixture(autouse=True)
def unpacked(tmp_path):
    for name in "version_1.tar.gz", "version_1_second.tar.gz":
        with tarfile.open(Path(__file__).with_name(name)) as archive:
            archive.extractall(tmp_path, filter="data")


def features(root, cache):
    backbone = saved_backbone(root / "pretraining/backbone.pt", "float32")
    return load_features(Digits(train_per_class=6, test_per_class=2), backbone, cache_dir=cache)


def test_the_cache_serves_what_the_stored_backbone_computes(tmp_path, monkeypatch):
    computed = features(tmp_path, tmp_path / "empty")
    monkeypatch.delattr("ksse.features.writing.fill_store")
    cached = features(tmp_path, tmp_path / "cache")
    assert cached.fingerprint == read_json(tmp_path / "run/run.json")["data_fingerprint"]
    torch.testing.assert_close(cached.test.features, computed.test.features, rtol=1e-3, atol=1e-4)


def test_every_stored_head_repeats_its_predictions(tmp_path):
    model, queries = load_model(tmp_path / "run"), features(tmp_path, tmp_path / "cache").test
    stored = torch.load(tmp_path / "run/predictions.pt")["test"]["methods"]
    assert set(model.methods) == set(stored) and len(stored) == 6
    for method, then in stored.items():
        now = model.predict_proba(queries.features, method)
        found = np.take_along_axis(now, then["classes"].numpy(), 1)
        np.testing.assert_allclose(found, then["probabilities"], atol=0.02, err_msg=method)


def test_a_killed_sweep_resumes_and_is_reported(ksse, tmp_path):
    moved = "cache_dir=cache", "backbone.weights_path=pretraining/backbone.pt"
    resumed = ksse("resume", "sweep", *moved).succeeded()
    assert "Fitting knn" in resumed.err and "Fitting ksse" not in resumed.err
    ksse("report", "sweep", "--test").succeeded()
    assert read_json(tmp_path / "sweep/1/run.json")["state"] == "finished"


def test_a_pretraining_checkpoint_holds_the_final_backbone(tmp_path):
    images = Digits(train_per_class=6, test_per_class=2).read(tmp_path).test.items
    embedded = Encoder.load(tmp_path / "pretraining").embed(images)
    expected = features(tmp_path, tmp_path / "cache").test.features
    assert torch.cosine_similarity(embedded, expected).min() > 0.99


@pytest.mark.parametrize("name", ["planned/run", "planned/audit", "planned/pretrain", "sweep/1"])
def test_every_stored_target_still_builds(tmp_path, name):
    directory = RunDirectory(tmp_path / name)
    directory.check_config()
    config = {key: value for key, value in directory.config.items() if key != "backbone"}
    assert "ksse.runs." in (directory.path / "config.yaml").read_text()
    assert "ksse.runs." not in repr(config) and "'_target_'" not in repr(build(config))


def test_a_planned_run_resumes_and_a_copy_of_its_config_starts_another(ksse, tmp_path):
    (tmp_path / "copy.yaml").write_text((tmp_path / "planned/run/config.yaml").read_text())
    ksse("resume", "planned/run", "data.path=features.npz").succeeded()
    ksse("--from", "copy.yaml", "data.path=features.npz", "hydra.run.dir=again").succeeded()
    assert_same_predictions(tmp_path / "planned/run", tmp_path / "again")


def test_a_stored_selection_still_names_the_winner(ksse, tmp_path):
    before = read_json(tmp_path / "selected/selection.json")
    report = ksse("report", "selected", "--test").succeeded()
    assert before["choices"]["graph.column_weight"] in report.out and "Fitting" not in report.err
    assert read_json(tmp_path / "selected/selection.json")["time"] == before["time"]


def test_a_stored_diagnosis_file_digests_and_image_arrays_open(tmp_path):
    diagnosis = DIAGNOSIS.load(tmp_path / "selected/0/diagnosis/diagnosis.json")
    assert diagnosis["settings"]["longest_cycle"] == 4
    [record] = (tmp_path / "cache/files").iterdir()
    files = sorted((tmp_path / "photos").glob("*/*.png"))
    expected = [list(xxhash.xxh3_128_digest(path.read_bytes())) for path in files]
    assert FILE_DIGESTS.load(record)["keys"].tolist() == expected
    data = CIFAR10().read(tmp_path / "cache")
    assert data.test.labels.tolist() == ["cat", "ship", "cat", "ship"]
    assert data.test.items.pixels.flatten()[:300].tolist() == [n % 256 for n in range(300)]
