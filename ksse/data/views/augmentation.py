"""Which crop and colours each view gets: torchvision's distributions, drawn for a whole batch."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ksse.errors import InputError

_CROP_ATTEMPTS = 10
BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)
NO_JITTER = -1

# One view's fate. A crop is kept as shares until the image's size is known.
VIEW = np.dtype(
    [
        ("area", float, _CROP_ATTEMPTS),
        ("aspect", float, _CROP_ATTEMPTS),
        ("corner", float, 2),
        ("flip", bool),
        ("order", int, 4),  # of the four colour changes
        ("factors", np.float32, 4),
        ("grayscale", bool),
        ("blur", np.float32),  # its standard deviation in pixels; 0 for none
    ]
)


@dataclass(frozen=True)
class Augmentation:
    """RandomResizedCrop, RandomHorizontalFlip, ColorJitter, RandomGrayscale and GaussianBlur."""

    crop_scale: Sequence[float] = (0.2, 1.0)
    crop_ratio: Sequence[float] = (3 / 4, 4 / 3)
    flip_probability: float = 0.5
    jitter: Sequence[float] = (0.4, 0.4, 0.4, 0.1)  # brightness, contrast, saturation, hue
    jitter_probability: float = 0.8
    grayscale_probability: float = 0.2
    blur_probability: float = 0.0
    blur_sigma: Sequence[float] = (0.1, 2.0)

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name.endswith("probability"):
                valid, wanted = _are_numbers([value], 1) and value <= 1, "from 0 to 1"
            elif name == "jitter":
                valid = _are_numbers(value, 4) and value[HUE] <= 0.5
                wanted = "[brightness, contrast, saturation, hue], with hue at most 0.5"
            else:
                limit = 1 if name == "crop_scale" else np.inf
                valid = _are_numbers(value, 2) and 0 < value[0] <= value[1] <= limit
                wanted = f"[low, high] with 0 < low <= high <= {limit}"
            if not valid:
                raise InputError(f"augmentation.{name} must be {wanted}, not {value!r}")

    def draw(self, random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        """An array of independent `VIEW` records."""
        views = np.zeros(shape, VIEW)

        def uniform(field: str, low: Any, high: Any) -> np.ndarray:
            return random.uniform(low, high, views[field].shape)

        def chance(probability: float) -> np.ndarray:
            return random.random(shape) < probability

        views["area"] = uniform("area", *self.crop_scale)
        views["aspect"] = np.exp(uniform("aspect", *np.log(self.crop_ratio)))
        views["corner"] = uniform("corner", 0, 1)
        views["flip"] = chance(self.flip_probability)
        order = uniform("order", 0, 1).argsort()
        views["order"] = np.where(chance(self.jitter_probability)[..., None], order, NO_JITTER)
        neutral = np.array([1, 1, 1, 0])
        lowest = np.maximum(neutral - self.jitter, [0, 0, 0, -0.5])
        views["factors"] = uniform("factors", lowest, neutral + self.jitter)
        views["grayscale"] = chance(self.grayscale_probability)
        views["blur"] = uniform("blur", *self.blur_sigma) * chance(self.blur_probability)
        return views

    def boxes(self, views: np.ndarray, height: int, width: int) -> np.ndarray:
        """(V, 4) rows of top, left, height, width: the first attempt that fits, else the centre."""
        whole = np.array([height, width])
        area = views["area"] * height * width
        attempts = np.sqrt(np.stack([area / views["aspect"], area * views["aspect"]], -1)).round()
        fits = ((attempts > 0) & (attempts <= whole)).all(-1)
        sides = attempts[np.arange(len(views)), fits.argmax(1)]
        corners = np.floor(views["corner"] * (whole - sides + 1))
        narrowest, widest = self.crop_ratio
        central = np.minimum(whole, np.round([width / narrowest, height * widest]).clip(min=1))
        fallback = np.concatenate([(whole - central) // 2, central])
        return np.where(fits.any(1)[:, None], np.hstack([corners, sides]), fallback).astype(int)


def _are_numbers(values: Any, count: int) -> bool:
    return (
        isinstance(values, Sequence)
        and len(values) == count
        and all(isinstance(value, numbers.Real) and 0 <= float(value) < np.inf for value in values)
    )
