"""The loss against its direct form, and augmentation against torchvision and a training step."""

import time
from collections.abc import Callable

import numpy as np
import torch
from torchvision.transforms import v2

from ksse.cli.compose import build, compose
from ksse.contrastive import SpectralContrastiveLoss
from ksse.data import Backbone, Compute
from ksse.data.images import ImageArray
from ksse.data.views.augmentation import Augmentation
from ksse.data.views.batches import TrainingPairs, ViewReader
from ksse.data.views.rendering import render
from ksse.modules.pretraining.encoder import Encoder, Projector
from ksse.modules.pretraining.module import Pretraining, Training

BATCH = 128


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


def noise_pairs(shape: tuple[int, ...], augmentation: Augmentation) -> TrainingPairs:
    pixels = np.random.default_rng(0).integers(256, size=(BATCH, *shape), dtype=np.uint8)
    reader = ViewReader(
        ImageArray(pixels, "noise"), Backbone(size=shape[0], crop=None), augmentation
    )
    return TrainingPairs(reader, np.arange(BATCH), BATCH, 0, slice(None))


def compare_augmentation(shape: tuple[int, ...]) -> None:
    size, pairs = shape[0], noise_pairs(shape, Augmentation())
    transform = v2.Compose(
        [
            v2.RandomResizedCrop(size, scale=(0.2, 1)),
            v2.RandomHorizontalFlip(),
            v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8),
            v2.RandomGrayscale(0.2),
            v2.PILToTensor(),
        ]
    )
    images = [pairs.reader.images.load(row) for row in range(BATCH)] * 2
    ours, loop = fastest(
        lambda: render(pairs[0], size),
        lambda: torch.stack([transform(image) for image in images]) / 255,
    )
    print(
        f"views of {shape}: {2 * BATCH / ours:,.0f} a second, "
        f"torchvision {2 * BATCH / loop:,.0f}, ratio {loop / ours:.1f}"
    )


def share_of_a_step(recipe: str, shape: tuple[int, ...]) -> None:
    config = compose("pretrain", ["-cn", recipe, f"training.batch_size={BATCH}"])
    augmentation = Augmentation(**config["augmentation"])
    encoder = Encoder(build(config["backbone"]), Projector(**config["projector"]), augmentation)
    pairs = noise_pairs(shape, augmentation)
    module = Pretraining(encoder, Training(**config["training"]), pairs.reader.images, pairs.rows)
    optimizer = module.configure_optimizers()
    dtype = getattr(torch, encoder.precision(Compute("cpu")))

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            loss = module.training_step(pairs[0])
        loss.backward()
        optimizer.step()

    views, whole = fastest(lambda: render(pairs[0], encoder.size), step)
    print(
        f"{recipe}, {BATCH} images: views {1e3 * views:.1f} ms "
        f"of a step's {1e3 * whole:.0f} ms, {views / whole:.1%}"
    )


def main() -> None:
    print(f"{torch.get_num_threads()} thread(s)")
    compare_losses(8192, 128)
    compare_losses(512, 1000)
    for shape in [(28, 28), (32, 32, 3), (64, 64, 3)]:
        compare_augmentation(shape)
    share_of_a_step("pretrain_fashion_mnist", (28, 28))
    share_of_a_step("pretrain_cifar10", (32, 32, 3))


if __name__ == "__main__":
    main()
