"""Keeps a Lightning trainer from changing how its caller's process stops and what it prints."""

import logging
import os
import signal
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from lightning import Callback, LightningModule, Trainer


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

    on_predict_start = on_train_start

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self.interrupted = isinstance(exception, KeyboardInterrupt)
        if trainer.strategy.launcher is not None:  # Its other ranks would wait for this one.
            trainer.strategy.launcher.kill(signal.SIGKILL)


@contextmanager
def contained_lightning() -> Iterator[Callback]:
    """Build and run a trainer inside this, and give it the callback.

    Signals then act as they do outside, Lightning's advice stays off the terminal, and its port
    is out of the next job's way.
    """
    logger = logging.getLogger("lightning.pytorch")
    level, had_port = logger.level, "MASTER_PORT" in os.environ
    signals, on_sigint = _CallersSignals(), signal.getsignal(signal.SIGINT)
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"lightning\.")
            yield signals
    except SystemExit:
        if signals.interrupted:  # Lightning turns Ctrl-C into a plain exit, and mutes it.
            signal.signal(signal.SIGINT, on_sigint)
            raise KeyboardInterrupt from None
        raise
    finally:
        logger.setLevel(level)
        if not had_port:
            os.environ.pop("MASTER_PORT", None)
