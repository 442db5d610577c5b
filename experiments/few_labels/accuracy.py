"""Accuracy against labels per class: the self-consistent head at its defaults, and tuned peers."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from experiments.few_labels.episodes import load, test_episode, validation_episode
from experiments.few_labels.peers import PEERS, tune
from experiments.few_labels.record import Record, paired, print_table, study_parser
from ksse import SelfConsistentClassifier

OURS, ABLATED = "self-consistent", "with a Laplacian"
_VALIDATION_QUERIES = 6_000  # over all episodes, or fewer where labels leave few rows

Scores = dict[str, list[float]]  # each method's top-1 on every split


def tuned_peer(name: str, path: Path, per_class: int) -> dict[str, Any]:
    count = max(1, _VALIDATION_QUERIES // len(load(path, "test")[1]))
    return tune(name, [validation_episode(path, per_class, seed) for seed in range(count)])


def peer_settings(record: Record, name: str, path: Path, per_class: int) -> dict[str, Any]:
    key = f"{path.stem}, {per_class}, {name}, settings"
    return record.get(key, partial(tuned_peer, name, path, per_class))


def score(record: Record, path: Path, per_class: int, splits: int) -> Scores:
    def peer(name: str) -> list[float]:
        settings = peer_settings(record, name, path, per_class)
        return [each.accuracy(PEERS[name][0](each, **settings)) for each in episodes]

    def ours(**settings: str) -> list[float]:
        model = SelfConsistentClassifier(**settings)
        return [e.accuracy(model.fit(e.features, e.labels).predict(e.queries)) for e in episodes]

    episodes = [test_episode(path, per_class, seed) for seed in range(splits)]
    key = f"{path.stem}, {per_class}, {splits} splits"
    return {
        **{name: record.get(f"{key}, {name}", partial(peer, name)) for name in PEERS},
        OURS: record.get(f"{key}, {OURS}", ours),
        ABLATED: record.get(f"{key}, {ABLATED}", partial(ours, operator="laplacian")),
    }


def plot(results: dict[str, dict[int, Scores]], path: Path) -> None:
    figure = Figure(figsize=(3 * len(results), 3.7), layout="constrained")
    panels = figure.subplots(1, len(results), squeeze=False)[0]
    for axes, (title, by_labels) in zip(panels, results.items(), strict=True):
        counts = list(by_labels)
        for name in OURS, *PEERS:
            style = {"color": "black", "linewidth": 2, "zorder": 3} if name == OURS else {}
            means = [np.mean(scores[name]) for scores in by_labels.values()]
            axes.plot(counts, means, ".-", label=name, **style)
        axes.set(title=title, xlabel="labels per class", xscale="log")
        axes.set_xticks(counts, map(str, counts))
        axes.minorticks_off()
    panels[0].set_ylabel("test top-1 (%)")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = study_parser(__doc__)
    parser.add_argument("--labels", type=int, nargs="+", default=[1, 5, 10, 40], help="per class")
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    record = Record(arguments.record)
    results = {
        path.stem: {n: score(record, path, n, arguments.splits) for n in arguments.labels}
        for path in arguments.files
    }
    rows = []
    for name, by_labels in results.items():
        for per_class, scores in by_labels.items():
            best = max(PEERS, key=lambda peer: np.mean(scores[peer]))
            means = (f"{np.mean(scores[method]):.1f}" for method in (*PEERS, OURS))
            others = "linear probe", best, ABLATED
            gains = (paired(scores[OURS], scores[other]) for other in others)
            rows.append([name, str(per_class), *means, *gains])
    leads = "over the probe", "over the best", "over a Laplacian"
    print_table(["features", "labels", *PEERS, OURS, *leads], rows)
    if arguments.plot:
        plot(results, arguments.plot)


if __name__ == "__main__":
    main()
