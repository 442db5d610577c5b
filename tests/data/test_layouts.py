"""Data sets as they are published: where the splits and classes are, and what is left out."""

import os
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from timm.data import ImageNetInfo

from ksse.data import Folder, ImageNet
from ksse.errors import InputError
from tests.data.pictures import CLASSES, class_folders, noted, picture, save

SYNSETS = ImageNetInfo().label_names()


@pytest.fixture
def read(tmp_path):
    """Lays out class folders, by their place and size, and reads them."""

    def data(layout=None, classes=CLASSES, kind=Folder, **options):
        for place, count in (layout or {}).items():
            class_folders(tmp_path / "set" / place, count, classes)
        return kind(tmp_path / "set", **options).read(tmp_path)

    return data


def counts(samples):
    return samples and dict(Counter(samples.labels.tolist()))


def each(count, classes=CLASSES):
    return dict.fromkeys(classes, count)


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("ILSVRC2012_img_train", "ILSVRC2012_img_val"),
        ("archive/data/train", "archive/data/test"),
        ("TrainSet", "TestSet"),
        ("train2017/images", "val2017/images"),
        ("train", "holdout"),
        ("train/train", "test"),
        ("imagenet_train", "imagenet_eval"),
        ("labeled", "test"),
    ],
)
def test_splits_are_found_by_name_and_structure(read, train, test):
    data = read({train: 3, test: 2})
    assert (counts(data.train), data.val, counts(data.test)) == (each(3), None, each(2))


@pytest.mark.parametrize(
    ("train", "test"), [("background", "novel"), ("train", "2024"), ("images", "test")]
)
def test_unnamed_splits_are_refused_until_their_folders_are_named(read, train, test):
    with pytest.raises(InputError, match=r"data\.(train|test)_folder"):
        read({train: 3, test: 2})
    data = read(train_folder=train, test_folder=test)
    assert (counts(data.train), counts(data.test)) == (each(3), each(2))


def test_classes_with_alike_subfolders_need_a_word(read):
    with pytest.raises(InputError, match=r"data\.class_depth=1"):
        read({"cat": 1, "dog": 1}, classes=("day", "night"))
    assert counts(read(class_depth=1).train) == {"cat": 2, "dog": 2}
    assert set(read(class_depth=2).train.labels) == {"cat/day", "cat/night", "dog/day", "dog/night"}


@pytest.mark.parametrize(
    ("folders", "cause"),
    [
        ("train test1", "named as splits.*data=csv"),
        ("train_images test_images", "named as splits"),
        ("bounding_box_train bounding_box_test query", "named as splits"),
        ("images_background/a images_background/b images_evaluation/c", "named as a split"),
        ("data_256/a/abbey data_256/b/bar val_256", "named as a split"),
        ("in/in/train/a in/in/train/b in/in/valid/a in/in/valid/b test/test", "holds splits"),
        (" ".join(f"fold{i}/{s}/{c}" for i in "12" for s in ("train", "val") for c in "ab"), "hol"),
        (" ".join(f"patient{i}/{c}" for i in range(14) for c in "01"), "the same names"),
    ],
)
def test_folders_that_may_be_splits_never_become_classes_unasked(read, tmp_path, folders, cause):
    for folder in folders.split():
        save(picture(folder), tmp_path / "set" / folder / "0.png")
    with pytest.raises(InputError, match=cause + r".*data\.class_depth=1"):
        read()
    assert set(read(class_depth=1).train.labels) == {f.partition("/")[0] for f in folders.split()}


def test_pooled_subfolders_are_noted(read, tmp_path):
    save(picture("logo"), tmp_path / "set/docs/logo.png")
    assert noted(read({"data": 1}), "set/data, hold only subfolders", "data.class_depth=2")


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("a.tar.gz", "`tar -xf`"),
        ("a.nii.gz", "`gunzip`"),
        ("a.7z", "`7z x`"),
        ("a.parquet", "=dataset"),
    ],
)
def test_packed_files_get_the_advice_for_their_kind(read, tmp_path, name, advice):
    (tmp_path / "set").mkdir()
    (tmp_path / "set" / name).write_text("")
    with pytest.raises(InputError, match=advice):
        read()


def test_splits_may_lie_inside_the_classes(read):
    data = read(each(2), classes=("train", "test"))
    assert counts(data.train) == counts(data.test) == each(2)
    assert all("/test/" in path for path in data.test.items.paths)


def test_letter_folders_are_no_classes(read, tmp_path):
    places = {"abbey": 0, "airfield": 1, "bakery/shop": 3, "bakery/yard": 2}
    for name in places:
        save(picture(name), tmp_path / "set/train" / name[0] / name / "0.png")
        save(picture(name), tmp_path / f"set/val/{places[name]}.png")
    (tmp_path / "set/places365_val.txt").write_text("".join(f"{n}.png {n}\n" for n in range(4)))
    key = "".join(f"/{name[0]}/{name} {number}\n" for name, number in places.items())
    (tmp_path / "set/categories_places365.txt").write_text(key)
    data = read()
    assert counts(data.train) == each(1, places) and noted(data, "initial letters")
    assert data.test.labels.tolist() == sorted(places, key=places.get)


def test_a_class_is_one_class_however_a_split_spells_it(read):
    read({"train": 3}, classes=("Fish", "sea_lion", "7"))
    data = read({"test": 2}, classes=("fish", "Sea Lion", "07"))
    assert counts(data.test) == each(2, ("Fish", "sea_lion", "7"))


@pytest.mark.parametrize(
    "place",
    [
        "train/unlabeled",
        "train/_unlabelled",
        "train/-1",
        "unlabelled",
        "train_unlabeled",
        "unlabeled_pool",
        "train/Untagged",
    ],
)
def test_a_folder_may_be_marked_as_unlabelled(read, tmp_path, place):
    save(picture("extra"), tmp_path / "set" / place / "0.png")
    data = read({"train": 3, "test": 2})
    assert (counts(data.train), len(data.unlabelled)) == (each(3), 1)


def test_a_test_folder_without_labels_leaves_val_as_the_test_split(read, tmp_path):
    save(picture("query"), tmp_path / "set/test/unlabeled/0.png")
    data = read({"train": 3, "val": 2})
    assert (data.val, counts(data.test)) == (None, each(2))
    assert noted(data, "Left out 1 image")


@pytest.mark.parametrize("numbers", [range(12), range(500, 1000, 45)])
def test_numbered_folders_select_and_test_for_imagenet(read, tmp_path, numbers):
    classes = [SYNSETS[number] for number in numbers]
    for number in numbers:
        save(picture(str(number)), tmp_path / f"v2/matched-frequency/{number}/0.png")
    selecting = read({"train": 1, "val": 1}, classes, ImageNet, selection_path=tmp_path / "v2")
    for split in (selecting.val, read(kind=ImageNet, test_folder=tmp_path / "v2").test):
        truth = [SYNSETS[int(Path(path).parent.name)] for path in split.items.paths]
        assert split.labels.tolist() == truth and len(truth) == 12


@pytest.mark.parametrize(
    ("numbers", "key"), [([1, 2, 3], "ant cat dog owl"), ([0, 1, 1], "dog owl")]
)
def test_numbers_that_do_not_fit_the_classes_are_refused(read, tmp_path, numbers, key):
    for i in range(3):
        save(picture(str(i)), tmp_path / f"set/val/{i}.png")
    (tmp_path / "set/val.txt").write_text("".join(f"{i}.png {n}\n" for i, n in enumerate(numbers)))
    with pytest.raises(InputError, match=r"does not fit the 3 classes.*data\.classes_path"):
        read({"train": 1})
    (tmp_path / "key.txt").write_text(key.replace(" ", "\n"))
    labels = read(classes_path=tmp_path / "key.txt").test.labels
    assert labels.tolist() == [key.split()[number] for number in numbers]


def test_tiny_imagenet_as_published(read, tmp_path):
    root, classes = tmp_path / "set/tiny-imagenet-200", SYNSETS[:3]
    for number, name in enumerate(classes):
        for place in (
            f"train/{name}/images/{name}_0",
            f"val/images/val_{number}",
            f"test/images/{number}",
        ):
            save(picture(place), root / f"{place}.JPEG")
        (root / f"train/{name}/{name}_boxes.txt").write_text("0 0 63 63")
    lines = [f"val_{i}.JPEG\t{name}\t0\t32\t44\t62\n" for i, name in enumerate(classes[::-1])]
    (root / "val/val_annotations.txt").write_text("".join(lines))
    data = read(kind=ImageNet)
    assert (counts(data.train), data.val, data.unlabelled) == (each(1, classes), None, None)
    assert data.test.labels.tolist() == classes[::-1]
    assert noted(data, "Left out 3 image(s) of the test folder")


@pytest.mark.parametrize("suffix", ["", ".dng", ".2024"])
def test_an_image_is_known_by_its_content(read, tmp_path, suffix):
    for path in list((class_folders(tmp_path / "set", 2) / "dog").iterdir()):
        path.rename(path.with_suffix(suffix))
    assert counts(read().train) == each(2)


def test_every_file_is_used_or_counted(read, tmp_path):
    root = tmp_path / "set"
    class_folders(root / "extra", 1)
    for name in (
        "a.zip",
        "train/cat/b.tar.gz",
        "train/c.dcm",
        "test/dog/d",
        "e.txt",
        ".f",
        "g.mp4",
    ):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("no image")
    save(
        picture("preview"), root / "train/cat/raw.dng", format="TIFF", tiffinfo={50706: b"\1\4\0\0"}
    )
    save(picture("loose"), root / "loose.png")
    data = read({"train": 3, "test": 2})
    left_out = sum(int(line.split()[2]) for line in data.notes + data.ignored)
    files = sum(len(names) for _, _, names in os.walk(root))
    assert (len(data.train.labels), len(data.test.labels), left_out) == (9, 6, files - 15)
    assert noted(data, "2 archive(s)", "unpack") and noted(data, "RAW", "raw.dng")


def test_pictures_that_cannot_be_read_do_not_take_their_class_with_them(read, tmp_path):
    (scans := class_folders(tmp_path / "set") / "scans").mkdir()
    (scans / "0.dcm").write_text("")
    with pytest.raises(InputError, match=r"scans has no image.*convert.*skip_corrupt"):
        read()
    assert noted(read(skip_corrupt=True), "0.dcm")
    archive = shutil.make_archive(tmp_path / "packed/cat", "tar", scans)
    for path in (archive, tmp_path / "packed"):
        with pytest.raises(InputError, match="unpack"):
            Folder(path).read(tmp_path)


def test_later_pages_are_counted_even_from_the_cache(root, load, monkeypatch):
    monkeypatch.setattr("ksse.data.survey.SETTLING_NANOSECONDS", 0)
    pages = [Image.fromarray(np.full((8, 8), i, np.uint8)) for i in range(3)]
    save(pages[0], root / "train/cat/stack.tif", save_all=True, append_images=pages[1:])
    for _ in range(2):
        assert noted(load(root), "2 later page(s)", "stack.tif")


def test_a_slice_extracts_only_its_images(root, load, cache):
    sets = load(Folder(root, train_per_class=3, test_per_class=1))
    assert (len(sets.train) + len(sets.val), len(sets.test)) == (9, 3)
    assert sum(len(np.load(shard)) for shard in cache.glob("features/*/*.npy")) == 12
