"""A user's own network or transform: building it from a config, and telling when it has changed."""

import inspect
import pkgutil
import re
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from ksse import digests
from ksse.errors import InputError, KSSEError
from ksse.storage import atomic_path

# Installed code that a model file may name without --trust-code. It only builds networks.
_BUILDERS = (
    "torch.nn.modules.",
    "torchvision.models.",
    "torchvision.transforms.",
    "timm.models._factory.",
    "timm.data.transforms",
)
_POOLED_KEYS = ("image_embeds", "pooler_output")
_HYDRA_KEYS = ("_convert_", "_recursive_")


def instantiate(node: Any) -> Any:
    """Call every `_target_` in a plain config, as Hydra would. Anything else stays as it is."""
    if isinstance(node, list):
        return [instantiate(item) for item in node]
    if not isinstance(node, Mapping):
        return node
    settings = {key: instantiate(value) for key, value in node.items()}
    if (target := settings.pop("_target_", None)) is None:
        return settings
    function, arguments = _located(target), settings.pop("_args_", ())
    try:
        return function(*arguments, **{k: v for k, v in settings.items() if k not in _HYDRA_KEYS})
    except KSSEError:
        raise
    except Exception as error:  # The user's own code may raise anything.
        raise InputError(f"{target} fails: {type(error).__name__}: {error}") from error


def require_trust(node: Any) -> None:
    """Refuse a stored config that would call installed code other than a network's builder."""
    if isinstance(node, list | Mapping):
        for inner in node.values() if isinstance(node, Mapping) else node:
            require_trust(inner)
    if isinstance(node, Mapping) and "_target_" in node:
        function = _located(node["_target_"])
        home = getattr(function, "__module__", None) or ""
        file = getattr(sys.modules.get(home), "__file__", None)
        libraries = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib")]
        is_own = file and "-packages" not in file and not file.startswith(tuple(libraries))
        if not (f"{home}.".startswith(_BUILDERS) or (is_own and home.partition(".")[0] != "ksse")):
            raise InputError(
                f"the model would call {node['_target_']} to build its backbone; if you trust "
                "the file, pass --trust-code (in Python, load_model(..., trust_code=True))"
            )


def _located(target: Any) -> Any:
    try:
        return pkgutil.resolve_name(str(target))
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"cannot find {target} ({error}): is its module installed, or on PYTHONPATH?"
        ) from error


@contextmanager
def borrowed(network: nn.Module) -> Iterator[None]:
    """Put `network` in evaluation mode, and give it back in its modes and on its device."""
    modes = {layer: layer.training for layer in network.modules()}
    device = like_inputs(network).device
    try:
        network.eval()
        yield
    finally:
        for layer, training in modes.items():
            layer.training = training
        if like_inputs(network).device != device:
            network.to(device)


def like_inputs(network: nn.Module) -> torch.Tensor:
    """A tensor with the device and the type that `network` takes."""
    tensors = chain(network.parameters(), network.buffers())
    return next((tensor for tensor in tensors if tensor.is_floating_point()), torch.empty(0))


def pooled(output: Any, count: int, name: str) -> torch.Tensor:
    """(count, D) float32. A network that ends in a pooling layer gives (count, D, 1, 1)."""
    if isinstance(output, Mapping):  # as Hugging Face's models answer
        output = next((output[key] for key in _POOLED_KEYS if key in output), output)
    if not isinstance(output, torch.Tensor):
        raise InputError(f"{name} gives a {type(output).__name__}, not one tensor of features")
    if output.ndim == 1 and count == 1:  # A bare squeeze() also drops a batch of one.
        output = output[None]
    if output.ndim < 2 or len(output) != count or any(length != 1 for length in output.shape[2:]):
        raise InputError(
            f"{name} gives the shape {tuple(output.shape[1:])}, "
            "not one pooled vector for each image"
        )
    return output.flatten(1).float()


def code_digest(
    network: nn.Module, name: str, example: np.ndarray, weights: str, cache_dir: Path
) -> str:
    """Changes with the network's layers or source, or with its output for a fixed random input.

    The output reveals changes to hooks, attributes and helper functions. Its rounding depends on
    the machine, so an output within 1e-5 of a stored one keeps that one's digest.
    """
    sources = []
    for kind in dict.fromkeys(type(layer) for layer in network.modules()):
        with suppress(OSError, TypeError):  # A class from a notebook may have no source.
            sources.append("" if kind.__module__.startswith("torch.") else inspect.getsource(kind))
    layers = re.sub(r" at 0x\w+", "", repr(network))
    code = digests.fingerprint(weights, layers, sources, example.shape, str(example.dtype))
    output = _probe(network, name, example)
    folder = cache_dir / "backbones"
    for path in sorted(folder.glob(f"{code}-*.npy")):
        with suppress(OSError, ValueError, EOFError):
            noted = np.load(path)
            if (
                noted.shape == output.shape
                and np.abs(noted - output).max() <= 1e-5 * np.abs(output).max()
            ):
                return path.stem
    path = folder / f"{code}-{digests.fingerprint(output)}.npy"
    with atomic_path(path) as scratch:
        np.save(scratch, output)
    return path.stem


def _probe(network: nn.Module, name: str, example: np.ndarray) -> np.ndarray:
    noise = torch.from_numpy(np.random.default_rng(0).normal(size=(1, *example.shape)))
    like = like_inputs(network)
    if example.dtype.kind != "f":
        noise, like = (40 * noise).abs(), torch.from_numpy(example).to(like.device)
    try:
        with borrowed(network), torch.no_grad(), torch.random.fork_rng(devices=[]):
            return pooled(network(noise.to(like)), 1, name).cpu().numpy()
    except KSSEError:
        raise
    except (RuntimeError, AssertionError, ValueError, TypeError) as error:
        raise InputError(
            f"{name} fails on an input of shape {example.shape}: {error}; give it a transform, "
            "or set backbone.size"
        ) from error
