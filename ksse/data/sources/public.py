"""Public data sets that fit in memory."""

import gzip
import zlib
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from ksse.data.cache import exclusively, writing_to
from ksse.data.images import ImageArray
from ksse.data.sources.base import Samples, SourceData
from ksse.data.sources.labelled import SlicedSource
from ksse.errors import InputError
from ksse.storage import Format

IMAGE_ARRAYS = Format("ksse-image-arrays", 1)
DEBIAN_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")

_FASHION_CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)

_Arrays = dict[str, tuple[np.ndarray, np.ndarray]]  # by split: pixels, and a class name a row


@dataclass(frozen=True, kw_only=True)
class _ArraySource(SlicedSource, ABC):
    @abstractmethod
    def arrays(self, cache_dir: Path) -> _Arrays: ...

    def read(self, cache_dir: Path) -> SourceData:
        splits = {
            split: Samples(ImageArray(pixels, f"{type(self).__name__} {split}"), labels)
            for split, (pixels, labels) in self.arrays(cache_dir).items()
        }
        return self.sliced(SourceData(splits["train"], test=splits["test"]))


@dataclass(frozen=True, kw_only=True)
class Digits(_ArraySource):
    """The 8 x 8 handwritten digits of Alpaydin and Kaynak, as scikit-learn ships them."""

    train_per_class: int | None = 40
    test_per_class: int | None = 20

    def arrays(self, cache_dir: Path) -> _Arrays:
        from sklearn.datasets import load_digits

        digits = load_digits()
        pixels = (digits.images * (255 / 16)).round().astype(np.uint8)
        labels = digits.target.astype(str)
        return {"train": (pixels[:1200], labels[:1200]), "test": (pixels[1200:], labels[1200:])}


@dataclass(frozen=True, kw_only=True)
class _Download(_ArraySource):
    path: str | Path | None = None
    may_download: bool = True
    torchvision_name: ClassVar[str]

    def root(self, cache_dir: Path) -> Path:
        if self.path is None:
            return cache_dir / "datasets"
        return Path(str(self.path)).expanduser().absolute()

    def download(self, cache_dir: Path, train: bool) -> Any:
        from torchvision import datasets

        name, root = self.torchvision_name, self.root(cache_dir)
        try:
            with exclusively(cache_dir, name, f"downloading {name}"):
                return getattr(datasets, name)(str(root), train=train, download=self.may_download)
        except (OSError, RuntimeError) as error:
            raise InputError(
                f"{name} is not in {root} and could not be downloaded; fetch it with "
                f"torchvision.datasets.{name} on another machine, and set data.path to the copy"
            ) from error


class CIFAR10(_Download):
    """CIFAR-10, by Krizhevsky, Nair and Hinton."""

    torchvision_name = "CIFAR10"

    def arrays(self, cache_dir: Path) -> _Arrays:
        # torchvision takes seconds to import and verify, so only the first job asks it.
        copy = cache_dir / "datasets" / f"{self.torchvision_name}.pt"
        try:
            content = IMAGE_ARRAYS.load(copy)
        except InputError:  # missing or damaged
            content = {}
            for split in ("train", "test"):
                images = self.download(cache_dir, train=split == "train")
                content[split] = {
                    "pixels": torch.from_numpy(images.data).contiguous(),
                    "labels": torch.tensor(images.targets),
                    "classes": list(images.classes),
                }
            with writing_to(cache_dir):
                IMAGE_ARRAYS.save(copy, content)
        return {
            split: (saved["pixels"].numpy(), np.array(saved["classes"])[saved["labels"].numpy()])
            for split, saved in content.items()
        }


class CIFAR100(CIFAR10):
    """CIFAR-100, by Krizhevsky, Nair and Hinton."""

    torchvision_name = "CIFAR100"


class FashionMNIST(_Download):
    """Zalando Research's Fashion-MNIST, from its four gzipped idx files."""

    torchvision_name = "FashionMNIST"

    def arrays(self, cache_dir: Path) -> _Arrays:
        root = self.root(cache_dir)
        downloaded = root / "FashionMNIST" / "raw"
        places = [downloaded, DEBIAN_FASHION_MNIST if self.path is None else root]
        folder = next((p for p in places if len(list(p.glob("t*-ubyte.gz"))) >= 4), None)
        if folder is None:
            self.download(cache_dir, train=True)
            folder = downloaded
        return {
            split: (
                _read_idx(folder / f"{prefix}-images-idx3-ubyte.gz"),
                np.array(_FASHION_CLASSES)[_read_idx(folder / f"{prefix}-labels-idx1-ubyte.gz")],
            )
            for split, prefix in {"train": "train", "test": "t10k"}.items()
        }


def _read_idx(path: Path) -> np.ndarray:
    try:
        content = gzip.decompress(path.read_bytes())
        shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
        return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape).copy()
    except (OSError, EOFError, ValueError, IndexError, zlib.error) as error:
        raise InputError(f"{path} is not a whole idx file; delete it and fetch it again") from error
