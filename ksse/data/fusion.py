"""Rewrite a frozen network so that it gives the same features in fewer passes over memory.

Batch norms fold into the convolutions before them. On a CPU, each convolution and its activation
then become one oneDNN call, on weights that are laid out once.
"""

import logging
import operator
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from ksse import onednn

logger = logging.getLogger(__name__)


def fuse(network: nn.Module, device: torch.device, dtype: torch.dtype) -> nn.Module:
    """An inference-only form of `network`, which is used up. Call it under autocast to `dtype`."""
    network.eval().requires_grad_(False)
    try:
        traced = fx.symbolic_trace(network)
    except Exception as error:  # Tracing runs the model's own code, which may raise anything.
        logger.debug("%s runs unfused: %s", type(network).__name__, error)
        return network.to(device)
    _drop_idle_steps(traced)
    _fold_batch_norms(traced)
    _drop_idle_steps(traced)
    traced.to(device)
    for layer in traced.modules():
        if type(layer) in (nn.Conv2d, nn.Linear):  # Autocast would convert these at every call.
            layer.to(dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
    if device.type == "cpu" and onednn.supports(dtype):
        _pack_convolutions(traced, dtype)
    traced.recompile()
    return traced


def _layer(traced: fx.GraphModule, node: fx.Node | None) -> nn.Module | None:
    if node is None or node.op != "call_module":
        return None
    return traced.get_submodule(str(node.target))


def _bypass(traced: fx.GraphModule, node: Any) -> None:
    node.replace_all_uses_with(node.args[0])
    traced.graph.erase_node(node)


def _convolutions(traced: fx.GraphModule) -> Iterator[tuple[fx.Node, nn.Conv2d, fx.Node | None]]:
    """Plain convolutions that are used in one place, with the step that alone reads each."""
    nodes = list(traced.graph.nodes)
    uses = Counter(node.target for node in nodes if node.op == "call_module")
    uses.update(node.target.rpartition(".")[0] for node in nodes if node.op == "get_attr")
    for node in nodes:
        layer = _layer(traced, node)
        if type(layer) is nn.Conv2d and uses[node.target] == 1:
            yield node, layer, next(iter(node.users)) if len(node.users) == 1 else None


def _drop_idle_steps(traced: fx.GraphModule) -> None:
    """Shape checks and identities stand between the layers that could be joined."""
    for node in reversed(list(traced.graph.nodes)):
        pure = node.op == "get_attr" or node.target in (getattr, operator.eq)
        if (pure and not node.users) or node.target is torch._assert:
            traced.graph.erase_node(node)
        elif isinstance(_layer(traced, node), nn.Identity | nn.Dropout):
            _bypass(traced, node)


def _fold_batch_norms(traced: fx.GraphModule) -> None:
    for _, layer, reader in _convolutions(traced):
        if statistics := _batch_norm_statistics(traced, reader):
            layer.weight, layer.bias = fuse_conv_bn_weights(layer.weight, layer.bias, *statistics)
            _bypass(traced, reader)


def _batch_norm_statistics(traced: fx.GraphModule, node: Any) -> tuple[Any, ...] | None:
    """Mean, variance, epsilon, scale and shift, if `node` is a batch norm with fixed ones."""
    norm = _layer(traced, node)
    if type(norm) is nn.BatchNorm2d and norm.track_running_stats:
        return norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
    if node is None or node.target is not nn.functional.batch_norm or node.kwargs["training"]:
        return None
    sources = (*node.args[1:], node.kwargs["weight"], node.kwargs["bias"])
    if any(getattr(source, "op", None) != "get_attr" for source in sources):
        return None
    mean, variance, scale, shift = (operator.attrgetter(s.target)(traced) for s in sources)
    return mean, variance, node.kwargs["eps"], scale, shift


def _pack_convolutions(traced: fx.GraphModule, dtype: torch.dtype) -> None:
    for node, layer, reader in _convolutions(traced):
        if layer.padding_mode != "zeros" or isinstance(layer.padding, str):
            continue
        activation = onednn.ACTIVATIONS.get(type(_layer(traced, reader)), "none")
        if activation != "none":
            _bypass(traced, reader)
        node.target = f"packed_{node.name}"  # A nested name costs a look-up a level, each call.
        traced.add_module(node.target, onednn.PackedConvolution(layer, activation, dtype))
