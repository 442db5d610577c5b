"""A frozen backbone as a Lightning module."""

import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.utils.data import DataLoader

from ksse.data.batches import Batch, ImageBatches
from ksse.data.fusion import fuse
from ksse.errors import InputError


class FeatureExtractor(LightningModule):
    """(B, H, W, 3) bytes in, (B, D) float32 out. Bytes cross to a GPU at a quarter of the cost."""

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, network: nn.Module, batches: ImageBatches, workers: int) -> None:
        super().__init__()
        self.network = network
        self.batches = batches
        self.workers = workers
        self.compute_dtype = getattr(torch, batches.backbone.precision)
        self.register_buffer("mean", 255 * torch.tensor(batches.backbone.mean))
        self.register_buffer("std", 255 * torch.tensor(batches.backbone.std))

    def on_predict_start(self) -> None:
        self.network = fuse(self.network, self.device, self.compute_dtype)

    def predict_dataloader(self) -> DataLoader[Batch]:
        return DataLoader(
            self.batches,
            batch_size=None,
            # DistributedSampler would repeat images to even out the ranks.
            sampler=range(self.global_rank, len(self.batches), self.trainer.world_size),
            num_workers=self.workers,
            pin_memory=self.device.type == "cuda",
            generator=torch.Generator(),  # The caller's random stream stays as it was.
        )

    def transfer_batch_to_device(self, batch: Batch, device: torch.device, _: int) -> Batch:
        """Lightning would search every byte of the digests for tensors, and starve a GPU."""
        return batch._replace(pixels=batch.pixels.to(device, non_blocking=True))

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        inputs = ((pixels - self.mean) / self.std).permute(0, 3, 1, 2)  # channels last in memory
        reduced = self.compute_dtype != torch.float32
        with torch.autocast(self.device.type, self.compute_dtype if reduced else None, reduced):
            return self.network(inputs).float()

    def predict_step(self, batch: Batch, batch_idx: int) -> torch.Tensor:
        if batch.error:
            raise InputError(batch.error)
        backbone = self.batches.backbone
        try:
            features = self(batch.pixels)
        except torch.OutOfMemoryError:
            raise InputError("the GPU is out of memory; lower extraction.batch_size") from None
        except torch.AcceleratorError:  # no fault of the input, and the process cannot go on
            raise
        except (RuntimeError, AssertionError) as error:
            raise InputError(f"{backbone.name} fails at {backbone.size} pixels: {error}") from error
        if features.ndim != 2:
            raise InputError(f"{backbone.name} gives maps, not one pooled vector an image")
        return features[: len(batch.keys)]
