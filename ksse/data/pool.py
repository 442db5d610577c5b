"""A source's samples in one numbering and under one class map, for runs and pretraining alike."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ksse.data.sources.base import SourceData, printable
from ksse.data.splits import Rows, cut, hold_out, keep_labels
from ksse.errors import InputError

logger = logging.getLogger(__name__)

_NAMED_CLASSES = 6


@dataclass(frozen=True)
class Pool:
    """Rows count through train, val, test and unlabelled, as far as the source has them."""

    data: SourceData
    items: dict[str, Any]  # by part: images, or features
    rows: Rows  # by part, without skipped images
    labels: np.ndarray  # positions in `class_names`; -1 where there is none
    class_names: list[str]

    @classmethod
    def of(cls, data: SourceData) -> "Pool":
        splits = {"train": data.train, "val": data.val, "test": data.test}
        labelled = {part: samples for part, samples in splits.items() if samples is not None}
        items: dict[str, Any] = {part: samples.items for part, samples in labelled.items()}
        if data.unlabelled is not None:
            items["unlabelled"] = data.unlabelled
        starts = np.cumsum([0, *map(len, items.values())])
        rows = {part: np.arange(starts[i], starts[i + 1]) for i, part in enumerate(items)}
        names = np.concatenate([samples.labels for samples in labelled.values()])
        classes, numbers = np.unique(names, return_inverse=True)
        labels = np.concatenate([numbers, np.full(starts[-1] - len(numbers), -1)])
        return cls(data, items, rows, labels, [str(name) for name in classes.tolist()])

    def keeping(self, readable: np.ndarray) -> "Pool":
        """Without the other rows, and without the classes that only they had."""
        rows = {part: chosen[readable[chosen]] for part, chosen in self.rows.items()}
        if emptied := [part for part, chosen in rows.items() if len(chosen) == 0]:
            raise InputError(f"no {emptied[0]} image can be read")
        labelled = readable & (self.labels >= 0)
        labels = np.full(len(readable), -1)
        kept, labels[labelled] = np.unique(self.labels[labelled], return_inverse=True)
        names = [self.class_names[number] for number in kept.tolist()]
        return replace(self, rows=rows, labels=labels, class_names=names)

    def check_classes(self) -> None:
        known = np.unique(self.labels[self.rows["train"]])
        names = [self.class_names[number] for number in known[:2]]
        if len(known) < 2:
            raise InputError(f"training needs at least two classes, but there is only {names}")
        for split in self.rows.keys() & {"val", "test"}:
            if not np.isin(labels := self.labels[self.rows[split]], known).any():
                raise InputError(
                    f"{split} shares no class with train: they have labels such as "
                    f"'{self.class_names[labels[0]]}' and '{names[0]}'"
                )

    def with_test(self, split_keys: np.ndarray) -> "Pool":
        """One test split for all seeds and commands, so that none learns from another's."""
        train = self.rows["train"]
        held = hold_out(split_keys[train], self.labels[train], self.data.test_fraction, 0, "test")
        rows = cut(self.rows, "test", held)
        if (limit := self.data.test_per_class) is not None:
            test = rows["test"]
            rows["test"] = test[keep_labels(split_keys[test], self.labels[test], limit, 0)]
        return replace(self, rows=rows)

    def log_summary(self, kind: str) -> None:
        """Say what was understood, before any long work rests on it."""
        counts = ", ".join(f"{len(rows):,} {part}" for part, rows in self.rows.items())
        sizes = np.bincount(self.labels[self.rows["train"]], minlength=len(self.class_names))
        spread = " to ".join(dict.fromkeys([f"{sizes.min():,}", f"{sizes.max():,}"]))
        names = ", ".join(self.class_names[:_NAMED_CLASSES])
        more = ", ..." if len(self.class_names) > _NAMED_CLASSES else ""
        logger.info(
            "Found %s %s in %s classes (%s%s), with %s per class in train",
            counts,
            kind,
            f"{len(sizes):,}",
            names,
            more,
            spread,
        )
        for line in self.data.ignored:
            logger.info("%s", printable(line))


def report_skipped(skipped: list[str]) -> str:
    for image in skipped:
        logger.warning("Skipped %s", printable(image))
    return f"Skipped {len(skipped)} unreadable image(s), such as {printable(skipped[0])}."
