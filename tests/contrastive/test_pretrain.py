"""`ksse pretrain`, through the command line's entry point."""

import json
import math
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from ksse.cli.compose import compose
from ksse.cli.main import main
from ksse.data import Backbone, Digits, Folder, saved_backbone
from ksse.data.images import ImageArray
from ksse.data.views.augmentation import Augmentation
from ksse.errors import InputError
from ksse.features.load import load_features
from ksse.modules.pretraining.encoder import Encoder, Projector
from ksse.modules.pretraining.module import Pretraining, Training
from ksse.resources import shipped_directory
from tests.runs.harness import read_json
from tests.runs.wandb_server import offline_history


def pretrain(path, *overrides):
    return main(["pretrain", *overrides, f"hydra.run.dir={path}"])


def epochs(run):
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [row for row in rows if "epoch" in row]


def assert_same_weights(one, other):
    weights = (Encoder.load(run).state_dict() for run in (one, other))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def save_images(folder, count, seed, shape=lambda number: (8, 8)):
    folder.mkdir(parents=True)
    random = np.random.default_rng(seed)
    for number in range(count):
        pixels = random.integers(256, size=(*shape(number), 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.png")


def folder_settings(tiny, kind, path):
    general = [setting for setting in tiny if not setting.startswith("data.")]
    return [*general, f"data={kind}", f"data.path={path}", "training.epochs=1"]


def test_a_run_logs_each_epoch_and_leaves_test_unscored(pretrained):
    assert [(row["epoch"], "val/knn_top1" in row) for row in epochs(pretrained)] == [
        *((1, False), (2, True), (3, True))
    ]
    results = read_json(pretrained / "results.json")
    assert results["data"]["sizes"] == {"train": 110, "val": 10, "test": 30, "pretrain": 110}
    assert results["training"]["steps"] == 12
    assert results["data"]["channels"] == 96, "probes read the backbone, not the 8 outputs"
    assert [set(method) for method in results["methods"].values()] == [{"val", "details"}] * 2
    assert results["estimate_notes"].keys() >= {"eigenvalues", "eigengap", "alpha"}


@pytest.mark.parametrize("loss", ["spectral", "infonce"])
def test_training_lowers_the_loss(tiny, tmp_path, loss):
    easy = ["augmentation.crop_scale=[0.8,1]", "augmentation.flip_probability=0"]
    settings = [f"training.loss={loss}", "training.epochs=10", "training.optimizer=adamw"]
    assert pretrain(tmp_path, *tiny, *easy, *settings, "training.learning_rate=0.01") == 0
    losses = [row["loss"] for row in epochs(tmp_path)]
    assert losses[-1] < losses[0] - 0.5
    assert (losses[-1] > 0) == (loss == "infonce")


@pytest.mark.parametrize("name", ["backbone.pt", "checkpoint.pt"])
def test_the_checkpoint_is_a_backbone_for_a_run(pretrained, tiny, tmp_path, name):
    weights = pretrained / name
    source = Digits(train_per_class=12, test_per_class=3)
    backbone = saved_backbone(weights, precision="float32")
    extracted = load_features(source, backbone, cache_dir=tmp_path).test.features
    images = torch.from_numpy(source.read(tmp_path).test.items.pixels)[:, None] / 255
    expected = Encoder.load(pretrained).features(images)
    torch.testing.assert_close(extracted, expected, atol=1e-4, rtol=1e-3)
    chosen = ["backbone=pretrained", f"backbone.weights_path={weights}", *tiny[:3]]
    light = ["methods.ksse=null", "methods.ksse_inductive=null"]
    assert main([*chosen, *light, f"hydra.run.dir={tmp_path / 'run'}"]) == 0
    assert read_json(tmp_path / "run/results.json")["data"]["channels"] == 96


def test_a_checkpoint_is_measured_without_training(pretrained, tiny, tmp_path):
    assert pretrain(tmp_path, *tiny, f"checkpoint_path={pretrained}", "probe.test=true") == 0
    before, after = (read_json(run / "results.json") for run in (pretrained, tmp_path))
    assert after["training"] is None and after["estimates"] == before["estimates"]
    assert after["methods"]["linear_probe_vote"]["test"]["count"] == 30


def test_pretraining_can_start_from_an_earlier_backbone(pretrained, tiny, tmp_path):
    general = [setting for setting in tiny if "backbone." not in setting]
    start = ["backbone=pretrained", f"backbone.weights_path={pretrained / 'backbone.pt'}"]
    assert pretrain(tmp_path, *general, *start, "training.learning_rate=1e-9") == 0
    found, expected = (Encoder.load(run).network.parameters() for run in (tmp_path, pretrained))
    torch.testing.assert_close(list(found), list(expected))


def test_a_bare_backbone_is_not_taken_for_a_checkpoint(pretrained):
    with pytest.raises(InputError, match="without its projector"):
        Encoder.load(pretrained / "backbone.pt")


def test_shared_batch_norms_keep_the_activations_that_timm_fuses_into_them():
    backbone = Backbone("test_efficientnet", pretrained=False, size=32)
    encoder = Encoder(backbone, Projector([8]), Augmentation()).eval()
    images = torch.rand(2, 3, 32, 32)
    expected, names = encoder(images), list(encoder.state_dict())
    encoder.share_batch_norms()
    kinds = {type(layer) for layer in encoder.modules() if hasattr(layer, "running_mean")}
    assert kinds and all(issubclass(kind, torch.nn.SyncBatchNorm) for kind in kinds)
    assert torch.equal(encoder(images), expected) and list(encoder.state_dict()) == names


def test_the_vote_goes_to_the_majority_and_not_to_the_most_confident_view(pretrained):
    class Scripted:
        def predict_proba(self, features):
            majority, tie = [[0.5, 0.4, 0.1]] * 3 + [[0, 1, 0]], [[0.6, 0, 0.4], [0, 0, 1]] * 2
            return np.array(majority + tie)

    images = ImageArray(np.zeros((2, 8, 8), np.uint8), "blank")
    assert Encoder.load(pretrained).vote(Scripted(), images, views=4).argmax(1).tolist() == [0, 2]


def test_views_stay_with_their_image(pretrained):
    encoder = Encoder.load(pretrained)
    encoder.augmentation = Augmentation((1, 1), (1, 1), 0, jitter_probability=0)
    images = ImageArray(np.random.default_rng(0).integers(256, size=(5, 8, 8), dtype="u1"), "")
    plain = encoder.embed(images)
    assert (
        torch.cdist(encoder.embed(images, views=3), plain).argmin(2).T.tolist()
        == [list(range(5))] * 3
    )


def stopped_before(step, stop, path, *overrides):
    """The exit status of a run that gets the signal `stop`."""

    def interrupt(module, *_):
        if module.steps_done == step:
            signal.raise_signal(stop)

    # A test runner in the background starts with Ctrl-C ignored.
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Pretraining, "on_train_batch_start", interrupt)
        try:
            return pretrain(path, *overrides)
        except SystemExit as ending:
            return ending.code
        finally:
            assert signal.signal(signal.SIGINT, earlier) is signal.default_int_handler


def test_adamw_resumes_exactly_too(tiny, tmp_path):
    settings = [*tiny, "training.optimizer=adamw", "monitor.checkpoint_seconds=1e-9"]
    assert pretrain(tmp_path / "whole", *settings) == 0
    assert stopped_before(5, signal.SIGINT, tmp_path / "cut", *settings) == 130
    assert main(["resume", str(tmp_path / "cut")]) == 0
    assert_same_weights(tmp_path / "cut", tmp_path / "whole")


@pytest.mark.parametrize(
    ("step", "seconds", "stop"),
    [(6, 1e-9, signal.SIGINT), (8, 1e-9, signal.SIGTERM), (10, 1000, signal.SIGINT)],
)
def test_a_resumed_run_equals_an_uninterrupted_one(pretrained, tiny, tmp_path, step, seconds, stop):
    settings = [*tiny, f"monitor.checkpoint_seconds={seconds}"]
    assert stopped_before(step, stop, tmp_path / "run", *settings) == 128 + stop
    assert (tmp_path / "run/checkpoint.pt").exists() == (seconds < 1)
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    assert main(["resume", str(moved)]) == 0
    assert_same_weights(moved, pretrained)
    assert epochs(moved) == epochs(pretrained)
    found, expected = (read_json(run / "results.json") for run in (moved, pretrained))
    assert (found["methods"], found["estimates"]) == (expected["methods"], expected["estimates"])


def test_wandb_gets_the_epochs_and_the_estimates(pretrained, tiny, tmp_path, monkeypatch):
    for kind in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{kind}_DIR", str(tmp_path / "client"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    assert pretrain(tmp_path / "run", *tiny, "logger=wandb") == 0
    rows = offline_history(tmp_path / "run")
    results = read_json(pretrained / "results.json")
    expected = {
        "loss": [row["loss"] for row in epochs(pretrained)],
        "val/knn_top1": [row["val/knn_top1"] for row in epochs(pretrained)[1:]],
        "estimates/alpha": [results["estimates"]["alpha"]],
        "linear_probe_vote/val/top1": [results["methods"]["linear_probe_vote"]["val"]["top1"]],
    }
    assert {name: [row[name] for row in rows if name in row] for name in expected} == expected


def test_two_devices_share_a_run_that_stops_and_resumes(pretrained, tiny, tmp_path):
    ksse = [sys.executable, "-m", "ksse"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    settings = [*tiny, "compute.devices=2", "monitor.checkpoint_seconds=1e-9"]
    command = [*ksse, "pretrain", *settings, f"hydra.run.dir={tmp_path}"]
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as leader:
        assert any(line.startswith("Saved step 2 ") for line in leader.stderr)
        leader.terminate()
        leader.stderr.read()  # It ends once both ranks have gone.
    assert leader.returncode != 0
    subprocess.run([*ksse, "resume", tmp_path], env=environment, check=True, timeout=900)
    assert read_json(tmp_path / "results.json")["training"]["steps"] == 12
    # On a CPU each rank normalises its own half of a batch, so the runs are only alike.
    found, expected = ([row["loss"] for row in epochs(run)] for run in (tmp_path, pretrained))
    assert found == pytest.approx(expected, abs=0.2) and found != expected


def test_pretraining_never_sees_the_test_split_that_a_later_run_cuts(tiny, tmp_path, monkeypatch):
    for seed, name in enumerate("ab"):
        save_images(tmp_path / "images" / name, 10, seed)
    seen = []
    monkeypatch.setattr(Pretraining, "on_train_start", lambda self: seen.append(self))
    extra = [f"data.unlabelled_path={tmp_path / 'copies'}", "seed=3"]
    save_images(tmp_path / "copies", 10, seed=0)
    settings = folder_settings(tiny, "folder", tmp_path / "images")
    assert pretrain(tmp_path / "run", *settings, *extra) == 0
    backbone = saved_backbone(tmp_path / "run/backbone.pt", precision="float32")
    sets = load_features(Folder(tmp_path / "images"), backbone, cache_dir=tmp_path)
    pixels = torch.from_numpy(seen[0].images.pixels[seen[0].rows]).permute(0, 3, 1, 2)
    learned = Encoder.load(tmp_path / "run").features(pixels / 255)

    def was_seen(split):
        return (split.features[:, None] - learned).abs().amax(2).amin(1) < 1e-4

    assert not was_seen(sets.test).any()
    assert was_seen(sets.train).sum() >= len(sets.train) - 2


def test_a_folder_without_labels_with_mixed_sizes_and_a_damaged_file(tiny, tmp_path, capsys):
    save_images(tmp_path / "images", 12, 0, lambda number: (20 + number, 40 - number))
    damaged = tmp_path / "images/3.png"
    damaged.write_bytes(damaged.read_bytes()[:200])
    settings = [*folder_settings(tiny, "unlabelled", tmp_path / "images"), "backbone.size=8"]
    assert pretrain(tmp_path / "refused", *settings) == 1
    assert "3.png" in capsys.readouterr().err
    assert pretrain(tmp_path / "run", *settings, "data.skip_corrupt=true", "compute.workers=1") == 0
    results = read_json(tmp_path / "run/results.json")
    assert (results["training"]["images"], results["methods"]) == (10, {})
    assert "Skipped 1 " in results["data"]["notes"][0]


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("training.loss=triplet", "spectral or infonce"),
        ("training.batch_size=1", "training.batch_size"),
        ("training.learning_rate=1e30", "not finite"),
        ("projector.mu=0", "mu"),
        ("probe.views=1", "probe.views"),
        ("backbone.name=no_such_model", "no_such_model"),
        ("backbone.name=test_convnext", "set backbone.size"),
        ("checkpoint_path=nowhere", "does not exist"),
    ],
)
def test_bad_settings_get_one_line(tiny, tmp_path, capsys, setting, cause):
    assert pretrain(tmp_path, *tiny, setting) == 1
    last = capsys.readouterr().err.splitlines()[-1]
    assert last.startswith("ksse: error: ") and cause in last
    assert not (tmp_path / "backbone.pt").exists()


def test_the_schedule_warms_up_and_follows_a_cosine():
    settings = Training(epochs=800, warmup_epochs=10, learning_rate=0.06)
    rates = [settings.rate(step, 97) for step in (0, 484, 969, 970 + 395 * 97, 800 * 97 - 1)]
    assert rates == pytest.approx([0.06 / 970, 0.03, 0.06, 0.03, 0], abs=1e-9)


@pytest.mark.parametrize("path", sorted(shipped_directory("configs").glob("pretrain_*.yaml")))
def test_recipes_set_only_known_keys(path):
    recipe = compose("pretrain", ["-cn", path.stem, "data.path=here"])
    default = compose("pretrain", [])
    assert recipe.keys() == default.keys()
    for section in {key for key, value in default.items() if isinstance(value, dict)} - {"data"}:
        assert recipe[section].keys() == default[section].keys()
    assert math.isfinite(Training(**recipe["training"]).rate(0, 100))
