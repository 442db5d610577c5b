"""The operator for CPUs. Each thread keeps one channel's weights in cache for a whole round."""

from collections.abc import Callable

import numpy as np
import torch

from ksse.affinity import Affinity
from ksse.graph import Graph, QCGraph
from ksse.solver.cpu import cells
from ksse.solver.cpu import lanczos as kernels
from ksse.solver.cpu.lanczos import Workspace
from ksse.solver.cpu.packets import MARGIN, Packets, circulant_packets, general_packets
from ksse.solver.cpu.simd import LANES, Formula
from ksse.solver.operator import (
    ROUND_STEPS,
    Batch,
    Grid,
    Operator,
    Round,
    StoppingRule,
    kernel_couplings,
)
from ksse.solver.threads import run_in_pieces

_BATCH_NODE_VALUES = 1 << 22  # the driver's arrays for a larger batch fall out of cache
_LEAST_CHANNELS_PER_THREAD = 8
_LEAST_VALUES_PER_THREAD = 1 << 19
_CACHE_LINE = 64


def _aligned_zeros(count: int) -> np.ndarray:
    memory = np.zeros(count + LANES, dtype=np.float32)
    return memory[-memory.ctypes.data % _CACHE_LINE // memory.itemsize :][:count]


class NumbaOperator(Operator):
    name = "numba"

    def __init__(self, graph: Graph, affinity: Affinity) -> None:
        super().__init__(graph, affinity, torch.device("cpu"), torch.float32)
        self._formula = Formula(affinity.formula)
        if isinstance(graph, QCGraph):
            self._packets, self._lanes_per_edge = circulant_packets(graph), 1
        else:
            (self._packets, self._lane_edges), self._lanes_per_edge = general_packets(graph), 2
        self._padded_size = MARGIN * (-(-graph.size // MARGIN) + 2)
        self._largest_degree = int(graph.degrees().max())
        self._threads = torch.get_num_threads()
        self._workspaces: dict[int, Workspace] = {}

    def batch_size(self, memory_budget: int) -> int:
        floats = self._packets.lanes + (ROUND_STEPS + 6) * self._padded_size
        self._threads = max(1, min(self._threads, 3 * memory_budget // 4 // (4 * floats)))
        cached = _BATCH_NODE_VALUES // self.graph.size
        wanted = max(cached, _LEAST_CHANNELS_PER_THREAD * self._threads)
        return min(wanted, self._channels_within(memory_budget - 4 * floats * self._threads))

    def edge_sums(self, values: torch.Tensor, frames: np.ndarray) -> np.ndarray:
        rows, out = values.numpy(), np.empty((len(values), 2))

        def task(thread: int, piece: slice) -> None:
            kernels.moments(*self._context(thread), rows[piece], frames[piece], out[piece])

        run_in_pieces(task, len(rows), self._threads)
        return out / self._lanes_per_edge

    def histogram(self, values: torch.Tensor, grid: Grid) -> torch.Tensor:
        counts = values.new_zeros(len(values), grid.cells)
        self._on_rows(cells.count, values, grid.origin, grid.spacing, counts)
        return counts

    def look_up(
        self, values: torch.Tensor, grid: Grid, table: torch.Tensor, out: torch.Tensor
    ) -> None:
        self._on_rows(cells.look_up, values, grid.origin, grid.spacing, table, out)

    def lanczos(
        self, batch: Batch, rows: np.ndarray, beta: np.ndarray, rule: StoppingRule
    ) -> Round:
        arrays = *self._channels(batch), batch.scale.numpy()
        couplings = kernel_couplings(batch.mean[rows], batch.std[rows], beta, self.affinity)
        rules, out = np.stack(rule, axis=1), np.zeros((len(rows), len(Round._fields)))
        largest_weights = np.sinh(2 * beta * batch.largest[rows]) / 2

        def task(thread: int, piece: slice) -> None:
            problem = rows[piece], couplings[piece], largest_weights[piece], self._largest_degree
            kernels.lanczos(*self._context(thread), *arrays, *problem, rules[piece], out[piece])

        run_in_pieces(task, len(rows), self._threads)
        return Round(*out.T)

    def slope(
        self, batch: Batch, rows: np.ndarray, beta: np.ndarray, theta: np.ndarray
    ) -> np.ndarray:
        arrays = self._channels(batch)
        couplings = kernel_couplings(batch.mean[rows], batch.std[rows], beta, self.affinity)
        out = np.empty(len(rows))

        def task(thread: int, piece: slice) -> None:
            per_row = rows[piece], couplings[piece], theta[piece], out[piece]
            kernels.slopes(*self._context(thread), *arrays, *per_row)

        run_in_pieces(task, len(rows), self._threads)
        return out / self._lanes_per_edge

    def _on_rows(self, kernel: Callable[..., None], *tensors: torch.Tensor) -> None:
        arrays = [tensor.numpy() for tensor in tensors]
        threads = min(self._threads, 1 + tensors[0].numel() // _LEAST_VALUES_PER_THREAD)
        run_in_pieces(lambda _, rows: kernel(*(a[rows] for a in arrays)), len(arrays[0]), threads)

    def _channels(self, batch: Batch) -> tuple[np.ndarray, bool, np.ndarray]:
        values = batch.values.numpy()
        if batch.given:
            values = values.take(self._lane_edges, axis=1)
        return values, batch.given, batch.iterate.numpy()

    def _context(self, thread: int) -> tuple[Formula, Packets, Workspace]:
        if thread not in self._workspaces:
            weights = _aligned_zeros(self._packets.lanes)
            nodes = _aligned_zeros((ROUND_STEPS + 6) * self._padded_size)
            x, squares, scale, y, product = (rows := nodes.reshape(-1, self._padded_size))[:5]
            self._workspaces[thread] = Workspace(
                weights, weights.view(np.int16), x, squares, scale, y, product, rows[5:]
            )
        return self._formula, self._packets, self._workspaces[thread]
