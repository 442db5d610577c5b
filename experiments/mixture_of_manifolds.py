"""Probe error against Theorem B.3's bound, on a mixture of manifolds (HaoChen et al. 2021).

Each class is a Gaussian latent variable mapped onto its own wavy curve in the plane. Augmentation
adds N(0, sigma^2 / 2) to each coordinate, and views are the points of a grid, so every quantity
is exact for this finite graph.
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy.spatial.distance import cdist
from scipy.special import softmax
from scipy.stats import norm

from ksse.analysis.augmentation_graph import AugmentationGraph, ProbeBound

CLASSES, EXAMPLES_PER_CLASS, SEPARATION, GRID_STEP = 4, 150, 0.6, 0.07
SIGMAS = (0.08, 0.1, 0.12, 0.15, 0.18, 0.22, 0.27, 0.33)
DIMENSION = 2 * CLASSES + 2  # the least that Theorem 3.11 covers
DIMENSIONS, SIGMA = (2, 3, 4, 5, 6, 8, 10, 14, 20, 28, 40), 0.15


def natural_examples() -> tuple[np.ndarray, np.ndarray]:
    latent = norm.ppf((np.arange(EXAMPLES_PER_CLASS) + 0.5) / EXAMPLES_PER_CLASS)
    labels = np.arange(CLASSES).repeat(EXAMPLES_PER_CLASS)
    latent = np.tile(latent, CLASSES)
    return np.c_[0.4 * latent, SEPARATION * labels + 0.2 * np.sin(1.5 * latent)], labels


def gaussian_graph(points: np.ndarray, sigma: float) -> AugmentationGraph:
    lows, highs = points.min(0) - 2 * sigma, points.max(0) + 2 * sigma
    axes = [np.arange(low, high, GRID_STEP) for low, high in zip(lows, highs, strict=True)]
    grid = np.stack(np.meshgrid(*axes), -1).reshape(-1, 2)
    return AugmentationGraph(softmax(-cdist(points, grid, "sqeuclidean") / sigma**2, axis=1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figure", type=Path, help="where to save the plot")
    figure_path = parser.parse_args().figure
    points, labels = natural_examples()
    by_sigma: list[ProbeBound] = []
    print("sigma   k  squared error     bound  vote error   rho_k/2 from, to")
    for sigma in SIGMAS:
        graph = gaussian_graph(points, sigma)
        by_sigma.append(found := graph.probe_bound(labels, DIMENSION))
        rho = graph.sparsest_partition(DIMENSION // 2)
        print(
            f"{sigma:5.2f} {DIMENSION:3d} {found.squared_error:14.2e} {found.bound:9.2e} "
            f"{found.vote_error:11.4f}   {rho.lower:.4f}, {rho.upper:.4f}"
        )
        if sigma == SIGMA:
            by_dimension = [graph.probe_bound(labels, dimension) for dimension in DIMENSIONS]
    ratios = [found.bound / found.squared_error for found in (*by_sigma, *by_dimension)]
    print(f"bound / squared error: {min(ratios):.1f} to {max(ratios):.1f} in {len(ratios)} cases")

    figure = Figure(figsize=(10, 3.2), layout="constrained")
    data, left, right = figure.subplots(1, 3)
    noise = np.random.default_rng(0).normal(0, SIGMA / 2**0.5, points.shape)
    data.scatter(*(points + noise).T, c=labels, s=4, alpha=0.5)
    data.scatter(*points.T, c="black", s=1)
    data.set(title=rf"Examples and views, $\sigma$ = {SIGMA}", xticks=[], yticks=[])
    for axes, values, bounds in [(left, SIGMAS, by_sigma), (right, DIMENSIONS, by_dimension)]:
        axes.semilogy(values, [found.bound for found in bounds], "s--", label="Theorem B.3")
        axes.semilogy(values, [found.squared_error for found in bounds], "o-", label="best probe")
    left.set(title=f"k = {DIMENSION}", xlabel=r"augmentation $\sigma$", ylabel="squared error")
    right.set(title=rf"$\sigma$ = {SIGMA}", xlabel="outputs k")
    left.legend()
    figure.savefig(figure_path, dpi=110)


if __name__ == "__main__":
    main()
