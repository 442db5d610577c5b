"""The label files that come with a flat validation folder, such as ImageNet's."""

import csv
import re
from pathlib import Path

import numpy as np

from ksse.data.decoding import IMAGE_SUFFIXES
from ksse.data.images import ImageFiles
from ksse.data.sources.base import Samples, class_name
from ksse.data.sources.labels import as_whole_number
from ksse.data.sources.numbering import name_numbers
from ksse.data.sources.spellings import MISSING, plain
from ksse.errors import InputError

_USUAL_NAMES = (
    "LOC_val_solution.csv",  # Kaggle: a header, then "image,class box..."
    "val_annotations.txt",  # Tiny-ImageNet: "image class box"
    "val.txt",  # Caffe: "image number", counting the sorted classes from 0
    "places365_val.txt",  # likewise, with the numbers in categories_places365.txt
    "imagenet_2012_validation_synset_labels.txt",  # TensorFlow: a class a line
    "ILSVRC2012_validation_ground_truth.txt",  # the development kit: its own number a line
    "ILSVRC2012_devkit_t12/data/ILSVRC2012_validation_ground_truth.txt",
)


def find_label_file(folder: Path, places: list[Path]) -> Path:
    for name in _USUAL_NAMES:
        for place in places:
            if (place / name).is_file():
                return place / name
    raise InputError(
        f"{folder} has no folder named as a class in train; if it is flat, "
        "give its label file as data.labels_path"
    )


def label_flat_folder(
    images: ImageFiles,
    label_file: Path,
    classes: list[str],
    key_file: Path | None,
    notes: list[str],
) -> Samples:
    try:
        text = label_file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{label_file} is not UTF-8 text; save it as UTF-8") from None
    known = set(classes)
    lines = [fields for line in text.splitlines() if (fields := _fields(line, known))]
    by_name = any(len(fields) > 1 for fields in lines)
    labels = (_by_name if by_name else _by_position)(images, lines, label_file)
    labels = [name if name in known else as_whole_number(name) for name in map(class_name, labels)]
    samples, given = Samples(images, np.array(labels)), set(labels) - MISSING
    if given and all(map(str.isdecimal, given)) and (key_file or not given <= known):
        kit = None if by_name or key_file else _development_kit_numbering(label_file)
        return name_numbers(samples, classes, label_file, key_file, [label_file.parent], notes, kit)
    if given and not set(map(plain, given)) & set(map(plain, known)):
        raise InputError(f"no label in {label_file}, such as {labels[0]!r}, is a class in train")
    return samples


def _by_name(images: ImageFiles, lines: list[list[str]], label_file: Path) -> list[str]:
    listed: dict[str, str] = {}
    for image, label in (fields for fields in lines if len(fields) > 1):
        if listed.setdefault(_image_id(image), label) != label:
            raise InputError(f"{label_file} has two labels for {_image_id(image)}")
    if unlisted := [path for path in images.paths if _image_id(path) not in listed]:
        raise InputError(f"{label_file} has no label for {unlisted[0]}")
    return [listed[_image_id(path)] for path in images.paths]


def _by_position(images: ImageFiles, lines: list[list[str]], label_file: Path) -> list[str]:
    """One stray or missing image would shift all later labels, so the counts must agree."""
    if len(lines) != len(images):
        raise InputError(
            f"{label_file} has {len(lines)} labels, but its folder has {len(images)} images"
        )
    return [fields[0] for fields in lines]


def _fields(line: str, classes: set[str]) -> list[str]:
    """An image, if the line names one, and a label. Between commas, names may hold spaces."""
    if class_name(line.strip()) in classes:
        return [line.strip()]
    delimiter = next((mark for mark in "\t,;|" if mark in line), " ")
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    fields = [cell.strip() for cell in cells if cell.strip()][:2]
    # Kaggle puts boxes after the class, in the same cell.
    if len(fields) == 2 and re.fullmatch(r"n\d{8} \d.*", fields[1]):
        fields[1] = fields[1].split()[0]
    return fields


def _image_id(path: str) -> str:
    name = class_name(path).replace("\\", "/").rpartition("/")[2]
    return name.rpartition(".")[0] if name.lower().endswith(IMAGE_SUFFIXES) else name


def _development_kit_numbering(label_file: Path) -> dict[int, str]:
    """The kit does not number classes in sorted order: only its meta.mat has the key."""
    from scipy.io import loadmat

    meta = label_file.with_name("meta.mat")
    if not meta.is_file():
        raise InputError(
            f"{label_file} holds bare numbers, which need the development kit's meta.mat beside "
            "it, or a list of the classes in their order as data.classes_path"
        )
    synsets = loadmat(meta, squeeze_me=True)["synsets"]
    return {int(synset["ILSVRC2012_ID"]): str(synset["WNID"]) for synset in synsets}
