import pytest

from ksse.solver.cuda import check as cuda_check
from tests.gpu.stand_in import stand_in_gpu


@pytest.fixture
def gpu(monkeypatch):
    """Two stand-in GPUs. The kernels' first-use check is slow here, and tests/solver runs it."""
    with stand_in_gpu(monkeypatch) as stand_in:
        monkeypatch.setattr(cuda_check, "check_kernels", lambda *_: 0.0)
        yield stand_in
