"""A backbone and its preprocessing, described in plain values. Nothing here loads timm."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from ksse.arrays import positive_number, whole_number
from ksse.data.sources.base import existing_path, switch
from ksse.digests import fingerprint
from ksse.errors import InputError
from ksse.storage import Format, atomic_path

BACKBONE_FILE = Format("ksse-backbone", 1)
PRECISIONS = ("float32", "bfloat16", "float16")
CROP_MODES = ("center", "squash", "border")
MAX_SIZE = 4096
MAX_CARRIED_BYTES = 500 * 10**6

# Descriptions name the feature caches. These fields are left out while they are unset, so that
# the caches written before the fields existed keep their names.
_OPTIONAL_FIELDS = ("crop_mode",)


@dataclass(frozen=True)
class Backbone:
    """A timm model as a feature extractor. What is left as None comes from the model."""

    name: str = "efficientnet_b4.ra2_in1k"
    weights_path: str | Path | None = None
    pretrained: bool = True  # without this or `weights_path`, the weights are drawn from `seed`
    seed: int = 0
    model_kwargs: dict[str, Any] = field(default_factory=dict)
    small_stem: bool = False  # a 3 x 3 first convolution with no stride or pooling
    size: int | None = None
    # "auto" is the weights' own crop, None the whole image, a number that share of the short side.
    crop: float | str | None = "auto"
    interpolation: str | None = None
    mean: list[float] | None = None
    std: list[float] | None = None
    precision: str = "auto"
    weights_digest: str | None = None  # if set, other weights are refused
    crop_mode: str | None = None  # how timm applies `crop`; "auto" fills it in

    def __post_init__(self) -> None:
        whole_number(self.seed, "backbone.seed", minimum=0)
        switch(self.pretrained, "backbone.pretrained")
        # The cache would not notice a change to weights that timm fetched behind its back.
        if str(self.name).startswith("local-dir:") or any(
            key.startswith(("checkpoint_path", "pretrained")) for key in self.model_kwargs
        ):
            raise InputError(
                "name the architecture, and give local weights as backbone.weights_path"
            )
        if self.size is not None and whole_number(self.size, "backbone.size") > MAX_SIZE:
            raise InputError(f"backbone.size must be at most {MAX_SIZE}, not {self.size}")
        if self.crop_mode not in (None, *CROP_MODES):
            choices = ", ".join(CROP_MODES)
            raise InputError(f"backbone.crop_mode must be {choices}, not {self.crop_mode!r}")
        if isinstance(self.crop, str) and self.crop != "auto":
            raise InputError(f"backbone.crop must be auto, null or a number, not {self.crop!r}")
        share = 1 if self.crop in (None, "auto") else positive_number(self.crop, "backbone.crop")
        if share > 1 and self.crop_mode is None:  # timm pads the images of a few weights.
            raise InputError(f"backbone.crop must be at most 1, not {self.crop}")
        if self.precision not in ("auto", *PRECISIONS):
            choices = ", ".join(PRECISIONS)
            raise InputError(f"backbone.precision must be auto, {choices}, not {self.precision!r}")
        self.resampling()
        for name, values in {"mean": self.mean, "std": self.std}.items():
            if values is not None and not (isinstance(values, list | tuple) and len(values) == 3):
                raise InputError(f"backbone.{name} must list three numbers, not {values!r}")

    def description(self) -> dict[str, Any]:
        """JSON values, from which `Backbone(**description)` builds this again."""
        values = json.loads(json.dumps(asdict(self), default=str))
        return {k: v for k, v in values.items() if v is not None or k not in _OPTIONAL_FIELDS}

    def weights_file(self) -> Path | None:
        if self.weights_path is None:
            return None
        path = existing_path(self.weights_path, "backbone.weights_path")
        if not path.is_file():
            raise InputError(f"backbone.weights_path must be a file, but {path} is a folder")
        return path

    @property
    def side(self) -> int:
        if self.size is None:
            raise InputError("backbone.size is not known until the backbone is resolved")
        return self.size

    @property
    def crop_share(self) -> float:
        if isinstance(self.crop, str):
            raise InputError("backbone.crop is not known until the backbone is resolved")
        return self.crop or 1.0

    def resampling(self) -> Image.Resampling:
        try:
            return Image.Resampling[str(self.interpolation or "bicubic").upper()]
        except KeyError:
            raise InputError(f"Pillow has no interpolation {self.interpolation!r}") from None


def saved_backbone(weights_path: str | Path, precision: str = "auto") -> Backbone:
    """The backbone in a file that `ksse pretrain` or `save_backbone` wrote."""
    path = existing_path(weights_path, "backbone.weights_path")
    described = BACKBONE_FILE.load(path)["backbone"]
    return Backbone(**{**described, "weights_path": str(path), "precision": precision})


def with_weights(description: dict[str, Any]) -> dict[str, Any]:
    """A description for a model file. Published weights go by name; a local file goes along."""
    path = description["weights_path"]
    if path is None or Path(path).stat().st_size > MAX_CARRIED_BYTES:
        return description
    return {**description, "weights_file": torch.from_numpy(np.fromfile(path, np.uint8))}


def carried_backbone(
    stored: dict[str, Any], cache_dir: Path, weights_path: str | Path | None = None
) -> Backbone:
    """The backbone that `with_weights` described, with its weights from `weights_path` if given."""
    description = dict(stored)
    carried, recorded = description.pop("weights_file", None), description["weights_path"]
    if weights_path is None and carried is not None:
        weights_path = cache_dir / "backbones" / (fingerprint(carried) + Path(recorded).suffix)
        if not weights_path.exists():
            with atomic_path(weights_path) as scratch:
                scratch.write_bytes(carried.numpy().data)
    if weights_path is None and recorded is not None and not Path(recorded).exists():
        raise InputError(
            f"the model's backbone weights are no longer at {recorded}; "
            "give that file as --weights FILE"
        )
    return Backbone(**{**description, "weights_path": weights_path or recorded})
