"""Imported once by the process that commands are forked from, to pay their start-up there."""

import importlib

import numpy as np
import torch

import ksse
from ksse.cli.compose import compose
from ksse.runs.gpus import visible_gpus

torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
for module in (
    "cli.commands.run",
    "cli.launch",
    "data.network",
    "features.writing",
):
    importlib.import_module(f"ksse.{module}")
compose("run", [])
# Nor does CUDA, which a fit would start. On a machine with a GPU, each command starts it itself.
if not visible_gpus():
    features = np.random.default_rng(0).normal(size=(60, 4)).astype(np.float32)
    for classifier in (ksse.KSSEClassifier(), ksse.SelfConsistentClassifier()):
        classifier.fit(features, np.arange(60) % 2).predict(features)
