"""The methods to beat, and the search for their settings on validation episodes."""

import warnings
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import graphlearning
import numpy as np
import torch
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.semi_supervised import LabelSpreading
from torch.nn.functional import normalize, one_hot

from experiments.few_labels.episodes import Episode
from ksse import LinearProbe
from ksse.estimators.linear.logistic import LogisticProblem
from ksse.estimators.neighbours import nearest_neighbours
from ksse.onednn import inner_products

CPU = torch.device("cpu")
NEIGHBOURS = (10, 5, 20, 40)
VIEWS = ("centred", "raw", "standardised", "principal")
_MEAN_STEPS, _MEAN_RATE, _SINKHORN_STEPS = 20, 0.2, 20


@lru_cache(maxsize=12)
def unit_rows(episode: Episode, view: str) -> torch.Tensor:
    """Labelled rows, then queries. Graph methods may take their statistics from both."""
    rows = torch.from_numpy(np.concatenate([episode.features, episode.queries]))
    if view == "rooted":  # PT-MAP's power transform, which needs values that are not negative
        rows = normalize((rows - rows.amin(0)).sqrt())
    if view != "raw":
        rows -= rows.mean(0)
    if view == "standardised":
        rows /= rows.std(0) + 1e-6
    if view == "principal":
        torch.manual_seed(0)
        rows = rows @ torch.svd_lowrank(rows, 128)[2]
    return normalize(rows)


@lru_cache(maxsize=64)
def _search(episode: Episode, view: str) -> tuple[np.ndarray, np.ndarray]:
    return exact_search(unit_rows(episode, view), max(NEIGHBOURS))


def exact_search(rows: torch.Tensor, neighbours: int) -> tuple[np.ndarray, np.ndarray]:
    """ksse's own search, which is exact and much faster than the peers' defaults."""
    cosines, nearest = nearest_neighbours(rows, rows, neighbours + 1, CPU)
    return nearest.numpy(), (2 - 2 * cosines.double()).clamp(min=1e-12).sqrt().numpy()


def _graph(episode: Episode, view: str, neighbours: int) -> sparse.csr_matrix:
    return graphlearning.weightmatrix.knn(None, neighbours, knn_data=_search(episode, view))


def fit_on_graph(model: Any, episode: Episode) -> np.ndarray:
    known = len(episode.labels)
    return model.fit_predict(np.arange(known), episode.labels)[known:]


def poisson(episode: Episode, view: str, neighbours: int) -> np.ndarray:
    return fit_on_graph(graphlearning.ssl.poisson(_graph(episode, view, neighbours)), episode)


def laplace(episode: Episode, view: str, neighbours: int, variant: dict[str, Any]) -> np.ndarray:
    graph = _graph(episode, view, neighbours)
    return fit_on_graph(graphlearning.ssl.laplace(graph, **variant), episode)


def label_spreading(episode: Episode, view: str, neighbours: int, alpha: float) -> np.ndarray:
    graph = _graph(episode, view, neighbours)
    labels = np.r_[episode.labels, np.full(len(episode.queries), -1)]
    model = LabelSpreading(lambda *_: graph.copy(), alpha=alpha, max_iter=100)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return model.fit(np.zeros((len(labels), 1)), labels).transduction_[len(episode.labels) :]


def moving_means(episode: Episode, view: str, gain: float, balanced: bool) -> np.ndarray:
    """Soft k-means from the labelled means. With equal class counts it is PT-MAP (Hu et al.)."""
    rows, members = unit_rows(episode, view), one_hot(torch.from_numpy(episode.labels)).float()
    known, queries = rows.split([len(members), len(episode.queries)])
    sums, counts = members.T @ known, members.sum(0)
    means = sums / counts[:, None]
    for _ in range(_MEAN_STEPS):
        closeness = 2 * inner_products(queries, means) - means.square().sum(1)
        shares = (gain * closeness).softmax(1).clamp_(min=1e-20)
        for _ in range(_SINKHORN_STEPS * balanced):
            shares /= shares.sum(0)
            shares /= shares.sum(1, keepdim=True)
        means.lerp_((sums + shares.T @ queries) / (counts + shares.sum(0))[:, None], _MEAN_RATE)
    return shares.argmax(1).numpy()


def default_probe(episode: Episode) -> np.ndarray:
    return LinearProbe().fit(episode.features, episode.labels).predict(episode.queries)


def _inductive_rows(episode: Episode, view: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Labelled rows and queries of about unit length, from the labelled rows' statistics alone."""
    known, queries = torch.from_numpy(episode.features), torch.from_numpy(episode.queries)
    centre = 0 if view == "raw" else known.mean(0)
    if view == "standardised":
        spread = (known.std(0) + 1e-3 * known.std()) * known.shape[1] ** 0.5
        return (known - centre) / spread, (queries - centre) / spread
    return normalize(known - centre), normalize(queries - centre)


def probe(episode: Episode, view: str, penalty: float) -> np.ndarray:
    known, queries = _inductive_rows(episode, view)
    centre, labels = known.mean(0), torch.from_numpy(episode.labels)
    problem = LogisticProblem(known - centre, labels, int(labels.max()) + 1, CPU)
    fitted = problem.solve(penalty, tol=1e-4)
    logits = inner_products(queries - centre, fitted[:, :-1].contiguous()) + fitted[:, -1]
    return logits.argmax(1).numpy()


def knn(episode: Episode, view: str, neighbours: int, temperature: float) -> np.ndarray:
    known, queries = map(normalize, _inductive_rows(episode, view))
    cosines, nearest = nearest_neighbours(queries, known, neighbours, CPU)
    votes = one_hot(torch.from_numpy(episode.labels)).float()[nearest]
    return ((cosines / temperature).softmax(1)[:, None] @ votes)[:, 0].argmax(1).numpy()


_LAPLACE_VARIANTS = (
    {"mean_shift": True},
    {},
    {"reweighting": "wnll"},
    {"normalization": "normalized", "mean_shift": True},
)
_MEAN_SETTINGS = {"view": ("rooted", "centred", "principal"), "gain": (10, 5, 20, 40)}
PEERS: dict[str, tuple[Callable[..., np.ndarray], dict[str, tuple[Any, ...]]]] = {
    "linear probe": (default_probe, {}),
    "tuned probe": (probe, {"view": VIEWS[:3], "penalty": (0.1, 1, 0.3, 0.03, 0.01, 0.001)}),
    "weighted k-NN": (
        knn,
        {"view": VIEWS[:3], "neighbours": NEIGHBOURS, "temperature": (0.07, 0.03, 0.15)},
    ),
    "LabelSpreading": (
        label_spreading,
        {"view": VIEWS, "neighbours": NEIGHBOURS, "alpha": (0.8, 0.5, 0.9, 0.99)},
    ),
    "Laplace learning": (
        laplace,
        {"view": VIEWS, "neighbours": NEIGHBOURS, "variant": _LAPLACE_VARIANTS},
    ),
    "Poisson learning": (poisson, {"view": VIEWS, "neighbours": NEIGHBOURS}),
    "soft k-means": (partial(moving_means, balanced=False), _MEAN_SETTINGS),
    "PT-MAP": (partial(moving_means, balanced=True), _MEAN_SETTINGS),
}


def tune(name: str, episodes: list[Episode]) -> dict[str, Any]:
    """The best value of each setting in turn."""
    method, grid = PEERS[name]

    def accuracy(settings: dict[str, Any]) -> float:
        return float(np.mean([each.accuracy(method(each, **settings)) for each in episodes]))

    best = {key: values[0] for key, values in grid.items()}
    reached = accuracy(best)
    for key, values in grid.items():
        for value in values[1:]:
            if (found := accuracy(trial := best | {key: value})) > reached:
                best, reached = trial, found
    return best
