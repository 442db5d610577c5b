"""Numba kernels that sweep one channel's edges, a packet at a time, for either layout.

Node arrays are padded: node i is at MARGIN + i. `coupling` is (mean, beta / std, beta * clip) in
float32, and `given` holds each lane's J, or is empty if J comes from the features `x`.
"""

from typing import Any

import numpy as np
from numba import njit
from numba.extending import overload

from ksse.solver.cpu import simd
from ksse.solver.cpu.packets import MARGIN, Packets
from ksse.solver.cpu.simd import LANES, Formula

# Each circulant diagonal is a stream, and there are more than the hardware's prefetcher follows.
_LOOKAHEAD = 2 * LANES
_WEIGHTS_AHEAD = 32 * LANES

Array = np.ndarray
Lanes = Any
kernel: Any = njit(cache=True, nogil=True, error_model="numpy")
inlined = njit(cache=True, forceinline=True, error_model="numpy")


def _at_far_ends(nodes: Array, far: Array, packet: int) -> Lanes:
    """The values of `nodes` at a packet's far ends."""


def _add_to_far_ends(nodes: Array, far: Array, packet: int, values: Lanes) -> None:
    """The mirror image of a packet's work; a general layout has a packet for that instead."""


@overload(_at_far_ends, jit_options={"forceinline": True})
def _(nodes: Any, far: Any, packet: Any) -> Any:
    def sliced(nodes: Any, far: Any, packet: Any) -> Any:
        first = far[np.uint64(packet)]
        simd.prefetch(nodes, first + _LOOKAHEAD)
        return simd.load(nodes, first)

    def listed(nodes: Any, far: Any, packet: Any) -> Any:
        return simd.gather(nodes, far, LANES * packet)

    return sliced if far.ndim == 1 else listed


@overload(_add_to_far_ends, jit_options={"forceinline": True})
def _(nodes: Any, far: Any, packet: Any, values: Any) -> Any:
    def sliced(nodes: Any, far: Any, packet: Any, values: Any) -> Any:
        first = far[np.uint64(packet)]
        simd.prefetch(nodes, first + _LOOKAHEAD)
        simd.store(nodes, first, simd.load(nodes, first) + values)

    def listed(nodes: Any, far: Any, packet: Any, values: Any) -> Any:
        pass

    return sliced if far.ndim == 1 else listed


@inlined
def strength(formula: Formula, difference: Lanes, mean: Any, gain: Any, limit: Any) -> Lanes:
    """beta J, where `gain` is beta / std and `limit` is beta times the clip."""
    return simd.clamp((simd.similarity(formula, difference) - mean) * gain, 0.0 - limit, limit)


@inlined
def hyperbolic(a: Lanes) -> tuple[Lanes, Lanes]:
    """sinh(2a) / 2 and sinh(a)^2, to float32's precision."""
    square = a * a
    if not simd.exceeds(square, 1 / 16):
        weight = a + a * square * (2 / 3 + square * (2 / 15 + square * (4 / 315)))
        return weight, square + square * square * (1 / 3 + square * (2 / 45 + square * (1 / 315)))
    # With g = exp(|a|) - 1, sinh|a| = (g + g / (g + 1)) / 2, and nothing cancels.
    size = simd.absolute(a)
    grown = simd.expm1(size)
    shrunk = 1.0 / (grown + 1.0)
    sinh = 0.5 * (grown + grown * shrunk)
    return simd.copysign(sinh * (sinh + shrunk), a), sinh * sinh


@inlined
def _packet_strength(
    formula: Formula, x: Array, given: Array, far: Array, packet: int, near_x: Lanes, coupling: Any
) -> Lanes:
    mean, gain, limit = coupling
    if len(given):
        return simd.load(given, LANES * packet) * gain
    return strength(formula, near_x - _at_far_ends(x, far, packet), mean, gain, limit)


@kernel
def edge_moments(formula: Formula, packets: Packets, x: Array, pivot: Any, unit: Any) -> Any:
    """The sums of u and u^2 over all lanes, for u = (similarity - pivot) * unit."""
    bounds, far, mask = packets
    first = second = 0.0
    for group in range(len(bounds) - 1):
        near_x = simd.load(x, MARGIN + LANES * group)
        firsts = seconds = simd.splat(0.0)
        for packet in range(bounds[group], bounds[group + 1]):
            similarity = simd.similarity(formula, near_x - _at_far_ends(x, far, packet))
            u = simd.keep((similarity - pivot) * unit, mask[np.uint64(packet)])
            firsts += u
            seconds += u * u
        first += simd.total(firsts)
        second += simd.total(seconds)
    return first, second


@kernel
def build_weights(
    formula: Formula,
    packets: Packets,
    x: Array,
    given: Array,
    coupling: Any,
    weights: Array,
    diagonal: Array,
) -> None:
    """Store W a packet at a time, and add each node's sum of sinh(beta J)^2 to `diagonal`."""
    bounds, far, mask = packets
    for group in range(len(bounds) - 1):
        near = MARGIN + LANES * group
        near_x, squares = simd.load(x, near), simd.splat(0.0)
        # Two short loops overlap their packets' latencies better than one long one.
        for packet in range(bounds[group], bounds[group + 1]):
            simd.prefetch(weights, LANES * packet + _WEIGHTS_AHEAD)
            a = _packet_strength(formula, x, given, far, packet, near_x, coupling)
            simd.store(weights, LANES * packet, simd.keep(a, mask[np.uint64(packet)]))
        for packet in range(bounds[group], bounds[group + 1]):
            weight, square = hyperbolic(simd.load(weights, LANES * packet))
            simd.store(weights, LANES * packet, weight)
            squares += square
            _add_to_far_ends(diagonal, far, packet, square)
        simd.store(diagonal, near, simd.load(diagonal, near) + squares)


@kernel
def add_product(packets: Packets, weights: Array, y: Array, product: Array) -> None:
    """product += W y."""
    bounds, far, _ = packets
    for group in range(len(bounds) - 1):
        near = MARGIN + LANES * group
        near_y, gathered = simd.load(y, near), simd.splat(0.0)
        for packet in range(bounds[group], bounds[group + 1]):
            weight = simd.load(weights, LANES * packet)
            gathered += weight * _at_far_ends(y, far, packet)
            _add_to_far_ends(product, far, packet, weight * near_y)
        simd.store(product, near, simd.load(product, near) + gathered)


@kernel
def edge_slope(
    formula: Formula,
    packets: Packets,
    x: Array,
    given: Array,
    coupling: Any,
    y: Array,
    theta: float,
) -> float:
    """The sum over all lanes of an edge's term in d theta / d ln beta."""
    bounds, far, mask = packets
    slope = 0.0
    for group in range(len(bounds) - 1):
        near = MARGIN + LANES * group
        near_x, near_y, terms = simd.load(x, near), simd.load(y, near), simd.splat(0.0)
        for packet in range(bounds[group], bounds[group + 1]):
            a = _packet_strength(formula, x, given, far, packet, near_x, coupling)
            a = simd.keep(a, mask[np.uint64(packet)])
            weight, square = hyperbolic(a)
            far_y = _at_far_ends(y, far, packet)
            coupled = (1.0 + 2.0 * square) * near_y * far_y
            terms += a * (coupled - theta * weight * (near_y * near_y + far_y * far_y))
        slope += 2 * simd.total(terms)
    return slope
