import os
import shutil
import unicodedata

import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat

from ksse.data import Folder, ImageNet
from ksse.errors import InputError
from tests.data.pictures import (
    CLASSES,
    assert_same_sets,
    class_folders,
    noted,
    picture,
    rows_of,
    save,
    split_folders,
)

SYNSETS = ("n01440764", "n01443537", "n01484850")


def test_clutter_and_odd_names_give_the_clean_result(root, tmp_path, load, clean):
    cat, dog, owl = (root / "train" / name for name in CLASSES)
    for place in (root, root / "train", cat, root / "test"):
        for hidden in (".ipynb_checkpoints", "__MACOSX"):
            save(picture("stray"), place / hidden / "copy.png")
        for name in (".DS_Store", "._00.png", "Thumbs.db", "notes.txt"):
            (place / name).write_bytes(b"\0\5\x16\7")
    (cat / "00.png").rename(cat / "zz é 猫 (1).PNG")
    (cat / "01.png").rename(cat / "01.JPEG")
    os.renames(cat / "02.png", cat / "a.png" / "deeper" / "02.png")
    (cat / "03.png").rename(cat / os.fsdecode(b"latin-\xe9.png"))
    Image.open(cat / "04.png").convert("RGBA").save(cat / "04.png")
    (dog / "00.png").symlink_to((dog / "00.png").rename(tmp_path / "elsewhere.png"))
    (dog / "loop").symlink_to(root)
    owl.symlink_to(owl.rename(tmp_path / "owls"))
    (root / "train" / "empty").mkdir()

    sets = load(root)
    assert sets.class_names == list(CLASSES)
    assert sets.notes == []
    assert_same_sets(sets, clean)


@pytest.mark.parametrize("keep_folder", [False, True])
def test_a_class_missing_from_test_shifts_no_label(root, load, clean, keep_folder):
    shutil.rmtree(root / "test" / "cat")
    if keep_folder:
        (root / "test" / "cat").mkdir()
    sets = load(root)
    assert sets.test.labels.tolist() == [1, 1, 2, 2]
    assert rows_of(sets, "test") == rows_of(clean, "test")[2:]


def test_a_class_missing_from_train_is_kept_and_noted(root, load, clean):
    shutil.rmtree(root / "train" / "cat")
    sets = load(root)
    assert rows_of(sets, "test") == rows_of(clean, "test")
    assert noted(sets, "'cat'", "no training samples")


def test_numeric_folder_names_stay_names(tmp_path, load):
    sets = load(split_folders(tmp_path / "images", classes=("007", "10", "7")))
    assert sets.class_names == ["007", "10", "7"]


def test_accents_from_macos_name_the_same_class(tmp_path, load):
    class_folders(tmp_path / "set/train", classes=("bébé", "dog"))
    class_folders(tmp_path / "set/test", classes=(unicodedata.normalize("NFD", "bébé"), "dog"))
    assert load(tmp_path / "set").class_names == ["bébé", "dog"]


def test_a_single_folder_has_one_test_split_for_every_seed(tmp_path, load):
    root = class_folders(tmp_path / "set", count=10)
    first, second = load(root, seed=0), load(root, seed=1)
    assert (len(first.train), len(first.val), len(first.test)) == (18, 6, 6)
    assert rows_of(first, "test") == rows_of(second, "test")
    assert rows_of(first, "val") != rows_of(second, "val")
    assert len(set(rows_of(first, "train", "val", "test"))) == 30


@pytest.mark.parametrize("classes", [("bus", "car", "train"), ("bullet_train", "test_tube")])
def test_a_class_may_be_named_like_a_split(tmp_path, load, classes):
    assert load(class_folders(tmp_path / "set", classes=classes)).class_names == list(classes)


@pytest.mark.parametrize(
    "names", [("Training", "Testing"), ("seg_train", "seg_test"), ("train", "valid")]
)
def test_other_names_for_the_splits(root, load, clean, names):
    for old, new in zip(("train", "test"), names, strict=True):
        (root / old).rename(root / new)
    assert_same_sets(load(root), clean)


def test_a_lone_val_is_the_test_split_and_never_chooses(root, load, clean):
    (root / "test").rename(root / "val")
    sets = load(root)
    assert_same_sets(sets, clean)
    assert noted(sets, "never used to choose")


def test_a_val_beside_test_is_used_as_given(root, load, clean):
    class_folders(root / "val", count=3)
    sets = load(root)
    assert (len(sets.val), sets.validation_indices) == (9, None)
    assert rows_of(sets, "train") == rows_of(clean, "train", "val")


def test_whatever_is_left_out_is_noted(root, load, clean):
    class_folders(root / "eval", count=1)
    save(picture("loose"), root / "train" / "loose.png")
    sets = load(root)
    assert noted(sets, "eval")
    assert noted(sets, "loose.png")
    assert_same_sets(sets, clean)


def test_an_image_in_train_and_test_is_reported_in_any_format(root, load):
    shutil.copy(root / "train/cat/00.png", root / "test/cat/copy.png")
    Image.open(root / "train/dog/00.png").save(root / "test/dog/copy.bmp")
    sets = load(root)
    reports = [note for note in sets.notes if "test sample(s) also appear" in note]
    assert sum(int(note.split()[0]) for note in reports) == 2
    assert noted(sets, "copy.png is the same as", "cat/00.png")


def test_selection_and_unlabelled_folders_inside_the_root_are_no_classes(tmp_path, load):
    root = class_folders(tmp_path / "set")
    extra, pick = class_folders(root / "extra", count=2), class_folders(root / "pick", count=1)
    sets = load(Folder(root, selection_path=pick, unlabelled_path=extra))
    assert sets.class_names == list(CLASSES)
    assert (len(sets.train), len(sets.val), len(sets.unlabelled)) == (15, 3, 6)


def test_an_unlabelled_folder_inside_train_is_no_class(root, load):
    extra = class_folders(root / "train/extra", count=2)
    assert load(Folder(root, unlabelled_path=extra)).class_names == list(CLASSES)


@pytest.mark.parametrize("damage", ["empty", "text", "half", "broken link"])
def test_a_corrupt_image_is_named_or_skipped_by_choice(root, load, clean, damage):
    bad, content = root / "train/dog/00 bad.png", (root / "train/cat/00.png").read_bytes()
    if damage == "broken link":
        bad.symlink_to("nowhere")
    else:
        bad.write_bytes({"empty": b"", "text": b"<html>", "half": content[:500]}[damage])
    with pytest.raises(InputError, match=r"dog/00 bad\.png.*skip_corrupt"):
        load(root)
    sets = load(Folder(root, skip_corrupt=True))
    assert noted(sets, "Skipped 1 unreadable", "00 bad.png")
    assert_same_sets(sets, clean)
    with pytest.raises(InputError, match=r"00 bad\.png"):  # also once the rest is cached
        load(root)


def test_bad_layouts_are_refused_before_any_extraction(root, tmp_path, load, cache):
    (tmp_path / "empty").mkdir()
    class_folders(tmp_path / "no train" / "test")
    class_folders(tmp_path / "strangers" / "train")
    class_folders(tmp_path / "strangers" / "test", classes=("ant", "bee"))
    for source, cause in [
        (tmp_path / "nowhere", "nowhere does not exist"),
        (tmp_path / "empty", "no class folders"),
        (root / "train/cat", "data=csv"),
        (root / "train/cat/00.png", "not a folder"),
        (tmp_path / "no train", "no train folder"),
        (tmp_path / "strangers", "is named as a class in train"),
        (class_folders(tmp_path / "one", classes=("cat",)), "at least two classes"),
        (Folder(root, skip_corrupt="no"), "true or false"),
        (Folder(root, unlabelled_path=tmp_path / "empty"), "holds no images"),
    ]:
        with pytest.raises(InputError, match=cause):
            load(source)
    assert not (cache / "features").exists()


@pytest.fixture
def flat(tmp_path):
    """ImageNet's layout, and the class of each validation image in the order of their names."""
    root = tmp_path / "imagenet"
    class_folders(root / "train", classes=SYNSETS)
    truth = {f"ILSVRC2012_val_{i + 1:08}": SYNSETS[c] for i, c in enumerate([2, 0, 0, 1, 2])}
    for name in truth:
        save(picture(name), root / "val" / f"{name}.JPEG")
    return root, truth


def assert_labelled(root, truth):
    data = ImageNet(root).read(root)
    assert data.val is None
    assert data.test.labels.tolist() == list(truth.values())
    assert all(name in data.test.items.name(row) for row, name in enumerate(truth))


@pytest.mark.parametrize(
    ("file", "header", "line"),
    [
        ("LOC_val_solution.csv", "ImageId,PredictionString\n", "{name},{label} 85 1 499 272 "),
        ("val/val_annotations.txt", "", "{name}.JPEG\t{label}\t0\t32\t44\t62"),
        ("val.txt", "", "val/{name}.JPEG {number}"),
    ],
)
def test_a_flat_validation_folder_is_labelled_by_name(flat, file, header, line):
    root, truth = flat
    lines = [line.format(name=n, label=c, number=SYNSETS.index(c)) for n, c in truth.items()]
    (root / file).write_text("\ufeff" + header + "\r\n".join(reversed(lines)) + "\r\n\r\n")
    assert_labelled(root, truth)


def test_labels_by_position_need_every_image(flat):
    root, truth = flat
    (root / "imagenet_2012_validation_synset_labels.txt").write_text("\n".join(truth.values()))
    assert_labelled(root, truth)
    next((root / "val").iterdir()).unlink()
    with pytest.raises(InputError, match=r"5 labels, but .* 4 images"):
        ImageNet(root).read(root)


def test_the_development_kit_has_its_own_numbering(flat):
    root, truth = flat
    numbers = dict(zip(SYNSETS, (3, 1, 2), strict=True))
    lines = "\n".join(str(numbers[label]) for label in truth.values())
    (root / "ILSVRC2012_validation_ground_truth.txt").write_text(lines)
    with pytest.raises(InputError, match=r"meta\.mat"):
        ImageNet(root).read(root)
    synsets = np.array(
        [(n, s) for s, n in numbers.items()], [("ILSVRC2012_ID", "O"), ("WNID", "O")]
    )
    savemat(root / "meta.mat", {"synsets": synsets})
    assert_labelled(root, truth)


def test_a_flat_folder_takes_any_label_file_and_names_with_spaces(tmp_path):
    root = tmp_path / "set"
    class_folders(root / "train", classes=("sea lion", "sea otter"))
    save(picture("a"), root / "val" / "a, b.png")
    with pytest.raises(InputError, match=r"data\.labels_path"):
        Folder(root).read(root)
    (labels := tmp_path / "mine.csv").write_text('file,label\n"a, b.png",sea otter\n')
    assert Folder(root, labels_path=labels).read(root).test.labels.tolist() == ["sea otter"]
    save(picture("c"), root / "val" / "c.png")
    with pytest.raises(InputError, match=r"no label for .*c\.png"):
        Folder(root, labels_path=labels).read(root)
