"""Features of images: from the store where it has them, and through the backbone where not.

timm and Lightning take seconds to import, so they load only once there is work for them.
"""

import logging
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

from ksse import digests
from ksse.data.backbone import MAX_SIZE, PRECISIONS, PREPARED, Backbone
from ksse.data.batches import ImageBatches
from ksse.data.cache import exclusively, writing_to
from ksse.data.compute import Compute
from ksse.data.decoding import Scale, UnreadableImageError
from ksse.data.images import ImageChain, Images
from ksse.data.in_memory import ImageList, TransformedImages
from ksse.data.own_modules import code_digest, instantiate
from ksse.data.pool import report_skipped
from ksse.data.sources.base import printable
from ksse.data.survey import FACTS, Survey
from ksse.errors import InputError
from ksse.features.store import FeatureOverflowError, FeatureStore, StoreIndex
from ksse.storage import Format

logger = logging.getLogger(__name__)

RESOLVED_BACKBONE = Format("ksse-resolved-backbone", 1)
EMULATION_COST = 10  # roughly, of an image in a precision that the hardware is not built for

# A pass is repeated if float16 overflows, if it finds 16-bit images, or if a file changes.
_MOST_PASSES = 4


@dataclass(frozen=True)
class Extracted:
    """Where the store has each image of a sequence."""

    backbone: Backbone  # resolved
    index: StoreIndex
    positions: np.ndarray  # (N,), -1 for a skipped image
    notes: list[str]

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
    notes: Sequence[str] = (),
) -> Extracted:
    """See that the store has every image of `parts`, whose rows are numbered in one sequence.

    `notes` are logged if there is anything to extract, before that work begins.
    """
    with writing_to(cache_dir):
        job = _Job(ImageChain(parts), backbone, cache_dir, compute, skip_corrupt)
        if found := job.stored():
            return found
        # Jobs on the same training images take turns; jobs on other data need not wait for them.
        work = digests.fingerprint(backbone.name, parts[0].origin)
        with exclusively(cache_dir, work, "extracting the same images"):
            job.survey.recall()
            if found := job.stored():
                return found
            for note in [*notes, *job.notes()]:
                logger.info("Note: %s", printable(note))
            for _ in range(_MOST_PASSES):
                job.fill()
                if found := job.stored():
                    return found
    raise InputError("some images changed while ksse was reading them; run again")


def _for_any_images(backbone: Backbone) -> Backbone:
    return replace(backbone, transform=None, bit_depth=None, black_level=None)


class _Job:
    def __init__(
        self, images: Images, backbone: Backbone, cache_dir: Path, compute: Compute, skip: bool
    ) -> None:
        first = images.leaves()[0]
        is_own = backbone.module is not None
        if (
            backbone.transform is None
            and isinstance(first, ImageList)
            and first.is_prepared(is_own)
        ):
            logger.info("The images are float tensors, and go into %s as they are", backbone.name)
            backbone = replace(backbone, transform=PREPARED)
        self.backbone, self.cache_dir, self.compute = backbone, cache_dir, compute
        self.overflowed = False
        self.scale = (
            Scale(backbone.bit_depth, backbone.black_level or 0) if backbone.bit_depth else None
        )
        self._earlier_notes: list[str] = []
        if backbone.transform is not None:
            images = self._transformed(images, skip)
        self.survey = Survey(images, cache_dir, skip)
        self.survey.read_ahead()
        self._network: nn.Module | None = None
        self._resolved: Backbone | None = None

    def notes(self) -> list[str]:
        return self._earlier_notes + self.survey.notes()

    def stored(self) -> Extracted | None:
        """None unless one store has every image that can be read."""
        if self._resolved is None and not self._recall_backbone():
            return None
        for store in self._stores():
            index = store.index()
            positions = self._positions(index)
            if self._all_unreadable(self._missing(positions)):
                store.mark_used()
                skipped = list(self.survey.skipped().values())
                notes = self.notes() + ([report_skipped(skipped)] if skipped else [])
                return Extracted(store.backbone, index, positions, list(map(printable, notes)))
        return None

    def fill(self) -> None:
        """Complete the store that needs the least work."""
        from ksse.features.writing import fill_store

        network, self._network = self._network or self._load_network(), None
        stores = self._stores()
        lacking = [self._missing(self._positions(store.index())) for store in stores]
        costs = [len(rows) * (EMULATION_COST if i else 1) for i, rows in enumerate(lacking)]
        store, rows = stores[best := costs.index(min(costs))], lacking[best]
        keys = self.survey.keys[rows]  # Extract one of each set of identical files.
        rows = np.union1d(rows[np.unique(keys, return_index=True)[1]], rows[keys == b""])
        if len(rows) == 0:
            return
        backbone, survey = store.backbone, self.survey
        logger.info(
            "Extracting %d images with %s in %s", len(rows), backbone.name, backbone.precision
        )
        size = backbone.side if backbone.transform is None else self._example(backbone).shape[-1]
        with tempfile.TemporaryDirectory(
            prefix=".partial-", dir=self.cache_dir / "locks"
        ) as scratch:
            facts_file = Path(scratch, "facts")
            facts_file.write_bytes(bytes(len(rows) * FACTS.itemsize))
            batches = ImageBatches(
                survey.images,
                rows,
                replace(backbone, size=min(size, MAX_SIZE)),
                self.compute.images_per_batch(size),
                survey.skip_corrupt,
                survey.held,
                facts_file,
                resize_on_device=self.compute.on_gpu,
            )
            try:
                fill_store(store, network, batches, self.compute)
            except FeatureOverflowError:
                if (self.backbone.precision, backbone.precision) != ("auto", "float16"):
                    raise
                logger.warning(
                    "%s overflows in float16; starting again with a wider range", backbone.name
                )
                self.overflowed = True
            finally:
                facts = np.fromfile(facts_file, FACTS)
                read = facts["pages"] > 0
                if (survey.facts[rows[read]] != facts[read]).any():
                    survey.facts[rows[read]] = facts[read]
                    survey.remember()

    def _transformed(self, images: Images, skip: bool) -> Images:
        if self.backbone.transform == PREPARED:
            return TransformedImages(images, None)
        if not callable(transform := instantiate(self.backbone.transform)):
            raise InputError(f"the transform must be callable, not a {type(transform).__name__}")
        # The transform needs 8-bit images, so the scale of deeper ones is found first.
        if any(not isinstance(part, ImageList) or part.is_deep() for part in images.leaves()):
            survey = Survey(images, self.cache_dir, skip)
            survey.read_ahead()
            self.scale = survey.use_scale(self.backbone.bit_depth, self.backbone.black_level)
            self._earlier_notes = survey.notes()
        return TransformedImages(images, transform)

    def _record(self) -> Path:
        """Where what timm said about these settings is noted, so that later jobs need not ask."""
        weights = self.backbone.weights_file()
        settings = replace(_for_any_images(self.backbone), precision="auto", weights_path=None)
        file = weights and digests.file_fingerprint(weights)
        key = digests.fingerprint(settings.description(), file)
        return self.cache_dir / "backbones" / f"{key}.json"

    def _recall_backbone(self) -> bool:
        if self.backbone.module is not None:  # Its code may have changed since any record.
            self._network = self._load_network()
        else:
            with suppress(InputError, TypeError):
                self._resolved = Backbone(**RESOLVED_BACKBONE.load(self._record()))
        return self._resolved is not None

    def _load_network(self) -> nn.Module:
        from ksse.data.network import create_network, resolve

        backbone = self.backbone
        network = create_network(backbone)
        resolved = resolve(backbone, network)
        if backbone.module is None:
            RESOLVED_BACKBONE.save(self._record(), _for_any_images(resolved).description())
        else:
            example, weights = self._example(resolved), str(resolved.weights_digest)
            code = code_digest(network, backbone.name, example, weights, self.cache_dir)
            resolved = replace(resolved, code_digest=code)
            told = (
                backbone.transform is not None
                or backbone.mean
                or hasattr(network, "pretrained_cfg")
            )
            if not told:
                logger.warning(
                    "%s has no transform, so it gets ImageNet's usual one: %d pixels, "
                    "normalised by ImageNet's mean and deviation",
                    backbone.name,
                    resolved.side,
                )
        self._resolved = resolved
        return network

    def _example(self, resolved: Backbone) -> np.ndarray:
        """An input of the shape and type that the network will get."""
        if resolved.transform is None or not self.survey.facts["pages"].any():
            return np.zeros((3, resolved.side, resolved.side), np.float32)
        for row in range(len(self.survey.images)):
            with suppress(UnreadableImageError):
                return (self.survey.held.get(row) or self.survey.images.read(row)).content[0]
        raise InputError("no image can be read")

    def _stores(self) -> list[FeatureStore]:
        """Auto prefers the first, but takes a set in any precision: a GPU node may have made it."""
        asked = self.backbone
        precisions = [asked.precision]
        if asked.precision == "auto" and asked.module is not None:
            precisions = ["float32"]  # A user's module is untested in any lower precision.
        elif asked.precision == "auto" and self.overflowed:
            precisions = [self.compute.wide_precision(), "bfloat16", "float32"]
        elif asked.precision == "auto":
            precisions = [self.compute.fastest_precision(), *PRECISIONS]
        if asked.transform is None:
            self.scale = self.survey.use_scale(asked.bit_depth, asked.black_level)
        assert self._resolved is not None
        located = replace(
            self._resolved,
            weights_path=asked.weights_file(),
            transform=asked.transform,
            bit_depth=self.scale.bit_depth if self.scale else None,
            black_level=(self.scale.black_level or None) if self.scale else None,
        )
        return [
            FeatureStore(self.cache_dir, replace(located, precision=p))
            for p in dict.fromkeys(precisions)
        ]

    def _positions(self, index: StoreIndex) -> np.ndarray:
        survey = self.survey
        if len(survey.unread()) and (index.find(survey.keys[survey.sample]) >= 0).any():
            survey.read_all()  # The images were moved or copied, and the store may have them all.
        return index.find_sound(survey.keys)

    def _missing(self, positions: np.ndarray) -> np.ndarray:
        absent = positions < 0
        absent[list(self.survey.problems)] = False
        return np.flatnonzero(absent)

    def _all_unreadable(self, rows: np.ndarray) -> bool:
        """A file with a sound header may still be cut short."""
        survey = self.survey
        for row in rows.tolist():
            try:
                reading = survey.held.get(row) or survey.images.read(row)
                if self.backbone.transform is None:
                    survey.images.decode(row, reading.content)
            except UnreadableImageError as error:
                survey.add_problem(row, str(error))
            else:
                survey.held[row] = reading
                return False
        return True
