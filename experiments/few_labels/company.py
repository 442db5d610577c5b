"""What a query's company costs: each transductive head's lead over its inductive mode.

Both modes are fitted on the same rows. They know only half of the classes, and the other half
supplies the images of no known class. The pooled head also gets the known classes' other rows,
without labels.
"""

from functools import partial
from pathlib import Path

import numpy as np

from experiments.few_labels.episodes import load, shuffled_classes
from experiments.few_labels.record import Record, paired, print_table, study_parser
from ksse import KSSEClassifier, SelfConsistentClassifier

CALLS = "one class", "one image", "90% unknown"
HEADS = {
    "ksse": KSSEClassifier,
    "self-consistent": SelfConsistentClassifier,
    "pooled": SelfConsistentClassifier,
}
_UNKNOWN_PER_KNOWN = 9


def compare(path: Path, split: str, per_class: int, head: str, calls: int, seed: int) -> dict:
    """For each kind of call, both modes' accuracy on the images of known classes."""
    rng = np.random.default_rng([3, seed])
    features, labels = load(path, "train")
    classes = shuffled_classes(labels, rng)
    queries, truth = load(path, "test")
    if split == "val":  # the queries are half of the training rows
        asked = np.concatenate([rows[len(rows) // 2 :] for rows in classes])
        classes = [rows[: len(rows) // 2] for rows in classes]
        queries, truth = features[asked], labels[asked]
    known = rng.permutation(len(classes))[: len(classes) // 2]
    labelled = np.concatenate([classes[label][:per_class] for label in known])
    pool = features[np.concatenate([classes[label][per_class:] for label in known])]
    given = features[labelled], labels[labelled]
    extra = {"X_unlabelled": pool} if head == "pooled" else {}
    transductive = HEADS[head]("transductive").fit(*given, **extra)
    inductive = HEADS[head]("inductive").fit(*given, **extra).predict(queries)

    is_known = np.isin(truth, known)
    familiar, unknown = np.flatnonzero(is_known), np.flatnonzero(~is_known)
    few = len(unknown) // _UNKNOWN_PER_KNOWN
    batches = (
        [np.flatnonzero(truth == label) for label in known[:calls]],
        rng.permutation(familiar)[: 4 * calls, None],
        [np.r_[rng.permutation(familiar)[:few], unknown] for _ in range(max(1, calls // 4))],
    )
    scores = {}
    for name, rows_of_calls in zip(CALLS, batches, strict=True):
        answers = np.concatenate([transductive.predict(queries[rows]) for rows in rows_of_calls])
        rows = np.concatenate(rows_of_calls)
        right = np.stack([answers, inductive[rows]]) == truth[rows]
        scores[name] = (100 * right[:, is_known[rows]].mean(1)).tolist()
    return scores


def main() -> None:
    parser = study_parser(__doc__)
    parser.add_argument("--labels", type=int, nargs="+", default=[1, 5], help="per class")
    parser.add_argument("--calls", type=int, default=10, help="of one class, in each split")
    parser.add_argument("--split", choices=["val", "test"], default="test")
    parser.add_argument("--heads", nargs="+", choices=HEADS, default=list(HEADS))
    arguments = parser.parse_args()
    record = Record(arguments.record)

    def row(path: Path, per_class: int, head: str) -> list[str]:
        setting = path, arguments.split, per_class, head, arguments.calls
        runs = [
            record.get(f"company, {setting}, {seed}", partial(compare, *setting, seed))
            for seed in range(arguments.splits)
        ]
        leads = (paired(*np.transpose([run[name] for run in runs])) for name in CALLS)
        return [path.stem, str(per_class), head, *leads]

    rows = (
        row(path, count, head)
        for path in arguments.files
        for count in arguments.labels
        for head in arguments.heads
    )
    print_table(["features", "labels", "head", *CALLS], rows)


if __name__ == "__main__":
    main()
