import csv
from pathlib import Path

import pytest

from ksse.data import Table
from ksse.errors import InputError
from tests.data.pictures import assert_same_sets, noted, picture, save

LABELS = {"a.png": "cat", "b é.png": "007", "sub/c.png": "dog, small"}
CLEAN = 'path,label\na.png,cat\nb é.png,007\nsub/c.png,"dog, small"\n'


@pytest.fixture
def read(tmp_path):
    for name in LABELS:
        save(picture(name), tmp_path / name)

    def labels(text, encoding="utf-8", **options):
        (tmp_path / "labels.csv").write_bytes(text.encode(encoding))
        train = Table(tmp_path / "labels.csv", **options).read(tmp_path).train
        names = [path.removeprefix(f"{tmp_path}/") for path in train.items.paths]
        return dict(zip(names, train.labels.tolist(), strict=True))

    return labels


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", ",,\n") + ",,,\n\n",
        CLEAN.partition("\n")[2],
        "My images, 2024\n\n" + CLEAN,
        CLEAN + "a.png,cat\n",
        CLEAN + "Exported on Monday\n",
        CLEAN.replace("path,label", " File Name , Class "),
        CLEAN.replace("sub/", ".\\sub\\"),
        CLEAN.replace(".png", "").replace("path", "id"),
        CLEAN.replace("a.png", "A.PNG").replace("é", "e\u0301").replace("sub/", ""),
        "sep=;\npath;label\na.png;cat\nb é.png;007\nsub/c.png;dog, small",
        "\tlabel\tkg\timage\n0\tcat\t1,5\ta.png\n1\t007\t2\tb é.png\n2\tdog, small\t\tsub/c.png\n",
    ],
)
def test_a_table_as_spreadsheets_save_it(read, text):
    assert read(text) == LABELS


def test_columns_can_be_named(read):
    text = CLEAN.replace("path,label", "Datei,Tierart")
    with pytest.raises(InputError, match=r"data\.file_column"):
        read(text)
    assert read(text, file_column="Datei", label_column="Tierart") == LABELS


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN + "d.png,cat\n", r"line 5: there is no image 'd\.png'"),
        (CLEAN + "a.png,dog\n", "line 5: .* another label"),
        (CLEAN.replace("a.png", ""), "line 2: the image path is empty"),
        (CLEAN.replace('"', ""), "line 4: more cells than headings"),
        ("path,label,split\na.png,cat,spare\n", "line 2: the split must be"),
        ("path,label\n", "no training images"),
        ("", "no header"),
    ],
)
def test_a_doubtful_row_is_refused_by_its_line(read, text, cause):
    with pytest.raises(InputError, match=cause):
        read(text)


def test_another_encoding_is_named(read):
    with pytest.raises(InputError, match="CSV UTF-8"):
        read(CLEAN, "cp1252")


def test_a_name_that_fits_two_images_is_refused(read, tmp_path):
    save(picture("twin"), tmp_path / "a.jpg")
    with pytest.raises(InputError, match="could be"):
        read(CLEAN.replace("a.png", "a"))


def test_a_flat_folder_and_its_table_give_the_class_folders_result(root, tmp_path, load, clean):
    (flat := tmp_path / "flat").mkdir()
    rows = [
        (path.rename(flat / f"{number}.png").name, path.parent.name, path.parent.parent.name)
        for number, path in enumerate(sorted(root.rglob("*.png"), reverse=True))
    ]
    with (tmp_path / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("path", "label", "split"), *rows])
    assert_same_sets(load(Table(tmp_path / "labels.csv", images_path=flat)), clean)


@pytest.fixture
def twelve(tmp_path):
    """Reads a table of twelve images, given the heading and cells of its further columns."""
    for i in range(12):
        save(picture(str(i)), tmp_path / f"{i}.png")

    def read(heading, cells, labels=("cat", "dog") * 6, **options):
        rows = [
            f"{i}.png,{label},{cell}"
            for i, (label, cell) in enumerate(zip(labels, cells, strict=True))
        ]
        (tmp_path / "labels.csv").write_text("\n".join([f"path,label,{heading}", *rows]))
        return Table(tmp_path / "labels.csv", **options).read(tmp_path)

    return read


def numbers(samples):
    return [int(Path(path).stem) for path in samples.items.paths]


@pytest.mark.parametrize(
    ("heading", "train", "test", "options"),
    [
        ("stage", "Train", "TEST", {}),
        ("Usage", "Training", "PrivateTest", {}),
        ("fold", "train_set", "holdout", {}),
        ("note", "", "test", {}),
        ("is_valid", "False", "True", {}),
        ("isTest", "0.0", "1.0", {}),
        ("is_training_image", "1", "0", {}),
        ("validation", "", "x", {}),
        ("holdout_flag", "nein", "ja", {}),
        ("use", "fit", "holdout", {}),
        ("folder", "data/train", "data/test", {}),
        ("test_result", "0", "1", {"split_column": "test_result"}),
        ("is_train,is_test", "yes,no", "no,yes", {}),
        ("set,phase", "a,train", "b,test", {}),
        ("split", "0", "2", {"split_values": {0: "train", 2: "test"}}),
        ("kfold", "1", "0", {"split_column": "kfold", "split_values": {0: "test"}}),
        ("old,new", "test,train", "train,test", {"split_column": "new"}),
    ],
)
def test_the_users_test_rows_are_the_test_split(twelve, heading, train, test, options):
    data = twelve(heading, [train] * 8 + [test] * 4, **options)
    assert (numbers(data.train), data.val, numbers(data.test)) == (
        [*range(8)],
        None,
        [8, 9, 10, 11],
    )


@pytest.mark.parametrize(
    ("heading", "most", "rest", "cause"),
    [
        ("old,new", "train,test", "test,train", "both hold splits.*split_column"),
        ("split", "0", "1", "split_values"),
        ("data_split", "0", "2", "split_values"),
        ("train_test", "0", "1", "split_values"),
        ("is_test", "0", "2", "split_values"),
        ("role", "train", "query", "split_values"),
        ("group", "development", "test", "split_values"),
        ("test_result", "0", "1", "could flag the test split"),
        ("stage,is_test", "val,0", "train,1", "both hold splits"),
        ("valid", "1", "0", "would hold out most rows.*split_column"),
        ("is_val,is_test", "0,0", "1,1", "flagged as both"),
    ],
)
def test_a_doubtful_split_column_is_refused(twelve, heading, most, rest, cause):
    with pytest.raises(InputError, match=cause):
        twelve(heading, [most] * 8 + [rest] * 4)
    assert twelve(heading, [most] * 8 + [rest] * 4, split_column=False).test is None


@pytest.mark.parametrize(
    ("heading", "cells"),
    [
        ("invalid", "01"),
        ("blurry", "01"),
        ("status", ["valid", "invalid"]),
        ("vehicle", ["bus", "train"]),
    ],
)
def test_other_columns_are_no_splits(twelve, heading, cells):
    assert twelve(heading, [*cells] * 6).test is None


@pytest.mark.parametrize(
    "mark",
    [
        "",
        "-1",
        "-1.0",
        "NA",
        "NaN",
        "#N/A",
        "None",
        "?",
        "Unlabeled",
        ".",
        "#REF!",
        "-99",
        str(-(2**63)),
    ],
)
def test_numbers_are_one_class_however_written_and_marks_are_none(twelve, mark):
    data = twelve("x", [""] * 12, ["1", "1.0", "2", "2.000000000000000000e+00", "3.", mark] * 2)
    assert data.train.labels.tolist() == ["1", "1", "2", "2", "3"] * 2
    assert [Path(path).stem for path in data.unlabelled.paths] == ["5", "11"]


@pytest.mark.parametrize(
    ("labels", "key", "value", "classes"),
    [
        (["Cat", "cat", "dog"], "similar_labels", "merge", 2),
        (["sea lion", "sea_lion", "dog"], "similar_labels", "separate", 3),
        (["NA", "EU", "AS"], "unlabelled_marks", [], 3),
        (["0", "1", "255"], "unlabelled_marks", [255], 2),
        (["None", "mild", "severe"], "unlabelled_marks", ["None"], 2),
    ],
)
def test_doubtful_labels_are_refused_until_a_key_settles_them(twelve, labels, key, value, classes):
    with pytest.raises(InputError, match=rf"data\.{key}"):
        twelve("x", [""] * 12, labels * 4)
    assert len(set(twelve("x", [""] * 12, labels * 4, **{key: value}).train.labels)) == classes


@pytest.mark.parametrize(
    "labels",
    [["-1", "1"], ["-2", "-1", "0"], ["A", "a"], ["+", "-", "1"], ["1.5", "2.5"], ["0", "255"]],
)
def test_labels_that_only_look_odd_stay_classes(twelve, labels):
    assert set(twelve("x", [""] * 12, (labels * 6)[:12]).train.labels) == set(labels)


def test_images_that_the_table_does_not_list_are_counted(twelve, tmp_path):
    save(picture("extra"), tmp_path / "more/extra.png")
    assert noted(twelve("x", [""] * 12), "1 image(s) that the table does not list", "extra.png")
