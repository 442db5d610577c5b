"""Build the timm network that a `Backbone` describes."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import timm
import torch
from huggingface_hub import constants as hub_settings
from huggingface_hub import file_exists
from timm.data import resolve_model_data_config
from torch import nn

from ksse.data.backbone import BACKBONE_FILE, Backbone
from ksse.digests import fingerprint
from ksse.errors import InputError


def create_network(backbone: Backbone) -> nn.Module:
    """The network without its classifier, in float32: images in, pooled features out."""
    weights = backbone.weights_file()
    download = backbone.pretrained and weights is None
    if download and backbone.small_stem:
        raise InputError("published weights do not fit backbone.small_stem; set pretrained=false")
    options = {**backbone.model_kwargs, "num_classes": 0}
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(backbone.seed)
        network = _untrained(backbone.name, options)
        published = network.pretrained_cfg
        if published.get("fixed_input_size") and backbone.size not in (
            None,
            published["input_size"][-1],
        ):
            options["img_size"] = backbone.size
            network = _untrained(backbone.name, options)
        if backbone.small_stem:
            _shrink_stem(network, backbone.name)
        if download:
            network = _downloaded(backbone.name, options, published)
    if weights is not None:
        _load_weights(network, weights, backbone.name)
    return network


def resolve(backbone: Backbone, network: nn.Module) -> Backbone:
    """`backbone` with its preprocessing spelled out and its weights identified."""
    digest = fingerprint(*network.state_dict().values())
    if backbone.weights_digest not in (None, digest):
        raise InputError(
            f"{backbone.weights_path or backbone.name} does not hold the weights that were used "
            "before, so its features would not match; supply the original weights file"
        )
    published = resolve_model_data_config(network)
    if backbone.crop == "auto":
        mode = backbone.crop_mode or published["crop_mode"]
        backbone = replace(backbone, crop=float(published["crop_pct"]), crop_mode=mode)
    return replace(
        backbone,
        size=backbone.size or published["input_size"][-1],
        interpolation=backbone.interpolation or published["interpolation"],
        mean=[float(value) for value in backbone.mean or published["mean"]],
        std=[float(value) for value in backbone.std or published["std"]],
        weights_digest=digest,
    )


def save_backbone(path: Path, network: nn.Module, backbone: Backbone) -> None:
    """Write weights and description together, for `saved_backbone` to read."""
    trained = replace(backbone, weights_path=None, pretrained=False, weights_digest=None)
    weights = {name: tensor.cpu() for name, tensor in network.state_dict().items()}
    description = resolve(trained, network).description()
    BACKBONE_FILE.save(Path(path), {"backbone": description, "state_dict": weights})


def _untrained(name: str, options: dict[str, Any]) -> Any:
    try:
        return timm.create_model(name, **options)
    except Exception as error:  # Each architecture rejects its arguments in its own way.
        raise InputError(f"timm cannot build the backbone {name!r}: {error}") from error


def _downloaded(name: str, options: dict[str, Any], published: dict[str, Any]) -> nn.Module:
    if not any(published.get(source) for source in ("hf_hub_id", "url", "file")):
        raise InputError(f"timm has no weights for {name}; give yours as backbone.weights_path")
    hub = published.get("hf_hub_id")
    try:
        if (
            hub
            and not Path(hub_settings.HF_HUB_CACHE, "models--" + hub.replace("/", "--")).exists()
        ):
            # With no network this fails at once, where the download would retry for minutes.
            file_exists(hub, "model.safetensors")
        return timm.create_model(name, pretrained=True, **options)
    except Exception as error:  # The hub's client raises errors from several HTTP libraries.
        origin = f"model.safetensors from https://huggingface.co/{hub}" if hub else published["url"]
        raise InputError(
            f"could not get the weights of {name} ({type(error).__name__}); without a network, "
            f"fetch {origin} on another machine and pass backbone.weights_path=FILE "
            "(for predict, --weights FILE)"
        ) from error


def _shrink_stem(network: Any, name: str) -> None:
    location = network.pretrained_cfg.get("first_conv")
    first = network.get_submodule(location) if isinstance(location, str) else None
    if not isinstance(first, nn.Conv2d) or network.pretrained_cfg.get("fixed_input_size"):
        raise InputError(f"{name} has no convolutional stem for backbone.small_stem to replace")
    stem = nn.Conv2d(
        first.in_channels, first.out_channels, 3, padding=1, bias=first.bias is not None
    )
    nn.init.kaiming_normal_(stem.weight, mode="fan_out", nonlinearity="relu")
    network.set_submodule(location, stem)
    if hasattr(network, "maxpool"):
        network.maxpool = nn.Identity()


def _load_weights(network: Any, path: Path, name: str) -> None:
    """timm's own loading is lenient once the classifier is gone, and would leave layers random."""
    try:
        weights = timm.models.load_state_dict(str(path), weights_only=True)
    except Exception as error:  # Damaged and pickled files fail in many ways.
        raise InputError(f"{path} is not a .safetensors or weights-only PyTorch file") from error
    classifiers = network.pretrained_cfg.get("classifier") or ()
    heads = [classifiers] if isinstance(classifiers, str) else classifiers
    expected = network.state_dict()
    weights = {
        key: value
        for key, value in weights.items()
        if key in expected or key.rpartition(".")[0] not in heads
    }
    try:
        network.load_state_dict(weights)
    except RuntimeError as error:
        detail = str(error).splitlines()[1].strip()[:120]
        raise InputError(f"{path} does not hold weights for {name}: {detail}...") from error
