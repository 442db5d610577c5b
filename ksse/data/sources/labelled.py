"""The settings that all labelled sources share, and the steps from what they found to splits."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from ksse.arrays import ranks_in_class, whole_number
from ksse.data.images import ImageChain
from ksse.data.sources.base import Samples, SourceData
from ksse.data.sources.labels import (
    NAN_LABEL,
    common_spellings,
    count_labels,
    distinct_names,
    missing_marks,
)
from ksse.errors import InputError

Splits = dict[str, Samples]  # under the names train, val, test and unlabelled


@dataclass(frozen=True, kw_only=True)
class SlicedSource:
    """Takes the first samples of each class, or all of them."""

    train_per_class: int | None = None
    test_per_class: int | None = None  # also of a validation split that the data has

    def sliced(self, data: SourceData) -> SourceData:
        train, test = (
            count if count is None else whole_number(count, f"data.{split}_per_class")
            for split, count in {"train": self.train_per_class, "test": self.test_per_class}.items()
        )
        if data.test is None:
            data = replace(data, test_per_class=test)
            if train is not None:  # The test split is cut later, so keep enough for both.
                spare = test or max(1, round(train / 4))
                train += spare
                data = replace(data, test_fraction=spare / train)
        return replace(
            data,
            train=_first(data.train, train),
            val=data.val and _first(data.val, test),
            test=data.test and _first(data.test, test),
        )


def _first(samples: Samples, count: int | None) -> Samples:
    if count is None:
        return samples
    numbers = np.unique(samples.labels, return_inverse=True)[1]
    return samples.take(ranks_in_class(numbers) < count)


@dataclass(frozen=True, kw_only=True)
class LabelledSource(SlicedSource):
    """A source whose labels people wrote."""

    unlabelled_marks: Sequence[Any] | None = None  # None: the usual ones, such as -1 and NA
    similar_labels: str | None = None  # merge or separate, for labels such as Cat and cat

    def assemble(
        self,
        found: Splits,
        notes: list[str],
        selection: Samples | None = None,
        class_names: list[str] | None = None,
        **settings: Any,
    ) -> SourceData:
        """`selection` replaces the validation split. `class_names` name the labels 0, 1, ..."""
        splits = dict(found) | ({"selection": selection} if selection else {})
        unlabelled = [splits.pop("unlabelled").items] if "unlabelled" in splits else []
        counts = count_labels({split: samples.labels for split, samples in splits.items()})
        marks = missing_marks(counts, self.unlabelled_marks, notes)
        for split, present in counts.items():
            if marked := sorted(marks & present.keys()):
                missing = np.isin(splits[split].labels.astype(str), marked)
                notes.append(_missing_note(split, missing, marked))
                if split == "train":
                    unlabelled.insert(0, splits[split].take(missing).items)
                splits[split] = splits[split].take(~missing)
                counts[split] = Counter({k: n for k, n in present.items() if k not in marks})
        splits = {split: samples for split, samples in splits.items() if len(samples.labels)}
        if "train" not in splits:
            raise InputError("no training sample has a label: see data.unlabelled_marks")
        if class_names is not None:
            names = np.array(distinct_names(class_names, notes))
            splits = {split: _named(samples, names) for split, samples in splits.items()}
        elif renamed := common_spellings(counts, self.similar_labels, notes):
            splits = {split: _renamed(samples, renamed) for split, samples in splits.items()}
        _assign_roles(splits, notes)
        parts = splits["train"], splits.get("val"), splits.get("test"), _joined(unlabelled)
        return self.sliced(SourceData(*parts, notes=notes, **settings))


def _missing_note(split: str, missing: np.ndarray, marks: list[str]) -> str:
    blanks = {"": "an empty label", str(NAN_LABEL): "NaN"}
    spelled = " or ".join(blanks.get(mark, repr(mark)) for mark in marks)
    fate = "count as unlabelled" if split == "train" else "were left out: they cannot be scored"
    count = f"All {len(missing)}" if missing.all() else missing.sum()
    return (
        f"{count} {split} sample(s) are marked with {spelled}, and {fate} (data.unlabelled_marks)."
    )


def _named(samples: Samples, names: np.ndarray) -> Samples:
    texts = samples.labels.astype(str)
    if not np.strings.isdigit(texts).all() or texts.astype(int).max() >= len(names):
        raise InputError("class_names must hold one text for each label, counted from 0")
    return Samples(samples.items, names[texts.astype(int)])


def _renamed(samples: Samples, renamed: dict[str, str]) -> Samples:
    labels = [renamed.get(label, label) for label in samples.labels.astype(str).tolist()]
    return Samples(samples.items, np.array(labels))


def _assign_roles(splits: Splits, notes: list[str]) -> None:
    """A lone `val`, as ImageNet has it, is what results are reported on: never choose with it."""
    if "val" in splits and "test" not in splits:
        notes.append("The data's val split is the test split here, and is never used to choose.")
        splits["test"] = splits.pop("val")
    if "selection" in splits:
        if "val" in splits:
            notes.append("The data's val split was left out, for data.selection_path.")
        splits["val"] = splits.pop("selection")


def _joined(parts: list[Any]) -> Any:
    if len(parts) < 2:
        return parts[0] if parts else None
    return torch.cat(parts) if isinstance(parts[0], torch.Tensor) else ImageChain(parts)
