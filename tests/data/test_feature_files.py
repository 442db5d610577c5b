import io
import pickle
import zipfile

import numpy as np
import pytest
import safetensors.numpy
import torch

from ksse import memory
from ksse.data import FeatureFile
from ksse.errors import InputError
from tests.data.pictures import assert_same_sets, noted, rows_of


@pytest.fixture
def arrays():
    """Values that half precision holds exactly."""
    draw = np.random.default_rng(0).normal
    return {
        "train_features": draw(size=(30, 5)).astype(np.float16).astype(np.float32),
        "train_labels": np.repeat(np.arange(3), 10),
        "test_features": draw(size=(6, 5)).astype(np.float16).astype(np.float32),
        "test_labels": np.repeat(np.arange(3), 2),
    }


@pytest.fixture
def read(tmp_path, load):
    def sets(arrays, kind="npz", **settings):
        path = tmp_path / f"features.{kind}"
        if kind == "npz":
            np.savez_compressed(path, **arrays)
        elif kind == "pt":
            torch.save(
                {k: torch.tensor(v) if v.ndim == 2 else v.tolist() for k, v in arrays.items()}, path
            )
        elif kind == "safetensors":
            safetensors.numpy.save_file(arrays, path)
        else:
            path.mkdir(exist_ok=True)
            for name, values in arrays.items():
                np.save(path / f"{name}.npy", values)
        return load(FeatureFile(path), **settings)

    return sets


def changed(arrays, kind, change):
    return {name: change(values) if kind in name else values for name, values in arrays.items()}


def assert_same_rows(sets, reference, scale=1.0):
    for split in ("train", "val", "test"):
        one, other = getattr(sets, split), getattr(reference, split)
        torch.testing.assert_close(one.features.float(), other.features * scale)
        assert torch.equal(one.labels, other.labels)


@pytest.mark.parametrize("kind", ["npz", "pt", "safetensors", "folder"])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_every_format_and_precision_gives_the_same_rows(arrays, read, kind, dtype):
    sets = read(changed(arrays, "features", lambda x: x.astype(dtype)), kind)
    assert np.array_equal(sets.test.features, arrays["test_features"])
    assert np.array_equal(sets.val.features, arrays["train_features"][sets.validation_indices])
    assert sets.train.features.dtype == (torch.float64 if dtype is np.float64 else torch.float32)
    assert_same_rows(sets, read(arrays))


@pytest.mark.parametrize("change", [np.asfortranarray, lambda x: x.astype(">f4")])
@pytest.mark.parametrize("kind", ["npz", "folder"])
def test_memory_layout_does_not_matter(arrays, read, change, kind):
    assert_same_sets(read(changed(arrays, "features", change), kind), read(arrays))


@pytest.mark.parametrize("scale", [1000, 0.001])
def test_scale_does_not_move_the_splits(arrays, read, scale):
    scaled = read(changed(arrays, "features", lambda x: x * scale), labels_per_class=3)
    assert_same_rows(scaled, read(arrays, labels_per_class=3), scale)


def test_row_order_does_not_move_the_splits(arrays, read):
    order = np.random.default_rng(1).permutation(30)
    assert_same_sets(read(changed(arrays, "train", lambda x: x[order])), read(arrays))


@pytest.mark.parametrize(
    ("change", "names"),
    [
        (lambda y: np.array(["cat", "dog", "é"])[y], ["cat", "dog", "é"]),
        (lambda y: np.array([b"cat", b"dog", b"owl"])[y], ["cat", "dog", "owl"]),
        (lambda y: np.array([-5, 9, 10**12])[y], ["-5", "9", "1000000000000"]),
        (lambda y: y[:, None].astype(np.float32), ["0", "1", "2"]),
        (lambda y: y - 1, ["-1", "0", "1"]),
    ],
)
def test_labels_may_be_text_or_gapped(arrays, read, change, names):
    sets = read(changed(arrays, "labels", change))
    assert sets.class_names == names
    assert_same_rows(sets, read(arrays))


def test_usual_keys_and_class_names(arrays, read):
    renamed = dict(zip(("X_train", "y_train", "X_val", "y_val"), arrays.values(), strict=True))
    sets = read(renamed | {"class_names": np.array(["a", "b", "c"]), "other": np.array([{}])})
    assert sets.class_names == ["a", "b", "c"]
    assert_same_rows(sets, read(arrays))


def test_one_npy_file_with_its_labels(arrays, tmp_path, load):
    np.save(tmp_path / "x.npy", arrays["train_features"])
    np.save(tmp_path / "y.npy", arrays["train_labels"])
    before = (tmp_path / "x.npy").read_bytes()
    sets = load(FeatureFile(tmp_path / "x.npy", tmp_path / "y.npy"))
    assert len(set(rows_of(sets, "train", "val", "test"))) == 30
    sets.train.features.zero_()
    assert (tmp_path / "x.npy").read_bytes() == before
    with pytest.raises(InputError, match=r"data\.labels_path"):
        load(FeatureFile(tmp_path / "x.npy"))


def test_awkward_rows_are_kept(arrays, read):
    arrays["train_features"][:, 2] = 1  # a constant channel
    arrays["train_features"][1:5] = arrays["train_features"][0]
    arrays["train_labels"][-1] = 3  # a class of one
    sets = read(changed(arrays, "test", lambda x: x[:1]))
    assert (len(sets.train) + len(sets.val), len(sets.test)) == (30, 1)
    assert 3 in sets.train.labels
    assert not set(rows_of(sets, "train")) & set(rows_of(sets, "val"))


@pytest.mark.parametrize("kind", [int, str])
def test_label_minus_one_means_unlabelled(arrays, read, kind):
    arrays["train_labels"][[0, 15]] = -1
    arrays = changed(arrays, "labels", lambda y: y.astype(kind))
    sets = read(arrays | {"unlabelled_features": np.ones((1, 5), np.float32)})
    assert sets.class_names == ["0", "1", "2"]
    assert np.array_equal(sets.unlabelled, [*arrays["train_features"][[0, 15]], np.ones(5)])


def test_a_row_in_train_and_test_is_reported(arrays, read):
    arrays["test_features"][4] = arrays["train_features"][22]
    assert noted(read(arrays), "test row 4 is the same as train row 22")


@pytest.mark.parametrize(
    ("key", "change", "cause"),
    [
        ("train_features", lambda x: np.where(x == x[3, 1], np.nan, x), "NaN.* row 3, column 1"),
        ("test_features", lambda x: np.where(x > 0, np.inf, x), "test_features.*infinite"),
        ("test_features", lambda x: x[:, :4], "5 in train, 4 in test"),
        ("train_features", lambda x: x[:, :, None], r"shape \(samples, channels\)"),
        ("train_features", lambda x: x.astype(str), "real numbers"),
        ("train_features", None, "no array called train_features"),
        ("train_labels", lambda y: y[1:], r"shape \(29,\), but there are 30"),
        ("train_labels", lambda y: y / 2, "whole numbers or text"),
        ("train_labels", lambda y: y * 0, "at least two classes"),
        ("test_labels", lambda y: y + 3, "shares no class"),
        ("test_labels", None, "no test_labels"),
    ],
)
def test_bad_arrays_are_named(arrays, read, key, change, cause):
    values = arrays.pop(key)
    with pytest.raises(InputError, match=cause):
        read(arrays | ({key: change(values)} if change else {}))


class Marker:
    """Unpickling this makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
def test_no_pickle_is_executed(arrays, tmp_path, load):
    marker = Marker(tmp_path / "executed")
    np.savez(tmp_path / "a.npz", **arrays | {"train_labels": np.array([marker] * 30)})
    np.save(tmp_path / "b.npy", np.array([marker]))
    torch.save({"train_features": marker}, tmp_path / "c.pt")
    for suffix in ("npz", "pt", "safetensors"):
        (tmp_path / f"d.{suffix}").write_bytes(pickle.dumps(marker))
    for name in ("a.npz", "b.npy", "c.pt", "d.npz", "d.pt", "d.safetensors"):
        with pytest.raises(InputError, match="pickled objects"):
            load(FeatureFile(tmp_path / name, tmp_path / "b.npy"))
    assert not marker.path.exists()
    pickle.loads(pickle.dumps(marker))
    assert marker.path.exists()


@pytest.mark.parametrize("kind", ["npz", "pt", "safetensors"])
@pytest.mark.parametrize("share", [0, 0.5])
def test_a_cut_file_is_named(arrays, read, load, tmp_path, kind, share):
    read(arrays, kind)
    path = tmp_path / f"features.{kind}"
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(InputError, match=f"features.{kind} is damaged"):
        load(FeatureFile(path))


def test_a_small_file_that_claims_terabytes_is_refused(tmp_path, load):
    torch.save({"features": torch.zeros(1, 1).expand(10**7, 10**6)}, tmp_path / "a.pt")
    with pytest.raises(InputError, match=r"40,000\.0 GB of memory"):
        load(FeatureFile(tmp_path / "a.pt"))
    header = io.BytesIO()
    claim = {"descr": "<f4", "fortran_order": False, "shape": (10**7, 10**6)}
    np.lib.format.write_array_header_1_0(header, claim)
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("features.npy", header.getvalue())
    with pytest.raises(InputError, match=r"memory|damaged"):
        load(FeatureFile(tmp_path / "a.npz"))


@pytest.mark.parametrize(
    ("membership", "limit"),
    [
        ("0::/job/step", "job/memory.max"),
        ("4:memory:/job/step", "memory/job/memory.limit_in_bytes"),
    ],
)
def test_a_jobs_memory_limit_counts_before_unpacking(
    arrays, read, tmp_path, monkeypatch, membership, limit
):
    (tmp_path / "cgroup").write_text(membership)
    (tmp_path / limit).parent.mkdir(parents=True)
    (tmp_path / limit).write_text("1000000\n")
    (tmp_path / limit).parent.joinpath("step").mkdir()
    (tmp_path / limit).parent.joinpath("step", "memory.max").write_text("max\n")
    monkeypatch.setattr(memory, "_PROCESS", tmp_path)
    monkeypatch.setattr(memory, "_CONTROL_GROUPS", tmp_path)
    read(arrays)
    with pytest.raises(InputError, match=r"the arrays in .* has room for"):
        read(arrays | {"unlabelled_features": np.zeros((100_000, 5))})


@pytest.mark.parametrize("mark", [-1, np.nan, -100])
def test_a_test_split_without_labels_is_not_scored(arrays, read, mark):
    arrays["train_labels"] = np.where(np.arange(30) % 10 < 2, mark, arrays["train_labels"])
    sets = read(arrays | {"test_labels": np.full(6, mark)})
    assert (sets.class_names, len(sets.unlabelled)) == (["0", "1", "2"], 6)
    assert len(rows_of(sets, "train", "val", "test")) == 24
    assert noted(sets, "All 6 test", "left out")


def test_two_classes_of_one_name_stay_two(arrays, read):
    arrays["train_labels"][0] = -1
    sets = read(arrays | {"class_names": np.array(["crane", "crane", "NA"])})
    assert sets.class_names == ["NA", "crane (0)", "crane (1)"]
    assert sets.test.labels.tolist() == [1, 1, 2, 2, 0, 0]


@pytest.mark.parametrize(
    ("has_test", "train", "test", "sizes"),
    [
        (True, 5, 1, (15, 3)),
        (False, 5, 3, (15, 9)),
        (False, 8, None, (24, 6)),
        (False, None, 1, (24, 3)),
    ],
)
def test_slices_take_so_many_of_each_class(arrays, tmp_path, load, has_test, train, test, sizes):
    np.savez(tmp_path / "f.npz", **{k: v for k, v in arrays.items() if has_test or "train" in k})
    sets = load(FeatureFile(tmp_path / "f.npz", train_per_class=train, test_per_class=test))
    assert (len(rows_of(sets, "train", "val")), len(sets.test)) == sizes
    assert len(set(sets.test.labels.bincount().tolist())) == 1
