"""Which split each row of a table belongs to."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ksse.data.decoding import IMAGE_SUFFIXES
from ksse.data.sources.labels import as_whole_number
from ksse.data.sources.spellings import (
    FLAGS,
    FOLD_WORDS,
    HELD_OUT_NAMES,
    MISSING,
    NEUTRAL_WORDS,
    SPLIT_HEADINGS,
    SPLIT_NAMES,
    plain,
    split_in,
    split_named,
    split_within,
    words,
)
from ksse.errors import InputError

_MOST_VALUES = 12  # of a column that names splits
_FEW_VALUES = 4  # of one that only hints at them
_VALUES = "data.split_values, such as '{0:train,1:val,2:test}'"


@dataclass(frozen=True)
class Column:
    heading: str
    cells: list[str]

    @cached_property
    def values(self) -> set[str]:
        return set(self.cells) - MISSING

    def flags(self) -> list[bool] | None:
        """The cells as true or false, if they all are one and the heading names a split."""
        if self.flagged_split() is None:
            return None
        meanings = {
            c: "no" if c in MISSING else FLAGS.get(as_whole_number(c).lower())
            for c in set(self.cells)
        }
        return [meanings[c] == "yes" for c in self.cells] if all(meanings.values()) else None

    def flagged_split(self) -> str | None:
        return split_in(self.heading)

    def flags_plainly(self) -> bool:
        """`use_for_training` is about the split; `test_result` may not be."""
        within = split_within(self.heading)
        return within is None or set(within.rest) <= NEUTRAL_WORDS

    def names_splits(self) -> bool:
        """Whether the values are splits, whatever the heading is."""
        if len(self.values) > _MOST_VALUES:
            return False
        splits = list(map(_split_of, self.values))
        held_out = {"val", "test"} & set(splits)
        return bool(held_out) and (all(splits) or "train" in splits)

    def hints_at_splits(self) -> bool:
        """Whether the heading or a value is a split's, so that the rest needs explaining."""
        if not 1 < len(self.values) <= _FEW_VALUES:
            return False
        heading, values = words(self.heading), set(map(plain, self.values))
        held_out = {split_named(v) for v in values if len(v) > 3 and v != "valid"} & {"val", "test"}
        return bool(
            {"split", "subset", "partition"} & set(heading)
            or len(SPLIT_NAMES.keys() & heading) > 1
            or (heading[:1] == ["is"] and split_named(self.heading))
            or held_out
            or ("train" in map(split_named, values) and values & HELD_OUT_NAMES)
        )


def row_splits(
    columns: list[Column],
    paths: Column,
    chosen: str | bool | None,
    values: Mapping[Any, str] | None,
    places: list[str],
    notes: list[str],
) -> list[str]:
    """`columns` are those beside the path and the label. `places` name the rows in messages."""
    if chosen is False:
        return ["train"] * len(places)
    if chosen is None:
        candidates = _candidates(columns)
    elif plain(str(chosen)) == plain(paths.heading):
        candidates = [Column(paths.heading, list(map(_split_folder, paths.cells)))]
    elif not (candidates := [c for c in columns if plain(c.heading) == plain(str(chosen))][:1]):
        headings = ", ".join(column.heading for column in columns) or "none"
        raise InputError(f"there is no column {chosen!r} (data.split_column); others: {headings}")
    if not candidates:
        if values is not None:
            raise InputError("data.split_values needs a column: name it as data.split_column")
        notes += _unused_hints(columns, paths)
        return ["train"] * len(places)
    if values is None and candidates[0].flags() is not None:
        splits = _from_flags(candidates, places, checked=chosen is None)
    else:
        splits = _from_values(candidates[0], values, places)
    if chosen is None and plain(candidates[0].heading) not in SPLIT_HEADINGS:
        headings = " and ".join(repr(column.heading) for column in candidates)
        notes.append(f"The splits were taken from the column {headings} (data.split_column).")
    return splits


def _candidates(columns: list[Column]) -> list[Column]:
    """One column of split names, or else any number of flags."""
    usual = [c for name in SPLIT_HEADINGS for c in columns if plain(c.heading) == name]
    named = [column for column in columns if column.names_splits()]
    named = [column for column in usual if column in named][:1] or named
    if len({tuple(map(_split_of, column.cells)) for column in named}) > 1:
        raise _rivals(*named[:2])
    flags = [column for column in columns if column.flags() is not None]
    clear = [column for column in flags if column.flags_plainly()]
    for column in clear if named else ():
        if column.flagged_split() == "test" and "test" not in map(_split_of, named[0].values):
            raise _rivals(named[0], column)
    if found := named[:1] or clear or usual[:1]:
        return found
    for column in flags:
        raise InputError(
            f"the column {column.heading!r} could flag the {column.flagged_split()} split; set "
            f"data.split_column={column.heading} if it does, or data.split_column=false"
        )
    return [column for column in columns if column.hints_at_splits()][:1]


def _rivals(one: Column, other: Column) -> InputError:
    return InputError(
        f"the columns {one.heading!r} and {other.heading!r} both hold splits; "
        "choose with data.split_column"
    )


def _from_flags(columns: list[Column], places: list[str], checked: bool) -> list[str]:
    flagged = {column.flagged_split() or "": column.flags() or [] for column in columns}
    if len(flagged) < len(columns):
        headings = " and ".join(repr(column.heading) for column in columns)
        raise InputError(f"the columns {headings} flag one split; choose with data.split_column")
    rest = "train" if "train" not in flagged else "val" if "test" in flagged else "test"
    splits = []
    for place, flags in zip(places, zip(*flagged.values(), strict=True), strict=True):
        marked = [split for split, flag in zip(flagged, flags, strict=True) if flag]
        if len(marked) > 1:
            raise InputError(f"{place} is flagged as both {marked[0]} and {marked[1]}")
        splits.append(marked[0] if marked else rest)
    if checked and splits.count("val") > len(splits) / 2:  # "valid" may mean "sound"
        heading = next(
            c for c in columns if c.flagged_split() == "val" or len(columns) == 1
        ).heading
        raise InputError(
            f"the column {heading!r} would hold out most rows; set data.split_column={heading} "
            "if it is the split, or data.split_column=false"
        )
    return splits


def _from_values(column: Column, values: Mapping[Any, str] | None, places: list[str]) -> list[str]:
    """Where `values` names no train value, or only held-out rows are marked, the rest is train."""
    if values is not None and not (
        isinstance(values, Mapping) and all(split_named(str(v)) for v in values.values())
    ):
        raise InputError(f"each value must be given train, val, test or unlabelled in {_VALUES}")
    given = {_value(str(cell)): split_named(split) for cell, split in (values or {}).items()}
    splits = {cell: given.get(_value(cell)) or _split_of(cell) for cell in set(column.cells)}
    if "train" not in splits.values() and "train" not in given.values():
        splits |= {
            cell: "train" for cell, s in splits.items() if not s and (given or cell in MISSING)
        }
    for place, cell in zip(places, column.cells, strict=True):
        if not splits[cell]:
            raise InputError(
                f"{place}: the split must be train, val or test, not {cell!r}; say what the values "
                f"of {column.heading!r} mean with {_VALUES}, or set data.split_column=false"
            )
    return [splits[cell] or "" for cell in column.cells]


def _value(cell: str) -> str:
    return as_whole_number(cell).casefold()


def _split_of(cell: str) -> str | None:
    return None if cell.lower().endswith(IMAGE_SUFFIXES) else split_in(cell)


def _split_folder(path: str) -> str:
    folders = path.replace("\\", "/").split("/")[:-1]
    return next((folder for folder in folders if _split_of(folder)), "/".join(folders))


def _unused_hints(columns: list[Column], paths: Column) -> list[str]:
    hints = [
        f"The column {column.heading!r} was not used. To test on fold 0, set "
        f"data.split_column={column.heading} 'data.split_values={{0:test}}'."
        for column in columns
        if FOLD_WORDS & set(words(column.heading))
    ]
    hints += [
        f"The column {column.heading!r} holds 'train', but was not read as the split; if it is, "
        "set data.split_column and data.split_values."
        for column in columns
        if 1 < len(column.values) <= _FEW_VALUES and "train" in map(str.lower, column.values)
    ]
    folders = {cell.replace("\\", "/").rpartition("/")[0] for cell in paths.cells}
    splits = {_split_of(_split_folder(f"{folder}/")) for folder in folders}
    if len(splits) > 1 and all(splits):
        hints.append(
            "The table has no split column, so its train and test folders were pooled. "
            f"To keep them apart, set data.split_column={paths.heading}."
        )
    return hints
