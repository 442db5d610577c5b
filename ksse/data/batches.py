"""Images decoded and resized in batches, in this process or in a loader's workers."""

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from ksse.data.backbone import Backbone
from ksse.data.decoding import DRAFT_SIDE, UnreadableImageError
from ksse.data.images import Images, Reading, unreadable
from ksse.data.resizing import resize, suits_device
from ksse.data.survey import FACTS
from ksse.digests import pixel_digest
from ksse.errors import InputError
from ksse.memory import require_memory


@dataclass(frozen=True)
class Batch:
    # The images, stacked by shape: (n, H, W, 3) uint8, or what a user's transform gave.
    stacks: list[Any] = field(default_factory=list)
    keys: list[bytes] = field(default_factory=list)
    contents: list[bytes] = field(default_factory=list)
    error: str = ""  # not raised, since a worker would wrap it in a traceback

    def pin_memory(self) -> "Batch":
        return replace(self, stacks=[torch.as_tensor(stack).pin_memory() for stack in self.stacks])

    def to(self, device: torch.device) -> "Batch":
        stacks = [torch.as_tensor(stack).to(device, non_blocking=True) for stack in self.stacks]
        return replace(self, stacks=stacks)


@dataclass
class ImageBatches(Dataset[Batch]):
    """Each image is read here at most once, and stored under the digest of what was read."""

    images: Images
    rows: np.ndarray  # the ones to extract
    backbone: Backbone
    batch_size: int
    skip_corrupt: bool = False
    held: dict[int, Reading] = field(default_factory=dict)  # by row: what was read ahead
    facts_file: Path | None = None  # takes each row's `FACTS`, from whichever process reads it
    resize_on_device: bool = False
    shared_memory: bool = True  # A worker passes tensors through it, and arrays through a pipe.

    def __post_init__(self) -> None:
        require_memory(self.batch_bytes, f"a batch of {self.batch_size:,} images")

    def __getstate__(self) -> dict[str, Any]:
        # A spawned process reads its own share faster than it would receive every held image.
        return vars(self) | {"held": {}}

    @property
    def batch_bytes(self) -> int:
        value_bytes = 1 if self.backbone.transform is None else 4
        return 3 * value_bytes * self.batch_size * self.backbone.side**2

    def __len__(self) -> int:
        return math.ceil(len(self.rows) / self.batch_size)

    def __getitem__(self, number: int) -> Batch:
        start = number * self.batch_size
        rows = self.rows[start : start + self.batch_size].tolist()
        facts, by_shape = np.zeros(len(rows), FACTS), defaultdict(list)
        for place, row in enumerate(rows):
            try:
                reading = self.held.pop(row, None) or self.images.read(row)
                facts[place] = reading.facts
                pixels, content = self._prepare(row, reading)
            except UnreadableImageError as error:
                if self.skip_corrupt:
                    continue
                return Batch(error=str(unreadable(self.images, {row: str(error)})))
            except InputError as error:
                return Batch(error=str(error))
            by_shape[pixels.shape].append((pixels, reading.key, content))
        if self.facts_file is not None:
            with self.facts_file.open("r+b") as file:
                file.seek(start * FACTS.itemsize)
                file.write(facts.tobytes())
        stacks = [np.stack([image[0] for image in alike]) for alike in by_shape.values()]
        return Batch(
            [torch.from_numpy(stack) if self.shared_memory else stack for stack in stacks],
            [image[1] for alike in by_shape.values() for image in alike],
            [image[2] for alike in by_shape.values() for image in alike],
        )

    def _prepare(self, row: int, reading: Reading) -> tuple[np.ndarray, bytes]:
        if self.backbone.transform is not None:
            return reading.content
        image = self.images.decode(row, reading.content)
        content = pixel_digest(image)
        if self.resize_on_device and suits_device(self.backbone, image.height, image.width):
            return np.asarray(image), content
        if (
            self.backbone.side > DRAFT_SIDE * self.backbone.crop_share
            and min(image.size) >= DRAFT_SIDE
        ):
            image = self.images.decode(row, reading.content, full_size=True)
        return resize(self.backbone, image), content
