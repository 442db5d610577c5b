import pytest

from ksse.solver.backends import resolve_backend
from tests.solver.emulation import emulate_gpu


@pytest.fixture(params=["torch", "numba", "emulated-cuda", "cuda"])
def backend(request, monkeypatch):
    """Every operator takes every test that asks for this fixture."""
    if request.param == "cuda" and resolve_backend("auto") != "cuda":
        pytest.skip("needs a GPU and CuPy")
    if request.param == "emulated-cuda":
        emulate_gpu(monkeypatch)
    return request.param.removeprefix("emulated-")
