"""The Bethe free energy as a function of the magnetisations m, and its Hessian.

Each edge's correlation takes the value that is best for the m at its ends. Energies are in units
of 1 / beta, so on a tree the least free energy is -log Z.
"""

from typing import Any

import numpy as np
from scipy import sparse, special

from ksse.analysis.weights import checked_values, ising_weights
from ksse.errors import InputError
from ksse.graph import Graph


def bethe_free_energy(
    graph: Graph, weights: Any, magnetisation: Any = None, field: Any = None
) -> float:
    """`field` is beta h on each node. Both it and `magnetisation` are zero by default."""
    t, m = ising_weights(graph, weights), checked_magnetisation(graph, magnetisation)
    a, b = m[graph.edges().numpy().T]
    correlation = _correlation(t, a, b)
    energy = -np.arctanh(t) @ correlation
    if field is not None:
        energy -= checked_values(field, graph.size, "field") @ m
    pair_entropy = sum(
        special.entr(np.maximum(1 + s * a + r * b + s * r * correlation, 0) / 4).sum()
        for s in (-1, 1)
        for r in (-1, 1)
    )
    node_entropy = special.entr((1 + m) / 2) + special.entr((1 - m) / 2)
    return float(energy - pair_entropy + (graph.degrees() - 1) @ node_entropy)


def bethe_hessian(graph: Graph, weights: Any, magnetisation: Any = None) -> sparse.csr_array:
    """The free energy's Hessian. At the default m = 0 it is diag(Lam) - W."""
    t, m = ising_weights(graph, weights), checked_magnetisation(graph, magnetisation)
    low, high = graph.edges().numpy().T
    at_low, across, at_high = edge_curvatures(t, m[low], m[high])
    diagonal = np.bincount(low, at_low, graph.size) + np.bincount(high, at_high, graph.size)
    return graph.adjacency(across) + sparse.diags_array(diagonal + 1 / (1 - m * m))


def edge_curvatures(t: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """What an edge with magnetisations a and b adds to the Hessian at (a, a), (a, b) and (b, b).

    It is the inverse covariance of its two spins, less what each would have alone.
    """
    covariance, variance_a, variance_b = _correlation(t, a, b) - a * b, 1 - a * a, 1 - b * b
    across = -covariance / (variance_a * variance_b - covariance**2)
    return np.stack([-across * covariance / variance_a, across, -across * covariance / variance_b])


def _correlation(t: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The root of the stationarity condition, a quadratic, in the form that holds at t = 0."""
    cavities = (a - t * b) * (b - t * a)
    root = np.sqrt(np.maximum((1 - t * t) ** 2 - 4 * t * cavities, 0))
    return 2 * (t + cavities) / (1 + t * t + root)


def checked_magnetisation(graph: Graph, magnetisation: Any) -> np.ndarray:
    if magnetisation is None:
        return np.zeros(graph.size)
    values = checked_values(magnetisation, graph.size, "magnetisation")
    if np.abs(values).max() >= 1:
        raise InputError("magnetisations must lie strictly between -1 and 1")
    return values
