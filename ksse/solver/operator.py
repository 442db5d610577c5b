"""What the driver asks of a back end.

An operator applies M = S W S for a batch of C Ising problems on one graph of N nodes. The lowest
eigenvalue of L = I - M is 1 - theta, with theta the highest of M.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from ksse.affinity import Affinity
from ksse.graph import Graph

# A round also ends once its residual is this share of |1 - theta|: beta is about to move, and
# that disturbs the vector by about as much.
RESIDUAL_SHARE = 0.05
ROUND_STEPS = 48
LARGEST_STRENGTH = 30  # beta |J|; sinh(2 beta J) must stay far from float32's limit


@dataclass(frozen=True)
class Batch:
    """C problems and their iterates. Tensors are contiguous, on the operator's device.

    With `given`, `values` holds each edge's coupling, in the order of `graph.edges()`. Otherwise it
    holds each node's feature, already divided by the affinity's width.
    """

    values: torch.Tensor  # (C, N), or (C, E) if given
    mean: np.ndarray  # (C,) of the similarities over the edges
    std: np.ndarray  # (C,)
    iterate: torch.Tensor  # (C, N) y = S v, for the unit vector v
    scale: torch.Tensor  # (C, N) the diagonal of S
    given: bool = False

    def copy_of(self, rows: np.ndarray) -> "Batch":
        return replace(
            self,
            values=self.values[rows],
            mean=self.mean[rows],
            std=self.std[rows],
            iterate=self.iterate[rows],
            scale=self.scale[rows],
        )


class Round(NamedTuple):
    """The end of a Lanczos round, one float64 value a row."""

    theta: np.ndarray  # the highest Ritz value
    runner_up: np.ndarray  # the second highest, or -1 after a single step
    residual: np.ndarray  # ||M v - theta v||
    weight: np.ndarray  # ||S v||^2


class Operator(ABC):
    """Owns a layout of the graph, the size of a batch, and a whole Lanczos round."""

    name: str

    def __init__(
        self, graph: Graph, affinity: Affinity, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.graph, self.affinity, self.device, self.dtype = graph, affinity, device, dtype

    @abstractmethod
    def batch_size(self, memory_budget: int) -> int:
        """How many channels to solve at once in about this many bytes of working memory."""

    @abstractmethod
    def moments(self, values: torch.Tensor) -> tuple[np.ndarray, np.ndarray]:
        """The mean and population variance of the similarities over the edges, for each row."""

    @abstractmethod
    def lanczos(self, batch: Batch, rows: np.ndarray, beta: np.ndarray, goal: np.ndarray) -> Round:
        """Improve `batch.iterate[rows]` in place, and leave S in `batch.scale[rows]`.

        A row stops after `ROUND_STEPS` products, or once its residual is at most
        max(goal, RESIDUAL_SHARE * |1 - theta|). The start need not be normalised.
        """

    @abstractmethod
    def slope(
        self, batch: Batch, rows: np.ndarray, beta: np.ndarray, theta: np.ndarray
    ) -> np.ndarray:
        """d theta / d ln beta at the iterate, which is y^T (W' - theta Lam') y.

        With a = beta J, an edge adds 2 a cosh(2a) y_i y_j - theta a sinh(2a) (y_i^2 + y_j^2).
        """

    def _channels_within(self, memory_budget: int, extra_values: int = 0) -> int:
        """The driver holds about 8 vectors a channel; an operator may add its own."""
        channel_bytes = (8 * self.graph.size + extra_values) * self.dtype.itemsize
        return max(1, memory_budget // channel_bytes)


def kernel_couplings(
    mean: np.ndarray, std: np.ndarray, beta: np.ndarray, affinity: Affinity
) -> np.ndarray:
    """Rows of float32 (mean, gain, limit): beta J = clamp((similarity - mean) * gain, +-limit)."""
    limit = beta * affinity.clip if affinity.clip else np.full_like(beta, np.inf)
    return np.stack([mean, beta / std, limit], axis=1).astype(np.float32)
