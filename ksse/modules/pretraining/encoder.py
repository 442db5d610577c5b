"""A backbone with its projector and augmentation, and the checkpoint that holds them."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from timm.layers import convert_sync_batchnorm
from torch import nn

from ksse.arrays import whole_number
from ksse.contrastive.projection import create_projector
from ksse.data.backbone import BACKBONE_FILE, Backbone
from ksse.data.compute import Compute
from ksse.data.images import Images
from ksse.data.network import create_network, resolve
from ksse.data.views.augmentation import Augmentation
from ksse.data.views.batches import EvaluationViews, ViewReader, view_loader
from ksse.data.views.rendering import render
from ksse.errors import InputError

CHECKPOINT = "checkpoint.pt"


@dataclass(frozen=True)
class Projector:
    widths: Sequence[int] = (2048, 1000)
    mu: float = 1.0
    onto: str = "ball"


class Encoder(nn.Module):
    def __init__(
        self, backbone: Backbone, projector: Projector, augmentation: Augmentation
    ) -> None:
        super().__init__()
        if backbone.module is not None or backbone.transform is not None:
            raise InputError("pretraining takes a timm backbone, without a transform of your own")
        self.network = create_network(backbone)
        self.backbone = resolve(backbone, self.network).without_weights()
        self.size = whole_number(self.backbone.size, "backbone.size")
        self.projector_settings, self.augmentation = projector, augmentation
        self.mean = nn.Buffer(torch.tensor(self.backbone.mean).view(3, 1, 1), persistent=False)
        self.std = nn.Buffer(torch.tensor(self.backbone.std).view(3, 1, 1), persistent=False)
        width = self._feature_width()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(backbone.seed)
            self.projector = create_projector(width, **asdict(projector))
        self.train().to(memory_format=torch.channels_last)

    def features(self, images: torch.Tensor) -> torch.Tensor:
        """The backbone's output for gray or RGB images in [0, 1]. Probes read this."""
        inputs = (images - self.mean) / self.std
        return self.network(inputs.contiguous(memory_format=torch.channels_last))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.projector(self.features(images))

    def embed(
        self, images: Images, rows: Any = None, *, views: int | None = None, seed: int = 0
    ) -> torch.Tensor:
        """Backbone features on the CPU: (N, D) of plain images, or (N, views, D) of views."""
        features = torch.cat([chunk.cpu() for chunk in self._embed(images, rows, views, seed)])
        return features[:, 0] if views is None else features

    @torch.no_grad()
    def project(self, features: torch.Tensor) -> torch.Tensor:
        """What the loss would see for features from `embed`."""
        was_training = self.training
        self.eval()
        chunks = features.flatten(0, -2).split(4096)
        outputs = torch.cat([self.projector(chunk.to(self.mean)).cpu() for chunk in chunks])
        self.train(was_training)
        return outputs.unflatten(0, features.shape[:-1])

    def vote(
        self, classifier: Any, images: Images, rows: Any = None, *, views: int = 16, seed: int = 0
    ) -> np.ndarray:
        """(N, classes) scores whose largest is the class that most of an image's views get.

        A score is a number of votes, plus the mean probability, halved, to break ties.
        """
        scores = []
        for chunk in self._embed(images, rows, views, seed):
            probabilities = classifier.predict_proba(chunk.flatten(0, 1).cpu().numpy())
            probabilities = probabilities.reshape(len(chunk), views, -1)
            votes = probabilities.argmax(2)[..., None] == np.arange(probabilities.shape[2])
            scores.append(votes.sum(1) + probabilities.mean(1) / 2)
        return np.concatenate(scores)

    def save(self, path: Path, progress: dict[str, Any]) -> None:
        """A backbone file with one more entry, so that any run can use it as it is."""
        backbone = {
            "backbone": self.backbone.description(),
            "state_dict": self.network.state_dict(),
        }
        pretraining = {
            "projector": asdict(self.projector_settings),
            "projector_state": self.projector.state_dict(),
            "augmentation": asdict(self.augmentation),
            "progress": progress,
        }
        BACKBONE_FILE.save(path, {**backbone, "pretraining": pretraining})

    def restore(self, path: Path) -> dict[str, Any]:
        """Take a checkpoint's weights, and return the progress that was saved with them."""
        saved = _read_checkpoint(path)
        self._take_weights(saved)
        return saved["pretraining"]["progress"]

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """From a pretraining run's directory, or its checkpoint.pt."""
        saved = _read_checkpoint(Path(path))
        encoder = cls(
            Backbone(**saved["backbone"]),
            Projector(**saved["pretraining"]["projector"]),
            Augmentation(**saved["pretraining"]["augmentation"]),
        )
        encoder._take_weights(saved)
        return encoder.eval()

    def share_batch_norms(self) -> None:
        """Normalise over all GPUs' images. torch's converter would drop timm's activations."""
        convert_sync_batchnorm(self)

    def precision(self, compute: Compute) -> str:
        chosen = self.backbone.precision
        if chosen != "auto":
            return chosen
        # Gradients need bfloat16's range. A GPU without it trains in float16, with a scaler.
        wide = compute.wide_precision()
        return wide if wide == "bfloat16" else compute.fastest_precision()

    @torch.no_grad()
    def _feature_width(self) -> int:
        try:
            return self.eval().features(torch.zeros(1, 3, self.size, self.size)).shape[1]
        except (RuntimeError, AssertionError) as error:  # timm asserts on a size that is wrong.
            raise InputError(
                f"{self.backbone.name} cannot take {self.size} px images ({error}); "
                "set backbone.size"
            ) from error

    def _take_weights(self, saved: dict[str, Any]) -> None:
        self.network.load_state_dict(saved["state_dict"])
        self.projector.load_state_dict(saved["pretraining"]["projector_state"])

    @torch.no_grad()
    def _embed(
        self, images: Images, rows: Any, views: int | None, seed: int
    ) -> Iterator[torch.Tensor]:
        rows = np.arange(len(images)) if rows is None else np.asarray(rows)
        count = 1 if views is None else whole_number(views, "views")
        device, was_training = self.mean.device, self.training
        compute = Compute(device.type)
        dtype = getattr(torch, self.precision(compute))
        # Views are drawn by chunk, so a chunk's size must not depend on the machine.
        step = max(1, min(512, 2**22 // self.size**2) // count)
        chunks = np.split(rows, range(step, len(rows), step))
        reader = ViewReader(images, self.backbone, self.augmentation)
        batches = EvaluationViews(reader, chunks, views, seed)
        self.eval()
        try:
            workers = compute.decoders(len(chunks))
            for raw in view_loader(batches, range(len(chunks)), workers, device):
                raw = raw._replace(pixels=raw.pixels.to(device, non_blocking=True))
                with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                    features = self.features(render(raw, self.size))
                yield features.float().unflatten(0, (count, -1)).transpose(0, 1)
        finally:
            self.train(was_training)


def _read_checkpoint(path: Path) -> dict[str, Any]:
    saved = BACKBONE_FILE.load(path / CHECKPOINT if path.is_dir() else path)
    if "pretraining" not in saved:
        raise InputError(f"{path} holds a backbone without its projector; give {CHECKPOINT}")
    return saved
