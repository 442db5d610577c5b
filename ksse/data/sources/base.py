"""What every source of data hands over."""

import os
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from ksse.data.images import Images
from ksse.errors import InputError


@dataclass(frozen=True)
class Samples:
    items: Images | torch.Tensor  # images, or their features (N, D)
    labels: np.ndarray  # (N,) class names or integers

    def take(self, chosen: np.ndarray) -> "Samples":
        """The samples that the mask `chosen` marks."""
        if chosen.all():
            return self
        rows = np.flatnonzero(chosen)
        items: Any = self.items
        return Samples(
            items.take(rows) if isinstance(items, Images) else items[rows], self.labels[rows]
        )


@dataclass(frozen=True)
class SourceData:
    """A split left as None is held out of `train`."""

    train: Samples
    val: Samples | None = None
    test: Samples | None = None
    unlabelled: Images | torch.Tensor | None = None
    skip_corrupt: bool = False
    notes: list[str] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)  # counts of files that are no data
    test_fraction: float = 0.2  # of each class, if the test split is to be held out
    test_per_class: int | None = None  # the most that such a split keeps

    def __post_init__(self) -> None:
        switch(self.skip_corrupt, "data.skip_corrupt")


class Source(Protocol):
    def read(self, cache_dir: Path) -> SourceData: ...


def existing_path(value: str | os.PathLike[str], setting: str) -> Path:
    # A folder called 2024 reaches here from the command line as a number.
    path = Path(str(value)).expanduser().absolute()
    if not path.exists():
        raise InputError(f"{path} does not exist ({setting})")
    return path


def switch(value: object, setting: str) -> None:
    """The command line reads `no` and `off` as text, which Python would take for true."""
    if not isinstance(value, bool):
        raise InputError(f"{setting} must be true or false, not {value!r}")


def class_name(text: str) -> str:
    """One spelling for accents, which macOS stores decomposed."""
    return text if text.isascii() else unicodedata.normalize("NFC", printable(text))


def printable(name: str) -> str:
    """A file's name may hold bytes that are not UTF-8, and could not be written out as text."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")
