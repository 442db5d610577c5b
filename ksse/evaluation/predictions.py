"""What a run keeps of each prediction: the five most probable classes, with their probabilities."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from ksse.errors import InputError
from ksse.features.sets import FeatureSets
from ksse.storage import Format

PREDICTIONS = Format("ksse-predictions", 1)
KEPT = 5
_ROWS_AT_ONCE = 256

Predictions = dict[str, torch.Tensor]  # "classes" and "probabilities", (samples, up to 5)


def top_classes(probabilities: Any, classes: Any, precedence: np.ndarray) -> Predictions:
    """`classes` labels the columns. Of tied classes, the one with the least `precedence` wins."""
    probabilities, classes = np.asarray(probabilities), np.asarray(classes).astype(np.int64)
    columns = np.argsort(precedence[classes], kind="stable")
    order = np.empty((len(probabilities), min(KEPT, len(classes))), np.int64)
    for start in range(0, len(order), _ROWS_AT_ONCE):
        left = (
            probabilities[start : start + _ROWS_AT_ONCE].take(columns, 1).astype(float, copy=False)
        )
        if not np.isfinite(left).all():
            raise InputError("a method predicted NaN or infinite probabilities")
        for rank in order[start : start + _ROWS_AT_ONCE].T:
            best = left.argmax(1)
            rank[:], left[np.arange(len(left)), best] = columns[best], -np.inf
    return {
        "classes": torch.from_numpy(classes[order]),
        "probabilities": torch.from_numpy(np.take_along_axis(probabilities, order, 1)).float(),
    }


def voted_classes(predictions: Predictions) -> np.ndarray:
    """The ranked classes, with -1 for those after the first that got no vote."""
    ranked = predictions["classes"].numpy().copy()
    ranked[:, 1:][predictions["probabilities"].numpy()[:, 1:] == 0] = -1
    return ranked


def sample_table(sets: FeatureSets, splits: Mapping[str, Any]) -> Iterator[list[Any]]:
    """A row for each scored sample. A margin is the first probability less the second."""
    names = np.array(sets.class_names, dtype=object)
    for number, (split, scored) in enumerate(splits.items()):
        methods = scored["methods"]
        if number == 0:
            pairs = (f"{method}_{cell}" for method in methods for cell in ("class", "margin"))
            yield ["path", "split", "true_class", *pairs]
        columns = [names[scored["labels"].numpy()]]
        for predictions in methods.values():
            first, second = predictions["probabilities"].numpy().T[:2]
            margins = (first - second).astype(float).round(6).tolist()
            columns += [names[predictions["classes"][:, 0].numpy()], margins]
        for row, *cells in zip(scored["rows"].tolist(), *columns, strict=True):
            yield [sets.name(row), split, *cells]
