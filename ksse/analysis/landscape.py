"""The Bethe free energy's shape: how wide a minimum is, and how many places descent ends in."""

from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import linalg
from scipy.spatial import distance

from ksse.analysis.beliefs import belief_propagation
from ksse.analysis.bethe import bethe_hessian, checked_magnetisation, edge_curvatures
from ksse.analysis.weights import ising_weights
from ksse.arrays import as_features, whole_number
from ksse.errors import InputError
from ksse.graph import Graph

_MOST_DENSE_NODES = 300
_DIFFERENCE_STEP = 1e-6
_DESCENT_TOL = 1e-7
DESCENT_RESOLUTION = 1e-3  # ends nearer than this, in root mean square, are one minimum
_SCALING_RANGE = (0.002, 0.05)  # shares of all pairs of points
_LEAST_PAIRS = (3, 24)
_LEAST_POINTS = 12
_RADII = 12


class StarDomain(NamedTuple):
    """Within `radius` of the minimum, the Hessian stays above curvature / 2 if the bound holds."""

    curvature: float  # g, the Hessian's smallest eigenvalue
    third_derivative: float  # L3: a bound in every direction, but only at sampled points
    radius: float  # g / (2 L3): an estimate, not a certificate; 0 if g <= 0


class Descents(NamedTuple):
    dimension: float  # D2 of the ends
    converged: float  # the share of descents that settled
    distances: np.ndarray  # between all pairs of ends, in root mean square


def star_domain(
    graph: Graph, weights: Any, magnetisation: Any, *, samples: int = 2, seed: int = 0
) -> StarDomain:
    """The radius of convexity about a stationary point, such as belief propagation finds.

    L3 is the largest bound at the point itself, and at corners of a box that holds the ball: the
    one where every spin is most polarised, and `samples` random ones.
    """
    t, m = ising_weights(graph, weights), checked_magnetisation(graph, magnetisation)
    hessian, rng = bethe_hessian(graph, t, m), np.random.default_rng(seed)
    if graph.size <= _MOST_DENSE_NODES:
        curvature = np.linalg.eigvalsh(hessian.toarray())[0]
    else:
        start = rng.standard_normal(graph.size)
        curvature = linalg.eigsh(hessian, 1, which="SA", v0=start, tol=1e-6, ncv=40)[0][0]
    ends = np.ascontiguousarray(graph.edges().numpy().T)
    bound = _third_derivative_bound(ends, t, m)
    if curvature <= 0:
        return StarDomain(float(curvature), bound, 0.0)

    reach = min((1 - np.abs(m).max()) / 2, curvature / (2 * bound) if bound else np.inf)
    corners = [np.where(m < 0, -1, 1)]
    corners += list(rng.choice([-1, 1], (whole_number(samples, "samples", minimum=0), len(m))))
    bound = max(bound, *(_third_derivative_bound(ends, t, m + reach * side) for side in corners))
    return StarDomain(float(curvature), bound, float(min(reach, curvature / (2 * bound))))


def _third_derivative_bound(ends: np.ndarray, t: np.ndarray, m: np.ndarray) -> float:
    """max_i sum_jk |F_ijk|, which bounds how fast the Hessian's norm changes in any direction."""
    (low, high), (a, b) = ends, m[ends]
    step = _DIFFERENCE_STEP * (1 - np.abs(m).max())
    here = edge_curvatures(t, a, b)
    aaa, aab, abb = (edge_curvatures(t, a + step, b) - here) / step
    bbb = (edge_curvatures(t, a, b + step)[2] - here[2]) / step

    def at_nodes(to_low: np.ndarray, to_high: np.ndarray) -> np.ndarray:
        return np.bincount(low, to_low, len(m)) + np.bincount(high, to_high, len(m))

    own = at_nodes(aaa, bbb) + 2 * m / (1 - m * m) ** 2
    mixed = at_nodes(2 * np.abs(aab) + np.abs(abb), 2 * np.abs(abb) + np.abs(aab))
    return float((np.abs(own) + mixed).max())


def descents(
    graph: Graph, weights: Any, starts: int = 32, *, max_sweeps: int = 500, seed: int = 0
) -> Descents:
    """Where belief propagation ends from random magnetisations, and the D2 of those ends."""
    shape = whole_number(starts, "starts", minimum=_LEAST_POINTS), graph.size
    start = np.random.default_rng(seed).uniform(-1, 1, shape)
    found = belief_propagation(graph, weights, start=start, tol=_DESCENT_TOL, max_sweeps=max_sweeps)
    distances = distance.pdist(found.magnetisation) / graph.size**0.5
    dimension = _dimension(distances, DESCENT_RESOLUTION)
    return Descents(dimension, float(found.converged.mean()), distances)


def correlation_dimension(points: Any, resolution: float = 1e-12) -> float:
    """Grassberger and Procaccia's D2: how the number of close pairs grows with their distance.

    It is the log-log slope over the closest 0.2% to 5% of pairs. Points within `resolution` are
    the same, so a few tight clusters give 0. With n points, values above 2 log10(n) are rough.
    """
    rows = as_features(points, "points").cpu().double().numpy()
    if len(rows) < _LEAST_POINTS:
        raise InputError(f"D2 needs at least {_LEAST_POINTS} points, not {len(rows)}")
    return _dimension(distance.pdist(rows), resolution)


def _dimension(distances: np.ndarray, resolution: float) -> float:
    ordered = np.sort(distances)
    ranks = np.maximum(np.multiply(_SCALING_RANGE, len(ordered)).astype(int), _LEAST_PAIRS)
    smallest, largest = np.maximum(ordered[ranks], resolution)
    if largest == smallest:
        return 0.0
    radii = np.geomspace(smallest, largest, _RADII)
    pairs = np.searchsorted(ordered, radii, "right")
    return float(np.polyfit(np.log(radii), np.log(pairs), 1)[0])
