"""ksse calls private parts of torch. These tests fail when a release of torch changes them."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn

import ksse
from ksse import onednn


def test_inner_products_match_float64():
    generator = torch.Generator().manual_seed(0)
    left, right = torch.randn(2, 33, 20, generator=generator)
    for pair in (left, right), (left.T, right.T), (left[::2], right[:1]):
        expected = pair[0].double() @ pair[1].double().T
        torch.testing.assert_close(onednn.inner_products(*pair), expected.float())


@pytest.mark.parametrize("activation", [nn.Identity, *onednn.ACTIVATIONS])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_packed_convolution_matches_the_plain_layers(activation, dtype):
    if not onednn.supports(dtype):
        pytest.skip(f"oneDNN has no {dtype} on this processor")
    torch.manual_seed(0)
    layer, images = nn.Conv2d(4, 6, 3, stride=2, padding=1, groups=2), torch.randn(2, 4, 9, 9)
    expected = activation()(layer(images))
    name = onednn.ACTIVATIONS.get(activation, "none")
    found = onednn.PackedConvolution(layer.to(dtype), name, dtype)(images)
    assert (found - expected).abs().max() < (1e-5 if dtype == torch.float32 else 0.03)


def test_native_bfloat16_follows_the_processors_flags():
    assert onednn.has_native_bfloat16() == ("avx512_bf16" in Path("/proc/cpuinfo").read_text())


def test_no_other_file_makes_such_calls():
    private = re.compile(r"mkldnn|torch\.(cpu|cuda|_C)\._")
    sources = Path(ksse.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if private.search(path.read_text())] == ["onednn.py"]
