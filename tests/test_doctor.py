import re

import torch

from ksse.cli.commands import doctor
from ksse.devices import cuda_works
from ksse.solver.cuda import runtime as cuda_runtime
from tests.solver.emulation import emulate_gpu


def test_reports_versions_and_the_cpu_back_end(capsys):
    lacks_cupy = cuda_works() and cuda_runtime.cupy_problem() is not None
    assert doctor.main([]) == int(lacks_cupy)
    output = capsys.readouterr().out
    assert re.search(rf"torch +{torch.__version__.partition('+')[0]}", output)
    assert re.search("numba back end +ok", output)


def test_a_wrong_kernel_is_reported_and_fails_the_command(monkeypatch, capsys):
    emulate_gpu(monkeypatch, lambda source: source.replace("ahead - side)", "side - 1)"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(cuda_runtime, "cupy_problem", lambda: "emulated")
    assert doctor.main([]) == 1
    assert re.search("cuda back end +FAILED: the CUDA kernels differ", capsys.readouterr().out)
