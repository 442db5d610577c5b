"""Train, with a monitor and checkpoints, from wherever the run has got to."""

import json
import logging
import os
import time
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from lightning import Callback, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment, TorchElasticEnvironment

from ksse.arrays import positive_number, whole_number
from ksse.data.compute import Compute
from ksse.errors import ConvergenceError, InputError
from ksse.estimators.baselines import WeightedKNN
from ksse.modules.pretraining.encoder import CHECKPOINT, Encoder
from ksse.modules.pretraining.module import Pretraining, Training
from ksse.modules.trainer import contained_trainer
from ksse.pretrain.corpus import Corpus
from ksse.runs.lightning_logger import RunLogger
from ksse.runs.run import Run
from ksse.torchrun import under_torchrun

logger = logging.getLogger(__name__)

_PRECISIONS: dict[str, Any] = {"float32": "32", "bfloat16": "bf16-mixed", "float16": "16-mixed"}


@dataclass(frozen=True)
class MonitorSettings:
    knn_every: int = 1  # epochs
    knn_images: int = 5000
    checkpoint_seconds: float = 60

    def __post_init__(self) -> None:
        whole_number(self.knn_every, "monitor.knn_every")
        whole_number(self.knn_images, "monitor.knn_images")
        positive_number(self.checkpoint_seconds, "monitor.checkpoint_seconds")


def train(
    run: Run,
    encoder: Encoder,
    corpus: Corpus,
    settings: Training,
    monitor: MonitorSettings,
    compute: Compute,
    seed: int,
) -> dict[str, Any]:
    """Leave the trained weights in `encoder`, and return what the training took."""
    workers = compute.decoders(batches=len(corpus.rows["pretrain"]))
    module = Pretraining(encoder, settings, corpus.images, corpus.rows["pretrain"], seed, workers)
    checkpointer = _MonitorAndCheckpoint(run, module, corpus, monitor, seed)
    if module.steps_done < module.total_steps:
        training = contained_trainer(
            compute.target,
            compute.trainer,
            [checkpointer],
            **_ranks(compute, module.batch_size),
            precision=_PRECISIONS[encoder.precision(compute)],
            max_epochs=1,
            logger=RunLogger(run),
            log_every_n_steps=0,
            default_root_dir=run.path,
        )
        with run.timed("training"), training as trainer:
            if compute.on_gpu and trainer.world_size > 1:
                encoder.share_batch_norms()
            trainer.fit(module)
    return {
        "images": len(module.rows),
        "steps": module.steps_done,
        "batch_size": module.batch_size,
        "cpu_seconds": round(checkpointer.cpu_seconds, 1),
    }


def _ranks(compute: Compute, batch_size: int) -> dict[str, Any]:
    """Ranks come from torchrun or from Lightning's own launcher, never from Slurm's tasks."""
    devices, nodes = compute.processes(), 1
    if under_torchrun():
        devices = int(os.environ["LOCAL_WORLD_SIZE"])
        nodes = int(os.environ["WORLD_SIZE"]) // devices
    ranks = devices * nodes
    if batch_size < 2 * ranks:
        raise InputError(f"a batch of {batch_size} leaves fewer than 2 images on each of {ranks}")
    if ranks == 1:
        return {}
    environment = TorchElasticEnvironment() if under_torchrun() else LightningEnvironment()
    return {"devices": devices, "num_nodes": nodes, "strategy": "ddp", "plugins": [environment]}


class _MonitorAndCheckpoint(Callback):
    """Logs each epoch once, and keeps checkpoint.pt. Only the run's writer does either."""

    def __init__(
        self, run: Run, module: Pretraining, corpus: Corpus, monitor: MonitorSettings, seed: int
    ) -> None:
        self.run, self.module, self.corpus, self.monitor = run, module, corpus, monitor
        self.path = run.path / CHECKPOINT
        self.bank = corpus.train_sample(monitor.knn_images, seed)
        self.epoch_loss, self.cpu_seconds = torch.zeros(()), 0.0
        if self.path.exists():
            module.continue_from(progress := module.encoder.restore(self.path))
            self.epoch_loss, self.cpu_seconds = progress["epoch_loss"], progress["cpu_seconds"]
            logger.info("Continuing after step %d of %d", module.steps_done, module.total_steps)
        journal = run.path / "metrics.jsonl"
        lines = journal.read_bytes().splitlines() if run.is_writer and journal.exists() else []
        self.logged = {json.loads(line).get("epoch") for line in lines}

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self.saved_at, self.cpu_at = time.monotonic(), time.process_time()
        self.began_at, self.first_step = self.saved_at, module.steps_done
        logger.info("Pretraining on %d images, %d steps", len(module.rows), module.total_steps)

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, *_: Any) -> None:
        if not self.run.is_writer:
            return
        self.epoch_loss = self.epoch_loss + outputs["loss"]
        epoch, into_next = divmod(module.steps_done, module.steps_per_epoch)
        due = time.monotonic() - self.saved_at >= self.monitor.checkpoint_seconds
        if (due or not into_next) and not self.epoch_loss.isfinite():
            raise ConvergenceError(
                f"the loss is not finite by step {module.steps_done}; lower training.learning_rate"
            )
        if not into_next:
            if epoch not in self.logged:
                trainer.loggers[0].log_metrics(self._epoch_figures(epoch), module.steps_done)
            self.epoch_loss = torch.zeros(())
        if module.steps_done == module.total_steps:
            self._save()
        elif due:
            self._save()
            self._show_progress()

    def _show_progress(self) -> None:
        done, total = self.module.steps_done, self.module.total_steps
        pace = (time.monotonic() - self.began_at) / (done - self.first_step)
        left = timedelta(seconds=round(pace * (total - done)))
        logger.info("Saved step %d of %d; about %s to go", done, total, left)

    def _epoch_figures(self, epoch: int) -> dict[str, float]:
        module, epochs = self.module, self.module.settings.epochs
        figures = {
            "loss": float(self.epoch_loss) / module.steps_per_epoch,
            "learning_rate": module.optimizer.param_groups[0]["lr"],
        }
        if len(self.corpus.classes) > 1 and (
            epoch % self.monitor.knn_every == 0 or epoch == epochs
        ):
            figures["val/knn_top1"] = self._knn_accuracy()
        text = ", ".join(f"{name} {value:.4g}" for name, value in figures.items())
        logger.info("Epoch %d of %d: %s", epoch, epochs, text)
        return {"epoch": epoch, **figures}

    def _knn_accuracy(self) -> float:
        corpus, encoder, queries = self.corpus, self.module.encoder, self.corpus.rows["val"]
        knn = WeightedKNN(20, temperature=0.07, device=str(self.module.device))
        knn.fit(encoder.embed(corpus.images, self.bank), corpus.labels[self.bank])
        predicted = knn.predict(encoder.embed(corpus.images, queries))
        return 100 * float(np.mean(predicted == corpus.labels[queries]))

    def _save(self) -> None:
        now = time.process_time()
        self.cpu_seconds, self.cpu_at = self.cpu_seconds + now - self.cpu_at, now
        own = {"epoch_loss": self.epoch_loss, "cpu_seconds": self.cpu_seconds}
        self.module.encoder.save(self.path, self.module.progress() | own)
        self.saved_at = time.monotonic()
