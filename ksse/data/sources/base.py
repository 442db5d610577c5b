"""What every source of data hands over."""

import os
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import numpy as np
import torch

from ksse.data.images import Images
from ksse.errors import InputError

SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}


@dataclass(frozen=True)
class Samples:
    items: Images | torch.Tensor  # images, or their features (N, D)
    labels: np.ndarray  # (N,) class names or integers


@dataclass(frozen=True)
class SourceData:
    """A split left as None is held out of `train`."""

    train: Samples
    val: Samples | None = None
    test: Samples | None = None
    unlabelled: Images | torch.Tensor | None = None
    skip_corrupt: bool = False
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        switch(self.skip_corrupt, "data.skip_corrupt")


class Source(Protocol):
    def read(self, cache_dir: Path) -> SourceData: ...


def assign_roles(splits: dict[str, Samples], notes: list[str]) -> dict[str, Samples]:
    """A lone `val`, as ImageNet has it, is what results are reported on: never choose with it."""
    if "val" in splits and "test" not in splits:
        notes.append("The data's val split is the test split here, and is never used to choose.")
        return {"train": splits["train"], "test": splits["val"]}
    return splits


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
    return unicodedata.normalize("NFC", printable(text))


def printable(name: str) -> str:
    """A file's name may hold bytes that are not UTF-8, and could not be written out as text."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")
