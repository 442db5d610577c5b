"""A frozen backbone as a Lightning module, and the loop that fills a feature store with it."""

import os
import time
from itertools import chain
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import nn
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException
from torch.utils.data import DataLoader
from tqdm import tqdm

from ksse.data.batches import Batch, ImageBatches
from ksse.data.compute import Compute
from ksse.data.digests import digest_array
from ksse.data.fusion import fuse
from ksse.data.store import FeatureStore
from ksse.errors import InputError, KSSEError
from ksse.modules.containment import contained_lightning

# A shard ends at whichever comes first. The seconds are the most work that a kill can lose.
SHARD_ROWS = 8192
SHARD_SECONDS = 10.0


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


class ShardWriter(Callback):
    """Features wait on their device until a shard is due, so a GPU is not stalled every batch."""

    def __init__(self, store: FeatureStore, total: int) -> None:
        self.store = store
        self.total = total
        self.waiting: list[tuple[list[bytes], list[bytes], torch.Tensor]] = []

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.written_at = time.monotonic()
        self.progress = tqdm(
            total=self.total,
            desc="Extracting features",
            unit="image",
            delay=1,
            mininterval=0.2 if os.isatty(2) else 10,
            disable=not trainer.is_global_zero,
        )

    def on_predict_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, *_: Any
    ) -> None:
        if batch.keys:
            self.waiting.append((batch.keys, batch.contents, outputs))
        done = len(outputs) * trainer.world_size  # The other ranks keep about this pace.
        self.progress.update(min(done, self.total - self.progress.n))
        full = len(self.waiting) * len(batch.pixels) >= SHARD_ROWS
        if full or time.monotonic() > self.written_at + SHARD_SECONDS:
            self.write()

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.write()
        self.progress.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, _: BaseException) -> None:
        self.write()

    def write(self) -> None:
        waiting, self.waiting, self.written_at = self.waiting, [], time.monotonic()
        if not waiting:
            return
        keys, contents, outputs = zip(*waiting, strict=True)
        features = torch.cat(outputs).cpu()
        if not features.isfinite().all():
            backbone = self.store.backbone
            raise InputError(
                f"{backbone.name} gives NaN or infinite features in {backbone.precision}; "
                "check its weights, or set backbone.precision=float32"
            )
        self.store.add(digest_array(chain(*keys)), digest_array(chain(*contents)), features.numpy())


def fill_store(
    store: FeatureStore, network: nn.Module, batches: ImageBatches, compute: Compute
) -> None:
    """Extract each image of `batches` once. Several devices get a spawned DDP process each."""
    processes = min(compute.processes(), len(batches))
    if processes > 1 and "LOCAL_RANK" in os.environ:
        raise InputError("extraction starts its own processes: run `ksse extract` without torchrun")
    extractor = FeatureExtractor(network, batches, compute.decoders(len(batches) // processes))
    # Asked for "one GPU", Lightning would move every rank of a distributed run to the first.
    devices = [torch.cuda.current_device()] if compute.on_gpu and processes == 1 else processes
    with contained_lightning() as signals:
        trainer = Trainer(
            accelerator="cuda" if compute.on_gpu else "cpu",
            devices=devices,
            strategy="ddp_spawn" if processes > 1 else "auto",
            plugins=[LightningEnvironment()],  # Slurm's tasks are not this trainer's ranks.
            callbacks=[signals, ShardWriter(store, len(batches.rows))],
            use_distributed_sampler=False,
            barebones=True,
        )
        try:
            trainer.predict(extractor, return_predictions=False)
        except (ProcessRaisedException, ProcessExitedException) as error:
            cause = str(error).strip().splitlines()[-1].removeprefix("ksse.errors.InputError: ")
            raise KSSEError(f"an extraction process failed: {cause}") from error
