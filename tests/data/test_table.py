import csv

import pytest

from ksse.data import Table
from ksse.errors import InputError
from tests.data.pictures import assert_same_sets, picture, save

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
        (CLEAN.replace("cat", ""), "line 2: the label is empty"),
        (CLEAN.replace(".png", "").replace("007", ""), "line 3: the label is empty"),
        (CLEAN.replace('"', ""), "line 4: more cells than headings"),
        ("path,label,split\na.png,cat,holdout\n", "line 2: the split must be"),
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
