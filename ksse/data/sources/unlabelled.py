"""A source for pretraining that needs no labels at all."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ksse.data.sources.base import Samples, SourceData, existing_path
from ksse.data.sources.listing import unlabelled_images


@dataclass(frozen=True)
class UnlabelledFolder:
    """Every image under `path`, as one class."""

    path: str | Path
    skip_corrupt: bool = False

    def read(self, cache_dir: Path) -> SourceData:
        images = unlabelled_images(existing_path(self.path, "data.path"))
        labels = np.full(len(images), "unlabelled")
        return SourceData(Samples(images, labels), skip_corrupt=self.skip_corrupt)
