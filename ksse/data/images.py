"""Sequences of images, in files or in memory, each known by a digest of its content."""

import io
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import xxhash
from PIL import Image

from ksse.data.decoding import FULL_SCALE, check_header, decode, read_image_file
from ksse.errors import InputError


class Reading(NamedTuple):
    """An image as it is stored, and what is known of it before it is decoded."""

    content: Any
    key: bytes  # a digest of `content`
    size: int = 0  # the bytes that keeping `content` costs
    floor: int = 0  # the darkest value of an image with more than 8 bits; 0 for any other
    peak: int = 0  # the brightest, likewise
    pages: int = 1

    @property
    def facts(self) -> tuple[bytes, int, int, int]:
        return self.key, self.floor, self.peak, self.pages


class Images(ABC):
    origin: str  # names this sequence, so that jobs on the same images find each other's work
    scale = FULL_SCALE  # of the 16-bit images

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def name(self, row: int) -> str:
        """What a message calls this image."""

    @abstractmethod
    def read(self, row: int) -> Reading: ...

    @abstractmethod
    def decode(self, row: int, content: Any, full_size: bool = False) -> Image.Image:
        """A reading's content as RGB.

        Unless `full_size`, a large photo may come reduced, to no less than `DRAFT_SIDE`.
        """

    def load(self, row: int, full_size: bool = False) -> Image.Image:
        return self.decode(row, self.read(row).content, full_size)

    def take(self, rows: np.ndarray) -> "Images":
        raise NotImplementedError(f"{type(self).__name__} cannot be sliced")

    def leaves(self) -> list["Images"]:
        """The sequences that this one is made of, in order."""
        return [self]


class ImageArray(Images):
    def __init__(self, pixels: np.ndarray, origin: str) -> None:
        self.pixels = np.ascontiguousarray(pixels)  # (N, H, W) or (N, H, W, 3), uint8
        self.origin = origin
        self._shape = str(self.pixels.shape[1:]).encode()

    def __len__(self) -> int:
        return len(self.pixels)

    def name(self, row: int) -> str:
        return f"{self.origin} image {row}"

    def read(self, row: int) -> Reading:
        pixels = self.pixels[row]
        return Reading(pixels, xxhash.xxh3_128_digest(self._shape + pixels.tobytes()))

    def decode(self, row: int, content: Any, full_size: bool = False) -> Image.Image:
        return Image.fromarray(content).convert("RGB")

    def take(self, rows: np.ndarray) -> "ImageArray":
        return ImageArray(self.pixels[rows], self.origin)


class ImageFiles(Images):
    """Paths are strings because building a million Path objects takes seconds."""

    def __init__(self, paths: Sequence[str], origin: str) -> None:
        self.paths = paths
        self.origin = origin

    def __len__(self) -> int:
        return len(self.paths)

    def name(self, row: int) -> str:
        return self.paths[row]

    def read(self, row: int) -> Reading:
        return read_file(self.paths[row])

    def decode(self, row: int, content: Any, full_size: bool = False) -> Image.Image:
        return decode(io.BytesIO(content), full_size, self.scale)

    def load(self, row: int, full_size: bool = False) -> Image.Image:
        return self.decode(row, read_image_file(self.paths[row]), full_size)

    def take(self, rows: np.ndarray) -> "ImageFiles":
        paths = [self.paths[row] for row in rows.tolist()]
        return ImageFiles(paths, f"{len(paths)} of {self.origin}")


class ImageChain(Images):
    """Several sequences, one after another."""

    def __init__(self, parts: Sequence[Images]) -> None:
        self.parts = parts
        self.starts = [0, *accumulate(len(part) for part in parts)]
        self.origin = parts[0].origin

    def __len__(self) -> int:
        return self.starts[-1]

    def name(self, row: int) -> str:
        part, row = self.locate(row)
        return part.name(row)

    def read(self, row: int) -> Reading:
        part, row = self.locate(row)
        return part.read(row)

    def decode(self, row: int, content: Any, full_size: bool = False) -> Image.Image:
        part, row = self.locate(row)
        return part.decode(row, content, full_size)

    def load(self, row: int, full_size: bool = False) -> Image.Image:
        part, row = self.locate(row)
        return part.load(row, full_size)

    def leaves(self) -> list[Images]:
        return [leaf for part in self.parts for leaf in part.leaves()]

    def locate(self, row: int) -> tuple[Images, int]:
        number = bisect_right(self.starts, row) - 1
        return self.parts[number], row - self.starts[number]


def read_file(path: str) -> Reading:
    # Read it in one call: threads contend for the GIL after every system call.
    return read_encoded(read_image_file(path))


def read_encoded(content: bytes) -> Reading:
    header = check_header(io.BytesIO(content))
    return Reading(content, xxhash.xxh3_128_digest(content), len(content), *header)


def unreadable(images: Images, problems: dict[int, str]) -> InputError:
    named = [f"{images.name(row)}: {problems[row]}" for row in sorted(problems)[:3]]
    more = f"; and {len(problems) - len(named)} more" if len(problems) > len(named) else ""
    return InputError(
        f"cannot read {'; '.join(named)}{more}. To leave such images out, "
        "set data.skip_corrupt=true (for predict, --skip-corrupt)"
    )
