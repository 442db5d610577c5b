"""Both KSSE modes beside the linear probe and k-NN, over seeds, as a Markdown table.

Every method keeps its defaults and chooses its settings within the training rows.
Each seed draws its own training rows, where --per-class leaves a choice, and its own graph.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy.stats import sem

from ksse import KSSEClassifier, LinearProbe, WeightedKNN


def draw(labels: np.ndarray, per_class: int, seed: int) -> np.ndarray:
    rng = np.random.default_rng(seed)
    members = (rng.permutation(np.flatnonzero(labels == label)) for label in np.unique(labels))
    return np.concatenate([rows[:per_class] for rows in members])


def episode(data: dict, classes: int | None, per_class: int, seed: int) -> Iterator[tuple]:
    """Training rows of some classes, and then all of their test rows."""
    kept = np.random.default_rng(seed).permutation(np.unique(data["train_labels"]))[:classes]
    for split, count in ("train", per_class), ("test", 10**9):
        labels = data[f"{split}_labels"]
        rows = draw(labels, count, seed)
        rows = rows[np.isin(labels[rows], kept)]
        yield data[f"{split}_features"][rows].astype(np.float32), labels[rows]


def top1(train: tuple, test: tuple, seed: int) -> list[float]:
    """Of the probe, transductive KSSE, inductive KSSE and k-NN."""
    probe, knn = (kind(random_state=seed).fit(*train) for kind in (LinearProbe, WeightedKNN))
    transductive = KSSEClassifier(random_state=seed).fit(*train)
    inductive = KSSEClassifier("inductive", random_state=seed).fit(*train, share=transductive)
    return [100 * model.score(*test) for model in (probe, transductive, inductive, knn)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", type=Path, help=".npz of {train,test}_{features,labels}")
    parser.add_argument("--per-class", type=int, nargs="+", default=[10**9], help="training rows")
    parser.add_argument("--classes", type=int, help="keep this many, drawn anew for each seed")
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    data = dict(np.load(arguments.features))
    print("| training rows | probe | KSSE | inductive KSSE | k-NN |\n" + "|---" * 5 + "|")
    for per_class in arguments.per_class:
        scores = []
        for seed in range(arguments.seeds):
            train, test = episode(data, arguments.classes, per_class, seed)
            scores.append(top1(train, test, seed))
        probe, *others = np.transpose(scores)
        cells = [f"{len(train[1]):,}", f"{probe.mean():.1f}"]
        cells += [
            f"{own.mean():.1f} ({(own - probe).mean():+.1f} ± {sem(own - probe):.1f})"
            for own in others
        ]
        print("| " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
