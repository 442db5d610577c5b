"""A source's samples in one numbering, with one class map, whether images or ready features."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ksse import digests
from ksse.data.backbone import Backbone
from ksse.data.compute import Compute
from ksse.data.images import ImageChain
from ksse.data.sources.base import SourceData, printable
from ksse.data.splits import with_test
from ksse.digests import row_hashes
from ksse.errors import InputError
from ksse.features.extract import extract
from ksse.memory import in_chunks, require_memory
from ksse.storage import atomic_path

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LabelledData:
    """Rows count through train, val, test and unlabelled, as far as the source has them."""

    rows: dict[str, np.ndarray]  # by part, without skipped images
    labels: np.ndarray  # positions in `class_names`; -1 where there is none
    contents: np.ndarray  # digests of pixels, or of features where those were given
    split_keys: np.ndarray  # what splits are drawn by: equal for copies, and otherwise distinct
    class_names: list[str]
    features: Callable[[np.ndarray], torch.Tensor]
    name: Callable[[int], str]
    backbone: Backbone | None
    notes: list[str]

    def fingerprint(self) -> str:
        sizes = {part: len(rows) for part, rows in self.rows.items()}
        contents = digests.to_tensor(self.contents)
        return digests.fingerprint(self.class_names, sizes, torch.from_numpy(self.labels), contents)

    def with_test_split(self) -> "LabelledData":
        if "test" in self.rows:
            return self
        rows = with_test(self.rows, self.split_keys, self.labels)
        note = (
            f"The data has no test split, so {len(rows['test'])} samples were held out as one, "
            "the same for every seed."
        )
        return replace(self, rows=rows, notes=[*self.notes, note])

    def overlaps(self, rows: dict[str, np.ndarray]) -> list[str]:
        notes = []
        for split, other in [("test", "train"), ("test", "val"), ("val", "train")]:
            if split not in rows or other not in rows:
                continue
            twins = digests.positions(self.contents[rows[split]], self.contents[rows[other]])
            if len(shared := np.flatnonzero(twins >= 0)):
                first, twin = rows[split][shared[0]], rows[other][twins[shared[0]]]
                example = printable(f"{self.name(first)} is the same as {self.name(twin)}")
                notes.append(
                    f"{len(shared)} {split} sample(s) also appear in {other}, "
                    f"which flatters {split} scores: {example}."
                )
        return notes

    def export(self, path: Path) -> None:
        """Write the splits as an .npz file that `FeatureFile` reads."""
        arrays: dict[str, Any] = {"class_names": np.array(self.class_names)}
        for part, rows in self.rows.items():
            arrays[f"{part}_features"] = self.features(rows).numpy()
            if part != "unlabelled":
                arrays[f"{part}_labels"] = self.labels[rows]
        with atomic_path(path) as scratch:
            np.savez(scratch, **arrays)


def read_dataset(
    data: SourceData, backbone: Backbone, cache_dir: Path, compute: Compute
) -> LabelledData:
    splits = {"train": data.train, "val": data.val, "test": data.test}
    names = {part: samples.labels for part, samples in splits.items() if samples is not None}
    items: dict[str, Any] = {part: s.items for part, s in splits.items() if s is not None}
    if data.unlabelled is not None:
        items["unlabelled"] = data.unlabelled
    starts = np.cumsum([0, *map(len, items.values())])
    rows = {part: np.arange(starts[i], starts[i + 1]) for i, part in enumerate(items)}
    _check_classes(names)
    notes = [printable(note) for note in data.notes]

    if isinstance(data.train.items, torch.Tensor):
        given = _GivenFeatures(items, starts)
        contents = np.concatenate([row_hashes(part, 0) for part in items.values()])
        split_keys = _ranks(data.train.items, contents[rows["train"]])
        features, name, resolved = given.features, given.name, None
    else:
        extracted = extract(list(items.values()), backbone, cache_dir, compute, data.skip_corrupt)
        readable = extracted.positions >= 0
        if extracted.skipped:
            notes.append(report_skipped(list(extracted.skipped.values())))
            names = {part: labels[readable[rows[part]]] for part, labels in names.items()}
            rows = {part: chosen[readable[chosen]] for part, chosen in rows.items()}
            if emptied := [part for part, chosen in rows.items() if len(chosen) == 0]:
                raise InputError(f"no {emptied[0]} image can be read")
            _check_classes(names)
        contents = np.zeros(len(readable), digests.DIGEST)
        contents[readable] = extracted.contents(np.flatnonzero(readable))
        features, name = extracted.features, ImageChain(list(items.values())).name
        split_keys, resolved = contents, extracted.backbone

    classes, numbers = np.unique(np.concatenate(list(names.values())), return_inverse=True)
    labels = np.full(starts[-1], -1, np.int64)
    labels[np.concatenate([rows[part] for part in names])] = numbers
    class_names = [str(label) for label in classes.tolist()]
    return LabelledData(
        rows, labels, contents, split_keys, class_names, features, name, resolved, notes
    )


def report_skipped(skipped: list[str]) -> str:
    for image in skipped:
        logger.warning("Skipped %s", image)
    return f"Skipped {len(skipped)} unreadable image(s), such as {printable(skipped[0])}."


def _check_classes(names: dict[str, np.ndarray]) -> None:
    known = np.unique(names["train"]).astype(str)
    if len(known) < 2:
        raise InputError(f"training needs at least two classes, but there is only {known.tolist()}")
    for split in names.keys() - {"train"}:
        if not np.isin(np.unique(names[split]).astype(str), known).any():
            raise InputError(
                f"{split} shares no class with train: they have labels such as "
                f"'{names[split][0]}' and '{known[0]}'"
            )


def _ranks(features: torch.Tensor, contents: np.ndarray) -> np.ndarray:
    """Each row's place along a fixed direction. Unlike a digest, it survives a change of scale."""
    direction = torch.arange(1, features.shape[1] + 1, dtype=torch.float64).square().sin()
    heights = torch.empty(len(features), dtype=torch.float64)
    for chunk, out in zip(features.split(256), heights.split(256), strict=True):
        torch.mv(chunk.double(), direction, out=out)
    _, first, group = np.unique(contents, return_index=True, return_inverse=True)
    return heights.numpy()[first].argsort(kind="stable").argsort()[group].astype(digests.DIGEST)


class _GivenFeatures:
    def __init__(self, parts: dict[str, torch.Tensor], starts: np.ndarray) -> None:
        double = any(part.dtype == torch.float64 for part in parts.values())
        self.dtype = np.float64 if double else np.float32
        self.parts, self.starts = parts, starts

    def features(self, rows: np.ndarray) -> torch.Tensor:
        shape = len(rows), self.parts["train"].shape[1]
        require_memory(math.prod(shape) * self.dtype().itemsize, f"{len(rows):,} rows of features")
        # NumPy asks for huge pages, which makes the first write several times cheaper.
        features = torch.from_numpy(np.empty(shape, self.dtype))
        for start, part in zip(self.starts, self.parts.values(), strict=False):
            for places in in_chunks(np.flatnonzero((rows >= start) & (rows < start + len(part)))):
                features[places] = part[rows[places] - start].to(features.dtype)
        return features

    def name(self, row: int) -> str:
        number = np.searchsorted(self.starts, row, side="right") - 1
        return f"{list(self.parts)[number]} row {row - self.starts[number]}"
