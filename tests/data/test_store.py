import os
import shutil
from dataclasses import replace

import pytest
import torch

from ksse.data import Compute, images
from ksse.data.network import create_network
from ksse.errors import InputError
from tests.data.pictures import TINY, assert_same_sets, picture, rows_of, save, stored_keys

IMAGES = 24


@pytest.fixture(params=["fresh", "settled"])
def age(request, monkeypatch):
    """Old files are known by their time stamps, and files just written are read again."""
    if request.param == "settled":
        monkeypatch.setattr(images, "SETTLING_NANOSECONDS", 0)


def forbid(monkeypatch, *targets):
    for target in targets:
        monkeypatch.setattr(target, lambda *_, name=target: pytest.fail(f"{name} was called"))


def test_a_second_job_reads_no_image_and_builds_no_network(root, load, monkeypatch):
    monkeypatch.setattr(images, "SETTLING_NANOSECONDS", 0)
    first = load(root)
    forbid(monkeypatch, "ksse.data.network.create_network", "PIL.Image.open")
    assert load(root).fingerprint == first.fingerprint


def test_only_what_changed_is_extracted_and_nothing_is_stale(root, tmp_path, load, cache, age):
    before = load(root)
    save(picture("new"), root / "train/cat/new.png")
    save(picture("other"), root / "test/dog/00.png")
    (root / "train/owl/01.png").unlink()
    (root / "train/dog/02.png").rename(root / "train/owl/moved.png")
    after = load(root)
    assert len(stored_keys(cache)) == IMAGES + 2
    assert after.source_fingerprint != before.source_fingerprint
    assert_same_sets(after, load(root, cache_dir=tmp_path / "empty"))


def test_a_replacement_of_equal_size_and_date_is_noticed(root, tmp_path, load, age):
    path = save(picture("one"), root / "test/cat/a.bmp")
    before, status = load(root), path.stat()
    save(picture("two"), path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert path.stat().st_size == status.st_size
    assert rows_of(load(root), "test") != rows_of(before, "test")


def test_an_image_that_changes_during_extraction_is_not_stored_as_the_old_one(
    root, load, monkeypatch
):
    def create_and_change(backbone):
        save(picture("late"), root / "test/cat/00.png")
        return create_network(backbone)

    monkeypatch.setattr("ksse.data.network.create_network", create_and_change)
    with pytest.raises(InputError, match=r"00\.png changed while"):
        load(root)


def test_a_moved_folder_and_copies_are_not_extracted_again(root, tmp_path, load, cache):
    shutil.copy(root / "train/cat/00.png", root / "train/cat/copy.png")
    load(root)
    load(root.rename(tmp_path / "moved"))
    assert len(stored_keys(cache)) == IMAGES


@pytest.mark.parametrize(
    "change",
    [
        *({"seed": 1}, {"size": 40}, {"crop": 0.8}, {"interpolation": "nearest"}),
        *({"mean": [0, 0, 0]}, {"precision": "bfloat16"}),
    ],
)
def test_weights_preprocessing_and_precision_each_have_their_own_features(root, load, change):
    first, second = load(root), load(root, replace(TINY, **change))
    assert not torch.equal(first.test.features, second.test.features)
    assert first.validation_indices == second.validation_indices


def test_weights_count_by_their_values_not_their_file(root, tmp_path, load, cache, clean):
    backbone = replace(TINY, weights_path=tmp_path / "weights.pt")
    load(root)
    torch.save(create_network(TINY).state_dict(), backbone.weights_path)
    assert_same_sets(load(root, backbone), clean)
    assert len(stored_keys(cache)) == IMAGES
    torch.save(create_network(replace(TINY, seed=1)).state_dict(), backbone.weights_path)
    assert not torch.equal(load(root, backbone).test.features, clean.test.features)


def test_auto_completes_a_set_that_another_machine_made(root, load, cache, monkeypatch):
    monkeypatch.setattr(Compute, "fastest_precision", lambda _: "float32")
    load(root, replace(TINY, precision="bfloat16"))
    save(picture("new"), root / "train/cat/new.png")
    assert load(root, replace(TINY, precision="auto")).backbone["precision"] == "bfloat16"
    assert len(stored_keys(cache)) == IMAGES + 1


@pytest.mark.parametrize(
    "victim", ["features/*/*.npy", "features/*/*.pt", "backbones/*", "files/*"]
)
def test_a_damaged_cache_mends_itself(root, load, cache, clean, victim):
    load(root)
    path = next(cache.glob(victim))
    path.write_bytes(path.read_bytes()[:200])
    assert_same_sets(load(root), clean)


def test_features_that_cannot_fit_are_refused_and_stay_cached(root, load, cache, monkeypatch):
    load(root)
    monkeypatch.setattr("ksse.memory._room", lambda: 1000)
    with pytest.raises(InputError, match="images' features would take"):
        load(root)
    assert len(stored_keys(cache)) == IMAGES


def test_a_batch_that_cannot_fit_is_refused(root, load):
    with pytest.raises(InputError, match="a batch of 1,000,000,000,000 images would take"):
        load(root, compute=Compute(batch_size=10**12))


def test_extraction_leaves_the_callers_random_stream_alone(root, load):
    before = torch.get_rng_state()
    load(root)
    assert torch.equal(torch.get_rng_state(), before)
