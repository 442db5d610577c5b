"""Which labels each fit learns from, so that none is wasted and none is scored on itself."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ksse.data.splits import deal_folds
from ksse.features.sets import FeatureSets

Rows = slice | np.ndarray  # of `FeatureSets.labelled`

_LEAST_HELD_OUT = 200  # an accuracy on fewer samples is uncertain by over 5 points
_FOLDS = 5


@dataclass(frozen=True, eq=False)
class Training:
    step: str  # names its checkpoints and its time
    splits: tuple[str, ...]
    rows: Rows
    validation: Rows | None = None  # what the methods may choose their settings on
    scored: Rows | None = None  # in cross-validation, the fold that is left out


@dataclass(frozen=True)
class Plan:
    validation: str  # "given", "held_out", "cross_validated" or "none"
    first: Training  # chooses the settings
    folds: list[Training]
    for_test: Training
    for_model: Training

    @classmethod
    def of(
        cls, sets: FeatureSets, seed: int, *, refit: bool, may_cross_validate: bool = True
    ) -> Self:
        """Without `refit`, as under the paper's protocol, there is one fit."""
        train, val, test = map(sets.rows, ("train", "val", "test"))
        kind = "none" if not sets.sizes["val"] else "held_out" if "val" in sets.cut else "given"
        may_choose = kind != "none" and sets.label_budget is None
        first = Training("fit", ("train",), train, val if may_choose else None)
        if not refit or sets.label_budget is not None:
            return cls(kind, first, [], first, first)

        for_test, folds = first, []
        if kind == "held_out":
            for_test = Training("refit", ("train", "val"), slice(0, val.stop))
            if may_cross_validate and sets.sizes["val"] < _LEAST_HELD_OUT:
                first = for_test = replace(for_test, step="fit")
                kind, folds = "cross_validated", _folds(sets, first, seed)
        for_model = for_test
        if "test" in sets.cut and kind == "given":
            for_model = Training("final_fit", ("train", "test"), np.r_[train, test], val)
        elif "test" in sets.cut:
            for_model = Training("final_fit", (*for_test.splits, "test"), slice(0, test.stop))
        return cls(kind, first, folds, for_test, for_model)


def _folds(sets: FeatureSets, whole: Training, seed: int) -> list[Training]:
    labels = sets.labelled.labels[whole.rows].numpy()
    fold = deal_folds(sets.split_keys[whole.rows], labels, _FOLDS, seed)
    return [
        Training("fold", (), np.flatnonzero(fold != k), scored=np.flatnonzero(fold == k))
        for k in range(fold.max() + 1)
    ]
