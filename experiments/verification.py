"""Residuals recomputed from the definition in float64, sharing no code with the solver."""

import numpy as np
from numba import njit, prange

from ksse import Affinity, GaussianAffinity, Graph, PaperAffinity

_PAPER = PaperAffinity()


def true_residuals(
    features: np.ndarray,
    graph: Graph,
    beta: np.ndarray,
    vectors: np.ndarray,
    affinity: Affinity = _PAPER,
) -> np.ndarray:
    """||L v|| / ||v|| of each column, under the paper's affinity or a Gaussian one."""
    is_gaussian = {PaperAffinity: False, GaussianAffinity: True}[type(affinity)]
    coupling = is_gaussian, float(affinity.width), float(affinity.limit)
    return _residuals(features.T, graph.edges().numpy().astype(np.int32), beta, vectors.T, coupling)


@njit(parallel=True, cache=True)
def _residuals(
    channels: np.ndarray, edges: np.ndarray, beta: np.ndarray, vectors: np.ndarray, coupling: tuple
) -> np.ndarray:
    residuals = np.empty(len(channels))
    for c in prange(len(channels)):
        x = channels[c].astype(np.float64)
        residuals[c] = _residual(x, edges, beta[c], vectors[c], coupling)
    return residuals


@njit(cache=True, error_model="numpy")
def _residual(
    x: np.ndarray, edges: np.ndarray, beta: float, v: np.ndarray, coupling: tuple
) -> float:
    is_gaussian, width, clip = coupling
    values = np.empty(len(edges))
    for e in range(len(edges)):
        d = abs(x[edges[e, 0]] - x[edges[e, 1]]) / width
        values[e] = np.exp(-d * d / 2) if is_gaussian else 1 / (1 + d)
    mean, std = values.mean(), values.std()
    diagonal = np.ones(len(x))
    for e in range(len(edges)):
        grown = np.exp(2 * beta * min(max((values[e] - mean) / std, -clip), clip))
        values[e] = (grown - 1 / grown) / 4  # sinh(2 beta J) / 2
        square = (grown + 1 / grown - 2) / 4  # sinh(beta J)^2
        diagonal[edges[e, 0]] += square
        diagonal[edges[e, 1]] += square
    y, product = v / np.sqrt(diagonal), np.zeros(len(x))
    for e in range(len(edges)):
        product[edges[e, 0]] += values[e] * y[edges[e, 1]]
        product[edges[e, 1]] += values[e] * y[edges[e, 0]]
    return np.sqrt(np.sum((v - product / np.sqrt(diagonal)) ** 2) / np.sum(y * y * diagonal))
