"""Every private torch call that ksse makes. tests/test_onednn.py fails if torch changes one."""

from typing import Any

import torch
from torch import nn

ACTIVATIONS: dict[type, str] = {nn.ReLU: "relu", nn.SiLU: "swish"}


def inner_products(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """`left @ right.T`. On AMD processors oneDNN computes it twice as fast as torch's default."""
    if left.is_cpu and left.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        # The public route, through `to_mkldnn`, would copy a transposed operand on every call.
        return torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")
    return left @ right.T


class PackedConvolution(nn.Module):
    """A convolution and its activation in one call, on weights that are laid out once."""

    def __init__(self, layer: nn.Conv2d, activation: str, dtype: torch.dtype) -> None:
        super().__init__()
        self.geometry = (layer.padding, layer.stride, layer.dilation, layer.groups)
        self.activation = activation
        self.dtype = dtype
        self.weight = layer.weight.data
        self.bias = None if layer.bias is None else layer.bias.data

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        onednn = torch.ops.mkldnn
        if not self.weight.is_mkldnn:  # The best layout depends on the input's shape.
            self.weight = onednn._reorder_convolution_weight(self.weight, *self.geometry, x.shape)
        x = x.to(self.dtype, memory_format=torch.channels_last)
        return onednn._convolution_pointwise(
            x, self.weight, self.bias, *self.geometry, self.activation, [], ""
        )


def supports(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available() or not torch.cpu._is_avx2_supported():
        return False
    return dtype == torch.float32 or (
        dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


def kernel_settings() -> list[Any]:
    """Each has an `fp32_precision`, by which oneDNN may round float32."""
    settings: Any = torch.backends.mkldnn
    return [settings.conv, settings.matmul]


def has_native_bfloat16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()
