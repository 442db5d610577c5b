"""The label files that come with ImageNet's flat validation folder."""

import csv
import re
from pathlib import Path

import numpy as np

from ksse.data.decoding import IMAGE_SUFFIXES
from ksse.data.images import ImageFiles
from ksse.data.sources.base import Samples, class_name
from ksse.data.sources.listing import list_images
from ksse.errors import InputError

_USUAL_NAMES = (
    "LOC_val_solution.csv",  # Kaggle: a header, then "image,class box..."
    "val_annotations.txt",  # Tiny-ImageNet: "image class box"
    "val.txt",  # Caffe: "image number", counting the sorted classes from 0
    "imagenet_2012_validation_synset_labels.txt",  # TensorFlow: a class a line
    "ILSVRC2012_validation_ground_truth.txt",  # the development kit: its own number a line
    "ILSVRC2012_devkit_t12/data/ILSVRC2012_validation_ground_truth.txt",
)


def find_label_file(folder: Path, root: Path) -> Path:
    for name in _USUAL_NAMES:
        for place in (root, folder.parent, folder):
            if (place / name).is_file():
                return place / name
    raise InputError(
        f"{folder} has no folder named as a class in train; if it is flat, "
        "give its label file as data.labels_path"
    )


def label_flat_folder(
    folder: Path, label_file: Path, classes: list[str], notes: list[str]
) -> Samples:
    paths = list_images(folder)
    text = label_file.read_text(encoding="utf-8-sig", errors="replace")
    known = set(classes)
    lines = [fields for line in text.splitlines() if (fields := _fields(line, known))]
    if any(len(fields) > 1 for fields in lines):
        listed: dict[str, str] = {}
        for image, label, *_ in (fields for fields in lines if len(fields) > 1):
            if listed.setdefault(_image_id(image), label) != label:
                raise InputError(f"{label_file} has two labels for {_image_id(image)}")
        if unlisted := [path for path in paths if _image_id(path) not in listed]:
            raise InputError(f"{label_file} has no label for {unlisted[0]}")
        labels = [listed[_image_id(path)] for path in paths]
        numbering = {str(number): name for number, name in enumerate(classes)}
    else:
        # These labels go by position, so one stray or missing image would shift the rest.
        if len(lines) != len(paths):
            raise InputError(
                f"{label_file} has {len(lines)} labels, but {folder} has {len(paths)} images"
            )
        labels = [fields[0] for fields in lines]
        numbering = {}
    if all(label.isdigit() for label in labels) and not set(labels) <= known:
        numbering = numbering or _development_kit_numbering(label_file)
        if unknown := set(labels) - numbering.keys():
            raise InputError(f"{label_file} has the label {min(unknown)}, which numbers no class")
        notes.append(
            f"{label_file} numbers its classes: {labels[0]} was read as {numbering[labels[0]]}."
        )
        labels = [numbering[label] for label in labels]
    labels = [class_name(label) for label in labels]
    if not set(labels) & known:
        raise InputError(f"no label in {label_file}, such as {labels[0]!r}, is a class in train")
    return Samples(ImageFiles(paths, f"all of {folder}"), np.array(labels))


def _fields(line: str, classes: set[str]) -> list[str]:
    """An image, if the line names one, and a label. Between commas, names may hold spaces."""
    if class_name(line.strip()) in classes:
        return [line.strip()]
    delimiter = next((mark for mark in "\t,;" if mark in line), " ")
    cells = next(csv.reader([line], delimiter=delimiter))
    fields = [cell.strip() for cell in cells if cell.strip()][:2]
    # Kaggle puts boxes after the class, in the same cell.
    if len(fields) == 2 and re.fullmatch(r"n\d{8} \d.*", fields[1]):
        fields[1] = fields[1].split()[0]
    return fields


def _image_id(path: str) -> str:
    name = class_name(path).replace("\\", "/").rpartition("/")[2]
    return name.rpartition(".")[0] if name.lower().endswith(IMAGE_SUFFIXES) else name


def _development_kit_numbering(label_file: Path) -> dict[str, str]:
    """The kit does not number classes in sorted order: only its meta.mat has the key."""
    from scipy.io import loadmat

    meta = label_file.with_name("meta.mat")
    if not meta.is_file():
        raise InputError(
            f"{label_file} holds bare numbers, which need the development kit's meta.mat beside it"
        )
    synsets = loadmat(meta, squeeze_me=True)["synsets"]
    return {str(int(synset["ILSVRC2012_ID"])): str(synset["WNID"]) for synset in synsets}
