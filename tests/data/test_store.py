import os
import shutil
from dataclasses import replace
from functools import partial

import pytest
import torch

from ksse.data import Compute, images, survey
from ksse.data.network import create_network
from ksse.errors import InputError
from tests.data.pictures import TINY, assert_same_sets, picture, rows_of, save, stored_keys

IMAGES = 24


@pytest.fixture(params=["fresh", "settled"])
def age(request, monkeypatch):
    """Old files are known by their time stamps, and files just written are read again."""
    if request.param == "settled":
        monkeypatch.setattr(survey, "SETTLING_NANOSECONDS", 0)


def forbid(monkeypatch, *targets):
    for target in targets:
        monkeypatch.setattr(target, lambda *_, name=target: pytest.fail(f"{name} was called"))


def test_a_second_job_reads_no_image_and_builds_no_network(root, load, monkeypatch):
    monkeypatch.setattr(survey, "SETTLING_NANOSECONDS", 0)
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


@pytest.mark.parametrize("read_ahead", [1, 10**9])
def test_an_image_that_changes_during_extraction_is_not_stored_as_the_old_one(
    root, tmp_path, load, clean, monkeypatch, read_ahead
):
    def create_and_change(backbone):
        save(picture("late"), root / "test/cat/00.png")
        return create_network(backbone)

    original = shutil.copytree(root, tmp_path / "original")
    with monkeypatch.context() as patch:
        patch.setattr(survey, "READ_AHEAD_BYTES", read_ahead)
        patch.setattr("ksse.data.network.create_network", create_and_change)
        load(root)
    assert_same_sets(load(original), clean)
    assert_same_sets(load(root), load(root, cache_dir=tmp_path / "empty"))


@pytest.mark.parametrize("read_ahead", [1, 10**9])
def test_each_file_is_read_once(root, tmp_path, load, cache, clean, monkeypatch, read_ahead):
    monkeypatch.setattr(survey, "SETTLING_NANOSECONDS", 0)
    monkeypatch.setattr(survey, "READ_AHEAD_BYTES", read_ahead)
    reads, read = [], images.read_image_file
    monkeypatch.setattr(images, "read_image_file", lambda path: reads.append(path) or read(path))
    assert_same_sets(load(root), clean)
    assert_same_sets(load(root), clean)
    assert len(reads) == len(set(reads)) == IMAGES
    load(root.rename(tmp_path / "moved"))
    assert len(stored_keys(cache)) == IMAGES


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


@pytest.mark.parametrize("suffix", ["npy", "pt"])
@pytest.mark.parametrize("place", [0.001, 0.3, 0.999])
def test_a_shard_with_one_changed_bit_is_computed_again(root, load, cache, clean, suffix, place):
    load(root)
    path = next(cache.glob(f"features/*/*.{suffix}"))
    content = bytearray(path.read_bytes())
    content[int(place * len(content))] ^= 1
    path.write_bytes(content)
    assert_same_sets(load(root), clean)
    assert len(list(cache.glob("features/*/*.npy"))) == (1 if suffix == "npy" else 2)
    assert suffix == "pt" or not path.exists()


@pytest.mark.parametrize("precision", ["auto", "float16"])
def test_an_overflow_in_float16_is_never_stored(
    root, tmp_path, load, cache, monkeypatch, precision
):
    monkeypatch.setattr(Compute, "fastest_precision", lambda _: "float16")
    weights = create_network(TINY).state_dict()
    weights["conv_stem.weight"] *= 1e6
    torch.save(weights, tmp_path / "large.pt")
    backbone = replace(TINY, weights_path=tmp_path / "large.pt", precision=precision)
    if precision == "auto":
        assert load(root, backbone).train.features.isfinite().all()
    else:
        with pytest.raises(InputError, match="infinite features in float16"):
            load(root, backbone)
    assert not list(cache.glob("features/*-float16-*/*"))


def test_float32_features_ignore_the_callers_reduced_precision(
    root, load, clean, monkeypatch, request
):
    seen, flags = set(), (torch.backends.cudnn.conv, torch.backends.cuda.matmul)
    for flag in flags:
        request.addfinalizer(partial(setattr, flag, "fp32_precision", flag.fp32_precision))
        flag.fp32_precision = "tf32"
    monkeypatch.setattr(
        "ksse.modules.extraction.pooled",
        lambda x, *_: seen.update(f.fp32_precision for f in flags) or x,
    )
    assert_same_sets(load(root), clean)
    assert seen == {"ieee"} and {flag.fp32_precision for flag in flags} == {"tf32"}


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
