"""A source's samples with their features, whether those are extracted or given."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ksse import digests
from ksse.data.backbone import Backbone, as_backbone
from ksse.data.compute import Compute
from ksse.data.images import ImageChain
from ksse.data.pool import Pool
from ksse.data.sources.base import SourceData, printable
from ksse.data.splits import Rows
from ksse.digests import row_hashes
from ksse.features.extract import extract
from ksse.memory import in_chunks, require_memory
from ksse.storage import atomic_path


@dataclass(frozen=True)
class LabelledData:
    pool: Pool
    contents: np.ndarray  # digests of pixels, or of features where those were given
    split_keys: np.ndarray  # what splits are drawn by: equal for copies, and otherwise distinct
    features: Callable[[np.ndarray], torch.Tensor]
    name: Callable[[int], str]
    backbone: Backbone | None
    notes: list[str]

    @property
    def rows(self) -> Rows:
        return self.pool.rows

    @property
    def labels(self) -> np.ndarray:
        return self.pool.labels

    @property
    def class_names(self) -> list[str]:
        return self.pool.class_names

    def fingerprint(self) -> str:
        sizes = {part: len(rows) for part, rows in self.rows.items()}
        contents = digests.to_tensor(self.contents)
        return digests.fingerprint(self.class_names, sizes, torch.from_numpy(self.labels), contents)

    def with_test_split(self) -> "LabelledData":
        if "test" in self.rows:
            return self
        pool = self.pool.with_test(self.split_keys)
        note = (
            f"The data has no test split, so {len(pool.rows['test'])} samples were held out "
            "as one, the same for every seed."
        )
        return replace(self, pool=pool, notes=[*self.notes, note])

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
    pool = Pool.of(data)
    pool.check_classes()
    notes, parts = [printable(note) for note in data.notes], list(pool.items.values())

    if isinstance(data.train.items, torch.Tensor):
        pool.log_summary("rows of features")
        given = _GivenFeatures(pool.items)
        contents = np.concatenate([row_hashes(part, 0) for part in parts])
        split_keys = _ranks(data.train.items, contents[pool.rows["train"]])
        features, name, resolved = given.features, given.name, None
    else:
        pool.log_summary("images")
        extracted = extract(
            parts, as_backbone(backbone), cache_dir, compute, data.skip_corrupt, notes
        )
        notes += extracted.notes
        if not (readable := extracted.positions >= 0).all():
            pool = pool.keeping(readable)
            pool.check_classes()
        contents = np.zeros(len(readable), digests.DIGEST)
        contents[readable] = extracted.contents(np.flatnonzero(readable))
        features, name = extracted.features, ImageChain(parts).name
        split_keys, resolved = contents, extracted.backbone
    return LabelledData(pool, contents, split_keys, features, name, resolved, notes)


def _ranks(features: torch.Tensor, contents: np.ndarray) -> np.ndarray:
    """Each row's place along a fixed direction. Unlike a digest, it survives a change of scale."""
    direction = torch.arange(1, features.shape[1] + 1, dtype=torch.float64).square().sin()
    heights = torch.empty(len(features), dtype=torch.float64)
    for chunk, out in zip(features.split(256), heights.split(256), strict=True):
        torch.mv(chunk.double(), direction, out=out)
    _, first, group = np.unique(contents, return_index=True, return_inverse=True)
    return heights.numpy()[first].argsort(kind="stable").argsort()[group].astype(digests.DIGEST)


class _GivenFeatures:
    def __init__(self, parts: dict[str, torch.Tensor]) -> None:
        double = any(part.dtype == torch.float64 for part in parts.values())
        self.dtype = np.float64 if double else np.float32
        self.parts, self.starts = parts, np.cumsum([0, *map(len, parts.values())])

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
