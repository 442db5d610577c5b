"""What the driver asks of a back end.

An operator applies M = S W S for a batch of C Ising problems on one graph of N nodes. The lowest
eigenvalue of L = I - M is 1 - theta, with theta the highest of M.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from ksse.affinity import Affinity
from ksse.graph import Graph
from ksse.solver.threads import cached_pieces

ROUND_STEPS = 48
SAFE_GAP = 0.06  # a second eigenvalue closer than this to the first calls for a second start
LARGEST_STRENGTH = 30  # beta |J|; sinh(2 beta J) must stay far from float32's limit
_MEAN_FIELD_VALUES = 40_000  # the first guess's temporaries, per channel


@dataclass(frozen=True)
class Batch:
    """C problems and their iterates. Tensors are contiguous, on the operator's device.

    With `given`, `values` holds each edge's coupling, in the order of `graph.edges()`. Otherwise it
    holds each node's feature, already divided by the affinity's width.
    """

    values: torch.Tensor  # (C, N), or (C, E) if given
    mean: np.ndarray  # (C,) of the similarities over the edges
    std: np.ndarray  # (C,)
    largest: np.ndarray  # (C,) the largest |J| that the values' range allows
    iterate: torch.Tensor  # (C, N) y = S v, for the unit vector v
    scale: torch.Tensor  # (C, N) the diagonal of S
    given: bool = False


class Grid(NamedTuple):
    """For each row of values, `cells` intervals of equal length."""

    origin: torch.Tensor  # (C, 1)
    spacing: torch.Tensor  # (C, 1)
    cells: int

    def locate(self, values: torch.Tensor, rows: slice) -> torch.Tensor:
        position = (values[rows] - self.origin[rows]).div_(self.spacing[rows])
        return position.nan_to_num_().clamp_(0, self.cells - 1).long()


class StoppingRule(NamedTuple):
    """When a Lanczos round may end early, one float64 value a row."""

    residual: np.ndarray
    share: np.ndarray  # a residual of this times |1 - theta| will also do
    level: np.ndarray  # where `Round.growth` is measured
    growth: np.ndarray
    may_move: np.ndarray  # nonzero if the round may move beta towards a falling crossing

    @staticmethod
    def of(
        count: int,
        residual: Any,
        share: Any = 0.0,
        level: Any = 1.0,
        growth: Any = np.inf,
        may_move: Any = False,
    ) -> "StoppingRule":
        return StoppingRule(
            *(np.full(count, value, float) for value in (residual, share, level, growth, may_move))
        )


class Round(NamedTuple):
    """The end of a Lanczos round, one float64 value a row."""

    theta: np.ndarray  # the highest Ritz value
    residual: np.ndarray  # ||M v - theta v||
    crowded: np.ndarray  # nonzero if another Ritz value lies within SAFE_GAP
    # The last Lanczos polynomial at the rule's level, or 0 if theta is not below that. The start's
    # overlap with any eigenvector at or above the level is at most 1 / growth.
    growth: np.ndarray
    weight: np.ndarray  # ||S v||^2
    quartic: np.ndarray  # sum v^4
    ratio: np.ndarray  # the beta that these figures belong to, over the one asked for
    model_error: np.ndarray  # a bound on what moving beta has added to the residual

    @staticmethod
    def unmoved(*figures: np.ndarray) -> "Round":
        """The end of a round that kept its beta."""
        return Round._make([*figures, np.ones(len(figures[0])), np.zeros(len(figures[0]))])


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
    def edge_sums(self, values: torch.Tensor, frames: np.ndarray) -> np.ndarray:
        """Each row's sums over the edges of u and u^2, for u = (similarity - pivot) * unit.

        `frames` holds float32 rows of (pivot, unit).
        """

    @abstractmethod
    def lanczos(
        self, batch: Batch, rows: np.ndarray, beta: np.ndarray, rule: StoppingRule
    ) -> Round:
        """Improve `batch.iterate[rows]` in place, and leave S in `batch.scale[rows]`.

        A row stops after `ROUND_STEPS` products, once its growth exceeds the rule's, or once its
        residual is small enough. The start need not be normalised. An operator that stores its
        weights can save a build by moving beta a little and going on, where the rule allows that.
        """

    @abstractmethod
    def slope(
        self, batch: Batch, rows: np.ndarray, beta: np.ndarray, theta: np.ndarray
    ) -> np.ndarray:
        """d theta / d ln beta at the iterate, which is y^T (W' - theta Lam') y.

        With a = beta J, an edge adds 2 a cosh(2a) y_i y_j - theta a sinh(2a) (y_i^2 + y_j^2).
        """

    def histogram(self, values: torch.Tensor, grid: Grid) -> torch.Tensor:
        """(C, cells) how many of each row's values lie in each cell."""
        counts = values.new_zeros(len(values), grid.cells)
        ones = values.new_ones(1).expand_as(values)
        for rows in cached_pieces(len(values), values.shape[1], values.device):
            # Sums of ones are exact, so the order of a GPU's atomic adds cannot change a bit.
            counts[rows].scatter_add_(1, grid.locate(values, rows), ones[rows])
        return counts

    def look_up(
        self, values: torch.Tensor, grid: Grid, table: torch.Tensor, out: torch.Tensor
    ) -> None:
        """Write to `out` the entry of `table` (C, cells) for each value's cell."""
        for rows in cached_pieces(len(values), values.shape[1], values.device):
            torch.gather(table[rows], 1, grid.locate(values, rows), out=out[rows])

    def moments(self, values: torch.Tensor) -> tuple[np.ndarray, np.ndarray]:
        """Each row's mean and population std of the similarities over the edges."""

        def measure(rows: torch.Tensor, frames: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            first, second = self.edge_sums(rows, frames).T / self.graph.edge_count
            pivot, unit = frames.T
            return pivot + first / unit, np.sqrt(np.maximum(second - first**2, 0)) / unit

        with np.errstate(all="ignore"):
            mean, std = measure(values, np.full((len(values), 2), [0, 1], np.float32))
            # Where squares cancel, underflow or overflow in float32, centre and scale them first.
            again = np.flatnonzero(~((5 * std > np.abs(mean)) & (std > 1e-12) & (std < 1e12)))
            if len(again):
                frames = np.stack([mean, 1 / np.abs(mean).clip(1e-30)], axis=1)[again]
                mean[again], std[again] = measure(values[again], frames.astype(np.float32))
        return mean, std

    def _channels_within(self, memory_budget: int, extra_values: int = 0) -> int:
        """The driver holds about 8 vectors per channel; an operator may add its own."""
        values = 8 * self.graph.size + _MEAN_FIELD_VALUES + extra_values
        return max(1, memory_budget // (values * self.dtype.itemsize))


def kernel_couplings(
    mean: np.ndarray, std: np.ndarray, beta: np.ndarray, affinity: Affinity
) -> np.ndarray:
    """Rows of float32 (mean, gain, limit): beta J = clamp((similarity - mean) * gain, +-limit)."""
    limit = beta * affinity.clip if affinity.clip else np.full_like(beta, np.inf)
    return np.stack([mean, beta / std, limit], axis=1).astype(np.float32)
