"""The top eigenpair of a small Lanczos matrix T.

T has `diagonal[:size]`, and `coupling[k]` joins rows k - 1 and k; `coupling[0]` is 0. All three
kernels work on the pivots of the factorisation of shift - T.
"""

import numpy as np

from ksse.solver.cpu.edges import Array, kernel

_RESOLUTION = 1e-9


@kernel
def highest_eigenvalue(diagonal: Array, coupling: Array, size: int, previous: float) -> float:
    """Just above T's highest eigenvalue, given that of T less its last row.

    Laguerre's iteration descends to it from an upper bound, and cannot overshoot.
    """
    last = diagonal[size - 1]
    if size == 1:
        return last + _RESOLUTION
    shift = (previous + last) / 2 + np.sqrt((previous - last) ** 2 / 4 + coupling[size - 1] ** 2)
    for _ in range(50):
        # The first two derivatives of log det(shift - T), from those of the pivots.
        inverse = rate = bend = first = second = 0.0
        for k in range(size):
            ratio = coupling[k] ** 2 * inverse
            pivot = shift - diagonal[k] - ratio
            if not pivot > 0:
                return shift + _RESOLUTION
            inverse = 1 / pivot
            rate, bend = (1 + ratio * rate) * inverse, ratio * (bend - 2 * rate * rate) * inverse
            first += rate
            second += rate * rate - bend
        step = size / (first + np.sqrt(max((size - 1) * (size * second - first * first), 0.0)))
        shift -= step
        if step < _RESOLUTION:
            break
    return shift + _RESOLUTION


@kernel
def highest_eigenvector(
    diagonal: Array, coupling: Array, size: int, shift: float, inverses: Array, out: Array
) -> None:
    """By inverse iteration. The vector is positive, so ones are a safe start."""
    inverse = 0.0
    for k in range(size):
        inverses[k] = inverse = 1 / (shift - diagonal[k] - coupling[k] ** 2 * inverse)
        out[k] = 1.0
    for _ in range(3):
        for k in range(1, size):
            out[k] += coupling[k] * inverses[k - 1] * out[k - 1]
        below = square = 0.0
        for k in range(size - 1, -1, -1):
            out[k] = (out[k] + below) * inverses[k]
            below = coupling[k] * out[k]
            square += out[k] ** 2
    for k in range(size):
        out[k] *= 1 / np.sqrt(square)


@kernel
def eigenvalues_above(diagonal: Array, coupling: Array, size: int, shift: float) -> int:
    pivot, count = 1.0, 0
    for k in range(size):
        pivot = shift - diagonal[k] - coupling[k] ** 2 / pivot
        count += pivot <= 0
    return count
