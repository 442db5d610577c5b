"""Numba kernels for the mean field's passes over the values. torch takes four times as long."""

import numpy as np

from ksse.solver.cpu.edges import Array, kernel


@kernel
def _locate(values: Array, origin: float, spacing: float, cells: int, out: Array) -> None:
    last, zero = np.float32(cells - 1), np.float32(0)
    for node in range(len(values)):
        position = (values[node] - origin) / spacing
        out[node] = np.int32(min(position, last) if position > zero else zero)  # NaN goes to 0


@kernel
def count(values: Array, origin: Array, spacing: Array, counts: Array) -> None:
    located = np.empty(values.shape[1], dtype=np.uint32)
    for row in range(len(values)):
        _locate(values[row], origin[row, 0], spacing[row, 0], counts.shape[1], located)
        whole = np.zeros(counts.shape[1], dtype=np.int32)
        for cell in located:
            whole[cell] += 1
        for place, number in enumerate(whole):
            counts[row, place] = number


@kernel
def look_up(values: Array, origin: Array, spacing: Array, table: Array, out: Array) -> None:
    located = np.empty(values.shape[1], dtype=np.uint32)
    for row in range(len(values)):
        _locate(values[row], origin[row, 0], spacing[row, 0], table.shape[1], located)
        for node, cell in enumerate(located):
            out[row, node] = table[row, cell]
