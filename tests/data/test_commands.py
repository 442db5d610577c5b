"""`ksse extract`, `predict`, `embed` and `cache`, and a saved model in Python."""

import csv
import io
import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from ksse import load_model
from ksse.data import FeatureFile, list_images
from ksse.data.cache import exclusively
from ksse.data.network import create_network
from tests.data.pictures import (
    TINY,
    TINY_OVERRIDES,
    picture,
    rows_of,
    save,
    split_folders,
    stored_keys,
)

CLASSES = ("007", "=1+1", 'é, "quoted"')
AS_WRITTEN = ("007", "'=1+1", 'é, "quoted"')


def table(text):
    return list(csv.DictReader(io.StringIO(text, newline="")))


def test_extract_fills_the_cache_and_exports_what_a_run_reads(
    ksse, root, load, cache, clean, tmp_path
):
    command = ["extract", "data=folder", f"data.path={root}", *TINY_OVERRIDES]
    assert "18 train, 6 test" in ksse(*command, "output_path=out.npz").succeeded().out
    assert load(root).fingerprint == clean.fingerprint
    assert len(stored_keys(cache)) == 24
    exported = load(FeatureFile(tmp_path / "out.npz"))
    assert rows_of(exported, "train", "val") == rows_of(clean, "train", "val")
    assert rows_of(exported, "test") == rows_of(clean, "test")
    ksse(*command, "output_path=out.npz").refused("out.npz exists")


def test_exported_features_keep_the_test_split_that_was_cut_from_the_images(
    ksse, root, load, tmp_path
):
    unsplit = ["data=folder", f"data.path={root / 'train'}"]
    ksse("extract", *unsplit, *TINY_OVERRIDES, "output_path=out.npz").succeeded()
    exported = load(FeatureFile(tmp_path / "out.npz"))
    assert rows_of(exported, "test") == rows_of(load(root / "train"), "test")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (["+output=x.npz"], "no key output"),
        (["data=folder"], "data.path is required"),
        (["data=folder", "data.path=nowhere"], "nowhere does not exist"),
        (["backbone.sise=32"], "backbone.size"),
        (["extraction.devices=0"], "devices must be"),
        (["output_path=out.txt"], ".npz"),
    ],
)
def test_extract_refuses_bad_settings_in_one_line(ksse, settings, cause):
    ksse("extract", *settings).refused(cause)


@pytest.fixture(scope="module")
def shelf(tmp_path_factory):
    return tmp_path_factory.mktemp("trained")


@pytest.fixture
def trained(ksse, shelf):
    """A finished run, made once, whose local weights and feature cache are gone."""
    if not (shelf / "run").exists():
        root = split_folders(shelf / "images", CLASSES, train=25, test=3)
        torch.save(create_network(TINY).state_dict(), shelf / "weights.pt")
        settings = ["data=folder", f"data.path={root}", f"cache_dir={shelf / 'cache'}"]
        settings += [*TINY_OVERRIDES, f"backbone.weights_path={shelf / 'weights.pt'}"]
        ksse("extract", *settings, f"output_path={shelf / 'features.npz'}").succeeded()
        ksse(*settings, f"hydra.run.dir={shelf / 'run'}").succeeded()
        (shelf / "weights.pt").unlink()
        shutil.rmtree(shelf / "cache")
    return shelf / "run"


def test_a_copied_model_gives_its_runs_predictions(ksse, trained, shelf, tmp_path):
    shutil.copy(trained / "model.pt", tmp_path / "copy.pt")
    shutil.copytree(shelf / "images/test", tmp_path / "new")
    stored = torch.load(trained / "predictions.pt", weights_only=True)["test"]["methods"]
    for method in ("ksse", "ksse_inductive", "linear_probe"):
        rows = table(ksse("predict", "copy.pt", "new", "--method", method).succeeded().out)
        assert [row["path"] for row in rows] == [
            f"new/{c}/0{i}.png" for c in CLASSES for i in range(3)
        ]
        assert [row["class"] for row in rows] == [name for name in AS_WRITTEN for _ in range(3)]
        found = [float(row["probability"]) for row in rows]
        assert np.allclose(found, stored[method]["probabilities"][:, 0], atol=1e-4)


def test_one_image_and_the_most_probable_classes_into_a_file(ksse, trained, shelf, tmp_path):
    image = shelf / "images/test/007/00.png"
    assert ksse("predict", trained, image, "--top", 9, "-o", "out.csv").succeeded().out == ""
    (row,) = table((tmp_path / "out.csv").read_text(encoding="utf-8-sig"))
    assert (row["path"], row["class"]) == (str(image), "007")
    assert {row["class"], row["class_2"], row["class_3"]} == set(AS_WRITTEN)
    probabilities = [float(value) for key, value in row.items() if key.startswith("probability")]
    assert probabilities == sorted(probabilities, reverse=True)
    assert sum(probabilities) == pytest.approx(1, abs=1e-5)


def test_features_stand_in_for_images(ksse, trained, shelf, tmp_path):
    rows = table(ksse("predict", trained, shelf / "features.npz").succeeded().out)
    assert [row["class"] for row in rows] == [name for name in AS_WRITTEN for _ in range(3)]
    np.save(tmp_path / "one.npy", np.load(shelf / "features.npz")["test_features"][0])
    (row,) = table(ksse("predict", trained, "one.npy").succeeded().out)
    assert (row["path"], row["class"]) == ("one.npy[0]", "007")
    np.save(tmp_path / "narrow.npy", np.ones((2, 7)))
    ksse("predict", trained, "narrow.npy").refused("7")


def test_a_corrupt_image_stops_predict_unless_skipped(ksse, trained, shelf, tmp_path):
    folder = shutil.copytree(shelf / "images/test", tmp_path / "new")
    whole = ksse("predict", trained, "new").succeeded().out
    (folder / "007/00 bad.jpg").write_text("not an image")
    ksse("predict", trained, "new", "-o", "out.csv").refused("00 bad.jpg", "--skip-corrupt")
    assert not (tmp_path / "out.csv").exists()
    skipping = ksse("predict", trained, "new", "--skip-corrupt").succeeded()
    assert skipping.out == whole
    assert "Skipped 1 unreadable" in skipping.err


def test_predict_refuses_bad_input_in_one_line(ksse, trained, tmp_path):
    save(picture("query"), tmp_path / "new/a.png")
    (tmp_path / "empty").mkdir()
    torch.save({k: v + 1 for k, v in create_network(TINY).state_dict().items()}, "other.pt")
    ksse("predict", "nowhere", "new").refused("nowhere does not exist")
    ksse("predict", "other.pt", "new").refused("not a ksse-model file")
    ksse("predict", trained, "nowhere").refused("nowhere does not exist")
    ksse("predict", trained, "empty").refused("holds no images")
    ksse("predict", trained, "new", "--method", "kse").refused("ksse_inductive")
    ksse("predict", trained, "new", "--top", 0).refused("--top")
    ksse("predict", trained, "new", "--weights", "other.pt").refused("original weights")
    ksse("predict", trained, "new", "--device", "cuda:99").refused("cuda:99")


def test_a_model_names_the_classes_of_images_in_any_form(trained, shelf, cache):
    model, folder = load_model(trained, cache_dir=cache), shelf / "images/test"
    truth = [name for name in CLASSES for _ in range(3)]
    opened = [Image.open(path) for path in list_images(folder)]
    features = np.load(shelf / "features.npz")["test_features"]
    for images in (folder, list_images(folder), opened, np.stack(opened), features):
        assert model.predict(images).tolist() == truth
    assert model.predict(opened[::-1], "linear_probe").tolist() == truth[::-1]
    assert model.predict(opened[-1]).tolist() == truth[-1:]


def test_embed_writes_the_fitted_embedding_in_input_order(ksse, trained, shelf, tmp_path):
    folder = shelf / "images/test"
    ksse("embed", trained, folder, "-o", "out.npz", "--method", "ksse_inductive").succeeded()
    written = np.load(tmp_path / "out.npz")
    assert written["paths"].tolist() == list_images(folder)
    features = np.load(shelf / "features.npz")["test_features"]
    transformer = load_model(trained).estimator("ksse_inductive").embedding_
    one_by_one = np.concatenate([transformer.transform(row[None]) for row in features])
    np.testing.assert_allclose(written["embedding"], one_by_one, rtol=1e-3, atol=1e-5)
    ksse("embed", trained, folder, "-o", "out.npz", "--method", "knn").refused("ksse_inductive")
    ksse("embed", trained, "out.npz", "-o", "out.npz").refused("overwrite")


@pytest.mark.parametrize("place", [0, 0.01, 0.5, 0.9999])
@pytest.mark.parametrize("checksum", [True, False])
def test_a_model_with_a_changed_byte_is_refused(ksse, trained, shelf, tmp_path, place, checksum):
    content = bytearray((trained / "model.pt").read_bytes())
    position = int(place * len(content))
    if not checksum:  # as version 1 wrote it
        stored = torch.load(trained / "model.pt")
        torch.save(stored, file := io.BytesIO())
        content, weights = bytearray(file.getvalue()), stored["backbone"]["weights_file"].numpy()
        position = content.index(weights.tobytes()) + int(place * len(weights))
    content[position] ^= 1
    (tmp_path / "model.pt").write_bytes(content)
    ksse("predict", "model.pt", shelf / "features.npz").refused("model.pt", "damaged")


def test_a_run_says_what_it_understood_before_extracting(ksse, root):
    (root / "train/cat/more.zip").write_text("")
    (root / "README.txt").write_text("")
    said = ksse("extract", "data=folder", f"data.path={root}", *TINY_OVERRIDES).succeeded().err
    for phrase in ("18 train, 6 test", "3 classes (cat, dog, owl)", "more.zip", "README.txt"):
        assert phrase in said.partition("Extracting")[0]


def test_cache_lists_and_prunes_only_what_was_asked(ksse, root, load, cache):
    load(root)
    [old] = (cache / "features").iterdir()
    load(root, replace(TINY, seed=1))
    (mine := cache / "features/mine").mkdir()
    (partial := old / ".partial-1-2.npy").touch()
    assert ksse("cache").succeeded().out.count(" 24  ") == 2
    ksse("cache", "prune").succeeded()
    assert not partial.exists() and len(stored_keys(cache)) == 48
    os.utime(old, (0, 0))
    assert old.name[-32:-24] in ksse("cache", "prune", "--older-than", 9, "--dry-run").out
    with exclusively(cache, "job", "working"):
        ksse("cache", "prune", "--all").refused("a job is writing")
    ksse("cache", "prune", "resnet").refused("nothing called 'resnet'")
    ksse("cache", "prune", "--older-than", 9).succeeded()
    assert not old.exists() and len(stored_keys(cache)) == 24
    ksse("cache", "prune", "--all").succeeded()
    assert list((cache / "features").iterdir()) == [mine]
    assert "holds nothing" in ksse("cache").out
