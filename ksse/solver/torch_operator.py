"""The operator in plain torch, for any graph, device and precision. The kernels' reference."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from torch.nn.functional import embedding_bag

from ksse.affinity import Affinity
from ksse.solver.operator import ROUND_STEPS, SAFE_GAP, Batch, Operator, Round, StoppingRule

_STEPS_BETWEEN_CHECKS = 6  # each check waits for the device
_BATCH_EDGE_VALUES_ON_CPU = 1 << 21  # larger batches fall out of cache


def _to_host(values: torch.Tensor) -> np.ndarray:
    return values.cpu().double().numpy()


class TorchOperator(Operator):
    """Holds channels in columns: edge values are (E, C) and node values (N, C)."""

    name = "torch"

    @cached_property
    def _ends(self) -> torch.Tensor:
        return self.graph.edges().T.contiguous().to(self.device)

    @cached_property
    def _ends_by_node(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Positions in the flattened `_ends`, sorted by node, and where each node's begin."""
        degrees = torch.from_numpy(self.graph.degrees())
        return self._ends.flatten().argsort(stable=True), (degrees.cumsum(0) - degrees).to(
            self.device
        )

    def batch_size(self, memory_budget: int) -> int:
        edges = self.graph.edge_count
        fitting = self._channels_within(memory_budget, 10 * edges + ROUND_STEPS * self.graph.size)
        cached = max(1, _BATCH_EDGE_VALUES_ON_CPU // edges)
        return min(fitting, cached) if self.device.type == "cpu" else fitting

    def edge_sums(self, values: torch.Tensor, frames: np.ndarray) -> np.ndarray:
        pivot, unit = values.new_tensor(frames.T)
        terms = (self.affinity.similarity(self._differences(values)) - pivot) * unit
        return _to_host(torch.stack([terms.sum(dim=0), terms.square().sum(dim=0)], dim=1))

    def scaled_product(
        self, batch: Batch, rows: np.ndarray, beta: np.ndarray
    ) -> tuple[torch.Tensor, Callable[[torch.Tensor], torch.Tensor]]:
        """The diagonal of S, and the function v -> S W S v."""
        strength = self._strengths(batch, rows, beta)
        weights, squares = torch.sinh(2 * strength) / 2, torch.sinh(strength).square()
        scale = (1 + self._sum_at_ends(squares, squares)).rsqrt()

        def multiply(vectors: torch.Tensor) -> torch.Tensor:
            at_low, at_high = self._at_ends(scale * vectors)
            return scale * self._sum_at_ends(at_high.mul_(weights), at_low.mul_(weights))

        return scale, multiply

    def lanczos(
        self, batch: Batch, rows: np.ndarray, beta: np.ndarray, rule: StoppingRule
    ) -> Round:
        scale, multiply = self.scaled_product(batch, rows, beta)
        start = batch.iterate[rows].T / scale
        vectors, crowded, growth = _highest_ritz_vectors(multiply, start, rule)
        product = multiply(vectors)
        theta = (vectors * product).sum(dim=0)
        iterate = scale * vectors
        batch.iterate[rows], batch.scale[rows] = iterate.T, scale.T
        residual = _column_norms(product - theta * vectors)
        weight, quartic = _to_host(torch.stack([iterate**2, vectors**4]).sum(dim=1))
        measured = _to_host(torch.stack([theta, residual]))
        return Round.unmoved(*measured, crowded, growth, weight, quartic)

    def slope(
        self, batch: Batch, rows: np.ndarray, beta: np.ndarray, theta: np.ndarray
    ) -> np.ndarray:
        twice = 2 * self._strengths(batch, rows, beta)
        low, high = self._at_ends(batch.iterate[rows].T.contiguous())
        diagonal = twice.new_tensor(theta) * twice.sinh() * (low.square() + high.square()) / 2
        return _to_host((twice * (twice.cosh() * low * high - diagonal)).sum(dim=0))

    def _at_ends(self, nodes: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return nodes.index_select(0, self._ends[0]), nodes.index_select(0, self._ends[1])

    def _sum_at_ends(self, to_low: torch.Tensor, to_high: torch.Tensor) -> torch.Tensor:
        if not to_low.is_cpu:
            # A GPU's atomic adds come in any order, which would change the bits from run to run.
            ends, starts = self._ends_by_node
            return embedding_bag(ends, torch.cat([to_low, to_high]), starts, mode="sum")
        total = to_low.new_zeros(self.graph.size, to_low.shape[1])
        total.scatter_add_(0, self._ends[0, :, None].expand_as(to_low), to_low)
        return total.scatter_add_(0, self._ends[1, :, None].expand_as(to_high), to_high)

    def _differences(self, values: torch.Tensor) -> torch.Tensor:
        low, high = self._at_ends(values.T.contiguous())
        return low.sub_(high)

    def _strengths(self, batch: Batch, rows: np.ndarray, beta: np.ndarray) -> torch.Tensor:
        """beta J on every edge."""
        values = batch.values[rows]
        if batch.given:
            return values.T.contiguous() * values.new_tensor(beta)
        mean, std = values.new_tensor(batch.mean[rows]), values.new_tensor(batch.std[rows])
        couplings = self.affinity.couplings(self._differences(values), mean, std)
        return couplings * values.new_tensor(beta)


def extend_in_torch(
    queries: torch.Tensor,
    neighbours: torch.Tensor,
    known: torch.Tensor,
    couplings: torch.Tensor,
    affinity: Affinity,
) -> torch.Tensor:
    """The formula of `extend_embedding`. `couplings` is (3, D): mean, gain and limit."""
    mean, gain, limit = couplings
    pull, stiffness = torch.zeros_like(queries), torch.ones_like(queries)
    for x, y in zip(neighbours, known, strict=True):
        strength = ((affinity.similarity(queries - x) - mean) * gain).clamp(-limit, limit)
        sinh = strength.sinh()
        pull += sinh * strength.cosh() * y
        stiffness += sinh * sinh
    return pull / stiffness


def _column_norms(vectors: torch.Tensor) -> torch.Tensor:
    # `sum` adds in a cascade; `norm` down a column does not, and loses digits in float32.
    return vectors.square().sum(dim=0).sqrt()


def _unit_columns(vectors: torch.Tensor) -> torch.Tensor:
    return vectors / _column_norms(vectors).clamp_min(torch.finfo(vectors.dtype).tiny)


def _highest_ritz_vectors(
    multiply: Callable[[torch.Tensor], torch.Tensor], start: torch.Tensor, rule: StoppingRule
) -> tuple[torch.Tensor, np.ndarray, np.ndarray]:
    """Lanczos on all columns at once. Each keeps the first result that meets its own rule."""
    count = start.shape[1]
    basis = [_unit_columns(start.contiguous())]
    diagonal, coupling = start.new_zeros(2, ROUND_STEPS, count)
    mixture, (crowded, growth) = np.zeros((count, ROUND_STEPS)), np.zeros((2, count))
    open_columns = np.ones(count, dtype=bool)
    breakdown = 10 * torch.finfo(start.dtype).eps
    for step in range(ROUND_STEPS):
        product = multiply(basis[step])
        if step:
            product -= coupling[step - 1] * basis[step - 1]
        diagonal[step] = (product * basis[step]).sum(dim=0)
        product -= diagonal[step] * basis[step]
        # In an invariant subspace only rounding is left: carry on with zeros.
        product *= _column_norms(product) > breakdown
        coupling[step] = _column_norms(product)
        size = step + 1
        if size % _STEPS_BETWEEN_CHECKS == 0 or size == ROUND_STEPS:
            lower, index = _to_host(coupling[:size]).T, np.arange(size)
            matrix = np.zeros((count, size, size))
            matrix[:, index[1:], index[:-1]] = lower[:, :-1]
            matrix[:, index, index] = _to_host(diagonal[:size]).T
            matrix[:, index[1:], index[1:]] -= 1e3 * (lower[:, :-1] == 0)  # never pick the zeros
            values, mixtures = np.linalg.eigh(matrix)
            mixture[open_columns, :size] = mixtures[open_columns, :, -1]
            crowded[open_columns] = ((values > values[:, -1:] - SAFE_GAP).sum(1) > 1)[open_columns]
            with np.errstate(all="ignore"):
                factors = np.maximum(rule.level[:, None] - values, 0) / lower
                growth[open_columns] = np.nan_to_num(factors.prod(axis=1))[open_columns]
            enough = np.maximum(rule.residual, rule.share * np.abs(1 - values[:, -1]))
            residual = np.abs(lower[:, -1] * mixtures[:, -1, -1])
            open_columns &= (residual > enough) & (growth <= rule.growth)
            if not open_columns.any():
                break
        basis.append(_unit_columns(product))
    vectors = torch.zeros_like(basis[0])
    for vector, share in zip(basis, start.new_tensor(mixture.T), strict=False):
        vectors.addcmul_(vector, share)
    return _unit_columns(vectors), crowded, growth
