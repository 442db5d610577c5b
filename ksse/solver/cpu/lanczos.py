"""Numba kernels for whole operator calls, with one channel in cache at a time."""

from typing import Any, NamedTuple

import numpy as np

from ksse.solver.cpu import simd
from ksse.solver.cpu.edges import (
    SERIES_RANGE,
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
_LARGEST_INT16 = 32_767
_STEPS_OF_LARGEST_WEIGHT = 32_000  # int16 leaves room for a weight 2% above its estimate
_SMALLEST_STEP = 1e-12  # keeps products in units of the step far from float32's limits
# Shares of a round's residual goal that rounded weights and a moved beta may take up. The first
# error is counted in the round's residual, and the second is its `model_error`.
_ROUNDING_SHARE = 0.2
_MOVE_SHARE = 0.25
_LONGEST_MOVE = 0.05  # of beta, relatively; `_error_per_move` holds this far
_MOST_MOVES = 3


class Workspace(NamedTuple):
    """One thread's memory. Node arrays are padded, and zero outside the graph's nodes."""

    weights: Array  # one for each lane
    rounded: Array  # the same memory, as int16
    x: Array
    squares: Array  # Lam - 1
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
def _multiply(packets: Packets, work: Workspace, is_rounded: bool) -> None:
    if is_rounded:
        add_product(packets, work.rounded, work.y, work.product)
    else:
        add_product(packets, work.weights, work.y, work.product)


@kernel
def _build(
    formula: Formula, packets: Packets, work: Workspace, given: Array, coupling: Any, step: float
) -> tuple[float, float]:
    """Fill the weights, as int16 multiples of `step` unless that is 0 or they do not fit.

    Returns the step that was used, and the largest sinh(beta J)^2.
    """
    problem = formula, packets, work.x, given, coupling
    if step:
        work.squares[:] = 0
        largest = build_weights(*problem, work.rounded, 1 / step, work.squares)
        if np.sqrt(largest * (1 + largest)) < step * (_LARGEST_INT16 - 1):
            return step, largest
    work.squares[:] = 0
    return 0.0, build_weights(*problem, work.weights, 1.0, work.squares)


@kernel
def _start_basis(work: Workspace, ratio: float) -> tuple[float, float]:
    """Set S for `ratio` times the weights' beta, and basis[0] = y / S.

    Returns the norm of that, and the largest 1 - S^2.
    """
    start, most = work.basis[0], simd.splat(0.0)
    for i in range(0, len(start), LANES):
        squares = ratio * ratio * simd.load(work.squares, i)
        root = simd.sqrt(1.0 + squares)
        simd.store(work.scale, i, 1.0 / root)
        simd.store(start, i, root * simd.load(work.y, i))
        most = simd.maximum(most, squares)
    return np.sqrt(_dot(start, start)), simd.greatest(most) / (1 + simd.greatest(most))


@kernel
def _take_ritz_vector(
    work: Workspace, shares: Array, theta: float, overhang: float, gain: float
) -> tuple[float, float]:
    """Set y = S v for the unit vector v along shares @ basis, and `product` to match.

    That needs no pass over the edges: M v is theta v plus `overhang` times the next basis vector.
    Returns the norm of the mixture, and sum v^4.
    """
    vector, following = work.product, work.basis[len(shares)]
    for k, share in enumerate(shares):
        term = work.basis[k]
        for i in range(0, len(vector), LANES):
            simd.store(vector, i, simd.load(vector, i) + share * simd.load(term, i))
    norm, quartic = np.sqrt(_dot(vector, vector)), simd.splat(0.0)
    for i in range(0, len(vector), LANES):
        v, scale = (1 / norm) * simd.load(vector, i), simd.load(work.scale, i)
        image = (theta / gain) * v + (overhang / norm / gain) * simd.load(following, i)
        simd.store(work.y, i, scale * v)
        simd.store(work.product, i, image / scale)
        quartic += (v * v) * (v * v)
    return norm, simd.total(quartic)


@kernel
def _iterate(
    packets: Packets,
    work: Workspace,
    is_rounded: bool,
    gain: float,
    start_norm: float,
    goal: float,
    rule: Array,
    out: Array,
) -> None:
    """Lanczos on M = gain S W S from basis[0]. `product` holds W y before and after."""
    _, residual_share, level, growth_goal, _ = rule
    diagonal, coupling, norms, mixture, scratch = np.zeros((5, ROUND_STEPS + 1))
    norms[0] = start_norm
    theta, growth, earlier_growth = 0.0, 1.0, 0.0
    for step in range(ROUND_STEPS):
        if step:
            _multiply(packets, work, is_rounded)
        diagonal[step] = gain * _dot(work.y, work.product) / norms[step] ** 2
        own, previous = diagonal[step] / norms[step], coupling[step] / norms[max(step - 1, 0)]
        size = step + 1
        coupling[size] = norms[size] = _extend_basis(work, step, own, previous, gain / norms[step])
        theta = highest_eigenvalue(diagonal, coupling, size, theta)
        highest_eigenvector(diagonal, coupling, size, theta, scratch, mixture)
        residual = coupling[size] * mixture[step]
        grown = (level - diagonal[step]) * growth - coupling[step] * earlier_growth
        earlier_growth, growth = growth, grown / coupling[size] if theta < level else 0.0
        if not residual > max(goal, residual_share * abs(1 - theta)) or growth > growth_goal:
            break

    for k in range(size):
        scratch[k] = mixture[k] / norms[k]
    norm, quartic = _take_ritz_vector(work, scratch[:size], theta, mixture[step], gain)
    out[0], out[1] = theta, residual / norm
    out[2] += eigenvalues_above(diagonal, coupling, size, theta - SAFE_GAP) > 1
    out[3], out[4], out[5] = growth, _dot(work.y, work.y), quartic


@kernel
def _error_per_move(largest_square: float, stiffest: float, weight: float) -> float:
    """A bound on ||L v - model v|| / |r - 1|, for the model r W and r^2 (Lam - 1) of r beta.

    For a = beta J up to 1, W's entries err by 4/3 |a| sinh(a)^2 and Lam's terms by
    2/3 a^2 sinh(a)^2, to within 20%. Cauchy-Schwarz sums them, with `stiffest` the largest 1 - S^2
    and `weight` = ||S v||^2.
    """
    a = np.arcsinh(np.sqrt(largest_square))
    if not a <= 1:
        return np.inf
    return 1.2 * a * (4 + 2 * a) / 3 * np.sqrt(stiffest * max(1 - weight, 0.0))


@kernel
def _round(
    packets: Packets,
    work: Workspace,
    step: float,
    rounding: float,
    largest_square: float,
    rule: Array,
    out: Array,
) -> None:
    """Improve `y` with the weights at hand, and follow the crossing as far as they stay valid."""
    residual_goal, may_move = rule[0], rule[4]
    work.product[:] = 0
    _multiply(packets, work, step > 0)
    ratio, error = 1.0, 0.0
    for _ in range(1 + _MOST_MOVES):
        norm, stiffest = _start_basis(work, ratio)
        goal = np.sqrt((residual_goal - error) ** 2 - rounding**2)
        _iterate(packets, work, step > 0, ratio * (step or 1.0), norm, goal, rule, out)
        theta, residual, weight = out[0], out[1], out[4]
        out[1], out[6], out[7] = np.hypot(residual, rounding), ratio, error
        slope = theta * (2 * weight - 1)
        if not (may_move and slope > 0.5) or np.hypot(1 - theta, residual) <= goal:
            return
        ratio *= 1 + (1 - theta) / slope
        error = abs(ratio - 1) * _error_per_move(largest_square, stiffest, weight)
        if not (abs(ratio - 1) <= _LONGEST_MOVE and error <= _MOVE_SHARE * residual_goal):
            return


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
    largest_weights: Array,
    largest_degree: int,
    rule: Array,
    out: Array,
) -> None:
    size = iterate.shape[1]
    # Rounding errors are nearly independent, and each has a variance of step^2 / 6.
    rounding_per_step = np.sqrt(largest_degree / 6)
    for k, row in enumerate(rows):
        given = _take_channel(values[row], is_given, work)
        coupling = couplings[k, 0], couplings[k, 1], couplings[k, 2]
        step = largest_weights[k] / _STEPS_OF_LARGEST_WEIGHT
        fine_enough = step * rounding_per_step < _ROUNDING_SHARE * rule[k, 0]
        if not (fine_enough and _SMALLEST_STEP < step < SERIES_RANGE / _LARGEST_INT16):
            step = 0.0
        step, largest_square = _build(formula, packets, work, given, coupling, step)
        _pad(iterate[row], work.y)
        _round(packets, work, step, step * rounding_per_step, largest_square, rule[k], out[k])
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
