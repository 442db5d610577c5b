"""Image files, however they were saved, as upright 8-bit RGB."""

import os
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from ksse.errors import InputError
from ksse.memory import require_memory

MAX_PIXELS = 175_000_000
MAX_SIDE = 65_535
MAX_FILE_BYTES = 2 * 10**9
_ROUTINE_PIXELS = 10_000_000
_ROUTINE_BYTES = 50_000_000
_BYTES_PER_PIXEL = 16  # at the most, with the copies made to convert and hash an image

# A large JPEG decodes at a half, a quarter or an eighth, while both sides keep this many pixels.
# It is the same for every backbone, so that pixel digests, and with them the splits, are too.
DRAFT_SIDE = 640

# HEIC needs a Pillow plug-in. It is listed so that such photos are named, not passed over.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".avif", ".heic", ".heif"),
)

# MAX_PIXELS takes the place of this warning, which Pillow gives at half the size.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", "(Possibly c|C)orrupt EXIF data", module="PIL")


class UnreadableImageError(InputError):
    """Says why an image cannot be read. Whoever knows the image's name adds it."""


def read_image_file(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            if (size := os.fstat(file.fileno()).st_size) > MAX_FILE_BYTES:
                raise UnreadableImageError(f"it is over the limit of {MAX_FILE_BYTES:,} bytes")
            if size > _ROUTINE_BYTES:
                require_memory(size, f"reading {path}")
            return file.readall()
    except OSError as error:
        raise UnreadableImageError(error.strerror) from error


def check_header(file: BinaryIO) -> None:
    with _opened(file):
        pass


def decode(file: BinaryIO, full_size: bool = False) -> Image.Image:
    with _opened(file) as image:
        if not full_size:
            image.draft(None, (DRAFT_SIDE, DRAFT_SIDE))
        if (pixels := image.width * image.height) > _ROUTINE_PIXELS:
            require_memory(pixels * _BYTES_PER_PIXEL, "decoding it")
        image.load()
        # Cameras write odd tags, which Pillow may fail to read, or to write back after turning.
        with suppress(SyntaxError, TypeError, ValueError, AttributeError, struct.error):
            ImageOps.exif_transpose(image, in_place=True)
        return _as_rgb(image)


@contextmanager
def _opened(file: BinaryIO) -> Iterator[Image.Image]:
    too_large = f"it is over the limit of {MAX_PIXELS:,} pixels, or of {MAX_SIDE:,} a side"
    try:
        with Image.open(file, formats=_formats()) as image:
            if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
                raise UnreadableImageError(too_large)
            yield image
    except Image.DecompressionBombError:
        raise UnreadableImageError(too_large) from None
    except UnidentifiedImageError:
        raise UnreadableImageError("it is damaged, or in a format that Pillow lacks") from None
    except MemoryError:
        raise
    except Exception as error:  # Decoders meet damaged bytes with errors of every kind.
        raise UnreadableImageError(str(error)) from error


@cache
def _formats() -> tuple[str, ...]:
    """The content decides the format, but only among these: others may start outside programs."""
    known = Image.registered_extensions()
    return tuple(dict.fromkeys(known[suffix] for suffix in IMAGE_SUFFIXES if suffix in known))


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = Image.fromarray(_eight_bits(image))
    if image.has_transparency_data:
        page = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(page, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _eight_bits(image: Image.Image) -> np.ndarray:
    """Pillow's own conversion clips at 255, which turns a 16-bit image white."""
    values = np.asarray(image)
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format != "TIFF"):
        return (values >> 8).astype(np.uint8)
    if image.mode == "F" and values.min() >= 0 and values.max() <= 1:
        return (values * 255).round().astype(np.uint8)
    raise UnreadableImageError("its pixel values have no known range; save it with 8 or 16 bits")
