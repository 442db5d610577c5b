"""Build the network that a `Backbone` describes."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import timm
import torch
from huggingface_hub import constants as hub_settings
from huggingface_hub import file_exists, try_to_load_from_cache
from timm.data import resolve_model_data_config
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from ksse.data.backbone import BACKBONE_FILE, Backbone
from ksse.data.checkpoints import Weights, choose_weights
from ksse.data.own_modules import instantiate
from ksse.digests import fingerprint
from ksse.errors import InputError

_HUB_PREFIXES = ("hf-hub:", "hf_hub:")


def create_network(backbone: Backbone, classifier: bool = False) -> nn.Module:
    """The network in float32: images in, and pooled features out, unless with its `classifier`."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(backbone.seed)
        return _own(backbone) if backbone.module is not None else _from_timm(backbone, classifier)


def resolve(backbone: Backbone, network: nn.Module) -> Backbone:
    """`backbone` with its preprocessing spelled out and its weights identified."""
    digest = fingerprint(*filter(torch.is_tensor, network.state_dict().values()))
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
    weights = {name: tensor.cpu() for name, tensor in network.state_dict().items()}
    description = resolve(backbone.without_weights(), network).description()
    BACKBONE_FILE.save(Path(path), {"backbone": description, "state_dict": weights})


def published_config(backbone: Backbone) -> dict[str, Any]:
    """What timm records of the model's weights, such as their number of classes."""
    name = _timm_name(backbone)
    if name.startswith(_HUB_PREFIXES):
        return _untrained(name, {}).pretrained_cfg
    published = timm.models.get_pretrained_cfg(name)
    return published.to_dict() if published else {}


def _timm_name(backbone: Backbone) -> str:
    """With local weights, timm's own hub models go by their plain name, which works offline."""
    if backbone.name.startswith(_HUB_PREFIXES) and (
        backbone.weights_path or not backbone.pretrained
    ):
        owner, _, model = backbone.name.partition(":")[2].partition("/")
        if owner == "timm" and timm.is_model(model):
            return model
    return backbone.name


def _own(backbone: Backbone) -> nn.Module:
    network = instantiate(backbone.module)
    if not isinstance(network, nn.Module):
        raise InputError(f"backbone.module must give an nn.Module, not a {type(network).__name__}")
    if any(map(nn.parameter.is_lazy, network.parameters())):
        raise InputError(f"{backbone.name} has lazy layers without weights; call it once first")
    if (file := backbone.weights_file()) is not None:
        chosen = choose_weights(file, network, backbone.name, backbone.weights_key, None)
        network.load_state_dict(chosen.weights, strict=False)
    return network


def _from_timm(backbone: Backbone, classifier: bool) -> nn.Module:
    name, file = _timm_name(backbone), backbone.weights_file()
    download = backbone.pretrained and file is None
    if download and backbone.small_stem:
        raise InputError("published weights do not fit backbone.small_stem; set pretrained=false")
    options = {**backbone.model_kwargs, **({} if classifier else {"num_classes": 0})}
    network = _untrained(name, options)
    published = network.pretrained_cfg
    if published.get("fixed_input_size") and backbone.size not in (
        None,
        published["input_size"][-1],
    ):
        options["img_size"] = backbone.size
        network = _untrained(name, options)
    if backbone.small_stem:
        _shrink_stem(network, name)
    if download:
        return _downloaded(name, options, published)
    if file is not None and file.suffix == ".npz":
        _load_jax_weights(network, file, name)
    elif file is not None:
        convert = None if backbone.small_stem else partial(_filtered, name, options)
        chosen = choose_weights(file, network, name, backbone.weights_key, convert)
        network.load_state_dict(chosen.weights, strict=False)  # They were checked to be whole.
    return network


def _untrained(name: str, options: dict[str, Any]) -> Any:
    hub = name.partition(":")[2].partition("@")[0] if name.startswith(_HUB_PREFIXES) else None
    try:
        _fail_fast_offline(hub)
        return timm.create_model(name, **options)
    except Exception as error:  # Each architecture rejects its arguments in its own way.
        if hub and not isinstance(error, TypeError | KeyError):
            raise InputError(
                f"could not get {name} ({type(error).__name__}); {_hub_advice(hub)}"
            ) from error
        raise InputError(f"timm cannot build the backbone {name!r}: {error}") from error


def _hub_advice(hub: str) -> str:
    """Such a name takes its architecture from the hub too, so a weights file is not enough."""
    return (
        f"check the name, or without a network run `hf download {hub}` on another machine, copy "
        f"its folder into {hub_settings.HF_HUB_CACHE} and set HF_HUB_OFFLINE=1; or set "
        "backbone.name to the architecture in its config.json, with backbone.weights_path=FILE"
    )


def _fail_fast_offline(hub: str | None) -> None:
    """With no network this fails at once, where the download would retry for minutes."""
    if hub and not Path(hub_settings.HF_HUB_CACHE, "models--" + hub.replace("/", "--")).exists():
        file_exists(hub, "model.safetensors")


def _downloaded(name: str, options: dict[str, Any], published: dict[str, Any]) -> nn.Module:
    if not any(published.get(source) for source in ("hf_hub_id", "url", "file")):
        raise InputError(f"timm has no weights for {name}; give yours as backbone.weights_path")
    hub = published.get("hf_hub_id")
    file = published.get("hf_hub_filename") or "model.safetensors"
    try:
        if hub and (cached := _in_hub_cache(hub, file)):
            options = options | {"pretrained_cfg_overlay": {"file": cached, "source": ""}}
        else:
            _fail_fast_offline(hub and hub.partition("@")[0])
        return timm.create_model(name, pretrained=True, **options)
    except Exception as error:  # The hub's client raises errors from several HTTP libraries.
        origin = f"{file} from https://huggingface.co/{hub}" if hub else published["url"]
        raise InputError(
            f"could not get the weights of {name} ({type(error).__name__}); without a network, "
            f"fetch {origin} on another machine and pass backbone.weights_path=FILE "
            "(for predict, --weights FILE)"
        ) from error


def _in_hub_cache(hub: str, file: str) -> str | None:
    """An earlier download, which needs no request. timm prefers a file's safetensors twin."""
    repository, _, revision = hub.partition("@")
    for name in (file.replace("pytorch_model.bin", "model.safetensors"), file):
        path = try_to_load_from_cache(repository, name, hub_settings.HF_HUB_CACHE, revision or None)
        if isinstance(path, str):
            return path
    return None


def _filtered(name: str, options: dict[str, Any], weights: Weights) -> Weights:
    """`weights` through timm's own checkpoint filter, which renames and resamples a download."""
    source = {"state_dict": weights, "source": ""}
    with _load_reports() as reports:
        network = timm.create_model(name, True, pretrained_cfg_overlay=source, **options)
    # timm loads leniently once the classifier is gone, and would leave missing layers random.
    if missing := reports[-1].missing_keys:
        raise KeyError(missing[0])
    return network.state_dict() | dict.fromkeys(reports[-1].unexpected_keys, torch.empty(0))


@contextmanager
def _load_reports() -> Iterator[list[Any]]:
    """The missing and unexpected keys of any module that is built and loaded meanwhile."""
    reports: list[Any] = []
    with ExitStack() as undo:

        def watch(parent: nn.Module, *_: Any) -> None:
            undo.enter_context(
                parent.register_load_state_dict_post_hook(lambda _, keys: reports.append(keys))
            )

        undo.enter_context(register_module_module_registration_hook(watch))
        timm_logger = logging.getLogger("timm")
        undo.callback(timm_logger.setLevel, timm_logger.level)
        timm_logger.setLevel(logging.ERROR)
        yield reports


def _load_jax_weights(network: nn.Module, file: Path, name: str) -> None:
    try:
        timm.models.load_checkpoint(network, str(file))
    except Exception as error:  # Each architecture has a reader of its own.
        raise InputError(f"{file} does not hold weights for {name}: {error}") from error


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
