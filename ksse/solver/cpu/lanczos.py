"""Numba kernels for whole operator calls, with one channel in cache at a time."""

from typing import NamedTuple

import numpy as np

from ksse.solver.cpu import simd
from ksse.solver.cpu.edges import (
    Array,
    add_product,
    build_weights,
    edge_moments,
    edge_slope,
    kernel,
)
from ksse.solver.cpu.packets import MARGIN, Packets
from ksse.solver.cpu.simd import LANES, Formula
from ksse.solver.cpu.tridiagonal import eigenvalues_above, highest_eigenvalue, highest_eigenvector
from ksse.solver.operator import ROUND_STEPS, SAFE_GAP

_SUM_SPAN = 64 * LANES  # values added in float32 before their sum moves to float64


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
    formula: Formula, packets: Packets, work: Workspace, values: Array, frames: Array, out: Array
) -> None:
    for row in range(len(values)):
        _pad(values[row], work.x)
        pivot, unit = frames[row, 0], frames[row, 1]
        out[row, 0], out[row, 1] = edge_moments(formula, packets, work.x, pivot, unit)


@kernel
def _copy(source: Array, target: Array, count: int) -> None:
    for node in range(count):
        target[node] = source[node]


@kernel
def _pad(values: Array, padded: Array) -> None:
    _copy(values, padded[MARGIN:], len(values))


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
def _round(packets: Packets, work: Workspace, rule: Array, out: Array) -> None:
    """Lanczos from basis[0], with y = S basis[0]. Leaves the new S v in `y`."""
    residual_goal, residual_share, level, growth_goal = rule
    diagonal, coupling, norms, mixture, scratch = np.zeros((5, ROUND_STEPS + 1))
    norms[0] = np.sqrt(_dot(work.basis[0], work.basis[0]))
    theta, growth, earlier_growth = 0.0, 1.0, 0.0
    for step in range(ROUND_STEPS):
        add_product(packets, work.weights, work.y, work.product)
        diagonal[step] = _dot(work.y, work.product) / norms[step] ** 2
        own, previous = diagonal[step] / norms[step], coupling[step] / norms[max(step - 1, 0)]
        size = step + 1
        coupling[size] = norms[size] = _extend_basis(work, step, own, previous, 1 / norms[step])
        theta = highest_eigenvalue(diagonal, coupling, size, theta)
        highest_eigenvector(diagonal, coupling, size, theta, scratch, mixture)
        residual = coupling[size] * mixture[step]
        grown = (level - diagonal[step]) * growth - coupling[step] * earlier_growth
        earlier_growth, growth = growth, grown / coupling[size] if theta < level else 0.0
        enough = max(residual_goal, residual_share * abs(1 - theta))
        if not residual > enough or growth > growth_goal:
            break

    vector = work.product
    for k in range(size):
        share, term = mixture[k] / norms[k], work.basis[k]
        for i in range(0, len(vector), LANES):
            simd.store(vector, i, simd.load(vector, i) + share * simd.load(term, i))
    norm, quartic = np.sqrt(_dot(vector, vector)), simd.splat(0.0)
    for i in range(0, len(vector), LANES):
        v = (1 / norm) * simd.load(vector, i)
        simd.store(work.y, i, simd.load(work.scale, i) * v)
        quartic += (v * v) * (v * v)
    out[0], out[1] = theta, residual / norm
    out[2], out[3] = eigenvalues_above(diagonal, coupling, size, theta - SAFE_GAP) > 1, growth
    out[4], out[5] = _dot(work.y, work.y), simd.total(quartic)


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
    rule: Array,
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
        _round(packets, work, rule[k], out[k])
        _copy(work.y[MARGIN:], iterate[row], size)
        _copy(work.scale[MARGIN:], scale[row], size)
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
