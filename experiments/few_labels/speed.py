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
from experiments.workloads import hardware, timed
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


def synthetic_episode(size: int) -> Episode:
    known, labels = synthetic_classes(500, 100, 1792, seed=0)
    queries, truth = synthetic_classes(size, 100, 1792, seed=1)
    return Episode(known.astype(np.float32), labels, queries.astype(np.float32), truth)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", type=Path, help=".npz file from `ksse extract`")
    parser.add_argument("--large", type=int, default=100_000, help="synthetic samples")
    arguments = parser.parse_args()
    print(hardware())
    episodes = {f"{n} a class": test_episode(arguments.features, n, 0) for n in (1, 5)}
    poisson(episodes["1 a class"], "conjugate_gradient")  # so that no timing includes an import
    episodes["10,000 synthetic"] = synthetic_episode(10_000)
    for name, episode in episodes.items():
        own = timed(partial(ours, episode), 3)[0]
        solvers = "conjugate_gradient", "gradient_descent"
        helped = min(timed(partial(poisson, episode, solver))[0] for solver in solvers)
        stock = timed(partial(stock_poisson, episode))[0]
        print(f"{name}: {own:.2f} s; Poisson {stock:.2f} s, or {helped:.2f} s helped", flush=True)
    large = synthetic_episode(arguments.large)
    seconds, answers = timed(partial(ours, large))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    top1 = large.accuracy(answers)
    print(f"{arguments.large:,} samples: {seconds:.0f} s, peak {peak:.1f} GB, top-1 {top1:.1f}")


if __name__ == "__main__":
    main()
