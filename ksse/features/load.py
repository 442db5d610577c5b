"""From a source and a backbone to the features that a run learns from."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from ksse import digests
from ksse.arrays import whole_number
from ksse.data.backbone import Backbone
from ksse.data.cache import resolve_cache_dir
from ksse.data.compute import Compute
from ksse.data.sources.base import Source
from ksse.data.splits import check_validation, cut, keep_labels, with_validation
from ksse.errors import InputError
from ksse.features.dataset import LabelledData, read_dataset
from ksse.features.sets import FeatureSets, Split


def load_features(
    source: Source,
    backbone: Backbone | None = None,
    *,
    seed: int = 0,
    validation_fraction: float = 0.2,
    validation_limit: int = 10_000,
    labels_per_class: int | None = None,
    validation_indices: Sequence[int] | None = None,
    cache_dir: str | Path | None = None,
    compute: Compute | None = None,
) -> FeatureSets:
    """Read `source`, extract what the cache lacks, and hold out the splits it does not have.

    Validation takes `validation_fraction` of each class, or less if that would be more than
    `validation_limit` rows in all. `validation_indices`, from an earlier result, takes the same
    rows again. With `labels_per_class`, the other training rows become unlabelled.
    """
    whole_number(seed, "seed", minimum=0)
    check_validation(validation_fraction, validation_limit)
    if labels_per_class is not None:
        whole_number(labels_per_class, "labels_per_class")
    cache = resolve_cache_dir(cache_dir)
    dataset = read_dataset(source.read(cache), backbone or Backbone(), cache, compute or Compute())
    dataset = dataset.with_test_split()
    rows, notes = dict(dataset.rows), list(dataset.notes)

    cut_indices = None
    if "val" not in rows:
        if validation_indices is None:
            share = validation_fraction, validation_limit
            rows = with_validation(rows, dataset.split_keys, dataset.labels, *share, seed)
        else:
            held = np.isin(rows["train"], validation_indices)
            if held.sum() != len(validation_indices):
                raise InputError("the data has changed: the saved validation split does not fit it")
            rows = cut(rows, "val", held)
        cut_indices = rows["val"].tolist()
        notes += _imagenet_caveat(dataset)
    notes += dataset.overlaps(rows) + _unlearnable_classes(dataset, rows)
    if labels_per_class is not None:
        notes.append(_hide_labels(dataset, rows, labels_per_class, seed))

    features = {part: dataset.features(chosen) for part, chosen in rows.items()}
    labels = {
        part: torch.from_numpy(dataset.labels[rows[part]]) for part in ("train", "val", "test")
    }
    splits = {part: Split(features[part], labels[part]) for part in labels}
    return FeatureSets(
        train=splits["train"],
        val=splits["val"],
        test=splits["test"],
        unlabelled=features.get("unlabelled"),
        class_names=dataset.class_names,
        fingerprint=digests.fingerprint(
            dataset.class_names, *labels.values(), *(features[part] for part in sorted(features))
        ),
        source_fingerprint=dataset.fingerprint(),
        validation_indices=cut_indices,
        notes=notes,
        backbone=dataset.backbone.description() if dataset.backbone else None,
    )


def _hide_labels(
    dataset: LabelledData, rows: dict[str, np.ndarray], per_class: int, seed: int
) -> str:
    train = rows["train"]
    kept = keep_labels(dataset.split_keys[train], dataset.labels[train], per_class, seed)
    rows["train"] = train[kept]
    if not kept.all():
        rows["unlabelled"] = np.concatenate([train[~kept], rows.get("unlabelled", train[:0])])
    short = (np.unique(dataset.labels[rows["train"]], return_counts=True)[1] < per_class).sum()
    shortfall = f" ({short} classes have fewer)" if short else ""
    return (
        f"Training keeps {per_class} label(s) a class{shortfall}. "
        f"Settings are chosen with {len(rows['val'])} further labels, in the validation split."
    )


def _imagenet_caveat(dataset: LabelledData) -> list[str]:
    backbone = dataset.backbone
    untrained = backbone and not backbone.pretrained and backbone.weights_path is None
    if untrained or not all(re.fullmatch(r"n\d{8}", name) for name in dataset.class_names):
        return []
    return [
        "Validation images were cut from ImageNet's train split. A backbone trained on ImageNet "
        "has seen them, so validation scores are too high; give other images to choose on as "
        "data.selection_path, or as val_features."
    ]


def _unlearnable_classes(dataset: LabelledData, rows: dict[str, np.ndarray]) -> list[str]:
    absent = np.setdiff1d(np.arange(len(dataset.class_names)), dataset.labels[rows["train"]])
    if len(absent) == 0:
        return []
    return [
        f"{len(absent)} class(es), such as {dataset.class_names[absent[0]]!r}, have no training "
        "samples, so their other samples count as errors."
    ]
