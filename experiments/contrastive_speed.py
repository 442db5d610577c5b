"""The loss against its direct form, and batched augmentation against torchvision's loop."""

import time
from collections.abc import Callable

import numpy as np
import torch
from PIL import Image
from torchvision.transforms import v2

from ksse.contrastive.losses import SpectralContrastiveLoss
from ksse.data import Backbone
from ksse.data.images import ImageArray
from ksse.data.views.augmentation import Augmentation
from ksse.data.views.batches import TrainingPairs, ViewReader
from ksse.data.views.rendering import render

BATCH = 256


def fastest(*tasks: Callable[[], object], rounds: int = 4) -> list[float]:
    """Each task's best time, taking turns so that all meet the same machine."""
    seconds = np.empty((rounds, len(tasks)))
    for turn, number in np.ndindex(seconds.shape):
        start = time.perf_counter()
        tasks[number]()
        seconds[turn, number] = time.perf_counter() - start
    return seconds.min(0).tolist()


def direct_loss(z1: torch.Tensor, z2: torch.Tensor) -> torch.Tensor:
    size, positives = len(z1), (z1 * z2).sum(1)
    negatives = (z1 @ z2.T).square().sum() - positives.square().sum()
    return negatives / (size * (size - 1)) - 2 * positives.mean()


def compare_losses(size: int, dimension: int) -> None:
    z1, z2 = (torch.randn(size, dimension, requires_grad=True) for _ in range(2))
    loss = SpectralContrastiveLoss()
    ours, direct = fastest(lambda: loss(z1, z2).backward(), lambda: direct_loss(z1, z2).backward())
    print(
        f"loss and gradients, N = {size}, d = {dimension}: {1e3 * ours:.1f} ms, "
        f"direct form {1e3 * direct:.1f} ms, ratio {direct / ours:.1f}"
    )


def compare_augmentation(shape: tuple[int, ...]) -> None:
    size = shape[0]
    pixels = np.random.default_rng(0).integers(256, size=(BATCH, *shape), dtype=np.uint8)
    reader = ViewReader(ImageArray(pixels, "noise"), Backbone(size=size), Augmentation())
    pairs = TrainingPairs(reader, np.arange(BATCH), BATCH, 0, slice(None))
    transform = v2.Compose(
        [
            v2.RandomResizedCrop(size, scale=(0.2, 1)),
            v2.RandomHorizontalFlip(),
            v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8),
            v2.RandomGrayscale(0.2),
            v2.PILToTensor(),
        ]
    )
    images = [Image.fromarray(image) for image in pixels] * 2
    ours, loop = fastest(
        lambda: render(pairs[0], size),
        lambda: torch.stack([transform(image) for image in images]) / 255,
    )
    print(
        f"views of {shape}: {2 * BATCH / ours:,.0f} a second, "
        f"torchvision {2 * BATCH / loop:,.0f}, ratio {loop / ours:.1f}"
    )


def main() -> None:
    print(f"{torch.get_num_threads()} thread(s)")
    compare_losses(8192, 128)
    compare_losses(512, 1000)
    for shape in [(28, 28), (32, 32, 3), (64, 64, 3)]:
        compare_augmentation(shape)


if __name__ == "__main__":
    main()
