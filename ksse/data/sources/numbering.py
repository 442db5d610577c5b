"""Splits that give a class by its number, and the check that those numbers fit the classes."""

import re
from pathlib import Path

import numpy as np

from ksse.data.sources.base import Samples, class_name
from ksse.data.sources.spellings import MISSING
from ksse.errors import InputError

SYNSET = re.compile(r"n\d{8}")

# Files that say which class each number stands for.
_KEY_FILES = ("train.txt", "synsets.txt", "LOC_synset_mapping.txt", "categories_places365.txt")


def are_synsets(classes: list[str]) -> bool:
    return all(map(SYNSET.fullmatch, classes))


def name_numbers(
    numbered: Samples,
    classes: list[str],
    origin: Path,
    key_file: Path | None,
    places: list[Path],
    notes: list[str],
    numbering: dict[int, str] | None = None,
) -> Samples:
    """`numbered` with class names for labels. Samples of classes that train lacks are left out."""
    labels = numbered.labels.tolist()
    numbers = {int(label) for label in labels if label not in MISSING}
    key_files = [key_file] if key_file else [p / name for name in _KEY_FILES for p in places]
    for file in key_files:
        if numbering is None and file.is_file():
            numbering = _read_key(file, set(classes))
    if numbering is None and key_file:
        raise InputError(f"{key_file} (data.classes_path) names no class that is in train")
    numbering = numbering or _sorted_numbering(numbers, classes, origin)
    if unknown := numbers - numbering.keys():
        raise InputError(f"{origin} has the label {min(unknown)}, which numbers no class")
    first = min(numbers)
    notes.append(f"{origin} numbers its classes: {first} was read as {numbering[first]}.")
    names = np.array([label if label in MISSING else numbering[int(label)] for label in labels])
    known = np.isin(names, [*classes, *MISSING])
    if not known.any():
        raise InputError(f"no label in {origin}, such as {names[0]!r}, is a class in train")
    if not known.all():
        notes.append(f"Left out {(~known).sum():,} image(s) of {origin} whose class train lacks.")
    return Samples(numbered.items, names).take(known)


def _read_key(file: Path, classes: set[str]) -> dict[int, str] | None:
    """A line has a class, or the path of an image in it, and perhaps the number after it."""
    lines = file.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    numbering: dict[int, str] = {}
    for position, line in enumerate(filter(None, map(str.strip, lines))):
        name, number = class_name(line), position
        if name not in classes and (pair := re.fullmatch(r"(.+?)[\s,;]+(\d+)", name)):
            name, number = pair[1], int(pair[2])
        parts = name.replace("\\", "/").strip("/").split("/")
        readings = ["/".join(parts), "/".join(parts[1:]), *parts[-2:-1], name.split()[0]]
        name = next((r for r in readings if r in classes), "/".join(parts[:-1]) or name)
        if numbering.setdefault(number, name) != name:
            raise InputError(f"{file} gives the number {number} to {numbering[number]} and {name}")
    return numbering if classes & set(numbering.values()) else None


def _sorted_numbering(numbers: set[int], classes: list[str], origin: Path) -> dict[int, str]:
    """Numbers count the sorted classes from 0. One class more or less would shift them all, so
    they must reach from the first class to the last, or be ImageNet's own."""
    if (min(numbers), max(numbers)) == (0, len(classes) - 1) and not all(map(str.isdigit, classes)):
        return dict(enumerate(classes))
    if are_synsets(classes):
        from timm.data import ImageNetInfo

        synsets = dict(enumerate(ImageNetInfo().label_names()))
        known = set(classes)
        own = {number for number, synset in synsets.items() if synset in known}
        whole = set(synsets) in (own, numbers)
        if len(own) == len(classes) and (whole or numbers == own):
            return synsets
    raise InputError(
        f"{origin} numbers its classes from {min(numbers)} to {max(numbers)}, which does not fit "
        f"the {len(classes)} classes in train; list the classes in the order of their numbers "
        "from 0 in a file, and give it as data.classes_path"
    )
