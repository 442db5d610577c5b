"""A source for pretraining that needs no labels at all."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ksse.arrays import whole_number
from ksse.data.sources.base import Samples, SourceData, existing_path
from ksse.data.sources.listing import Listing


@dataclass(frozen=True)
class UnlabelledFolder:
    """Every image under `path`, as one class."""

    path: str | Path
    skip_corrupt: bool = False
    train_per_class: int | None = None  # the first so many images

    def read(self, cache_dir: Path) -> SourceData:
        path, listing = existing_path(self.path, "data.path"), Listing()
        images = listing.take_all(path)
        notes: list[str] = []
        ignored = listing.account([path], notes)
        train = Samples(images, np.full(len(images), "unlabelled"))
        if self.train_per_class is not None:
            count = whole_number(self.train_per_class, "data.train_per_class")
            train = train.take(np.arange(len(images)) < count)
        return SourceData(train, skip_corrupt=self.skip_corrupt, notes=notes, ignored=ignored)
