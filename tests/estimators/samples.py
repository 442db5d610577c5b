"""Small, seeded classification problems, sorted by class as an image folder is."""

import numpy as np


def blobs(per_class, classes=4, channels=24, seed=0, spread=0.6):
    """Overlapping classes, so that a change in any prediction shows in its probabilities."""
    centres = np.random.default_rng(99).standard_normal((classes, channels)) * spread
    labels = np.repeat(np.arange(classes), per_class)
    noise = np.random.default_rng(seed).standard_normal((len(labels), channels))
    return (centres[labels] + noise).astype(np.float32), labels


def noise(per_class, classes=10, channels=96, seed=0):
    return blobs(per_class, classes, channels, seed, spread=0)
