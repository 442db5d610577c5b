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
