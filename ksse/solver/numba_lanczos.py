"""Numba kernels that take channels through a whole operator call, one channel in cache at a time."""

from typing import NamedTuple

import numpy as np

from ksse.solver import simd
from ksse.solver.numba_edges import (
    Array,
    add_product,
    build_weights,
    edge_moments,
    edge_slope,
    kernel,
)
from ksse.solver.operator import RESIDUAL_SHARE, ROUND_STEPS
from ksse.solver.packets import MARGIN, Packets
from ksse.solver.simd import LANES, Formula

_SUM_SPAN = 64 * LANES  # values added in float32 before their sum moves to float64
_SAMPLED_GROUPS = 8


class Workspace(NamedTuple):
    """One thread's memory. Node arrays are padded, and zero outside the graph's nodes."""

    weights: Array  # (16 P,)
    x: Array
    scale: Array
    y: Array
    product: Array
    basis: Array  # (ROUND_STEPS + 1, padded N) Lanczos vectors, not normalised


@kernel
def moments(
    formula: Formula, packets: Packets, work: Workspace, values: Array, count: int, out: Array
) -> None:
    """Each row's mean and variance over the `count` lanes that hold an edge."""
    sample = Packets(packets.bounds[: _SAMPLED_GROUPS + 1], packets.far, packets.mask)
    sampled = max(1, LANES * sample.bounds[-1])
    for row in range(len(values)):
        _pad(values[row], work.x)
        # Centre and scale roughly first, so that float32 sums neither cancel nor underflow.
        pivot = edge_moments(formula, sample, work.x, np.float32(0), np.float32(1))[0] / sampled
        unit = np.float32(2.0**40 if abs(pivot) < 1e-10 else 1)
        while True:
            pivot = np.float64(np.float32(pivot))
            first, second = edge_moments(formula, packets, work.x, np.float32(pivot), unit)
            shift, square = first / count / unit, second / count / unit / unit
            if (
                not shift * shift > 4 * (square - shift * shift)
                or np.float32(pivot + shift) == pivot
            ):
                break
            pivot += shift
        out[row, 0], out[row, 1] = pivot + shift, square - shift * shift


@kernel
def _pad(values: Array, padded: Array) -> None:
    inside = padded[MARGIN:]
    for node in range(len(values)):
        inside[node] = values[node]


@kernel
def _ritz_value(diagonal: Array, coupling: Array, size: int, rank: int, width: float) -> float:
    """A close upper bound on the tridiagonal matrix's `rank`-th highest eigenvalue, by bisection."""
    reach = np.abs(diagonal[:size]).max() + 2 * coupling[:size].max() + width
    low, high = -reach, reach
    while high - low > width * reach:
        middle, pivot, above = (low + high) / 2, 1.0, 0
        for k in range(size):
            pivot = middle - diagonal[k] - coupling[k] ** 2 / pivot
            above += pivot <= 0
        low, high = (middle, high) if above >= rank else (low, middle)
    return high


@kernel
def _ritz_mixture(diagonal: Array, coupling: Array, size: int, theta: float, out: Array) -> None:
    """The top eigenvector by inverse iteration. It is positive, so ones are a safe start."""
    pivots = np.empty(size)
    for k in range(size):
        pivots[k] = theta - diagonal[k] - (coupling[k] ** 2 / pivots[k - 1] if k else 0.0)
        out[k] = 1.0
    for _ in range(3):
        for k in range(1, size):
            out[k] += coupling[k] / pivots[k - 1] * out[k - 1]
        out[size - 1] /= pivots[size - 1]
        for k in range(size - 2, -1, -1):
            out[k] = (out[k] + coupling[k + 1] * out[k + 1]) / pivots[k]
        norm = 0.0
        for k in range(size):
            norm += out[k] ** 2
        for k in range(size):
            out[k] /= np.sqrt(norm)


@kernel
def _dot(first: Array, second: Array) -> float:
    result = 0.0
    for begin in range(0, len(first), _SUM_SPAN):
        partial = simd.splat(0.0)
        for i in range(begin, min(begin + _SUM_SPAN, len(first)), LANES):
            partial += simd.load(first, i) * simd.load(second, i)
        result += simd.total(partial)
    return result


@kernel
def _extend_basis(work: Workspace, step: int, own: float, previous: float, gain: float) -> float:
    """basis[step + 1] = gain S product - own basis[step] - previous basis[step - 1].

    Also readies `y` and `product` for the next pass, and returns the new vector's norm.
    """
    current, before, after = work.basis[step], work.basis[max(step - 1, 0)], work.basis[step + 1]
    square = 0.0
    for begin in range(0, len(after), _SUM_SPAN):
        partial = simd.splat(0.0)
        for i in range(begin, min(begin + _SUM_SPAN, len(after)), LANES):
            scale = simd.load(work.scale, i)
            known = own * simd.load(current, i) + previous * simd.load(before, i)
            vector = gain * scale * simd.load(work.product, i) - known
            simd.store(after, i, vector)
            simd.store(work.y, i, scale * vector)
            simd.store(work.product, i, simd.splat(0.0))
            partial += vector * vector
        square += simd.total(partial)
    return np.sqrt(square)


@kernel
def _round(packets: Packets, work: Workspace, goal: float, out: Array) -> None:
    """Lanczos from basis[0], with y = S basis[0]. Leaves the new S v in `y`."""
    diagonal, mixture = np.empty(ROUND_STEPS), np.empty(ROUND_STEPS)
    # coupling[k] joins steps k - 1 and k, and is also the norm of basis[k].
    coupling, norms = np.zeros(ROUND_STEPS + 1), np.empty(ROUND_STEPS + 1)
    norms[0] = np.sqrt(_dot(work.basis[0], work.basis[0]))
    for step in range(ROUND_STEPS):
        add_product(packets, work.weights, work.y, work.product)
        diagonal[step] = _dot(work.y, work.product) / norms[step] ** 2
        own, previous = diagonal[step] / norms[step], coupling[step] / norms[max(step - 1, 0)]
        size = step + 1
        coupling[size] = norms[size] = _extend_basis(work, step, own, previous, 1 / norms[step])
        theta = _ritz_value(diagonal, coupling, size, 1, 1e-9)
        _ritz_mixture(diagonal, coupling, size, theta, mixture)
        residual = coupling[size] * mixture[step]
        if not residual > max(goal, RESIDUAL_SHARE * abs(1 - theta)):
            break

    vector = work.product
    for k in range(size):
        share, term = mixture[k] / norms[k], work.basis[k]
        for i in range(0, len(vector), LANES):
            simd.store(vector, i, simd.load(vector, i) + share * simd.load(term, i))
    norm = np.sqrt(_dot(vector, vector))
    for i in range(0, len(vector), LANES):
        simd.store(work.y, i, (1 / norm) * simd.load(work.scale, i) * simd.load(vector, i))
    runner_up = _ritz_value(diagonal, coupling, size, 2, 1e-3) if size > 1 else -1.0
    out[0], out[1], out[2], out[3] = theta, runner_up, residual / norm, _dot(work.y, work.y)


@kernel
def _take_channel(values: Array, is_given: bool, work: Workspace) -> Array:
    """Bring a row's features into the workspace, or return its given couplings."""
    if not is_given:
        _pad(values, work.x)
    return values if is_given else values[:0]


@kernel
def lanczos(
    formula: Formula,
    packets: Packets,
    work: Workspace,
    values: Array,
    is_given: bool,
    iterate: Array,
    scale: Array,
    rows: Array,
    couplings: Array,
    goal: Array,
    out: Array,
) -> None:
    size = iterate.shape[1]
    for k, row in enumerate(rows):
        given = _take_channel(values[row], is_given, work)
        coupling = couplings[k, 0], couplings[k, 1], couplings[k, 2]
        work.scale[:] = 1
        build_weights(formula, packets, work.x, given, coupling, work.weights, work.scale)
        _pad(iterate[row], work.y)
        start = work.basis[0]
        for i in range(0, len(start), LANES):
            root = simd.sqrt(simd.load(work.scale, i))
            simd.store(work.scale, i, 1.0 / root)
            simd.store(start, i, root * simd.load(work.y, i))
            simd.store(work.product, i, simd.splat(0.0))
        _round(packets, work, goal[k], out[k])
        new_y, new_scale = work.y[MARGIN:], work.scale[MARGIN:]
        for node in range(size):
            iterate[row, node] = new_y[node]
        for node in range(size):
            scale[row, node] = new_scale[node]
        # A failed channel must not leave NaN in the margins for the next one.
        work.y[:MARGIN] = work.y[MARGIN + size :] = 0


@kernel
def slopes(
    formula: Formula,
    packets: Packets,
    work: Workspace,
    values: Array,
    is_given: bool,
    iterate: Array,
    rows: Array,
    couplings: Array,
    theta: Array,
    out: Array,
) -> None:
    for k, row in enumerate(rows):
        given = _take_channel(values[row], is_given, work)
        coupling = couplings[k, 0], couplings[k, 1], couplings[k, 2]
        _pad(iterate[row], work.y)
        out[k] = edge_slope(formula, packets, work.x, given, coupling, work.y, theta[k])
