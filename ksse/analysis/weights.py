"""Edge weights t = tanh(beta J): listed by edge, or computed on demand from features."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from ksse.affinity import Affinity, PaperAffinity
from ksse.arrays import as_features, as_tensor
from ksse.errors import InputError
from ksse.graph import Graph
from ksse.solver import Status, solve_channels

# Two node arrays of one shape -> that shape plus an axis of channels. A node has 0 with itself.
PairWeights = Callable[[np.ndarray, np.ndarray], np.ndarray]


def checked_values(values: Any, count: int, name: str) -> np.ndarray:
    """`count` finite float64 numbers."""
    array = as_tensor(values, name).cpu().double().numpy()
    if array.shape != (count,) or not np.isfinite(array).all():
        raise InputError(f"{name} must be {count} finite numbers; got shape {array.shape}")
    return array


def ising_weights(graph: Graph, weights: Any) -> np.ndarray:
    """One t for each edge, in the order of `graph.edges()`."""
    values = checked_values(weights, graph.edge_count, "weights")
    if np.abs(values).max() >= 1:
        raise InputError("weights are tanh(beta J), so they must lie strictly between -1 and 1")
    return values


def pair_weights(graph: Graph, weights: Any) -> PairWeights:
    """Weights listed by edge become one channel; a function of node pairs stays as it is."""
    if callable(weights):
        return weights
    matrix = graph.adjacency(checked_values(weights, graph.edge_count, "weights"))

    def look_up(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        values = matrix[first.ravel(), second.ravel()] if first.size else np.empty(0)
        return values.reshape(*first.shape, 1)

    return look_up


@dataclass(frozen=True)
class ChannelWeights:
    """The weights of some feature channels, for any pair of nodes, joined or not."""

    channels: list[int]  # columns of the features they came from
    values: torch.Tensor  # (N, C)
    beta: torch.Tensor
    mean: torch.Tensor
    std: torch.Tensor
    affinity: Affinity

    @staticmethod
    def at_crossing(
        features: Any, graph: Graph, affinity: Affinity | None = None, channels: Any = None
    ) -> "ChannelWeights":
        """Each of `channels` (by default all) at its first crossing, less those with none."""
        features, affinity = as_features(features), affinity or PaperAffinity()
        columns = np.arange(features.shape[1]) if channels is None else np.asarray(channels)
        values = features[:, columns].cpu()
        values = values.to(torch.promote_types(values.dtype, torch.float32))
        found = solve_channels(values, graph, backend="numba", affinity=affinity, strict=False)
        solved = np.array([status == Status.CONVERGED for status in found.status])
        if not solved.any():
            raise InputError(
                f"none of the {len(columns)} channels examined has a clear crossing on this graph; "
                "examine more channels, or use a higher column weight"
            )
        beta, mean, std = (part[solved].to(values) for part in (found.beta, found.mean, found.std))
        return ChannelWeights(
            columns[solved].tolist(), values[:, solved].contiguous(), beta, mean, std, affinity
        )

    def __call__(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        near, far = (
            self.values.index_select(0, torch.from_numpy(nodes.ravel()))
            for nodes in (first, second)
        )
        weights = self.affinity.couplings(near - far, self.mean, self.std).mul_(self.beta).tanh_()
        weights[np.flatnonzero(first == second)] = 0
        return weights.numpy().reshape(*first.shape, len(self.channels))

    def on_edges(self, graph: Graph, index: int, beta_factor: float = 1.0) -> np.ndarray:
        """The `index`-th channel's weights in float64, at `beta_factor` times its beta."""
        only = slice(index, index + 1)
        single = replace(
            self,
            channels=self.channels[only],
            values=self.values[:, only].double().contiguous(),
            beta=beta_factor * self.beta[only].double(),
            mean=self.mean[only],
            std=self.std[only],
        )
        largest = np.nextafter(1, 0)  # tanh rounds to 1 from beta J = 19
        return single(*graph.edges().numpy().T)[:, 0].clip(-largest, largest)


def varying_channels(features: torch.Tensor, seed: int) -> np.ndarray:
    """The columns that are not constant, in a seeded random order."""
    varying = (features.amax(dim=0) > features.amin(dim=0)).cpu().numpy()
    if not varying.any():
        raise InputError("every feature channel is constant")
    return np.random.default_rng(seed).permutation(np.flatnonzero(varying))
