"""Bring an image to a backbone's input size, as timm's evaluation transform does."""

import math
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.nn import functional

from ksse.data.backbone import Backbone

# The filters for which torch has vectorised kernels. They match Pillow's up to rounding.
TORCH_FILTERS = ("bilinear", "bicubic")

# Scaling all of an image pays only while it is at most this many times the part that is kept.
_MAX_WASTE = 4

# An image up to this size crosses to a GPU as it is, which spares the host most of its work.
_DEVICE_SIDE = 128


class Span(NamedTuple):
    """What happens along one axis: the image is scaled, and then cropped or padded."""

    scaled: int
    kept: slice  # of the scaled image
    placed: slice  # in the output


def spans(backbone: Backbone, height: int, width: int) -> tuple[Span, Span]:
    """Rows, then columns, rounded as timm and torchvision round them."""
    target = math.floor(backbone.side / backbone.crop_share)
    if backbone.crop_mode == "squash":
        scaled = [target, target]
    elif backbone.crop_mode == "border":
        ratio = max(height, width) / target
        scaled = [max(1, round(length / ratio)) for length in (height, width)]
    else:
        scaled = [int(target * length / min(height, width)) for length in (height, width)]
    return _centred(scaled[0], backbone.side), _centred(scaled[1], backbone.side)


def resize(backbone: Backbone, image: Image.Image) -> np.ndarray:
    """(side, side, 3) uint8, from an RGB image."""
    side = backbone.side
    if backbone.crop_mode is None:
        return np.asarray(_resize_square(backbone, image))
    rows, columns = spans(backbone, image.height, image.width)
    kept = _kept_part(backbone, image, rows, columns)
    if kept.shape[:2] == (side, side):
        return kept
    padded = np.zeros((side, side, 3), np.uint8)
    if backbone.crop_mode == "border":
        padded[:] = [round(255 * value) for value in backbone.mean or ()]
    padded[rows.placed, columns.placed] = kept
    return padded


def suits_device(backbone: Backbone, height: int, width: int) -> bool:
    small = max(height, width) <= min(_DEVICE_SIDE, backbone.side // 2)
    linear = backbone.crop_mode in ("center", "squash") and backbone.interpolation in TORCH_FILTERS
    return small and linear and max(height, width) <= _MAX_WASTE * min(height, width)


class DeviceResizer:
    """`resize` for a stack of small images on any device, as two matrix products."""

    def __init__(self, backbone: Backbone) -> None:
        self.backbone = backbone
        self._filters: dict[tuple[int, int], torch.Tensor] = {}

    def __call__(self, pixels: torch.Tensor) -> torch.Tensor:
        """(n, H, W, 3) uint8 in, and (n, side, side, 3) uint8 out."""
        count, height, width, _ = pixels.shape
        side = self.backbone.side
        if (height, width) == (side, side):
            return pixels
        rows, columns = spans(self.backbone, height, width)
        # As in Pillow, the rows are scaled first, and each pass is rounded.
        wide = pixels.transpose(2, 3).float() @ self._filter(width, columns, pixels.device).T
        wide = _levels(wide).transpose(2, 3).reshape(count, height, 3 * side)
        square = self._filter(height, rows, pixels.device) @ wide
        return _levels(square).to(torch.uint8).view(count, side, side, 3)

    def _filter(self, length: int, span: Span, device: torch.device) -> torch.Tensor:
        """(side, length): the weight of each source pixel in each output pixel."""
        if (key := (length, span.scaled)) not in self._filters:
            mode, shape = str(self.backbone.interpolation), (span.scaled, length)
            scaled = functional.interpolate(
                torch.eye(length)[None, None], shape, mode=mode, antialias=True
            )
            weights = torch.zeros(self.backbone.side, length)
            weights[span.placed] = scaled[0, 0, span.kept]
            self._filters[key] = weights.to(device)
        return self._filters[key]


def _levels(values: torch.Tensor) -> torch.Tensor:
    return values.round_().clamp_(0, 255)


def _centred(scaled: int, side: int) -> Span:
    if scaled < side:
        start = (side - scaled) // 2
        return Span(scaled, slice(0, scaled), slice(start, start + scaled))
    start = round((scaled - side) / 2)
    return Span(scaled, slice(start, start + side), slice(0, side))


def _kept_part(backbone: Backbone, image: Image.Image, rows: Span, columns: Span) -> np.ndarray:
    affordable = rows.scaled * columns.scaled <= _MAX_WASTE * backbone.side**2
    if affordable and backbone.interpolation in TORCH_FILTERS:
        pixels = torch.from_numpy(np.array(image))[None].permute(0, 3, 1, 2)
        shape = rows.scaled, columns.scaled
        scaled = functional.interpolate(pixels, shape, mode=backbone.interpolation, antialias=True)
        return scaled[0].permute(1, 2, 0).numpy()[rows.kept, columns.kept]
    # Pillow computes only the kept box, so a long, thin image never becomes a huge one.
    left, right = (x * image.width / columns.scaled for x in _ends(columns.kept))
    top, bottom = (y * image.height / rows.scaled for y in _ends(rows.kept))
    size = columns.kept.stop - columns.kept.start, rows.kept.stop - rows.kept.start
    return np.asarray(image.resize(size, backbone.resampling(), (left, top, right, bottom)))


def _ends(part: slice) -> tuple[int, int]:
    return part.start, part.stop


def _resize_square(backbone: Backbone, image: Image.Image) -> Image.Image:
    """The whole image, or a centred square of it. Stored models depend on these exact pixels."""
    width, height = image.size
    box = None
    if backbone.crop is not None:
        side = min(width, height) * backbone.crop_share
        box = ((width - side) / 2, (height - side) / 2, (width + side) / 2, (height + side) / 2)
    return image.resize((backbone.side,) * 2, backbone.resampling(), box, reducing_gap=3)
