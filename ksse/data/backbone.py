"""A backbone and its preprocessing, described in plain values. Nothing here loads timm."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from ksse.arrays import positive_number, whole_number
from ksse.data.cache import writing_to
from ksse.data.sources.base import existing_path, switch
from ksse.digests import fingerprint
from ksse.errors import InputError
from ksse.storage import Format, atomic_path

BACKBONE_FILE = Format("ksse-backbone", 1)
PRECISIONS = ("float32", "bfloat16", "float16")
CROP_MODES = ("center", "squash", "border")
PREPARED = "prepared"  # as a transform: the images come as the network's inputs
MAX_SIZE = 4096
MAX_CARRIED_BYTES = 500 * 10**6

# Descriptions name the feature caches. These fields are left out while they are unset, so that
# the caches written before the fields existed keep their names.
_OPTIONAL_FIELDS = (
    "crop_mode",
    "bit_depth",
    "black_level",
    "weights_key",
    "module",
    "transform",
    "code_digest",
)


@dataclass(frozen=True)
class Backbone:
    """A network as a feature extractor. What is left as None comes from the model."""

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
    bit_depth: int | None = None  # the bits that 16-bit images use; None asks the images
    weights_key: str | None = None  # which backbone to take from a checkpoint that has several
    # The user's own, each as an object or as a config with a `_target_`. A module takes the place
    # of the timm model, and a transform that of all the preprocessing above.
    module: Any = None
    transform: Any = None
    code_digest: str | None = None  # of `module`, once resolved
    black_level: int | None = None  # the offset of 16-bit images; None asks them with `bit_depth`

    def __post_init__(self) -> None:
        whole_number(self.seed, "backbone.seed", minimum=0)
        switch(self.pretrained, "backbone.pretrained")
        if self.module is not None:
            own = self.module
            name = own.get("_target_") if isinstance(own, dict) else type(own).__name__
            object.__setattr__(self, "name", str(name))
        if (
            self.bit_depth is not None
            and whole_number(self.bit_depth, "backbone.bit_depth", 8) > 16
        ):
            raise InputError(f"backbone.bit_depth must be at most 16, not {self.bit_depth}")
        if whole_number(self.black_level or 0, "backbone.black_level", 0) >= 2**16:
            raise InputError(f"backbone.black_level must be below 65536, not {self.black_level}")
        # The cache would not notice a change to a file that timm loads by itself.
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
        plain = json.dumps(vars(self), default=_as_text)
        values = json.loads(plain)
        return {k: v for k, v in values.items() if v is not None or k not in _OPTIONAL_FIELDS}

    def identity(self) -> dict[str, Any]:
        """All that the features depend on. Weights count by their digest, wherever they came from,
        and a transform by its output."""
        same: dict[str, Any] = {
            "weights_path": None,
            "weights_key": None,
            "pretrained": True,
            "seed": 0,
        }
        identity = replace(self, **same).description()
        identity.pop("module", None)
        if self.bit_depth == 16:
            del identity["bit_depth"]
        if self.transform is not None:
            identity["transform"] = PREPARED
        return identity

    def without_weights(self) -> "Backbone":
        """For weights that are about to be trained, or are stored beside the description."""
        return replace(
            self, weights_path=None, weights_key=None, pretrained=False, weights_digest=None
        )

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


def _as_text(value: Any) -> str:
    """A Python object cannot be stored, so its description only names its kind."""
    return str(value) if isinstance(value, Path | np.generic) else f"<{type(value).__name__}>"


def as_backbone(backbone: Any) -> Backbone:
    """From a `Backbone`, a timm name or a user's own module."""
    if isinstance(backbone, Backbone):
        return backbone
    if isinstance(backbone, str):
        return Backbone(backbone)
    if isinstance(backbone, torch.nn.Module):
        return Backbone(module=backbone)
    raise InputError(
        f"a backbone must be a timm name or an nn.Module, not a {type(backbone).__name__}"
    )


def saved_backbone(
    weights_path: str | Path,
    precision: str = "auto",
    bit_depth: int | None = None,
    black_level: int | None = None,
) -> Backbone:
    """The backbone in a file that `ksse pretrain` or `save_backbone` wrote."""
    path = existing_path(weights_path, "backbone.weights_path")
    described = BACKBONE_FILE.load(path)["backbone"]
    given = {"precision": precision, "bit_depth": bit_depth, "black_level": black_level}
    return Backbone(**described | given | {"weights_path": str(path)})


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
    if any(str(description.get(key)).startswith("<") for key in ("module", "transform")):
        raise InputError(
            "the model's backbone or transform was a Python object, which it could not store; "
            "give it features from ksse.extract_features"
        )
    carried, recorded = description.pop("weights_file", None), description["weights_path"]
    if weights_path is None and carried is not None:
        weights_path = cache_dir / "backbones" / (fingerprint(carried) + Path(recorded).suffix)
        if not (
            weights_path.exists() and np.array_equal(np.fromfile(weights_path, np.uint8), carried)
        ):
            with writing_to(cache_dir), atomic_path(weights_path) as scratch:
                scratch.write_bytes(carried.numpy().data)
    if weights_path is None and recorded is not None and not Path(recorded).exists():
        raise InputError(
            f"the model's backbone weights are no longer at {recorded}; "
            "give that file as --weights FILE"
        )
    return Backbone(**{**description, "weights_path": weights_path or recorded})
