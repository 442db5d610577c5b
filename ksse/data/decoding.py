"""Image files, however they were saved, as upright 8-bit RGB."""

import os
import struct
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import import_module
from typing import Any, BinaryIO, NamedTuple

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

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".avif", ".heic", ".heif"),
)

_PAGED_FORMATS = ("TIFF", "GIF", "WEBP", "PNG", "AVIF")
_RAW_TAGS = {330, 50706}  # TIFF's SubIFDs and DNGVersion
_OTHER_BYTE = {
    f"{bands};16{order}": f"{bands};16{other}"
    for bands in ("RGB", "RGBA", "RGBX")
    for order, other in [("B", "L"), ("L", "B"), ("N", "B" if sys.byteorder == "little" else "L")]
} | {"LA;16B": "RGBA"}

# MAX_PIXELS takes the place of this warning, which Pillow gives at half the size.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", "(Possibly c|C)orrupt EXIF data", module="PIL")


class UnreadableImageError(InputError):
    """Says why an image cannot be read. Whoever knows the image's name adds it."""


class Scale(NamedTuple):
    """How the values of 16-bit images map to 8 bits. The names are those of `Backbone`."""

    bit_depth: int = 16
    black_level: int = 0


FULL_SCALE = Scale()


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


def holds_image(path: str) -> bool:
    """Whether a file of an unknown suffix begins as an image does."""
    try:
        with open(path, "rb") as file:  # noqa: PTH123
            if _is_heic(file):
                return True
            with Image.open(file, formats=_formats()) as image:
                # Of a camera's RAW file, which is a TIFF, Pillow would read the preview.
                tags = getattr(image, "tag_v2", ())
                return not (tags and (_RAW_TAGS & set(tags) or path.lower().endswith(".cr2")))
    except Image.DecompressionBombError:
        return True  # It is named later, with the limit.
    except Exception:  # Decoders meet foreign bytes with errors of every kind.
        return False


def check_header(file: BinaryIO) -> tuple[int, int, int]:
    """The image's `extremes`, for which only a 16-bit one is decoded, and its number of pages."""
    with _opened(file) as image:
        pages = 1
        if image.format in _PAGED_FORMATS:
            with suppress(Exception):  # The first page may be sound whatever follows it.
                pages = getattr(image, "n_frames", 1)
        if not (image.mode.startswith("I") or _wide_colour(image)):
            return 0, 0, pages
    return *extremes(_pixels(file, full_size=True)), pages


def decode(file: BinaryIO, full_size: bool = False, scale: Scale = FULL_SCALE) -> Image.Image:
    return as_rgb(_pixels(file, full_size), scale)


def pixels_of(image: Image.Image) -> np.ndarray:
    """A caller's own image, upright, as 8-bit RGB or with its 16 bits. It is left as it was."""
    try:
        upright = image.copy()
    except (OSError, ValueError) as error:
        raise UnreadableImageError(str(error)) from error
    pixels = _values(_upright(upright))
    return pixels if isinstance(pixels, np.ndarray) else np.asarray(as_rgb(pixels))


def extremes(pixels: Image.Image | np.ndarray) -> tuple[int, int]:
    """The darkest and the brightest value (at least 1) of a 16-bit image; zeros for any other.

    65,535 does not count: it marks dead pixels and missing data, whatever the camera's depth.
    """
    if not isinstance(pixels, np.ndarray) or pixels.dtype == np.uint8:
        return 0, 0
    colours = pixels[..., :3] if pixels.ndim == 3 else pixels
    return int(colours.min()), max(1, int((colours + np.uint16(1)).max()) - 1)


def as_rgb(pixels: Image.Image | np.ndarray, scale: Scale = FULL_SCALE) -> Image.Image:
    if isinstance(pixels, np.ndarray) and pixels.dtype != np.uint8:
        above = np.maximum(pixels, scale.black_level) - scale.black_level
        levels = np.minimum(above >> (scale.bit_depth - 8), 255).astype(np.uint8)
        if pixels.ndim == 3 and pixels.shape[2] == 4:
            levels[..., 3] = pixels[..., 3] >> 8  # Opacity has the full range.
        pixels = levels
    image = Image.fromarray(pixels) if isinstance(pixels, np.ndarray) else pixels
    if image.has_transparency_data:
        page = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(page, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _pixels(file: BinaryIO, full_size: bool) -> Image.Image | np.ndarray:
    """The upright image, or an array where Pillow's conversion would clip or drop its low bits."""
    with _opened(file) as image:
        if not full_size:
            image.draft(None, (DRAFT_SIDE, DRAFT_SIDE))
        if (pixels := image.width * image.height) > _ROUTINE_PIXELS:
            require_memory(pixels * _BYTES_PER_PIXEL, "decoding it")
        layout = _wide_colour(image)
        image.load()
        if layout is None:
            return _values(_upright(image))
        high = np.asarray(_upright(image))
    with _opened(file) as image:
        # Pillow keeps the high byte of 16-bit colour. Told the other byte order, it gives the low.
        other = _OTHER_BYTE[layout]
        image.tile = [
            tile._replace(args=other if isinstance(tile.args, str) else (other, *tile.args[1:]))
            for tile in image.tile
        ]
        low = np.asarray(_upright(image))
    return high.astype(np.uint16) << 8 | (low[..., [1, 1, 1, 3]] if layout == "LA;16B" else low)


def _wide_colour(image: Any) -> str | None:
    """Pillow's name for the layout of a file with 16 bits a colour, until it is loaded."""
    if image.format not in ("PNG", "TIFF") or not image.tile:
        return None
    arguments = image.tile[0].args
    layout = arguments if isinstance(arguments, str) else arguments[0]
    return layout if layout in _OTHER_BYTE else None


def _upright(image: Image.Image) -> Image.Image:
    image.load()
    # Cameras write odd tags, which Pillow may fail to read, or to write back after turning.
    with suppress(SyntaxError, TypeError, ValueError, AttributeError, struct.error):
        ImageOps.exif_transpose(image, in_place=True)
    return image


def _values(image: Image.Image) -> Image.Image | np.ndarray:
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.asarray(image)
    if values.min() >= 0 and values.max() <= (1 if image.mode == "F" else 65_535):
        return (
            (values * 255).round().astype(np.uint8)
            if image.mode == "F"
            else values.astype(np.uint16)
        )
    raise UnreadableImageError("its pixel values have no known range; save it with 8 or 16 bits")


def _is_heic(file: BinaryIO) -> bool:
    file.seek(0)
    return file.read(12)[4:] in (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypmif1", b"ftypmsf1")


@contextmanager
def _opened(file: BinaryIO) -> Iterator[Any]:
    too_large = f"it is over the limit of {MAX_PIXELS:,} pixels, or of {MAX_SIDE:,} a side"
    try:
        with Image.open(file, formats=_formats()) as image:
            if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
                raise UnreadableImageError(too_large)
            yield image
    except Image.DecompressionBombError:
        raise UnreadableImageError(too_large) from None
    except UnidentifiedImageError:
        if _is_heic(file) and "HEIF" not in _formats():
            raise UnreadableImageError(
                "it is HEIC; run `pip install pillow-heif` to read it"
            ) from None
        raise UnreadableImageError("it is damaged, or in a format that Pillow lacks") from None
    except MemoryError:
        raise
    except Exception as error:  # Decoders meet damaged bytes with errors of every kind.
        raise UnreadableImageError(str(error)) from error


@cache
def _formats() -> tuple[str, ...]:
    """The content decides the format, but only among these: others may start outside programs."""
    with suppress(ImportError):
        import_module("pillow_heif").register_heif_opener()
    known = Image.registered_extensions()
    return tuple(dict.fromkeys(known[suffix] for suffix in IMAGE_SUFFIXES if suffix in known))
