import itertools
import math

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import ksse
from ksse.contrastive.losses import InfoNCELoss, SpectralContrastiveLoss
from ksse.contrastive.projection import RadiusProjection, create_projector
from ksse.errors import InputError


def views(size, dimension, dtype=torch.float64):
    generator = torch.Generator().manual_seed(size * dimension)
    z1, noise = torch.randn(2, size, dimension, generator=generator, dtype=torch.float64)
    return z1.to(dtype).requires_grad_(), (z1 + 0.3 * noise).to(dtype).requires_grad_()


def algorithm_one(z1, z2):
    size = len(z1)
    pull = sum(z1[i] @ z2[i] for i in range(size))
    push = sum((z1[i] @ z2[j]) ** 2 for i, j in itertools.permutations(range(size), 2))
    return -2 * pull / size + push / (size * (size - 1))


def simclr(z1, z2, temperature=0.5):
    z = [row / row.norm() for row in (*z1, *z2)]
    total = 0
    for i, anchor in enumerate(z):
        others = sum((anchor @ z[j] / temperature).exp() for j in range(len(z)) if j != i)
        total = total + others.log() - anchor @ z[(i + len(z1)) % len(z)] / temperature
    return total / len(z)


@pytest.mark.parametrize("shape", [(2, 1), (2, 9), (6, 6), (7, 6), (20, 3)])
@pytest.mark.parametrize(
    ("loss", "formula"), [(ksse.SpectralContrastiveLoss(), algorithm_one), (InfoNCELoss(), simclr)]
)
def test_value_and_gradients_follow_the_formula(loss, formula, shape):
    pair = views(*shape)
    found, expected = loss(*pair), formula(*pair)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        torch.autograd.grad(found, pair), torch.autograd.grad(expected, pair)
    )


def test_numpy_inputs():
    z1, z2 = (z.detach() for z in views(5, 3))
    found = SpectralContrastiveLoss()(z1.numpy()[::-1], z2.numpy()[::-1])
    torch.testing.assert_close(found, algorithm_one(z1, z2))


def test_large_batches_never_form_a_batch_by_batch_matrix():
    sizes = []

    class RecordSizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            sizes.append(result.numel() if torch.is_tensor(result) else 0)
            return result

    pair = views(500, 8)
    with RecordSizes():
        SpectralContrastiveLoss()(*pair).backward()
    assert max(sizes) == 500 * 8


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("shape", [(16, 64), (600, 16)])
@pytest.mark.parametrize("loss", [SpectralContrastiveLoss(), InfoNCELoss(0.05)])
def test_mixed_precision_costs_no_accuracy(loss, shape, dtype):
    # Squared products of these rows are far beyond float16's range.
    pair = [(10 * z).detach().to(dtype).requires_grad_() for z in views(*shape)]
    with torch.autocast("cpu", dtype):
        found = loss(*pair)
    found.backward()
    expected = loss(*(z.double() for z in pair))
    assert found.dtype == torch.float32
    assert found.item() == pytest.approx(expected.item(), rel=1e-5, abs=1e-6)
    assert all(z.grad.isfinite().all() for z in pair)


@pytest.mark.parametrize("shapes", [[(4, 3), (5, 3)], [(4,), (4,)], [(1, 3), (1, 3)]])
def test_unusable_batches_are_refused(shapes):
    with pytest.raises(InputError):
        SpectralContrastiveLoss()(*(np.ones(shape) for shape in shapes))


@pytest.mark.parametrize(("onto", "norms"), [("sphere", [0, 2, 2]), ("ball", [0, 0.5, 2])])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_projection(onto, norms, dtype):
    z = torch.tensor([[0, 0], [0.3, 0.4], [45_000, 60_000]], dtype=dtype, requires_grad=True)
    projected = RadiusProjection(mu=4, onto=onto)(z)
    expected = torch.tensor(norms)[:, None] * torch.tensor([0.6, 0.8])
    torch.testing.assert_close(projected.float(), expected, atol=1e-3, rtol=0)
    projected.sum().backward()
    assert z.grad.isfinite().all()


def test_projector_has_the_widths_and_radius_asked_for():
    projector = create_projector(5, [7, 3], mu=3, onto="sphere")
    z = projector(torch.randn(6, 5))
    assert [tuple(p.shape) for p in projector.parameters() if p.ndim == 2] == [(7, 5), (3, 7)]
    torch.testing.assert_close(z.norm(dim=1), torch.full((6,), math.sqrt(3)))
    assert z.min() < 0


@pytest.mark.parametrize(
    "arguments", [([4], 0, "ball"), ([4], 1, "cube"), ([], 1, "ball"), ([0], 1, "ball")]
)
def test_impossible_projectors_are_refused(arguments):
    with pytest.raises(InputError):
        create_projector(4, *arguments)
