"""Images as Python holds them: paths, PIL images, arrays, tensors, or a `Dataset` of them."""

import io
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
import xxhash
from PIL import Image

from ksse import digests
from ksse.data import decoding
from ksse.data.decoding import UnreadableImageError
from ksse.data.images import ImageChain, Images, Reading, read_encoded, read_file
from ksse.errors import InputError

_SAMPLE = 32  # images from which to tell whether a data set is normalised
# The keys of an item that is a dict, as Hugging Face's data sets and WebDataset give them.
_IMAGE_KEYS = ("image", "img", "pixel_values", "jpg", "png", "bytes", "path")
_LABEL_KEYS = ("label", "labels", "target", "cls")


class ImageList(Images):
    """Anything with a length and items. An item is an image, or begins with one."""

    def __init__(self, items: Any, origin: str, rows: np.ndarray | None = None) -> None:
        self.items, self.origin = items, origin
        self.rows = np.arange(len(items)) if rows is None else rows

    def __len__(self) -> int:
        return len(self.rows)

    def name(self, row: int) -> str:
        return f"{self.origin} image {self.rows[row]}"

    def item(self, row: int) -> Any:
        try:
            return image_of(self.items[int(self.rows[row])])
        except OSError as error:
            raise UnreadableImageError(str(error)) from error

    def read(self, row: int) -> Reading:
        return self.reading_of(self.item(row), row)

    def reading_of(self, item: Any, row: int) -> Reading:
        if isinstance(item, str | os.PathLike):
            return read_file(os.fspath(item))
        if isinstance(item, bytes):
            return read_encoded(item)
        if isinstance(item, Image.Image):
            pixels = decoding.pixels_of(item)
        else:
            pixels = _whole_pixels(item, self.name(row))
        key = xxhash.xxh3_128_digest(f"{pixels.dtype}{pixels.shape}".encode() + pixels.tobytes())
        return Reading(pixels, key, pixels.nbytes, *decoding.extremes(pixels))

    def decode(self, row: int, content: Any, full_size: bool = False) -> Image.Image:
        if isinstance(content, bytes):
            return decoding.decode(io.BytesIO(content), full_size, self.scale)
        return decoding.as_rgb(content, self.scale)

    def take(self, rows: np.ndarray) -> "ImageList":
        return ImageList(self.items, self.origin, self.rows[rows])

    def is_deep(self) -> bool:
        """Whether the images may have more than 8 bits, going by the first."""
        try:
            item = self.item(0)
            return isinstance(item, str | os.PathLike | bytes) or (
                not _is_float(item) and self.reading_of(item, 0).peak > 0
            )
        except UnreadableImageError:
            return True

    def is_prepared(self, any_tensor: bool) -> bool:
        """Whether the items are a network's inputs already: normalised, or else float tensors."""
        for row in np.unique(np.linspace(0, len(self) - 1, _SAMPLE, dtype=int)).tolist():
            try:
                item = self.item(row)
            except UnreadableImageError:
                continue
            if not _is_float(item):
                return False
            if (any_tensor and isinstance(item, torch.Tensor)) or item.min() < 0:
                return True
        return False


class TransformedImages(Images):
    """The network's inputs under a user's transform, each with the digest of its image.

    An input is known by its own digest, so the cache is right whatever the transform does.
    Without a transform, the items are the inputs.
    """

    def __init__(self, images: Images, transform: Callable[[Any], Any] | None) -> None:
        self.images, self.transform = ImageChain(images.leaves()), transform
        self.origin = images.origin

    def __len__(self) -> int:
        return len(self.images)

    def name(self, row: int) -> str:
        return self.images.name(row)

    def read(self, row: int) -> Reading:
        part, place = self.images.locate(row)
        item = part.item(place) if isinstance(part, ImageList) else None
        content = None
        if not (_is_float(item) and (self.transform is None or isinstance(item, torch.Tensor))):
            if self.transform is None:
                raise InputError(
                    f"{self.name(row)} is a plain image, but the backbone was given tensors that "
                    "were prepared already; give every image as such a float tensor"
                )
            stored = (
                part.reading_of(item, place) if isinstance(part, ImageList) else part.read(place)
            )
            item = part.decode(place, stored.content, full_size=True)
            # Splits are drawn by this digest, which must be the same for every backbone.
            reducible = min(item.size) >= 2 * decoding.DRAFT_SIDE
            content = digests.pixel_digest(
                part.decode(place, stored.content) if reducible else item
            )
        inputs = item if self.transform is None else self.transform(item)
        if isinstance(inputs, Mapping) and "pixel_values" in inputs:  # Hugging Face's batch of one
            inputs = inputs["pixel_values"][0]
        if not isinstance(inputs, torch.Tensor | np.ndarray):
            raise InputError(
                f"the transform gives a {type(inputs).__name__}, not a tensor; "
                "end it with ToTensor()"
            )
        inputs = torch.as_tensor(inputs).detach().cpu()
        values = (inputs.float() if inputs.is_floating_point() else inputs).numpy()
        key = xxhash.xxh3_128_digest(
            f"input {values.dtype}{values.shape}".encode() + values.tobytes()
        )
        return Reading((values, content or key), key, values.nbytes)

    def decode(self, row: int, content: Any, full_size: bool = False) -> Image.Image:
        raise TypeError("a network's input is no image")


def image_of(item: Any) -> Any:
    if isinstance(item, Mapping):
        found = next((item[key] for key in _IMAGE_KEYS if item.get(key) is not None), None)
        return item if found is None else image_of(found)
    if isinstance(item, io.BytesIO):
        return item.getvalue()
    return item[0] if isinstance(item, tuple | list) and item else item


def label_of(item: Any, name: str) -> Any:
    if isinstance(item, Mapping) and (keys := [key for key in _LABEL_KEYS if key in item]):
        label = item[keys[0]]
    elif isinstance(item, tuple | list) and len(item) > 1:
        label = item[1]
    else:
        raise InputError(f"{name} has no label: each item must be an (image, label) pair")
    if isinstance(label, torch.Tensor | np.ndarray | np.generic | list | tuple):
        if (values := np.asarray(label)).size != 1:
            raise InputError(f"{name} has a label of shape {values.shape}, not one class")
        label = values.item()
    return int(label) if isinstance(label, float) and label.is_integer() else label


def listed_files(dataset: Any) -> list[str] | None:
    """The paths of a plain `ImageFolder`, whose files are known without reading them again."""
    kind = type(dataset)
    if (kind.__module__, kind.__name__) != ("torchvision.datasets.folder", "ImageFolder"):
        return None
    if dataset.transform is not None or dataset.loader.__module__ != kind.__module__:
        return None
    return [os.path.abspath(path) for path, _ in dataset.samples]  # noqa: PTH100


def _is_float(item: Any) -> bool:
    if isinstance(item, torch.Tensor):
        return item.is_floating_point()
    return isinstance(item, np.ndarray) and item.dtype.kind == "f"


def _whole_pixels(item: Any, name: str) -> np.ndarray:
    """(H, W) or (H, W, channels), as uint8 or uint16."""
    if not isinstance(item, torch.Tensor | np.ndarray):
        raise InputError(f"{name} is a {type(item).__name__}, not a path, a PIL image or an array")
    from_torch = isinstance(item, torch.Tensor)
    if isinstance(item, torch.Tensor):
        item = (item.float() if item.is_floating_point() else item).numpy(force=True)
    first, last = (item.ndim == 3 and item.shape[axis] in (1, 3, 4) for axis in (0, 2))
    if item.size == 0 or not (item.ndim == 2 or first or last):
        raise InputError(f"{name} has shape {item.shape}, not (H, W), (H, W, 3) or (3, H, W)")
    if first and (from_torch or not last):
        item = item.transpose(1, 2, 0)
    if item.ndim == 3 and item.shape[2] == 1:
        item = item[..., 0]
    if item.dtype in (np.uint8, np.uint16):
        return item
    low, high = item.min(), item.max()
    if item.dtype.kind in "fb" and low >= 0 and high <= 1:
        return (item.astype(np.float32) * 255).round().astype(np.uint8)
    if low >= 0 and high <= 255 and not (item % 1).any():
        return item.astype(np.uint8)
    raise InputError(
        f"{name} has values from {low:.3g} to {high:.3g}; give uint8 or uint16 pixels, or floats "
        "from 0 to 1"
    )
