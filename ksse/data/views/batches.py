"""Batches of views. Each depends on its seed and number alone, so a resumed run sees the same."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms.v2.functional import resized_crop

from ksse.data.backbone import Backbone
from ksse.data.images import ImageArray, Images
from ksse.data.resizing import resize
from ksse.data.views.augmentation import Augmentation
from ksse.data.views.rendering import RawViews

_SHUFFLING, _TRAINING, _EVALUATION = range(3)


@dataclass(frozen=True)
class ViewReader:
    """Reads pixels for `render`. An array is cropped there, and a file as soon as it is decoded."""

    images: Images
    backbone: Backbone  # resolved
    augmentation: Augmentation

    def plain(self, rows: np.ndarray) -> RawViews:
        """The images as feature extraction sees them."""
        images, shape = self.images, (self.backbone.size,) * 2
        whole = self.backbone.crop is None
        if whole and isinstance(images, ImageArray) and images.pixels.shape[1:3] == shape:
            return RawViews(_channels_first(images.pixels[rows]))
        return RawViews(_stack(resize(self.backbone, images.load(row)) for row in rows.tolist()))

    def augmented(self, rows: np.ndarray, views: np.ndarray) -> RawViews:
        """`views` is (views an image, rows). The result runs through it in that order."""
        if isinstance(self.images, ImageArray):
            pixels = _channels_first(self.images.pixels[np.tile(rows, len(views))])
            boxes = self.augmentation.boxes(views.ravel(), *pixels.shape[2:])
            return RawViews(pixels, views.ravel(), boxes)
        crops = [self._crops(row, own) for row, own in zip(rows.tolist(), views.T, strict=True)]
        return RawViews(torch.stack(crops, 1).flatten(0, 1), views.ravel())

    def _crops(self, row: int, views: np.ndarray) -> torch.Tensor:
        image = self.images.load(row)
        boxes = self.augmentation.boxes(views, image.height, image.width).tolist()
        return _stack(resized_crop(image, *box, [self.backbone.size] * 2) for box in boxes)


class TrainingPairs(Dataset[RawViews]):
    """Item `step` is this rank's share of that step's batch: first views, then second views."""

    def __init__(
        self, reader: ViewReader, rows: np.ndarray, batch_size: int, seed: int, share: slice
    ) -> None:
        self.reader, self.rows, self.seed, self.share = reader, rows, seed, share
        self.batch_size = batch_size
        self._shuffled = (-1, rows)

    def __getitem__(self, step: int) -> RawViews:
        epoch, number = divmod(step, len(self.rows) // self.batch_size)
        if self._shuffled[0] != epoch:
            random = np.random.default_rng([self.seed, _SHUFFLING, epoch])
            self._shuffled = epoch, random.permutation(self.rows)
        rows = self._shuffled[1][number * self.batch_size :][: self.batch_size]
        random = np.random.default_rng([self.seed, _TRAINING, step])
        views = self.reader.augmentation.draw(random, (2, self.batch_size))
        return self.reader.augmented(rows[self.share], views[:, self.share])


@dataclass(frozen=True)
class EvaluationViews(Dataset[RawViews]):
    """Item i is `count` views of each image in `chunks[i]`, or for None the plain images."""

    reader: ViewReader
    chunks: list[np.ndarray]
    count: int | None
    seed: int

    def __getitem__(self, number: int) -> RawViews:
        rows = self.chunks[number]
        if self.count is None:
            return self.reader.plain(rows)
        random = np.random.default_rng([self.seed, _EVALUATION, number])
        views = self.reader.augmentation.draw(random, (self.count, len(rows)))
        return self.reader.augmented(rows, views)


def view_loader(
    batches: TrainingPairs | EvaluationViews, numbers: range, workers: int, device: torch.device
) -> DataLoader[RawViews]:
    return DataLoader(
        batches,
        batch_size=None,
        sampler=numbers,
        num_workers=0 if isinstance(batches.reader.images, ImageArray) else workers,
        collate_fn=_unchanged,  # The default would turn the settings into tensors.
        pin_memory=device.type == "cuda",
    )


def _unchanged(batch: Any) -> RawViews:
    return batch


def _stack(images: Iterable[Image.Image | np.ndarray]) -> torch.Tensor:
    return _channels_first(np.stack([np.asarray(image) for image in images]))


def _channels_first(pixels: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(pixels).view(*pixels.shape[:3], -1).permute(0, 3, 1, 2).contiguous()
