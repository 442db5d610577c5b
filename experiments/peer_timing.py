"""Time the peers on the cores that ksse gets: one single-threaded process a core."""

import multiprocessing
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from experiments import peers
from ksse import Affinity, Graph

Recipe = Callable[[np.ndarray], tuple[float, np.ndarray]]
BASIS_SIZES = (4, 6, 8, 12, 20)


@dataclass(frozen=True)
class PeerRun:
    seconds: float  # per channel, if all processes stayed busy; the pattern is not counted
    beta: np.ndarray
    vectors: np.ndarray


def newton_recipe(problem: peers.CsrProblem, eigensolver: peers.Eigensolver) -> Recipe:
    return partial(peers.newton, problem, eigensolver=eigensolver)


def bisection_recipe(graph: Graph, affinity: Affinity) -> Recipe:
    return partial(peers.bisection, graph, affinity)


def run_peer(recipe: Recipe, features: np.ndarray) -> PeerRun:
    workers = min(torch.get_num_threads(), features.shape[1])
    # Forked workers inherit the recipe, which could not be pickled.
    with multiprocessing.get_context("fork").Pool(workers, _adopt, (recipe,)) as pool:
        shares = pool.map(_solve_share, np.array_split(features.T, workers), chunksize=1)
    seconds, beta, vectors = zip(*(solved for share in shares for solved in share), strict=True)
    return PeerRun(float(np.mean(seconds)) / workers, np.array(beta), np.stack(vectors, axis=1))


def tuned_arpack(problem: peers.CsrProblem, features: np.ndarray) -> tuple[Recipe, int]:
    """The recipe with the fastest basis size on these channels."""
    recipes = {size: newton_recipe(problem, peers.arpack(size)) for size in BASIS_SIZES}
    best = min(recipes, key=lambda size: run_peer(recipes[size], features).seconds)
    return recipes[best], best


_recipe: Recipe


def _adopt(recipe: Recipe) -> None:
    global _recipe
    _recipe = recipe
    torch.set_num_threads(1)
    threadpool_limits(1)


def _solve_share(channels: np.ndarray) -> list[tuple[float, float, np.ndarray]]:
    solved = []
    for x in np.ascontiguousarray(channels):
        start = time.process_time()
        beta, vector = _recipe(x)
        solved.append((time.process_time() - start, beta, vector))
    return solved
