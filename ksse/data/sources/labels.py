"""Which labels name the same class, and which name none."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from decimal import Decimal

import numpy as np

from ksse.data.sources.spellings import (
    DOUBTFUL,
    MISSING,
    MISSING_CODES,
    MISSING_SYMBOLS,
    means_unlabelled,
)
from ksse.errors import InputError

Counts = dict[str, Counter[str]]  # by split: how often each label occurs

NAN_LABEL = -(2**62)  # stands for NaN among labels that are integers

_DECIMAL = re.compile(r"[+-]?\d{1,18}((\.\d*|,0{1,2})(e[+-]?\d{1,2})?|e\+\d\d)", re.IGNORECASE)
_INTEGER = re.compile(r"[+-]?\d{1,18}")


def count_labels(labels: dict[str, np.ndarray]) -> Counts:
    return {split: Counter(map(str, values.tolist())) for split, values in labels.items()}


def as_whole_number(label: str) -> str:
    """`1.0` as `1`. A column of integers with one gap is saved so."""
    if _DECIMAL.fullmatch(label):
        number = Decimal(label.replace(",", "."))
        if number == number.to_integral_value():
            return str(int(number))
    return label


def missing_marks(counts: Counts, given: Sequence[object] | None, notes: list[str]) -> set[str]:
    """The labels in `counts` that mean "no label"."""
    labels = set().union(*counts.values())
    blank = labels & {"", str(NAN_LABEL)}
    labels -= blank
    if given is not None:
        if not isinstance(given, list | tuple):
            raise InputError(f"data.unlabelled_marks must be a list such as [-1], not {given!r}")
        return blank | (labels & {as_whole_number(str(mark)) for mark in given})
    marks = {label for label in labels if label in MISSING or means_unlabelled(label)}
    doubtful = {label for label in labels if label.casefold() in DOUBTFUL}
    classes = labels - marks - doubtful
    in_series = {mark for mark in marks if _is_class(mark, classes, counts)}
    marks -= in_series
    if len(classes) > 1 and all(map(_INTEGER.fullmatch, classes)):
        marks, doubtful = marks | doubtful, set()  # A word among numbers is no class.
    if mark := _ambiguous(marks, doubtful, classes, counts):
        raise InputError(
            f"the label {mark!r} could be a class or a missing label; set "
            f"data.unlabelled_marks=[] for a class, or data.unlabelled_marks=[{mark}]"
        )
    notes += [
        f"The label {label!r} is a class. If it marks samples without a label, "
        f"set data.unlabelled_marks=[{label}]."
        for label in sorted(doubtful | (in_series & {"-1"}))
    ]
    return blank | marks


def _ambiguous(
    marks: set[str], doubtful: set[str], classes: set[str], counts: Counts
) -> str | None:
    """NA among country codes, Python's None, or 255 after the classes 0 to 9."""
    if "NA" in marks and classes and all(re.fullmatch("[A-Z]{2}", name) for name in classes):
        return "NA"
    if "None" in doubtful and not _is_scored("None", counts):
        return "None"
    for code in sorted(classes & MISSING_CODES):
        rest = classes - {code}
        series = ({str(first + i) for i in range(len(rest))} for first in (0, 1))
        if 1 < len(rest) < int(code) - 1 and rest in series:
            return code
    return None


def _is_class(mark: str, classes: set[str], counts: Counts) -> bool:
    """Whether the other labels show that a usual mark is one of a series."""
    if mark.startswith("-") and _INTEGER.fullmatch(mark):
        if any(_INTEGER.fullmatch(name) and int(name) < 0 for name in classes):
            return True
        signs = classes == {"0", "1"} and mark in counts["train"] and _is_scored(mark, counts)
        return mark == "-1" and (signs or len(classes) < 2)
    symbols = (name for name in classes if not any(map(str.isalnum, name)))
    return mark in MISSING_SYMBOLS and any(symbols)


def _is_scored(label: str, counts: Counts) -> bool:
    """Whether a held-out split has `label` beside others."""
    return any(label in held and len(held) > 1 for s, held in counts.items() if s != "train")


def common_spellings(counts: Counts, policy: str | None, notes: list[str]) -> dict[str, str]:
    """The labels that are another spelling of a class, each with that class's name."""
    if policy not in (None, "merge", "separate"):
        raise InputError(f"data.similar_labels must be merge or separate, not {policy!r}")
    if policy == "separate":
        return {}
    train, groups = counts["train"], defaultdict(list)
    for label in sorted(set().union(*counts.values()), key=lambda name: (-train[name], name)):
        groups[_likeness(label)].append(label)
    renamed: dict[str, str] = {}
    for alike in (group for group in groups.values() if len(group) > 1):
        in_train = [label for label in alike if label in train]
        if len(in_train) > 1 and policy is None:
            # Sets of characters have the classes A and a, and 007 is a name beside 7.
            if all(len(label) == 1 or label.isdigit() for label in in_train):
                continue
            raise InputError(
                f"the labels {_listed(in_train)} could be one class or several; "
                "set data.similar_labels=merge or data.similar_labels=separate"
            )
        renamed |= dict.fromkeys(alike[1:], alike[0])
    if renamed:
        old, new = next(iter(renamed.items()))
        notes.append(
            f"{len(renamed)} label(s) were read as another spelling of a class, such as {old!r} "
            f"as {new!r} (data.similar_labels)."
        )
    return renamed


def _likeness(label: str) -> str:
    label = as_whole_number(label.strip())
    if _INTEGER.fullmatch(label):
        return str(int(label))
    if _DECIMAL.fullmatch(label):
        return str(Decimal(label).normalize())
    return re.sub(r"(?<=[^\W_])[\s_-]+(?=[^\W_])", " ", label.casefold())


def _listed(labels: Iterable[str]) -> str:
    return " and ".join(map(repr, sorted(labels)))


def distinct_names(names: list[str], notes: list[str]) -> list[str]:
    """ImageNet has two classes called crane: each gets its number, so that they stay apart."""
    counts = Counter(names)
    if repeated := [name for name, count in counts.items() if count > 1]:
        notes.append(
            f"{len(repeated)} class name(s), such as {repeated[0]!r}, stand for several labels. "
            "They stay separate classes, each with its number after the name."
        )
    return [f"{name} ({i})" if counts[name] > 1 else name for i, name in enumerate(names)]
