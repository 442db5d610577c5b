"""The one place where ksse builds a Lightning trainer, from its own settings and the user's."""

import inspect
import logging
import os
import signal
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment

from ksse.devices import cuda_works, working_on
from ksse.errors import InputError

_QUIET = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}
# These would move the work, or leave part of the data out of a result.
_RESERVED = {
    "device": ("accelerator", "devices", "num_nodes", "strategy", "plugins"),
    "backbone.precision": ("precision",),
    "the command's own keys": (
        *("max_epochs", "min_epochs", "max_steps", "min_steps", "max_time", "fast_dev_run"),
        *("overfit_batches", "use_distributed_sampler", "barebones", "inference_mode"),
        *("accumulate_grad_batches", "val_check_interval", "check_val_every_n_epoch"),
        *(f"limit_{stage}_batches" for stage in ("train", "val", "test", "predict")),
    ),
}
# Lightning sets the first and deletes the second, which would mislead the next job or rank.
_RESTORED_VARIABLES = ("MASTER_PORT", "WORLD_SIZE")


def check_options(options: Mapping[str, Any]) -> None:
    for name in options:
        if name not in inspect.signature(Trainer).parameters:
            raise InputError(f"trainer.{name} is not an option of Lightning's Trainer")
        for owner, names in _RESERVED.items():
            if name in names:
                raise InputError(f"trainer.{name} cannot be set: ksse takes it from {owner}")


@contextmanager
def contained_trainer(
    device: torch.device,
    options: Mapping[str, Any],
    callbacks: Sequence[Callback] = (),
    **settings: Any,
) -> Iterator[Trainer]:
    """A trainer on `device` that leaves the process's signals, output and environment alone.

    `settings` and `callbacks` are the caller's, and `options` the user's. By default it runs in
    this process only, whatever Slurm or torchrun has set up around it.
    """
    check_options(options)
    cuda_works()  # or Lightning, even on the CPU, would start CUDA on a driver that is too old
    logger, signals = logging.getLogger("lightning.pytorch"), _CallersSignals()
    level, on_sigint = logger.level, signal.getsignal(signal.SIGINT)
    environment = {name: os.environ.get(name) for name in _RESTORED_VARIABLES}
    placement = {
        "accelerator": device.type,
        "devices": [device.index] if device.type == "cuda" else 1,
        "plugins": [LightningEnvironment()],
        "use_distributed_sampler": False,
    }
    own = options.get("callbacks") or []
    own = [c for c in own.values() if c is not None] if isinstance(own, Mapping) else own
    if not isinstance(own, list) or not all(isinstance(item, Callback) for item in own):
        raise InputError("each of trainer.callbacks needs the _target_ of a Lightning callback")
    chosen: dict[str, Any] = {**_QUIET, **placement, **settings, **options}
    chosen["callbacks"] = [signals, *callbacks, *own]
    logger.setLevel(logging.INFO if options.get("profiler") else logging.ERROR)
    try:
        # Lightning switches the process's current GPU, and would leave it switched.
        with warnings.catch_warnings(), working_on(device):
            warnings.filterwarnings("ignore", module=r"lightning\.")
            yield Trainer(**chosen)
    except SystemExit:
        if signals.interrupted:  # Lightning turns Ctrl-C into a plain exit, and ignores the next.
            signal.signal(signal.SIGINT, on_sigint)
            raise KeyboardInterrupt from None
        raise
    finally:
        logger.setLevel(level)
        for name, value in environment.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


class _CallersSignals(Callback):
    """Lightning's SIGTERM handler starts a collective in mid-step, which can hang the ranks."""

    interrupted = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.on_sigterm = signal.getsignal(signal.SIGTERM)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self.on_sigterm)
        if trainer.received_sigterm:
            signal.raise_signal(signal.SIGTERM)

    on_predict_start = on_test_start = on_train_start

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self.interrupted = isinstance(exception, KeyboardInterrupt)
        if trainer.strategy.launcher is not None:  # Its other ranks would wait for this one.
            trainer.strategy.launcher.kill(signal.SIGKILL)
