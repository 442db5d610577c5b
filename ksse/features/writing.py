"""Run a backbone over images, and write its features to the store as they come."""

import os
import re
import time
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import nn
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException
from tqdm import tqdm

from ksse.data.batches import ImageBatches
from ksse.data.compute import Compute
from ksse.data.own_modules import borrowed
from ksse.digests import digest_array
from ksse.errors import InputError, KSSEError
from ksse.features.store import FeatureOverflowError, FeatureStore
from ksse.memory import shared_memory_room
from ksse.modules.extraction import FeatureExtractor
from ksse.modules.trainer import contained_trainer
from ksse.torchrun import under_torchrun

# A shard ends at whichever comes first. The seconds are the most work that a kill can lose.
SHARD_ROWS = 8192
SHARD_SECONDS = 10.0

_BATCHES_PER_WORKER = 3  # that may be in shared memory at once: two ahead, and one in use


class ShardWriter(Callback):
    """Features wait on their device until a shard is due, and a thread then writes it. So a GPU
    waits neither for each batch nor for the disk."""

    def __init__(self, store: FeatureStore, total: int) -> None:
        self.store = store
        self.total = total
        self.waiting: list[tuple[list[bytes], list[bytes], torch.Tensor]] = []
        self.rows = 0
        self.writing: Future[None] | None = None

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.written_at = time.monotonic()
        self.thread = ThreadPoolExecutor(1)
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
            # A copy: a class token is a view, which would keep all the other tokens in memory.
            self.waiting.append((batch.keys, batch.contents, outputs.clone()))
            self.rows += len(outputs)
        done = len(outputs) * trainer.world_size  # The other ranks keep about this pace.
        self.progress.update(min(done, self.total - self.progress.n))
        if self.rows >= SHARD_ROWS or time.monotonic() > self.written_at + SHARD_SECONDS:
            self.write()

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.write()
        self.wait()
        self.thread.shutdown()
        self.progress.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, _: BaseException) -> None:
        self.write()
        self.wait()

    def write(self) -> None:
        waiting, self.waiting, self.rows, self.written_at = self.waiting, [], 0, time.monotonic()
        if not waiting:
            return
        keys, contents, outputs = zip(*waiting, strict=True)
        features = torch.cat(outputs)
        if not features.isfinite().all():
            raise self.store.overflow()
        shard = digest_array(chain(*keys)), digest_array(chain(*contents)), features.cpu().numpy()
        self.wait()
        self.writing = self.thread.submit(self.store.add, *shard)

    def wait(self) -> None:
        writing, self.writing = self.writing, None
        if writing is not None:
            writing.result()


def fill_store(
    store: FeatureStore, network: nn.Module, batches: ImageBatches, compute: Compute
) -> None:
    """Extract each image of `batches` once. Several devices get a spawned DDP process each."""
    processes = min(compute.processes(), len(batches))
    if processes > 1 and under_torchrun():
        raise InputError("extraction starts its own processes: run `ksse extract` without torchrun")
    workers = compute.decoders(len(batches) // processes)
    in_flight = _BATCHES_PER_WORKER * workers * processes * batches.batch_bytes
    batches.shared_memory = in_flight < shared_memory_room()  # Docker's default is 64 MB.
    extractor = FeatureExtractor(network, batches, workers)
    several = {"devices": processes, "strategy": "ddp_spawn"} if processes > 1 else {}
    writer = ShardWriter(store, len(batches.rows))
    with (
        borrowed(network),
        contained_trainer(compute.target, compute.trainer, [writer], **several) as trainer,
    ):
        try:
            trainer.predict(extractor, return_predictions=False)
        except (ProcessRaisedException, ProcessExitedException) as error:
            cause = str(error).strip().splitlines()[-1].removeprefix("ksse.errors.InputError: ")
            if FeatureOverflowError.__name__ in cause:
                raise store.overflow() from error
            if number := re.match(r"OSError: \[Errno (\d+)\] (.*)", cause):
                raise OSError(int(number[1]), number[2]) from error
            raise KSSEError(f"an extraction process failed: {cause}") from error
