"""What a run keeps of each prediction: the five likeliest classes, with their probabilities."""

import numpy as np
import torch

from ksse.errors import InputError
from ksse.storage import Format

PREDICTIONS = Format("ksse-predictions", 1)
KEPT = 5


def top_classes(probabilities: np.ndarray, classes: np.ndarray) -> dict[str, torch.Tensor]:
    """Ties go to the first class, as in `argmax`. `classes` labels the columns."""
    probabilities = np.asarray(probabilities)
    if not np.isfinite(probabilities).all():
        raise InputError("a method predicted NaN or infinite probabilities")
    order = np.argsort(-probabilities, axis=1, kind="stable")[:, :KEPT]
    return {
        "classes": torch.as_tensor(np.asarray(classes)[order], dtype=torch.int64),
        "probabilities": torch.as_tensor(np.take_along_axis(probabilities, order, 1)).float(),
    }
