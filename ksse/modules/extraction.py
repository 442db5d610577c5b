"""A frozen backbone as a Lightning module."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.utils.data import DataLoader

from ksse import onednn
from ksse.data.batches import Batch, ImageBatches
from ksse.data.fusion import fuse
from ksse.data.own_modules import like_inputs, pooled
from ksse.data.resizing import DeviceResizer
from ksse.errors import InputError


class FeatureExtractor(LightningModule):
    """Images in, (B, D) float32 out. Pixels cross to a GPU as bytes, and are normalised there."""

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, network: nn.Module, batches: ImageBatches, workers: int) -> None:
        super().__init__()
        self.held = [network]  # In a list, Lightning leaves a user's module and gradients alone.
        self.batches = batches
        self.backbone = batches.backbone
        self.workers = workers
        self.compute_dtype = getattr(torch, self.backbone.precision)
        self.resize = DeviceResizer(self.backbone)
        self.register_buffer("mean", 255 * torch.tensor(self.backbone.mean))
        self.register_buffer("std", 255 * torch.tensor(self.backbone.std))

    def setup(self, stage: str) -> None:
        device = self.trainer.strategy.root_device
        self.input_dtype = like_inputs(self.held[0]).dtype
        if self.backbone.module is None:
            self.held[0] = fuse(self.held[0], device, self.compute_dtype)
        else:  # Tracing would lose a user's hooks, and fusing would change their weights.
            self.held[0].to(device)

    def predict_dataloader(self) -> DataLoader[Batch]:
        return DataLoader(
            self.batches,
            batch_size=None,
            # DistributedSampler would repeat images to even out the ranks.
            sampler=range(self.global_rank, len(self.batches), self.trainer.world_size),
            num_workers=self.workers,
            collate_fn=_unchanged,
            pin_memory=self.device.type == "cuda",
            generator=torch.Generator(),  # The caller's random stream stays as it was.
        )

    def transfer_batch_to_device(self, batch: Batch, device: torch.device, _: int) -> Batch:
        """Lightning would search every byte of the digests for tensors, and starve a GPU."""
        return batch.to(device)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        """`inputs` are (B, H, W, 3) bytes, or else what the user's transform gave."""
        if self.backbone.transform is None:
            inputs = (inputs - self.mean).div_(self.std).permute(0, 3, 1, 2)  # channels last
        if self.backbone.module is not None:  # A user's `view` would fail on channels last.
            inputs = inputs.contiguous()
        if inputs.is_floating_point():
            inputs = inputs.to(self.input_dtype)
        reduced = self.compute_dtype != torch.float32
        dtype = self.compute_dtype if reduced else None
        with torch.autocast(self.device.type, dtype, reduced), _exact_float32():
            return pooled(self.held[0](inputs), len(inputs), self.backbone.name)

    def predict_step(self, batch: Batch, batch_idx: int) -> torch.Tensor:
        if batch.error:
            raise InputError(batch.error)
        if not batch.keys:
            return torch.empty(0)
        try:
            if self.backbone.transform is None:
                return self._padded([self.resize(stack) for stack in batch.stacks])
            return torch.cat([self._padded([stack]) for stack in batch.stacks])
        except torch.OutOfMemoryError:
            raise InputError("the GPU is out of memory; lower extraction.batch_size") from None
        except torch.AcceleratorError:  # no fault of the input, and the process cannot go on
            raise
        except (RuntimeError, AssertionError) as error:
            size = (
                self.backbone.size if self.backbone.transform is None else batch.stacks[0].shape[-1]
            )
            raise InputError(f"{self.backbone.name} fails at {size} pixels: {error}") from error

    def _padded(self, stacks: list[torch.Tensor]) -> torch.Tensor:
        """Every batch is run at full size. Kernels are chosen by shape, so a short batch would
        round differently, and an image's features would depend on where it fell."""
        count = sum(map(len, stacks))
        if spare := self.batches.batch_size - count:
            stacks = [*stacks, stacks[0].new_zeros(spare, *stacks[0].shape[1:])]
        return self(stacks[0] if len(stacks) == 1 else torch.cat(stacks))[:count]


@contextmanager
def _exact_float32() -> Iterator[None]:
    """By default cuDNN rounds float32 to TF32's 10 bits, and a caller may have asked for more."""
    backends: Any = torch.backends
    kernels = [backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul]
    kernels += onednn.kernel_settings()
    rounding = {k: k.fp32_precision for k in kernels if k.fp32_precision in ("tf32", "bf16")}
    try:
        for kernel in rounding:
            kernel.fp32_precision = "ieee"
        yield
    finally:
        for kernel, precision in rounding.items():
            kernel.fp32_precision = precision


def _unchanged(batch: Any) -> Batch:
    return batch
