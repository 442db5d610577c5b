"""The probe beside the simple baselines that beat a careless one, as a Markdown table.

A cell is the probe's mean top-1, and its lead over the better of scikit-learn's
`LogisticRegression(C=10)` and the nearest class mean, both on rows of unit length.
"""

import argparse
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize

from experiments.probe_accuracy import episode
from ksse import LinearProbe


def top1(train: tuple, test: tuple, seed: int) -> list[float]:
    (X, y), (queries, truth) = train, test
    unit, classes = normalize(X), np.unique(y)
    means = np.stack([unit[y == label].mean(0) for label in classes])
    closeness = normalize(queries) @ means.T - np.square(means).sum(1) / 2
    predicted = (
        LinearProbe(random_state=seed).fit(X, y).predict(queries),
        LogisticRegression(C=10, max_iter=1000).fit(unit, y).predict(normalize(queries)),
        classes[closeness.argmax(1)],
    )
    return [100 * np.mean(each == truth) for each in predicted]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("features", type=Path, help=".npz of {train,test}_{features,labels}")
    parser.add_argument("--classes", type=int, nargs="+", default=[5, 20, 100])
    parser.add_argument("--per-class", type=int, nargs="+", default=[1, 2, 5, 10, 40])
    parser.add_argument("--draws", type=int, default=400, help="episodes times their classes")
    arguments = parser.parse_args()
    data, counts = dict(np.load(arguments.features)), arguments.per_class
    print("| classes | " + " | ".join(map(str, counts)) + " |\n" + "|---" * (len(counts) + 1) + "|")
    for classes in arguments.classes:
        cells = []
        for count in counts:
            seeds = range(max(1, arguments.draws // classes))
            scores = [top1(*episode(data, classes, count, seed), seed) for seed in seeds]
            probe, *others = np.mean(scores, axis=0)
            cells.append(f"{probe:.1f} ({probe - max(others):+.1f})")
        print(f"| {classes} | " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
