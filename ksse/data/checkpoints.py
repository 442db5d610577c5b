"""Find a network's weights in a file, however the library that trained it has wrapped them."""

import logging
import pickle
import re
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
_MOST_STAND_INS = 200
# DINOv2's training groups the blocks into chunks: blocks.CHUNK.BLOCK.norm1.weight.
_CHUNKED_BLOCK = re.compile(r"^blocks\.\d+\.(?=\d+\.)")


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
        groups = _under_key(groups, str(key), path)
    expected = network.state_dict()
    closest = sorted(groups, key=lambda p: (-len(groups[p].keys() & expected.keys()), len(p)))
    tried = [Candidate(p, _named_in_order(groups[p], expected)) for p in closest]
    fitting = [c for c in tried if not _misfit(c.weights, network, expected)]
    if not fitting and convert is not None:
        converted = _converted(groups, closest, expected, convert)
        fitting = [c for c in converted if not _misfit(c.weights, network, expected)]
    if not fitting:
        best = max(tried, key=lambda c: len(c.weights.keys() & expected.keys()))
        under = f" under {best.prefix!r}" if best.prefix else ""
        why = _misfit(best.weights, network, expected)
        hint = _variant_hint(best.weights, expected)
        raise InputError(f"{path} does not hold weights for {name}{under}: {why}{hint}")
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
        with path.open("rb") as file:  # The hub's cache keeps files without a suffix.
            is_safetensors = file.read(9)[8:] == b"{"
        content = safetensors.torch.load_file(path) if is_safetensors else _unpickled(path)
    except Exception as error:  # Damaged and pickled files fail in many ways.
        raise InputError(f"{path} is not a .safetensors or weights-only PyTorch file") from error
    if not (tensors := dict(_flattened(content))):
        raise InputError(
            f"{path} is not a weights-only PyTorch file: "
            "save the model's state_dict(), not the model"
        )
    return tensors


def _unpickled(path: Path) -> Any:
    """torch's weights-only loader, with an inert stand-in for each class that it refuses.

    Checkpoints pickle their settings beside the weights. The loader names one obstacle at a time.
    """
    stand_ins: dict[str, type] = {}
    for _ in range(_MOST_STAND_INS):
        try:
            with torch.serialization.safe_globals([(c, name) for name, c in stand_ins.items()]):
                return torch.load(
                    path, map_location="cpu", weights_only=True, mmap=is_zipfile(path)
                )
        except pickle.UnpicklingError as error:
            if unknown := re.search(r"Unsupported global: GLOBAL (\S+)", str(error)):
                name = unknown[1] if "." in unknown[1] else f"builtins.{unknown[1]}"
                stand_ins[name] = _stand_in(name, None)
            elif filled := re.search(r"Can only (\w+) .*<stand-in ([\w.]+)>", str(error)):
                kind = list if filled[1] == "append" else OrderedDict
                stand_ins[filled[2]] = _stand_in(filled[2], kind)
            else:
                raise
    raise pickle.UnpicklingError("too many unknown classes")


def _stand_in(name: str, container: type | None) -> type:
    """A class that ignores its arguments and state. torch lets only real containers take items."""

    class Ignored:
        def __new__(cls, *_: Any) -> Any:
            return container() if container else super().__new__(cls)

        def __setstate__(self, _: Any) -> None:
            pass

    Ignored.__qualname__ = f"<stand-in {name}>"
    return Ignored


def _flattened(content: Any, prefix: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(content, torch.Tensor) and prefix:
        yield prefix.removesuffix("."), content
    elif prefix.count(".") < 32:  # A pickle may hold itself.
        if isinstance(content, list | tuple):
            content = {str(i): item for i, item in enumerate(content) if isinstance(item, Mapping)}
        for name, value in content.items() if isinstance(content, Mapping) else ():
            if isinstance(name, str):
                yield from _flattened(value, f"{prefix}{name}.")


def _by_prefix(tensors: Weights) -> dict[str, Weights]:
    groups: dict[str, Weights] = {}
    for name, tensor in tensors.items():
        parts = name.split(".")
        for depth in range(len(parts)):
            prefix = "".join(f"{part}." for part in parts[:depth])
            groups.setdefault(prefix, {})[name.removeprefix(prefix)] = tensor
    return groups


def _under_key(groups: dict[str, Weights], key: str, path: Path) -> dict[str, Weights]:
    """The key is the start of the tensors' names, or else any part of them."""
    part = f"{key.strip('.')}."
    for matches in (lambda p: p.startswith(part), lambda p: f".{part}" in p):
        if chosen := {prefix: group for prefix, group in groups.items() if matches(prefix)}:
            return chosen
    starts = ", ".join(dict.fromkeys(".".join(name.split(".")[:2]) for name in groups[""]))
    raise InputError(
        f"{path} has nothing under {key!r} (backbone.weights_key): it has {starts[:200]}"
    )


def _unchunked(weights: Weights, expected: Weights) -> Weights:
    if any(map(_CHUNKED_BLOCK.match, expected)):
        return dict(weights)
    return {_CHUNKED_BLOCK.sub("blocks.", name): tensor for name, tensor in weights.items()}


def _variant_hint(weights: Weights, expected: Weights) -> str:
    """The setting that builds a usual variant of the network, if the weights are of one."""
    stems = [tuple(w["conv1.weight"].shape[2:]) for w in (weights, expected) if "conv1.weight" in w]
    if stems == [(3, 3), (7, 7)]:
        return "; for a stem made for small images, set +backbone.small_stem=true"
    if "fc_norm.weight" in weights.keys() - expected.keys():
        return "; for a ViT that averages its tokens, set +backbone.model_kwargs.global_pool=avg"
    return ""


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
                weights = convert(_unchunked(groups[prefix], expected))
            except Exception as error:  # A filter meets foreign names with errors of every kind.
                logger.debug("timm cannot convert the tensors under %r: %s", prefix, error)
                continue
            done.append(prefix)
            yield Candidate(prefix, weights)


def _only(fitting: list[Candidate], expected: Weights, path: Path) -> Candidate:
    if averages := [c for c in fitting if c.prefix.startswith(_AVERAGES)]:
        if others := [c.prefix.rstrip(".") for c in fitting if not c.prefix.startswith(_AVERAGES)]:
            logger.warning(
                "%s holds %r and its moving average %r. As in timm, the average is used; "
                "backbone.weights_key=%s takes the other",
                *(path, others[0], averages[0].prefix.rstrip("."), others[0]),
            )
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
