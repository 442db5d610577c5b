"""Run a backbone over images, and write its features to the store as they come."""

import os
import time
from itertools import chain
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import nn
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException
from tqdm import tqdm

from ksse.data.batches import ImageBatches
from ksse.data.compute import Compute
from ksse.digests import digest_array
from ksse.errors import InputError, KSSEError
from ksse.features.store import FeatureStore
from ksse.modules.extraction import FeatureExtractor
from ksse.modules.trainer import contained_trainer
from ksse.torchrun import under_torchrun

# A shard ends at whichever comes first. The seconds are the most work that a kill can lose.
SHARD_ROWS = 8192
SHARD_SECONDS = 10.0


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
    if processes > 1 and under_torchrun():
        raise InputError("extraction starts its own processes: run `ksse extract` without torchrun")
    extractor = FeatureExtractor(network, batches, compute.decoders(len(batches) // processes))
    several = {"devices": processes, "strategy": "ddp_spawn"} if processes > 1 else {}
    writer = ShardWriter(store, len(batches.rows))
    with contained_trainer(compute.target, compute.trainer, [writer], **several) as trainer:
        try:
            trainer.predict(extractor, return_predictions=False)
        except (ProcessRaisedException, ProcessExitedException) as error:
            cause = str(error).strip().splitlines()[-1].removeprefix("ksse.errors.InputError: ")
            raise KSSEError(f"an extraction process failed: {cause}") from error
