"""Few-label accuracy on Fashion-MNIST's test set of pretrained backbones, under every head.

Give it the directories of `ksse pretrain -cn pretrain_fashion_mnist` runs. Each head sees only
the few labels, and chooses its settings from them. The controls are the first run's network
before training, that network with its batch norms fitted to the data, and raw pixels.
A draw picks the labelled images and the test images; every cell of the table gets the same draws.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from scipy import stats
from torch.optim.swa_utils import update_bn
from tqdm import tqdm

from ksse import KSSEClassifier, SelfConsistentClassifier
from ksse.data import FashionMNIST, default_cache_dir
from ksse.data.splits import keep_labels
from ksse.estimators.baselines import LinearProbe, WeightedKNN
from ksse.modules.pretraining.encoder import Encoder
from ksse.runs.tables import aligned

HEADS = {
    "probe": LinearProbe,
    "k-NN": WeightedKNN,
    "KSSE": KSSEClassifier,
    "self-consistent": SelfConsistentClassifier,
}


def controls(trained: Encoder, pixels: torch.Tensor) -> dict[str, Encoder]:
    settings = trained.backbone, trained.projector_settings, trained.augmentation
    untrained, calibrated = Encoder(*settings), Encoder(*settings)
    update_bn((pixels[:, None] / 255).split(250), calibrated)
    return {"untrained": untrained, "untrained, norms fitted": calibrated}


def summary(values: np.ndarray) -> str:
    radius = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    return f"{values.mean():.1f} ± {radius:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument("--labels", type=int, default=10, help="a class")
    parser.add_argument("--queries", type=int, default=2000, help="test images a draw")
    parser.add_argument("--draws", type=int, default=10)
    arguments = parser.parse_args()

    data = FashionMNIST(train_per_class=500).read(default_cache_dir())
    train, test = data.train.items, data.test.items
    trained = {run.name: Encoder.load(run) for run in arguments.runs}
    encoders = controls(next(iter(trained.values())), torch.from_numpy(train.pixels)) | trained
    features = {
        "pixels": [images.pixels.reshape(len(images), -1) / 255 for images in (train, test)]
    }
    features |= {name: [e.embed(train), e.embed(test)] for name, e in encoders.items()}
    keys, labels = train.keys(default_cache_dir())[0], data.train.labels
    numbers = np.unique(labels, return_inverse=True)[1]

    top1 = {name: np.zeros((len(HEADS), arguments.draws)) for name in features}
    for number, seed in tqdm(list(np.ndindex(len(HEADS), arguments.draws)), disable=None):
        rows = np.flatnonzero(keep_labels(keys, numbers, arguments.labels, seed))
        asked = np.random.default_rng(seed).permutation(len(test))[: arguments.queries]
        for name, (known, queries) in features.items():
            head = list(HEADS.values())[number](random_state=seed).fit(known[rows], labels[rows])
            top1[name][number, seed] = 100 * head.score(queries[asked], data.test.labels[asked])

    table = {**top1, **{f"{name} - untrained": top1[name] - top1["untrained"] for name in trained}}
    first, *others = trained
    table |= {f"{first} - {name}": top1[first] - top1[name] for name in others}
    print(f"Test top-1 in percent, with 95% intervals over {arguments.draws} draws")
    print(aligned([["features", *HEADS], *([n, *map(summary, v)] for n, v in table.items())]))


if __name__ == "__main__":
    main()
