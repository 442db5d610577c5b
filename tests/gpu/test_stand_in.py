"""The stand-in refuses what a GPU refuses, so planted device bugs fail."""

import numpy as np
import pytest
import torch

from ksse import qc_graph, solve_channels
from ksse.solver import torch_operator
from ksse.solver.cuda.operator import CudaOperator
from ksse.solver.operator import Operator
from tests.gpu.stand_in import DeviceError
from tests.solver.problems import mixed_channels

BUGS = {
    "mixed with the host": lambda x: x + torch.ones(4),
    "mixed GPUs": lambda x: x * x.to("cuda:0"),
    "concatenated": lambda x: torch.cat([x, torch.ones(4)]),
    "numpy": lambda x: x[1:].numpy(),
    "asarray": np.asarray,
    "GPU indices into the host": lambda x: torch.ones(4)[x.long()],
    "host values at indices": lambda x: x.__setitem__(np.arange(2), torch.ones(2)),
    "host indices to gather": lambda x: x.gather(0, torch.arange(2)),
    "host layer": lambda x: torch.nn.Linear(4, 2)(x),
    "host generator": lambda x: torch.randn(3, device=x.device, generator=torch.Generator()),
    "float atomics": lambda x: x.index_add(0, x.long(), x / 3),
    "no such GPU": lambda x: x.to("cuda:2"),
}


@pytest.mark.parametrize("bug", BUGS)
def test_refuses(gpu, bug):
    with pytest.raises(DeviceError):
        BUGS[bug](torch.ones(4, device="cuda:1"))


def test_allows_what_cuda_allows(gpu):
    x = torch.arange(4.0).cuda(1)
    x[:2] = torch.ones(2)
    assert (x[torch.tensor([0, 3])] * torch.tensor(2.0)).cpu().numpy().tolist() == [2, 6]
    layer = torch.nn.Linear(4, 2).to("cuda:1")
    layer(x).sum().backward()
    assert layer.weight.grad.device == x.view(2, 2).T.device == torch.device("cuda:1")
    assert gpu.touched == {1}


def test_counts_bytes_and_memory(gpu):
    gpu.memory = 1000
    x = torch.ones(100).to("cuda")
    (x[:10] + 1).cpu()
    assert (gpu.uploaded, gpu.downloaded, gpu.waits, gpu.peak) == (400, 40, 1, 440)
    with pytest.raises(torch.OutOfMemoryError):
        x.repeat(2)
    del x
    assert torch.cuda.mem_get_info() == (1000, 1000)


@pytest.mark.parametrize(
    ("backend", "owner", "name", "planted"),
    [
        ("cuda", CudaOperator, "_upload", lambda _, a, kind: torch.from_numpy(a.astype(kind))),
        ("cuda", Operator, "histogram", lambda _, x, grid: torch.ones(len(x), grid.cells)),
        ("torch", torch_operator, "_to_host", lambda values: values.double().numpy()),
    ],
)
def test_a_bug_planted_in_the_solver_fails(gpu, monkeypatch, backend, owner, name, planted):
    monkeypatch.setattr(owner, name, planted)
    with pytest.raises(DeviceError):
        solve_channels(torch.tensor(mixed_channels(40)).cuda(), qc_graph(40, 4), backend=backend)
