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
from ksse.data.splits import check_validation, keep_labels, validation_rows
from ksse.errors import InputError
from ksse.features.dataset import LabelledData, read_dataset
from ksse.features.sets import SPLITS, FeatureSets, Split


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
    cut = tuple(split for split in ("val", "test") if split not in dataset.rows)
    dataset = dataset.with_test_split()
    rows, notes = dict(dataset.rows), list(dataset.notes)

    if "val" in cut:
        train = rows["train"]
        if validation_indices is None:
            share = validation_fraction, validation_limit, seed, labels_per_class or 1
            held = validation_rows(train, dataset.split_keys, dataset.labels, *share)
        elif (held := np.isin(train, validation_indices)).sum() != len(validation_indices):
            raise InputError("the data has changed: the saved validation split does not fit it")
        rows |= {"train": train[~held], "val": train[held]}
        notes += _imagenet_caveat(dataset)
    notes += dataset.overlaps(rows) + _unlearnable_classes(dataset, rows)
    if labels_per_class is not None:
        notes.append(_hide_labels(dataset, rows, labels_per_class, seed))

    order, sizes = np.concatenate([rows[s] for s in SPLITS]), {s: len(rows[s]) for s in SPLITS}
    labelled = Split(dataset.features(order), torch.from_numpy(dataset.labels[order]))
    features = dict(zip(SPLITS, labelled.features.split(list(sizes.values())), strict=True))
    if "unlabelled" in rows:
        features["unlabelled"] = dataset.features(rows["unlabelled"])
    labels, name = labelled.labels.split(list(sizes.values())), dataset.name
    return FeatureSets(
        labelled=labelled,
        sizes=sizes,
        cut=cut,
        label_budget=labels_per_class,
        split_keys=dataset.split_keys[order[: sizes["train"] + ("val" in cut) * sizes["val"]]],
        source_rows=order,
        name=lambda row: name(int(order[row])),
        unlabelled=features.get("unlabelled"),
        class_names=dataset.class_names,
        fingerprint=digests.fingerprint(
            dataset.class_names, *labels, *(features[part] for part in sorted(features))
        ),
        source_fingerprint=dataset.fingerprint(),
        validation_indices=rows["val"].tolist() if "val" in cut else None,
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
        f"Training keeps {per_class} label(s) per class{shortfall}, and no method sees any other. "
        f"The {len(rows['val'])} validation samples are only scored."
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
