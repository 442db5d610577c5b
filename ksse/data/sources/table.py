"""Users' images, labelled in a CSV file as spreadsheets save it."""

import csv
import io
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np

from ksse.data.decoding import IMAGE_SUFFIXES
from ksse.data.images import ImageFiles
from ksse.data.sources.base import SPLIT_NAMES, Samples, class_name, existing_path
from ksse.data.sources.folders import FileSource
from ksse.data.sources.listing import list_images
from ksse.errors import InputError

# In order of preference.
_FILE_HEADINGS = (
    *("path", "filepath", "imagepath", "file", "filename", "imagefile", "imagename"),
    *("image", "img", "imageid", "id"),
)
_LABEL_HEADINGS = ("label", "labels", "class", "classname", "category", "target")
_SPLIT_HEADINGS = ("split", "subset", "set", "partition")
_DELIMITERS = ",;\t|"
_ROWS_ABOVE_HEADER = 50


@dataclass(frozen=True)
class _Layout:
    delimiter: str
    header: list[str] | None
    first_line: int
    file: int
    label: int
    split: int | None


@dataclass(frozen=True)
class Table(FileSource):
    """A CSV file with a column of image paths, one of labels, and perhaps one of splits."""

    images_path: str | Path | None = None
    file_column: str | None = None
    label_column: str | None = None

    def labelled(self, path: Path, notes: list[str]) -> dict[str, Samples]:
        root = path.parent
        if self.images_path is not None:
            root = existing_path(self.images_path, "data.images_path")
        finder = _ImageFinder(root)
        listed: dict[str, dict[str, str]] = defaultdict(dict)
        for where, file, label, split in self._records(path, finder, notes):
            if listed[split].setdefault(finder.find(file, where), label) != label:
                raise InputError(f"{where}: {file} is listed earlier with another label")
        if "train" not in listed:
            raise InputError(f"{path} lists no training images")
        notes += _near_twins({label for rows in listed.values() for label in rows.values()})
        return {
            split: Samples(ImageFiles(list(rows), f"{split} of {path}"), np.array([*rows.values()]))
            for split, rows in listed.items()
        }

    def _records(
        self, path: Path, finder: "_ImageFinder", notes: list[str]
    ) -> Iterator[tuple[str, str, str, str]]:
        try:
            text = path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError:
            raise InputError(f'{path} is not UTF-8 text; save it as "CSV UTF-8"') from None
        except OSError as error:
            raise InputError(f"cannot read {path} as a CSV file: {error.strerror}") from error
        layout = self._layout(text, path)
        for line, cells in _rows(text, layout.delimiter, path):
            if line < layout.first_line or cells == layout.header:
                continue
            where = f"{path}, line {line}"
            if layout.header and len(cells) > len(layout.header):
                raise InputError(f"{where}: more cells than headings; is a quote missing?")
            cell = defaultdict(str, enumerate(cells))
            file, label = cell[layout.file], cell[layout.label]
            if len(cells) == 1 and not finder.looks_like_an_image(cells[0]):
                notes.append(f"{where} names no image, and was left out: {cells[0]!r}.")
                continue
            if not file or not label:
                raise InputError(f"{where}: the {'label' if file else 'image path'} is empty")
            split = "train" if layout.split is None else cell[layout.split]
            if split.lower() not in SPLIT_NAMES:
                raise InputError(f"{where}: the split must be train, val or test, not {split!r}")
            yield where, file, class_name(label), SPLIT_NAMES[split.lower()]

    def _layout(self, text: str, path: Path) -> _Layout:
        """The delimiter is the one that gives a header, or else rows of an image and a label."""
        files = _FILE_HEADINGS if self.file_column is None else (_heading(self.file_column),)
        labels = _LABEL_HEADINGS if self.label_column is None else (_heading(self.label_column),)
        top = {d: list(islice(_rows(text, d, path), _ROWS_ABOVE_HEADER)) for d in _DELIMITERS}
        for delimiter, rows in top.items():
            for line, cells in rows:
                file, label = _column(cells, files), _column(cells, labels)
                if file is not None and label is not None:
                    split = _column(cells, _SPLIT_HEADINGS)
                    return _Layout(delimiter, cells, line, file, label, split)
        for delimiter, rows in top.items():
            pairs = (len(c) == 2 and c[0].lower().endswith(IMAGE_SUFFIXES) for _, c in rows)
            if rows and all(pairs) and self.file_column is None and self.label_column is None:
                return _Layout(delimiter, None, 1, 0, 1, None)
        raise InputError(
            f"{path} has no header with columns {files[0]!r} and {labels[0]!r}; "
            "name yours with data.file_column and data.label_column"
        )


def _rows(text: str, delimiter: str, path: Path) -> Iterator[tuple[int, list[str]]]:
    """Rows that hold something, by line number, without padding or trailing empty cells."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield reader.line_num, cells
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}") from error


def _heading(text: str) -> str:
    return re.sub(r"[\W_]", "", class_name(str(text)).casefold())


def _column(cells: list[str], names: tuple[str, ...]) -> int | None:
    headings = [_heading(cell) for cell in cells]
    return next((headings.index(name) for name in names if name in headings), None)


def _near_twins(labels: set[str]) -> list[str]:
    spellings = defaultdict(list)
    for label in sorted(labels):
        spellings[" ".join(label.casefold().split())].append(repr(label))
    return [
        f"The labels {' and '.join(twins)} are separate classes, however alike."
        for twins in spellings.values()
        if len(twins) > 1
    ]


def _spelled(cell: str) -> str:
    return os.path.normpath(cell.replace("\\", "/"))


class _ImageFinder:
    """A cell may drop an image's folder or suffix, or change its case, if only one file fits."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def looks_like_an_image(self, cell: str) -> bool:
        return cell.lower().endswith(IMAGE_SUFFIXES) or bool(self._fits(_spelled(cell)))

    def find(self, cell: str, where: str) -> str:
        spelled = _spelled(cell)
        direct = os.path.join(self.root, spelled)  # noqa: PTH118
        if os.path.isfile(direct):  # noqa: PTH113
            return direct
        fits = self._fits(spelled)
        if len(fits) > 1:
            raise InputError(f"{where}: {cell!r} could be {fits[0]} or {fits[1]}")
        if not fits:
            raise InputError(
                f"{where}: there is no image {cell!r} in {self.root} (data.images_path)"
            )
        return fits[0]

    def _fits(self, spelled: str) -> list[str]:
        return sorted(self._spellings.get(class_name(spelled).casefold(), ()))

    @cached_property
    def _spellings(self) -> dict[str, set[str]]:
        spellings = defaultdict(set)
        start = len(str(self.root).rstrip(os.sep)) + 1
        for path in list_images(self.root):
            relative = class_name(path[start:]).casefold()
            for name in (relative, relative.rpartition(os.sep)[2]):
                spellings[name].add(path)
                spellings[name.rpartition(".")[0]].add(path)
        return spellings
