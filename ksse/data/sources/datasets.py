"""A user's own torch `Dataset`s as the splits of a run."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ksse.data.images import ImageFiles, Images
from ksse.data.in_memory import ImageList, label_of, listed_files
from ksse.data.sources.base import Samples, SourceData, class_name
from ksse.data.sources.labelled import LabelledSource
from ksse.data.sources.labels import as_whole_number
from ksse.errors import InputError


@dataclass(frozen=True)
class TorchDataset(LabelledSource):
    """Each split is a map-style `Dataset` of (image, label) pairs."""

    train: Any
    val: Any = None
    test: Any = None
    unlabelled: Any = None  # its items may be bare images
    class_names: list[str] | None = None  # of the labels 0, 1, ...; by default each one's `classes`
    skip_corrupt: bool = False

    def read(self, cache_dir: Path) -> SourceData:
        given = {split: getattr(self, split) for split in ("train", "val", "test", "unlabelled")}
        datasets = {split: dataset for split, dataset in given.items() if dataset is not None}
        splits = {split: _samples(dataset, split) for split, dataset in datasets.items()}
        names = self.class_names
        if names is None and splits["train"].labels.dtype.kind != "U":
            own = {split: _classes(datasets[split]) for split in splits if split != "unlabelled"}
            names = own["train"]
            if names and any(other not in (None, names) for other in own.values()):
                # Each ImageFolder numbers the classes that it has, so the numbers disagree.
                for split, classes in own.items():
                    labels = np.array(classes or names)[splits[split].labels]
                    splits[split] = Samples(splits[split].items, labels)
                names = None
        texts = names and [class_name(str(name)) for name in names]
        return self.assemble(splits, [], class_names=texts or None, skip_corrupt=self.skip_corrupt)


def _classes(dataset: Any) -> list[str] | None:
    """A `Subset` has its classes from the data set within. A target transform may renumber them."""
    if getattr(dataset, "target_transform", None) is not None:
        return None
    if hasattr(dataset, "classes"):
        return list(dataset.classes)
    return _classes(dataset.dataset) if hasattr(dataset, "indices") else None


def _samples(dataset: Any, split: str) -> Samples:
    if not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__") and len(dataset)):
        raise InputError(f"data.{split} must be a Dataset with a length and at least one item")
    title = f"{type(dataset).__name__} {split}"
    files = listed_files(dataset)
    images: Images = (
        ImageList(dataset, title) if files is None else ImageFiles(files, f"all of {dataset.root}")
    )
    if split == "unlabelled":
        return Samples(images, np.full(len(images), ""))
    if files is not None and dataset.target_transform is None:
        labels = [label for _, label in dataset.samples]
    else:
        labels = [label_of(dataset[row], images.name(row)) for row in range(len(dataset))]
    if all(isinstance(label, int) for label in labels):
        return Samples(images, np.array(labels, np.int64))
    texts = ["" if label is None else as_whole_number(class_name(str(label))) for label in labels]
    return Samples(images, np.array(texts))
