"""Images decoded and resized in batches, in this process or in a loader's workers."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset

from ksse.data.backbone import Backbone
from ksse.data.decoding import DRAFT_SIDE, UnreadableImageError
from ksse.data.images import Images, unreadable
from ksse.data.resizing import resize
from ksse.digests import pixel_digest
from ksse.errors import InputError
from ksse.memory import require_memory


class Batch(NamedTuple):
    pixels: torch.Tensor  # (batch size, H, W, 3) uint8: the images, then zeros
    keys: list[bytes]
    contents: list[bytes]
    error: str = ""  # not raised, since a worker would wrap it in a traceback


@dataclass
class ImageBatches(Dataset[Batch]):
    """Every batch is padded to full size. Kernels are chosen by shape, so a short last batch
    would round differently, and an image's features would depend on where it fell."""

    images: Images
    rows: np.ndarray  # the ones to extract
    keys: np.ndarray  # of those rows
    backbone: Backbone
    batch_size: int
    skip_corrupt: bool

    def __post_init__(self) -> None:
        size = 3 * self.batch_size * self.backbone.side**2
        require_memory(size, f"a batch of {self.batch_size:,} images")

    def __len__(self) -> int:
        return math.ceil(len(self.rows) / self.batch_size)

    def __getitem__(self, number: int) -> Batch:
        size = self.backbone.side
        batch = Batch(torch.zeros(self.batch_size, size, size, 3, dtype=torch.uint8), [], [])
        members = slice(number * self.batch_size, (number + 1) * self.batch_size)
        for row, key in zip(self.rows[members].tolist(), self.keys[members].tolist(), strict=True):
            try:
                pixels, content = self._prepare(row, key)
            except UnreadableImageError as error:
                if self.skip_corrupt:
                    continue
                return batch._replace(error=str(unreadable(self.images, {row: str(error)})))
            except InputError as error:
                return batch._replace(error=str(error))
            batch.pixels.numpy()[len(batch.keys)] = pixels
            batch.keys.append(key)
            batch.contents.append(content)
        return batch

    def _prepare(self, row: int, key: bytes) -> tuple[np.ndarray, bytes]:
        image = self.images.load(row, key)
        content = pixel_digest(image)
        if self.backbone.side > DRAFT_SIDE * self.backbone.crop_share:
            image = self.images.load(row, key, full_size=True)
        return resize(self.backbone, image), content
