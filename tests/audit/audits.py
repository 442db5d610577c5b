"""Small audits through the real command, and what they store."""

import json
import logging
import signal
from unittest import mock

import numpy as np

from ksse.cli import main as command
from ksse.runs.run import STAGE

SMALL_AUDIT = [
    "seeds=2",
    "grid.column_weight=[6,12]",
    "grid.nodes_per_class=[20,40]",
    "grid.thawed_per_class=[10,15]",
    "surgery.proposals=20",
    "surgery.channels=2",
    "backbone=resnet18",
]


def main(arguments):
    """The real command in this process, which gets its log and signal handlers back afterwards."""
    logger = logging.getLogger("ksse")
    settings = {name: getattr(logger, name) for name in ("handlers", "propagate")}
    level, on_terminate = logger.level, signal.getsignal(signal.SIGTERM)
    try:
        with mock.patch.multiple(logger, **settings):
            return command.main(arguments)
    finally:
        logger.setLevel(level)
        signal.signal(signal.SIGTERM, on_terminate)


def save_features(path, separation, channels=24):
    """Four classes in class order. With no separation, only a leak can beat 25%."""
    rng = np.random.default_rng(0)
    centres, arrays = separation * rng.standard_normal((4, channels)), {}
    for split in ("train", "test"):
        arrays[f"{split}_labels"] = labels = np.repeat(np.arange(4), 50)
        arrays[f"{split}_features"] = centres[labels] + rng.standard_normal((200, channels))
    np.savez(path, **arrays)
    return ["data=features", f"data.path={path}", f"cache_dir={path.parent}"]


def run_audit(folder, **data):
    overrides = save_features(folder / "features.npz", **data)
    assert main(["audit", *overrides, *SMALL_AUDIT, f"hydra.run.dir={folder / 'run'}"]) == 0
    return folder / "run"


def read_audit(run):
    return json.loads((run / "results.json").read_text())["audit"]


def read_stages(run, seed):
    paths = (run / "stages").glob(f"seed-{seed}.*.pt")
    return {path.stem.partition(".")[2]: STAGE.load(path)["value"] for path in paths}
