"""Numba kernels that sweep one channel's edges, a packet at a time, for either layout.

Node arrays are padded: node i is at MARGIN + i. `coupling` is (mean, beta / std, beta * clip) in
float32, and `given` holds each lane's J, or is empty if J comes from the features `x`.
"""

from typing import Any

import numpy as np
from numba import njit
from numba.extending import overload

from ksse.solver.cpu import simd
from ksse.solver.cpu.packets import Packets
from ksse.solver.cpu.simd import LANES, Formula

SERIES_RANGE = 0.25  # of |beta J|, in which a short series for sinh is exact in float32

Array = np.ndarray
Lanes = Any
kernel: Any = njit(cache=True, nogil=True, error_model="numpy")
# Numba would count references to arrays for every packet, which costs more than the arithmetic.
# Code that allocates nothing can do without.
_INLINED: Any = {"forceinline": True, "_nrt": False}
inlined = njit(cache=True, error_model="numpy", **_INLINED)


def _at_far_ends(nodes: Array, packets: Packets, packet: int) -> Lanes:
    """The values of `nodes` at a packet's far ends."""


def _add_to_far_ends(nodes: Array, packets: Packets, packet: int, values: Lanes) -> None:
    """The mirror image of a packet's work; a general layout has a packet for that instead."""


def _is_circulant(packets: Any) -> bool:
    return packets[Packets._fields.index("far")].ndim == 1


@overload(_at_far_ends, jit_options=_INLINED)
def _(nodes: Any, packets: Any, packet: Any) -> Any:
    def sliced(nodes: Any, packets: Any, packet: Any) -> Any:
        first = packets.far[np.uint64(packet)]
        # Each diagonal is a stream, and there are more than the hardware's prefetcher follows.
        simd.prefetch_next(packets.mask, nodes, first)
        return simd.load_like(packets.mask, nodes, first)

    def listed(nodes: Any, packets: Any, packet: Any) -> Any:
        return simd.gather(nodes, packets.far, LANES * packet)

    return sliced if _is_circulant(packets) else listed


@overload(_add_to_far_ends, jit_options=_INLINED)
def _(nodes: Any, packets: Any, packet: Any, values: Any) -> Any:
    def sliced(nodes: Any, packets: Any, packet: Any, values: Any) -> Any:
        first = packets.far[np.uint64(packet)]
        simd.prefetch_next(values, nodes, first)
        _add(nodes, first, values)

    def listed(nodes: Any, packets: Any, packet: Any, values: Any) -> Any:
        pass

    return sliced if _is_circulant(packets) else listed


@inlined
def _add(nodes: Array, first: int, values: Lanes) -> None:
    simd.store(nodes, first, simd.load_like(values, nodes, first) + values)


@inlined
def strength(formula: Formula, difference: Lanes, mean: Any, gain: Any, limit: Any) -> Lanes:
    """beta J, where `gain` is beta / std and `limit` is beta times the clip."""
    return simd.clamp((simd.similarity(formula, difference) - mean) * gain, 0.0 - limit, limit)


@inlined
def _series(a: Lanes) -> tuple[Lanes, Lanes]:
    square = a * a
    weight = a + a * square * (2 / 3 + square * (2 / 15 + square * (4 / 315)))
    return weight, square + square * square * (1 / 3 + square * (2 / 45 + square * (1 / 315)))


@inlined
def hyperbolic(a: Lanes) -> tuple[Lanes, Lanes]:
    """sinh(2a) / 2 and sinh(a)^2, to float32's precision."""
    if not simd.exceeds(a * a, SERIES_RANGE**2):
        return _series(a)
    # With g = exp(|a|) - 1, sinh|a| = (g + g / (g + 1)) / 2, and nothing cancels.
    size = simd.absolute(a)
    grown = simd.expm1(size)
    shrunk = 1.0 / (grown + 1.0)
    sinh = 0.5 * (grown + grown * shrunk)
    return simd.copysign(sinh * (sinh + shrunk), a), sinh * sinh


@inlined
def _packet_strength(
    formula: Formula,
    packets: Packets,
    x: Array,
    given: Array,
    packet: int,
    near_x: Lanes,
    coupling: Any,
) -> Lanes:
    mean, gain, limit = coupling
    if len(given):
        a = simd.load_like(near_x, given, simd.width(near_x) * packet) * gain
    else:
        a = strength(formula, near_x - _at_far_ends(x, packets, packet), mean, gain, limit)
    return simd.keep(a, packets.mask[np.uint64(packet)])


@kernel
def edge_moments(formula: Formula, packets: Packets, x: Array, pivot: Any, unit: Any) -> Any:
    """The sums of u and u^2 over all lanes, for u = (similarity - pivot) * unit."""
    nears, bounds, _, mask = packets
    first = second = 0.0
    for strip, near in enumerate(nears):
        near_x = simd.load_like(mask, x, near)
        firsts = seconds = simd.zeros_like(mask)
        for packet in range(bounds[strip], bounds[strip + 1]):
            similarity = simd.similarity(formula, near_x - _at_far_ends(x, packets, packet))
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
    per_step: float,
    squares: Array,
) -> float:
    """Store W, add each node's sum of sinh(beta J)^2 to `squares`, and return the largest term.

    If `weights` is int16, it takes W * per_step, and beta J must lie in the series' range. Each
    rounding error is carried to the node's next edge, so that those of tied weights do not add up.
    """
    nears, bounds, _, mask = packets
    largest, width = simd.zeros_like(mask), simd.width(mask)
    strengths = np.empty(width * np.diff(bounds).max(), dtype=np.float32)
    for strip, near in enumerate(nears):
        near_x = simd.load_like(mask, x, near)
        near_squares = carried = simd.zeros_like(mask)
        first, last = bounds[strip], bounds[strip + 1]
        # Two short loops overlap their packets' latencies better than one long one.
        for packet in range(first, last):
            a = _packet_strength(formula, packets, x, given, packet, near_x, coupling)
            simd.store(strengths, width * (packet - first), a)
        for packet in range(first, last):
            a = simd.load_like(mask, strengths, width * (packet - first))
            if simd.holds_floats(weights):
                weight, square = hyperbolic(a)
            else:
                weight, square = _series(a)
                exact = weight * per_step + carried
                weight = simd.rint(exact)
                carried = exact - weight
            simd.store(weights, width * packet, weight)
            largest = simd.maximum(largest, square)
            near_squares += square
            _add_to_far_ends(squares, packets, packet, square)
        _add(squares, near, near_squares)
    return simd.greatest(largest)


@kernel
def add_product(packets: Packets, weights: Array, y: Array, product: Array) -> None:
    """product += W y."""
    nears, bounds, _, mask = packets
    for strip, near in enumerate(nears):
        near_y, gathered = simd.load_like(mask, y, near), simd.zeros_like(mask)
        for packet in range(bounds[strip], bounds[strip + 1]):
            weight = simd.load_like(mask, weights, simd.width(mask) * packet)
            gathered += weight * _at_far_ends(y, packets, packet)
            _add_to_far_ends(product, packets, packet, weight * near_y)
        _add(product, near, gathered)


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
    nears, bounds, _, mask = packets
    slope = 0.0
    for strip, near in enumerate(nears):
        near_x, near_y = simd.load_like(mask, x, near), simd.load_like(mask, y, near)
        terms = simd.zeros_like(mask)
        for packet in range(bounds[strip], bounds[strip + 1]):
            a = _packet_strength(formula, packets, x, given, packet, near_x, coupling)
            weight, square = hyperbolic(a)
            far_y = _at_far_ends(y, packets, packet)
            coupled = (1.0 + 2.0 * square) * near_y * far_y
            terms += a * (coupled - theta * weight * (near_y * near_y + far_y * far_y))
        slope += 2 * simd.total(terms)
    return slope
