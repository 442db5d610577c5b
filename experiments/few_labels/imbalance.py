"""The self-consistent head's lead over the linear probe, where the queries are not balanced."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from experiments.few_labels.episodes import shuffled_classes, test_episode
from experiments.few_labels.record import Record, paired, print_table, study_parser
from ksse import LinearProbe, SelfConsistentClassifier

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


def compare(path: Path, per_class: int, draws: dict[str, Draw], seed: int) -> dict[str, list]:
    """For each draw, the accuracy of the head and of the probe."""
    episode = test_episode(path, per_class, seed)
    model = SelfConsistentClassifier().fit(episode.features, episode.labels)
    probe = LinearProbe().fit(episode.features, episode.labels).predict(episode.queries)
    scores = {}
    for name, draw in draws.items():
        batches = draw(episode.truth, np.random.default_rng([2, seed]))
        ours = np.concatenate([model.predict(episode.queries[rows]) for rows in batches])
        rows = np.concatenate(batches)
        scores[name] = [100 * (each == episode.truth[rows]).mean() for each in (ours, probe[rows])]
    return scores


def main() -> None:
    parser = study_parser(__doc__)
    parser.add_argument("--labels", type=int, nargs="+", default=[1, 5, 20], help="per class")
    parser.add_argument("--batches", type=int, default=20, help="of 10 queries, in each split")
    arguments = parser.parse_args()
    record, splits = Record(arguments.record), arguments.splits
    draws: dict[str, Draw] = {
        "Dirichlet(2)": partial(skewed, 2.0),
        "Dirichlet(0.3)": partial(skewed, 0.3),
        "half absent": half_absent,
        "batches of 10": partial(tens, arguments.batches),
    }

    def row(path: Path, per_class: int) -> list[str]:
        key = f"imbalance, {path.stem}, {per_class}, {arguments.batches}"
        runs = [
            record.get(f"{key}, {seed}", partial(compare, path, per_class, draws, seed))
            for seed in range(splits)
        ]
        leads = (paired(*np.transpose([run[name] for run in runs])) for name in draws)
        return [path.stem, str(per_class), *leads]

    rows = (row(path, count) for path in arguments.files for count in arguments.labels)
    print_table(["features", "labels", *draws], rows)


if __name__ == "__main__":
    main()
