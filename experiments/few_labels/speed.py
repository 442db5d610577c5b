"""The self-consistent head against Poisson learning, graph building included, and at scale."""

import argparse
import resource
from functools import partial
from pathlib import Path

import graphlearning
import numpy as np

from experiments.few_labels.episodes import Episode, test_episode
from experiments.few_labels.peers import exact_search, fit_on_graph, unit_rows
from experiments.synthetic_classes import synthetic_classes
from experiments.workloads import hardware, steady_clock, timed
from ksse import SelfConsistentClassifier

NEIGHBOURS = 10


def ours(episode: Episode) -> np.ndarray:
    return SelfConsistentClassifier().fit(episode.features, episode.labels).predict(episode.queries)


def poisson(episode: Episode, solver: str) -> np.ndarray:
    """Helped by ksse's neighbour search."""
    found = exact_search(unit_rows.__wrapped__(episode, "centred"), NEIGHBOURS)
    graph = graphlearning.weightmatrix.knn(None, NEIGHBOURS, knn_data=found)
    return fit_on_graph(graphlearning.ssl.poisson(graph, solver=solver), episode)


def stock_poisson(episode: Episode) -> np.ndarray:
    """As its documentation runs it: its own approximate search, and its default solver."""
    rows = np.concatenate([episode.features, episode.queries])
    graph = graphlearning.weightmatrix.knn(rows, NEIGHBOURS, similarity="angular")
    return fit_on_graph(graphlearning.ssl.poisson(graph), episode)


def synthetic_episode(size: int, channels: int) -> Episode:
    known, labels = synthetic_classes(500, 100, channels, seed=0)
    queries, truth = synthetic_classes(size, 100, channels, seed=1)
    return Episode(np.asarray(known, np.float32), labels, np.asarray(queries, np.float32), truth)


def against_poisson(path: Path) -> None:
    episodes = {f"{n} per class": test_episode(path, n, 0) for n in (1, 5)}
    poisson(episodes["1 per class"], "conjugate_gradient")  # so that no timing includes an import
    for name, episode in episodes.items():
        own = timed(partial(ours, episode), 3, steady_clock)[0]
        solvers = "conjugate_gradient", "gradient_descent"
        helped = min(
            timed(partial(poisson, episode, solver), 1, steady_clock)[0] for solver in solvers
        )
        stock = timed(partial(stock_poisson, episode), 1, steady_clock)[0]
        print(f"{name}: {own:.2f} s; Poisson {stock:.2f} s, or {helped:.2f} s helped", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", type=Path, nargs="?", help=".npz file from `ksse extract`")
    parser.add_argument("--sizes", type=int, nargs="*", default=[10_000, 100_000, 1_000_000])
    parser.add_argument("--channels", type=int, default=256, help="of the synthetic queries")
    arguments = parser.parse_args()
    print(hardware())
    if arguments.features:
        against_poisson(arguments.features)
    ours(synthetic_episode(1_000, arguments.channels))  # loads the compiled kernels
    for size in sorted(arguments.sizes):
        episode = synthetic_episode(size, arguments.channels)
        seconds, answers = timed(partial(ours, episode), clock=steady_clock)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        top1 = episode.accuracy(answers)
        print(
            f"{size:,} queries: {seconds:.1f} s, peak {peak:.1f} GB, top-1 {top1:.1f}", flush=True
        )


if __name__ == "__main__":
    main()
