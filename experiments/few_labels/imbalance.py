"""The self-consistent head's lead over the tuned probe, where the queries are not balanced."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from experiments.few_labels.accuracy import peer_settings
from experiments.few_labels.episodes import shuffled_classes, test_episode
from experiments.few_labels.peers import probe
from experiments.few_labels.record import Record, paired, print_table, study_parser
from ksse import SelfConsistentClassifier

Batches = list[np.ndarray]  # the test rows of each call to `predict`


def skewed(concentration: float, truth: np.ndarray, rng: np.random.Generator) -> Batches:
    """Dirichlet proportions, in which the largest class keeps all its rows."""
    classes = shuffled_classes(truth, rng)
    shares = rng.dirichlet(np.full(len(classes), concentration))
    kept = zip(classes, shares / shares.max(), strict=True)
    return [np.concatenate([rows[: round(share * len(rows))] for rows, share in kept])]


def half_absent(truth: np.ndarray, rng: np.random.Generator) -> Batches:
    classes = np.unique(truth)
    return [np.flatnonzero(np.isin(truth, rng.permutation(classes)[: len(classes) // 2]))]


def tens(count: int, truth: np.ndarray, rng: np.random.Generator) -> Batches:
    return np.split(rng.permutation(len(truth))[: 10 * count], count)


Draw = Callable[[np.ndarray, np.random.Generator], Batches]


def compare(record: Record, path: Path, per_class: int, splits: int, draw: Draw) -> list[tuple]:
    settings, pairs = peer_settings(record, "linear probe", path, per_class), []
    for seed in range(splits):
        episode = test_episode(path, per_class, seed)
        batches = draw(episode.truth, np.random.default_rng([2, seed]))
        model = SelfConsistentClassifier().fit(episode.features, episode.labels)
        ours = np.concatenate([model.predict(episode.queries[rows]) for rows in batches])
        rows = np.concatenate(batches)
        answers = ours, probe(episode, **settings)[rows]
        pairs.append(tuple(100 * (each == episode.truth[rows]).mean() for each in answers))
    return pairs


def main() -> None:
    parser = study_parser(__doc__)
    parser.add_argument("--labels", type=int, nargs="+", default=[1, 5, 20], help="a class")
    parser.add_argument("--batches", type=int, default=20, help="of 10 queries, in each split")
    arguments = parser.parse_args()
    record, splits = Record(arguments.record), arguments.splits
    draws = {
        "Dirichlet(2)": partial(skewed, 2.0),
        "Dirichlet(0.3)": partial(skewed, 0.3),
        "half absent": half_absent,
        "batches of 10": partial(tens, arguments.batches),
    }

    def row(path: Path, per_class: int) -> list[str]:
        cells = [path.stem, str(per_class)]
        for name, draw in draws.items():
            key = f"{path.stem}, {per_class}, {splits} splits, {name}"
            pairs = record.get(key, partial(compare, record, path, per_class, splits, draw))
            cells.append(paired(*np.transpose(pairs)))
        return cells

    rows = (row(path, count) for path in arguments.files for count in arguments.labels)
    print_table(["features", "labels", *draws], rows)


if __name__ == "__main__":
    main()
