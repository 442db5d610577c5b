"""Users' images, labelled in a CSV file as spreadsheets save it."""

import csv
import io
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from functools import cache, cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from ksse.data.decoding import IMAGE_SUFFIXES
from ksse.data.images import ImageFiles
from ksse.data.sources.base import Samples, class_name
from ksse.data.sources.folders import FileSource
from ksse.data.sources.labelled import Splits
from ksse.data.sources.labels import as_whole_number
from ksse.data.sources.layout import Layout
from ksse.data.sources.listing import Listing
from ksse.data.sources.spellings import FILE_HEADINGS, LABEL_HEADINGS, plain, split_named
from ksse.data.sources.split_column import Column, row_splits
from ksse.errors import InputError

_DELIMITERS = ",;\t|"
_ROWS_ABOVE_HEADER = 50


@dataclass(frozen=True)
class _Header:
    delimiter: str
    headings: list[str]
    line: int  # 0 if the table has no header
    file: int
    label: int


@dataclass(frozen=True)
class Table(FileSource):
    """A CSV file with a column of image paths, one of labels, and perhaps one of splits."""

    images_path: str | Path | None = None
    file_column: str | None = None
    label_column: str | None = None
    _: KW_ONLY
    split_column: str | bool | None = None  # None finds it; False takes every row for train
    split_values: Mapping[Any, str] | None = None  # the split that each of its values stands for

    def labelled(self, path: Path, layout: Layout) -> tuple[Splits, list[Path]]:
        finder = _ImageFinder(self.optional("images_path") or path.parent, layout.listing)
        places, columns, header = self._columns(path, finder, layout.notes)
        files, labels = columns[header.file], columns[header.label]
        others = [column for column in columns if column is not files and column is not labels]
        splits = row_splits(
            others, files, self.split_column, self.split_values, places, layout.notes
        )
        spelled = cache(lambda label: as_whole_number(class_name(label)))
        listed: dict[str, dict[str, str]] = defaultdict(dict)
        for place, file, cell, split in zip(places, files.cells, labels.cells, splits, strict=True):
            label = spelled(cell)
            if listed[split].setdefault(finder.find(file, place), label) != label:
                raise InputError(f"{place}: {file} is listed earlier with another label")
        if "train" not in listed:
            raise InputError(f"{path} lists no training images")
        found = {
            split: Samples(ImageFiles(list(rows), f"{split} of {path}"), np.array([*rows.values()]))
            for split, rows in listed.items()
        }
        return found, finder.account({image for rows in listed.values() for image in rows})

    def _columns(
        self, path: Path, finder: "_ImageFinder", notes: list[str]
    ) -> tuple[list[str], list[Column], _Header]:
        """Where each row is, for messages, and the table's columns."""
        try:
            text = path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError:
            raise InputError(f'{path} is not UTF-8 text; save it as "CSV UTF-8"') from None
        except OSError as error:
            raise InputError(f"cannot read {path} as a CSV file: {error.strerror}") from error
        header = self._header(text, path)
        width, name = len(header.headings), str(path)
        places, rows = [], []
        for line, cells in _rows(text, header.delimiter, path):
            if line <= header.line or cells == header.headings:
                continue
            place = f"{name}, line {line}"
            if len(cells) > width:
                raise InputError(f"{place}: more cells than headings; is a quote missing?")
            if len(cells) == 1 and not finder.looks_like_an_image(cells[0]):
                notes.append(f"{place} names no image, and was left out: {cells[0]!r}.")
                continue
            cells += [""] * (width - len(cells))
            if not cells[header.file]:
                raise InputError(f"{place}: the image path is empty")
            places.append(place)
            rows.append(cells)
        columns = [Column(h, [row[i] for row in rows]) for i, h in enumerate(header.headings)]
        return places, columns, header

    def _header(self, text: str, path: Path) -> _Header:
        """The delimiter is the one that gives a header, or else rows of an image and a label."""
        files = FILE_HEADINGS if self.file_column is None else (_heading(self.file_column),)
        labels = LABEL_HEADINGS if self.label_column is None else (_heading(self.label_column),)
        top = {d: list(islice(_rows(text, d, path), _ROWS_ABOVE_HEADER)) for d in _DELIMITERS}
        for delimiter, rows in top.items():
            for line, cells in rows:
                file, label = _column(cells, files), _column(cells, labels)
                if file is not None and label is not None:
                    return _Header(delimiter, cells, line, file, label)
        for delimiter, rows in top.items():
            width = max((len(cells) for _, cells in rows), default=0)
            fits = all(
                cells[0].lower().endswith(IMAGE_SUFFIXES) and all(map(split_named, cells[2:]))
                for _, cells in rows
            )
            if fits and width in (2, 3) and self.file_column is None and self.label_column is None:
                return _Header(delimiter, ["path", "label", "split"][:width], 0, 0, 1)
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
    return plain(class_name(str(text)))


def _column(cells: list[str], names: tuple[str, ...]) -> int | None:
    headings = [_heading(cell) for cell in cells]
    return next((headings.index(name) for name in names if name in headings), None)


def _spelled(cell: str) -> str:
    return os.path.normpath(cell.replace("\\", "/"))


class _ImageFinder:
    """A cell may drop an image's folder or suffix, or change its case, if only one file fits."""

    def __init__(self, root: Path, listing: Listing) -> None:
        self.root, self.listing = root, listing
        self._prefix = str(root).rstrip(os.sep) + os.sep

    def account(self, used: set[str]) -> list[Path]:
        """The folder to account for: the one that holds all of `used`, if it is under the root."""
        common = Path(
            os.path.commonpath(list({path.rpartition(os.sep)[0] or os.sep for path in used}))
        )
        if not common.is_relative_to(self.root) or ".." in common.parts[len(self.root.parts) :]:
            return []
        self.listing.take_files(used)
        self.listing.leave(common, "that the table does not list")
        return [common]

    def looks_like_an_image(self, cell: str) -> bool:
        return cell.lower().endswith(IMAGE_SUFFIXES) or bool(self._fits(_spelled(cell)))

    def find(self, cell: str, where: str) -> str:
        spelled = _spelled(cell)
        direct = spelled if spelled.startswith(os.sep) else self._prefix + spelled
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
        for path in (p for _, entries in self.listing.walk(self.root) for p in entries.images):
            relative = class_name(path.removeprefix(self._prefix)).casefold()
            for name in (relative, relative.rpartition(os.sep)[2]):
                spellings[name].add(path)
                spellings[name.rpartition(".")[0]].add(path)
        return spellings
