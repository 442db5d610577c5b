"""Files that version 1 wrote must open in every later release. Never write the archive again."""

import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch

from ksse import load_model
from ksse.data import Digits, load_features, saved_backbone
from ksse.modules.pretraining.encoder import Encoder
from tests.runs.harness import read_json


@pytest.fixture(autouse=True)
def unpacked(tmp_path):
    with tarfile.open(Path(__file__).with_name("version_1.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")


def features(root, cache):
    backbone = saved_backbone(root / "pretraining/backbone.pt", "float32")
    return load_features(Digits(train_per_class=6, test_per_class=2), backbone, cache_dir=cache)


def test_the_cache_serves_what_the_stored_backbone_computes(tmp_path, monkeypatch):
    computed = features(tmp_path, tmp_path / "empty")
    monkeypatch.delattr("ksse.modules.extraction.fill_store")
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
