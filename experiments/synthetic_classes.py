"""Labelled features that imitate a backbone's: skewed, correlated, and with confusable classes."""

import numpy as np
import torch

_FACTORS = 256
_ROWS_AT_ONCE = 2048


def synthetic_classes(
    count: int, classes: int, channels: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Float16 rows, sorted by class as an image folder's are. All seeds share their classes."""
    world, draws = torch.Generator().manual_seed(2**40), torch.Generator().manual_seed(seed)
    centres = torch.randn(classes, _FACTORS, generator=world) * 0.45
    strengths = torch.arange(1, _FACTORS + 1) ** -0.4
    mixing = (
        torch.randn(_FACTORS, channels, generator=world) * strengths[:, None] / strengths.norm()
    )
    bias = -1.5 * torch.rand(channels, generator=world)
    labels = np.arange(count) * classes // count
    features = np.empty((count, channels), dtype=np.float16)
    for start in range(0, count, _ROWS_AT_ONCE):
        own = centres[labels[start : start + _ROWS_AT_ONCE]]
        before = (own + torch.randn(own.shape, generator=draws)) @ mixing + bias
        before += 0.2 * torch.randn(before.shape, generator=draws)
        features[start : start + len(own)] = torch.nn.functional.silu(before).half().numpy()
    return features, labels
