"""Features of images: from the store where it has them, and through the backbone where not.

timm and Lightning take seconds to import, so they load only once there is work for them.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from ksse import digests
from ksse.data.backbone import PRECISIONS, Backbone
from ksse.data.batches import ImageBatches
from ksse.data.cache import exclusively
from ksse.data.compute import Compute
from ksse.data.decoding import UnreadableImageError
from ksse.data.images import ImageChain, Images, unreadable
from ksse.errors import InputError
from ksse.features.store import FeatureStore, StoreIndex
from ksse.storage import Format

logger = logging.getLogger(__name__)

RESOLVED_BACKBONE = Format("ksse-resolved-backbone", 1)
EMULATION_COST = 10  # roughly, of an image in a precision that the hardware is not built for


@dataclass(frozen=True)
class Extracted:
    """Where the store has each image of a sequence."""

    backbone: Backbone  # resolved
    index: StoreIndex
    positions: np.ndarray  # (N,), -1 for a skipped image
    skipped: dict[int, str]  # by row: the image's name, and why it cannot be read

    def features(self, rows: np.ndarray) -> torch.Tensor:
        return self.index.features(self.positions[rows])

    def contents(self, rows: np.ndarray) -> np.ndarray:
        return self.index.contents(self.positions[rows])


def extract(
    parts: Sequence[Images],
    backbone: Backbone,
    cache_dir: Path,
    compute: Compute,
    skip_corrupt: bool = False,
) -> Extracted:
    """See that the store has every image of `parts`, whose rows are numbered in one sequence."""
    record = _record_path(backbone, cache_dir)
    wanted = _Wanted(ImageChain(parts), cache_dir, skip_corrupt)
    if found := _stored(wanted, backbone, record, cache_dir, compute):
        return found
    # Jobs on the same training images take turns; jobs on other data need not wait for them.
    work = digests.fingerprint(
        record.stem, digests.to_tensor(np.sort(wanted.keys[: len(parts[0])]))
    )
    with exclusively(cache_dir, work, "extracting the same images"):
        if found := _stored(wanted, backbone, record, cache_dir, compute):
            return found
        from ksse.data.network import create_network, resolve
        from ksse.features.writing import fill_store

        network = create_network(backbone)
        resolved = resolve(backbone, network)
        RESOLVED_BACKBONE.save(record, resolved.description())
        store, rows = wanted.least_work(_stores(resolved, backbone, cache_dir, compute))
        if len(rows):
            precision = store.backbone.precision
            logger.info("Extracting %d images with %s in %s", len(rows), backbone.name, precision)
            batch_size = compute.images_per_batch(resolved.side)
            batches = ImageBatches(
                wanted.images, rows, wanted.keys[rows], store.backbone, batch_size, skip_corrupt
            )
            fill_store(store, network, batches, compute)
        if found := wanted.look_up(store):
            return found
    raise InputError("some images could not be read at first, but now can; run again")


class _Wanted:
    """The images asked for, and what is known so far about those that cannot be read."""

    def __init__(self, images: Images, cache_dir: Path, skip_corrupt: bool) -> None:
        self.images = images
        self.skip_corrupt = skip_corrupt
        self.keys, self.problems = images.keys(cache_dir)
        self._refuse_problems()

    def missing(self, positions: np.ndarray) -> np.ndarray:
        absent = positions < 0
        absent[list(self.problems)] = False
        return np.flatnonzero(absent)

    def least_work(self, stores: list[FeatureStore]) -> tuple[FeatureStore, np.ndarray]:
        """The store to complete, and a row for each distinct image that it lacks."""
        lacking = [self.missing(store.index().find(self.keys)) for store in stores]
        costs = [len(rows) * (EMULATION_COST if i else 1) for i, rows in enumerate(lacking)]
        store, rows = stores[best := costs.index(min(costs))], lacking[best]
        return store, np.sort(rows[np.unique(self.keys[rows], return_index=True)[1]])

    def look_up(self, store: FeatureStore) -> Extracted | None:
        """None if the store lacks an image that can be read."""
        index = store.index()
        positions = index.find(self.keys)
        for row in self.missing(positions).tolist():
            try:
                self.images.load(row)
            except UnreadableImageError as error:
                self.problems[row] = str(error)
                self._refuse_problems()
            else:
                return None
        skipped = {r: f"{self.images.name(r)} ({why})" for r, why in sorted(self.problems.items())}
        return Extracted(store.backbone, index, positions, skipped)

    def _refuse_problems(self) -> None:
        if self.problems and not self.skip_corrupt:
            raise unreadable(self.images, self.problems)


def _record_path(backbone: Backbone, cache_dir: Path) -> Path:
    """Where what timm said about these settings is noted, so that later jobs need not ask."""
    weights = backbone.weights_file()
    settings = replace(backbone, precision="auto", weights_path=None).description()
    key = digests.fingerprint(settings, weights and digests.file_fingerprint(weights))
    return cache_dir / "backbones" / f"{key}.json"


def _stores(
    resolved: Backbone, asked: Backbone, cache_dir: Path, compute: Compute
) -> list[FeatureStore]:
    """Auto prefers the first, but takes a set in any precision: a GPU node may have made it."""
    auto = asked.precision == "auto"
    precisions = [compute.fastest_precision(), *PRECISIONS] if auto else [asked.precision]
    located = replace(resolved, weights_path=asked.weights_file())
    return [
        FeatureStore(cache_dir, replace(located, precision=p)) for p in dict.fromkeys(precisions)
    ]


def _stored(
    wanted: _Wanted, backbone: Backbone, record: Path, cache_dir: Path, compute: Compute
) -> Extracted | None:
    try:
        resolved = Backbone(**RESOLVED_BACKBONE.load(record))
    except InputError:
        return None
    for store in _stores(resolved, backbone, cache_dir, compute):
        if found := wanted.look_up(store):
            return found
    return None
