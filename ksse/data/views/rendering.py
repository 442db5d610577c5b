"""Apply each view's own settings to a whole batch at once, on the batch's device.

torchvision gives every image of a batch the same settings, so it needs a loop over images.
The settings stay on the host, so nothing here waits for a GPU.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import conv2d, pad

from ksse.data.views.augmentation import BRIGHTNESS, CONTRAST, HUE, SATURATION


class RawViews(NamedTuple):
    pixels: torch.Tensor  # (V, 1 or 3, H, W) uint8
    views: np.ndarray | None = None  # (V,) VIEW records; None leaves the images as they are
    boxes: np.ndarray | None = None  # (V, 4); None if the pixels are cropped already


def render(raw: RawViews, size: int) -> torch.Tensor:
    """(V, channels, size, size) float32 images in [0, 1]."""
    images, views = raw.pixels / 255, raw.views
    if views is None:
        return images
    with torch.autocast(images.device.type, enabled=False):
        if raw.boxes is not None:
            top, left, height, width = _beside(images, raw.boxes).T
            vertical = _resampling(top, height, images.shape[2], size)
            horizontal = _resampling(left, width, images.shape[3], size)
            images = vertical[:, None] @ images @ horizontal.mT[:, None]
        _change(images, views["flip"], lambda chosen: chosen.flip(-1))
        changes = _COLOUR_CHANGES if images.shape[1] == 3 else _GRAY_CHANGES
        for turn in views["order"].T:
            for kind, change in changes.items():
                _change(images, turn == kind, change, views["factors"][:, kind])
        if images.shape[1] == 3:
            _change(images, views["grayscale"], lambda chosen: _gray(chosen).expand_as(chosen))
        _change(images, views["blur"] > 0, _blur, views["blur"])
    return images


def _beside(images: torch.Tensor, values: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(values).to(images.device, non_blocking=True)


def _change(
    images: torch.Tensor,
    mask: np.ndarray,
    change: Callable[..., torch.Tensor],
    *amounts: np.ndarray,
) -> None:
    if mask.any():
        rows = _beside(images, np.flatnonzero(mask))
        own = [_beside(images, amount[mask]).view(-1, 1, 1, 1) for amount in amounts]
        images.index_copy_(0, rows, change(images.index_select(0, rows), *own))


def _resampling(start: torch.Tensor, length: torch.Tensor, source: int, size: int) -> torch.Tensor:
    """(V, size, source) matrices that cut one axis and resize it, bilinearly with antialiasing."""
    positions = torch.arange(source, device=start.device) + 0.5 - start[:, None, None]
    inside = (positions > 0) & (positions < length[:, None, None])
    step = length[:, None, None] / size
    centres = (torch.arange(size, device=start.device)[:, None] + 0.5) * step
    distances = (positions.masked_fill(~inside, torch.inf) - centres).abs_()
    weights = (step.clamp(min=1) - distances).clamp_(min=0)
    return weights.div_(weights.sum(2, keepdim=True))


def _gray(images: torch.Tensor) -> torch.Tensor:
    if images.shape[1] == 1:
        return images
    red, green, blue = images.split(1, 1)
    return red.mul(0.2989).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def _brightness(images: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
    return images.mul_(factor).clamp_(0, 1)


def _contrast(images: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
    base = _gray(images).mean((2, 3), keepdim=True) * (1 - factor)
    return images.mul_(factor).add_(base).clamp_(0, 1)


def _saturation(images: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
    base = _gray(images).mul_(1 - factor)
    return images.mul_(factor).add_(base).clamp_(0, 1)


def _hue(images: torch.Tensor, turn: torch.Tensor) -> torch.Tensor:
    """A change of hue keeps each pixel's largest and smallest channel values."""
    red, green, blue = images.split(1, 1)
    value = red.maximum(green).maximum(blue)
    least = red.minimum(green).minimum(blue)
    chroma = value - least
    # Sides of the colour hexagon between red and the pixel; green - blue says which way round.
    from_red = (green + blue + value - red - 2 * least).div_(chroma.clamp(min=1e-12))
    hue = from_red.copysign_(green - blue).add_(6 * turn)
    away = hue - torch.arange(0, 6, 2, device=images.device).view(3, 1, 1)
    away = away.sub_(away.div(6).round_(), alpha=6).abs_()
    return away.sub_(1).clamp_(0, 1).mul_(-chroma).add_(value)


def _blur(images: torch.Tensor, sigma: torch.Tensor) -> torch.Tensor:
    """The kernel spans a tenth of the image, as in SimCLR."""
    reach = max(1, images.shape[-1] // 20)
    offsets = torch.arange(-reach, reach + 1, device=images.device)
    kernels = (-((offsets / sigma) ** 2) / 2).softmax(-1).repeat_interleave(images.shape[1], 0)
    planes = pad(images, [reach] * 4, mode="reflect").flatten(0, 1)
    for kernel in (kernels, kernels.mT):
        planes = conv2d(planes, kernel, groups=len(planes))
    return planes.view_as(images)


_GRAY_CHANGES = {BRIGHTNESS: _brightness, CONTRAST: _contrast}
_COLOUR_CHANGES = {**_GRAY_CHANGES, SATURATION: _saturation, HUE: _hue}
