"""Estimates of an augmentation graph's quantities, from sampled views of real images.

Inputs are indexed (image, view), with at least two independent views of each image.
"""

from typing import Any

import numpy as np
import torch
from scipy.stats import binomtest

from ksse.errors import InputError

# Directions with less of the top variance than this hold little but rounding error.
_NEGLIGIBLE_VARIANCE = 1e-6


def learned_spectrum(fitting: torch.Tensor, held_out: torch.Tensor) -> dict[str, Any]:
    """The normalised adjacency's eigenvalues, as far as a network's outputs f reveal them.

    On the span of f and the constant, the eigenproblem is E[f(x) f(x+)^T] v = gamma E[f f^T] v
    (Rayleigh-Ritz). Its values ignore any scaling or mixing of f, and with unlimited data cannot
    exceed the graph's. With few images they would be inflated, so the directions v come from
    `fitting` and their values from `held_out`. Both are (images, views, outputs).
    """
    covariance, shared = _covariances(fitting)
    variances, axes = torch.linalg.eigh(covariance)
    kept = variances > _NEGLIGIBLE_VARIANCE * variances[-1].clamp(min=0)
    whitening = axes[:, kept] * variances[kept].rsqrt()
    directions = whitening @ torch.linalg.eigh(whitening.T @ shared @ whitening).eigenvectors
    total, between = ((directions * (m @ directions)).sum(0) for m in _covariances(held_out))
    # The graph's eigenvalues lie in [0, 1]; only sampling noise takes a quotient outside.
    quotients = (between / total).nan_to_num(0).clamp(0, 1).sort(descending=True).values
    outputs = held_out.flatten(0, 1).double()
    moments = torch.linalg.eigvalsh(outputs.T @ outputs / len(outputs)).flip(0).clamp(min=0)
    return {"eigenvalues": [1.0, *quotients.tolist()], "output_eigenvalues": moments.tolist()}


def eigengaps(eigenvalues: list[float], classes: int) -> dict[str, float | None]:
    """Theorem 4.2's gamma_floor(3k/4) - gamma_k, and the drop after one eigenvalue a class."""
    count = len(eigenvalues)
    after_classes = eigenvalues[classes - 1 : classes + 1] if 1 < classes < count else None
    return {
        "eigengap": eigenvalues[3 * count // 4 - 1] - eigenvalues[-1] if count > 1 else None,
        "class_eigengap": after_classes[0] - after_classes[1] if after_classes else None,
    }


def labelling_estimates(predicted: np.ndarray, labels: np.ndarray, classes: int) -> dict[str, Any]:
    """What a classifier of single views shows, given its classes for (images, views).

    Its error is an upper estimate of alpha, the best classifier's error. Classes are defined on
    images and not on views, so conductance is that of the sets of views it puts in each class.
    """
    images, views = _shape(predicted)
    counts = np.zeros((images, classes))
    np.add.at(counts, (np.arange(images)[:, None], predicted), 1)
    pairs = counts.sum(0) * (views - 1)
    leaving = (counts * (views - counts)).sum(0)
    errors = (predicted != labels[:, None]).mean(1)
    # An image's views err together, so count them for what they are worth as independent trials.
    alpha, variance = float(errors.mean()), float(errors.var())
    worth = np.clip(alpha * (1 - alpha) / variance, 1, views) if variance else 1
    trials = round(images * worth)
    interval = binomtest(round(alpha * trials), trials).proportion_ci(method="wilson")
    return {
        "alpha": alpha,
        "alpha_interval": [float(interval.low), float(interval.high)],
        "disagreement": float(leaving.sum() / pairs.sum()),
        "class_conductance": [
            float(out / total) if total else None for out, total in zip(leaving, pairs, strict=True)
        ],
    }


def _covariances(outputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Of a view with itself, and with another view of its image."""
    images, views = _shape(outputs)
    centred = outputs.double()
    centred = centred - centred.mean((0, 1))
    single, summed = centred.flatten(0, 1), centred.sum(1)
    own = single.T @ single
    return own / (images * views), (summed.T @ summed - own) / (images * views * (views - 1))


def _shape(samples: np.ndarray | torch.Tensor) -> tuple[int, int]:
    if samples.ndim < 2 or len(samples) < 1 or samples.shape[1] < 2:
        raise InputError("estimates need at least one image, with at least two views of each")
    return len(samples), samples.shape[1]
