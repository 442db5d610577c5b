"""Find a network's weights in a file, however the library that trained it has wrapped them."""

import logging
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import is_zipfile

import safetensors.torch
import torch
from torch import nn

from ksse.errors import InputError

logger = logging.getLogger(__name__)

Weights = dict[str, torch.Tensor]
# Gives the tensors under the network's own names and shapes, or raises if it cannot.
Converter = Callable[[Weights], Weights]

# timm's training script saves an average beside the weights, and timm evaluates the average.
_AVERAGES = ("state_dict_ema.", "model_ema.")
# A tensor of such a name belongs to a backbone, so a network without it is another architecture.
_BACKBONE_PARTS = ("cls_token", "dist_token", "reg_token", "register_tokens", "norm_pre")
_MOST_CONVERSIONS = 8


class Candidate(NamedTuple):
    prefix: str
    weights: Weights  # all that lies under it, heads included, by the network's names


def choose_weights(
    path: Path, network: nn.Module, name: str, key: str | None, convert: Converter | None
) -> Candidate:
    """The one set of tensors in the file that is all of `network`, with at most heads to spare."""
    tensors = read_tensors(path)
    groups = _by_prefix(tensors)
    if key is not None:
        groups = {p: group for p, group in groups.items() if f".{str(key).strip('.')}." in f".{p}"}
        if not groups:
            starts = ", ".join(dict.fromkeys(".".join(n.split(".")[:2]) for n in tensors))
            raise InputError(
                f"{path} has nothing under {key!r} (backbone.weights_key): it has {starts[:200]}"
            )
    expected = network.state_dict()
    closest = sorted(groups, key=lambda p: (-len(groups[p].keys() & expected.keys()), len(p)))
    tried = [Candidate(p, _named_in_order(groups[p], expected)) for p in closest]
    fitting = [c for c in tried if not _misfit(c.weights, network, expected)]
    if not fitting and convert is not None:
        fitting = [
            c
            for c in _converted(groups, closest, expected, convert)
            if not _misfit(c.weights, network, expected)
        ]
    if not fitting:
        best = max(tried, key=lambda c: len(c.weights.keys() & expected.keys()))
        under = f" under {best.prefix!r}" if best.prefix else ""
        why = _misfit(best.weights, network, expected)
        raise InputError(f"{path} does not hold weights for {name}{under}: {why}")
    chosen = _only(fitting, expected, path)
    taken = len(chosen.weights.keys() & expected.keys())
    spare = [n for n in tensors if not n.startswith(chosen.prefix)]
    spare += [chosen.prefix + n for n in chosen.weights if n not in expected]
    logger.info(
        "Took %d tensors%s from %s%s",
        taken,
        f" under {chosen.prefix.rstrip('.')!r}" if chosen.prefix else "",
        path,
        f", and left {len(spare)}, such as {spare[0]}" if spare else "",
    )
    return chosen


def read_tensors(path: Path) -> Weights:
    """Every tensor in the file, under its dotted path. No code in the file is run."""
    try:
        if path.suffix == ".safetensors":
            content = safetensors.torch.load_file(path)
        else:
            named = (
                torch.serialization.get_unsafe_globals_in_checkpoint(path)
                if is_zipfile(path)
                else ["argparse.Namespace"]
            )
            with torch.serialization.safe_globals([(_stand_in(name), name) for name in named]):
                content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # Damaged and pickled files fail in many ways.
        raise InputError(f"{path} is not a .safetensors or weights-only PyTorch file") from error
    if not (tensors := dict(_flattened(content))):
        raise InputError(
            f"{path} is not a weights-only PyTorch file: "
            "save the model's state_dict(), not the model"
        )
    return tensors


def _stand_in(name: str) -> type:
    """An inert class in place of one that a checkpoint's settings were pickled with."""

    class Ignored:
        def __new__(cls, *_: Any) -> Any:
            # torch only lets a real dictionary take items.
            is_mapping = name.lower().endswith(("dict", "cfgnode"))
            return OrderedDict() if is_mapping else super().__new__(cls)

        def __setstate__(self, _: Any) -> None:
            pass

    return Ignored


def _flattened(content: Any, prefix: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(content, Mapping) and prefix.count(".") < 32:  # A pickle may hold itself.
        for name, value in content.items():
            if isinstance(value, torch.Tensor):
                yield f"{prefix}{name}", value
            elif isinstance(name, str):
                yield from _flattened(value, f"{prefix}{name}.")


def _by_prefix(tensors: Weights) -> dict[str, Weights]:
    groups: dict[str, Weights] = {}
    for name, tensor in tensors.items():
        parts = name.split(".")
        for depth in range(len(parts)):
            prefix = "".join(f"{part}." for part in parts[:depth])
            groups.setdefault(prefix, {})[name.removeprefix(prefix)] = tensor
    return groups


def _top(name: str) -> str:
    return name.partition(".")[0]


def _named_in_order(weights: Weights, expected: Weights) -> Weights:
    """`nn.Sequential(*resnet.children())` numbers the layers, in the order of their names."""
    numbers = set(map(_top, weights))
    if not all(map(str.isdigit, numbers)) or weights.keys() & expected.keys():
        return weights
    names = dict(zip(sorted(numbers, key=int), dict.fromkeys(map(_top, expected)), strict=False))
    return {names.get(_top(n), _top(n)) + n.removeprefix(_top(n)): t for n, t in weights.items()}


def _misfit(weights: Weights, network: nn.Module, expected: Weights) -> str | None:
    """Why `weights` are not the whole of `network`."""
    for name, tensor in expected.items():
        if name not in weights:
            if not name.endswith("num_batches_tracked"):  # Older files lack this counter.
                return f"it lacks {name}"
        elif isinstance(tensor, torch.Tensor) and weights[name].shape != tensor.shape:
            return f"{name} has shape {tuple(weights[name].shape)}, not {tuple(tensor.shape)}"
    classifiers = getattr(network, "pretrained_cfg", {}).get("classifier") or ()
    heads = [classifiers] if isinstance(classifiers, str) else classifiers
    body = {*map(_top, expected), *_BACKBONE_PARTS} - set(map(_top, heads))
    surplus = (name for name in weights if name not in expected and _top(name) in body)
    return next((f"it also has {name}, of a larger network" for name in surplus), None)


def _converted(
    groups: dict[str, Weights], closest: list[str], expected: Weights, convert: Converter
) -> Iterator[Candidate]:
    """Try the groups that have about as many values as the network, or more."""
    needed = sum(tensor.numel() for tensor in expected.values()) / 2
    large = [p for p in closest if sum(t.numel() for t in groups[p].values()) >= needed]
    done: list[str] = []
    for prefix in large[:_MOST_CONVERSIONS]:
        if not any(prefix.startswith(other) or other.startswith(prefix) for other in done):
            try:
                weights = convert(dict(groups[prefix]))
            except Exception as error:  # A filter meets foreign names with errors of every kind.
                logger.debug("timm cannot convert the tensors under %r: %s", prefix, error)
                continue
            done.append(prefix)
            yield Candidate(prefix, weights)


def _only(fitting: list[Candidate], expected: Weights, path: Path) -> Candidate:
    if averages := [c for c in fitting if c.prefix.startswith(_AVERAGES)]:
        fitting = averages
    first = fitting[0].weights
    shared = first.keys() & expected.keys()
    if all(torch.equal(first[n], c.weights.get(n, first[n])) for c in fitting[1:] for n in shared):
        return fitting[0]
    names = sorted(candidate.prefix.rstrip(".") for candidate in fitting)
    raise InputError(
        f"{path} holds {len(names)} backbones that fit, {' and '.join(map(repr, names))}; "
        f"choose one, as with backbone.weights_key={names[-1]}"
    )
