"""Imported once by the process that commands are forked from, to pay their start-up there."""

import importlib
import os

import numpy as np
import torch

import ksse
from ksse.cli.compose import compose

os.environ["CUDA_VISIBLE_DEVICES"] = ""  # CUDA does not survive a fork
torch.set_num_threads(1)  # nor do OpenMP's threads
for module in (
    "cli.commands.run",
    "cli.launch",
    "runs.wandb_logger",
    "data.network",
    "features.writing",
):
    importlib.import_module(f"ksse.{module}")
compose("run", [])
features = np.random.default_rng(0).normal(size=(60, 4)).astype(np.float32)
for classifier in (ksse.KSSEClassifier(), ksse.SelfConsistentClassifier()):
    classifier.fit(features, np.arange(60) % 2).predict(features)
