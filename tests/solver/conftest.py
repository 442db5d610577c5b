import pytest
import torch

from tests.solver.emulation import emulate_gpu


@pytest.fixture(params=["torch", "numba", "emulated-cuda", "cuda"])
def backend(request, monkeypatch):
    """Every operator takes every test that asks for this fixture."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if request.param == "emulated-cuda":
        emulate_gpu(monkeypatch)
    return request.param.removeprefix("emulated-")
