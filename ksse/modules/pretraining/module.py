"""The Lightning module. Its batches, rate and random numbers are functions of the step alone."""

import math
import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from lightning import LightningModule
from torch.utils.data import DataLoader

from ksse.arrays import positive_number, whole_number
from ksse.contrastive.losses import InfoNCELoss, SpectralContrastiveLoss
from ksse.data.images import Images
from ksse.data.views.batches import TrainingPairs, ViewReader, view_loader
from ksse.data.views.rendering import RawViews, render
from ksse.errors import InputError
from ksse.modules.pretraining.encoder import Encoder


@dataclass(frozen=True)
class Training:
    loss: str = "spectral"
    temperature: float = 0.5  # InfoNCE's
    epochs: int = 100
    warmup_epochs: float = 5
    batch_size: int = 256  # images a step, over all devices
    optimizer: str = "sgd"
    learning_rate: float = 0.06  # at its peak
    momentum: float = 0.9
    weight_decay: float = 5e-4

    def __post_init__(self) -> None:
        whole_number(self.epochs, "training.epochs")
        whole_number(self.batch_size, "training.batch_size", minimum=2)
        positive_number(self.learning_rate, "training.learning_rate")
        positive_number(self.temperature, "training.temperature")
        for name, known in {"loss": ("spectral", "infonce"), "optimizer": ("sgd", "adamw")}.items():
            if (value := getattr(self, name)) not in known:
                raise InputError(f"training.{name} must be {' or '.join(known)}, not {value!r}")
        for name, limit in {"warmup_epochs": math.inf, "momentum": 1, "weight_decay": 1}.items():
            value = getattr(self, name)
            if not (isinstance(value, numbers.Real) and 0 <= float(value) < limit):
                raise InputError(f"training.{name} must lie in [0, {limit}), not {value!r}")

    def rate(self, step: int, steps_per_epoch: int) -> float:
        """A linear rise over the warm-up, then half a cosine down to zero."""
        warmup, total = round(self.warmup_epochs * steps_per_epoch), self.epochs * steps_per_epoch
        if step < warmup:
            return self.learning_rate * (step + 1) / warmup
        return self.learning_rate * (1 + math.cos(math.pi * (step - warmup) / (total - warmup))) / 2


class Pretraining(LightningModule):
    """Lightning sees the steps that remain as one epoch, so a run can stop and go on anywhere."""

    def __init__(
        self,
        encoder: Encoder,
        settings: Training,
        images: Images,
        rows: np.ndarray,
        seed: int = 0,
        workers: int = 0,
    ) -> None:
        super().__init__()
        self.encoder, self.settings = encoder, settings
        self.images, self.rows, self.seed, self.workers = images, rows, seed, workers
        spectral = settings.loss == "spectral"
        self.loss = SpectralContrastiveLoss() if spectral else InfoNCELoss(settings.temperature)
        # The authors' code divides by mu, and their learning rates assume it.
        self.loss_scale = 1 / encoder.projector_settings.mu if spectral else 1.0
        self.batch_size = min(settings.batch_size, len(rows))
        self.steps_per_epoch = len(rows) // self.batch_size
        self.total_steps = settings.epochs * self.steps_per_epoch
        self.steps_done = 0
        self._saved_optimizer: dict[int, Any] = {}

    def progress(self) -> dict[str, Any]:
        return {"step": self.steps_done, "optimizer": self.optimizer.state_dict()["state"]}

    def continue_from(self, progress: dict[str, Any]) -> None:
        self.steps_done, self._saved_optimizer = progress["step"], progress["optimizer"]

    def configure_optimizers(self) -> torch.optim.Optimizer:
        settings = self.settings
        shared: dict[str, Any] = {"weight_decay": settings.weight_decay, "foreach": True}
        self.optimizer: torch.optim.Optimizer = (
            torch.optim.SGD(self.parameters(), momentum=settings.momentum, **shared)
            if settings.optimizer == "sgd"
            else torch.optim.AdamW(self.parameters(), betas=(settings.momentum, 0.999), **shared)
        )
        self.optimizer.load_state_dict(
            self.optimizer.state_dict() | {"state": self._saved_optimizer}
        )
        return self.optimizer

    def train_dataloader(self) -> DataLoader[RawViews]:
        reader = ViewReader(self.images, self.encoder.backbone, self.encoder.augmentation)
        share = slice(self.global_rank, None, self.trainer.world_size)
        pairs = TrainingPairs(reader, self.rows, self.batch_size, self.seed, share)
        remaining = range(self.steps_done, self.total_steps)
        return view_loader(pairs, remaining, self.workers, self.device)

    def training_step(self, raw: RawViews) -> torch.Tensor:
        for group in self.optimizer.param_groups:
            group["lr"] = self.settings.rate(self.steps_done, self.steps_per_epoch)
        dropout = np.random.SeedSequence([self.seed, self.global_rank, self.steps_done])
        generators = torch.cuda.default_generators if self.on_gpu else [torch.default_generator]
        generators[self.device.index or 0].manual_seed(int(dropout.generate_state(1)[0]))
        first, second = render(raw, self.encoder.size).chunk(2)
        self.steps_done += 1
        return self.loss(self.encoder(first), self.encoder(second)) * self.loss_scale
