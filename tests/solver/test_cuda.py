"""The CUDA kernels, as far as they can be tested without a GPU."""

import re
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from ksse import GaussianAffinity, PaperAffinity, qc_graph, solve_channels
from ksse.errors import BackendError
from ksse.resources import shipped_directory
from ksse.solver.cuda import check as cuda_check
from ksse.solver.cuda import operator as cuda_operator
from ksse.solver.cuda import runtime as cuda_runtime
from ksse.solver.operator import ROUND_STEPS, Batch, StoppingRule
from tests import truth
from tests.solver.emulation import check_arguments, emulate_gpu, signatures
from tests.solver.nvrtc import compile_kernels
from tests.solver.problems import GRAPHS, mixed_channels

SOURCES = {path.name: path.read_text() for path in shipped_directory("kernels").glob("*.cu")}
SOURCES |= {
    a.formula: cuda_runtime.kernel_source(a.formula) for a in (PaperAffinity(), GaussianAffinity())
}
CPU = torch.device("cpu")


@pytest.mark.skipif(torch.version.cuda is None, reason="needs the NVRTC of a CUDA build of torch")
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize("name", SOURCES)
def test_compiles_without_spills(name, architecture):
    _, log = compile_kernels(SOURCES[name], architecture)
    spills = re.findall(r"(\d+) bytes spill (?:stores|loads)", log)
    assert spills == ["0"] * 2 * len(signatures(SOURCES[name])) != []


def test_a_round_fits_the_kernels_tables():
    assert int(re.search(r"MAX_STEPS = (\d+)", SOURCES["lanczos.cu"])[1]) >= ROUND_STEPS


def test_the_signature_check_rejects_wrong_arguments():
    parameters = signatures(SOURCES["lanczos.cu"])["slopes"][:3]
    right = [torch.zeros(1).long(), torch.zeros(1).int(), np.int32(0)]
    check_arguments(parameters, right)
    for wrong in ([right[1], *right[1:]], [*right[:2], np.int64(0)], right[:2]):
        with pytest.raises((AssertionError, ValueError)):
            check_arguments(parameters, wrong)


PLANTED_BUGS = {
    "wrap-around": ("min(ahead, ahead - side)", "min(ahead, side - 1)"),
    "ragged tile": ("first + WARP * q < side)", "first + WARP * q < side - 1)"),
    "barrier": (
        "product[node] = sum.x; });\n            __syncthreads();",
        "product[node] = sum.x; });",
    ),
}


@pytest.mark.parametrize("bug", PLANTED_BUGS)
def test_a_planted_bug_fails_the_first_use_check_and_the_contract(monkeypatch, bug):
    right, wrong = PLANTED_BUGS[bug]
    assert right in SOURCES["lanczos.cu"]
    emulate_gpu(monkeypatch, lambda source: source.replace(right, wrong))
    graph = GRAPHS["weight-8"]()
    features = mixed_channels(graph.size)[:, :1]
    with pytest.raises(BackendError, match="differ from the torch operator"):
        solve_channels(features, graph, backend="cuda")
    monkeypatch.setattr(cuda_check, "check_kernels", lambda *_: 0.0)
    solution = solve_channels(features, graph, backend="cuda", max_rounds=8, strict=False)
    with pytest.raises(AssertionError):
        assert solution.status == ["converged"]
        truth.check_solution(solution, features, graph)


def test_full_blocks_loop_over_several_tiles(monkeypatch):
    emulate_gpu(monkeypatch)
    graph = qc_graph(4500, 12)
    assert cuda_operator.CudaOperator(graph, PaperAffinity(), CPU).threads == 1024
    features = mixed_channels(graph.size)[:, :1]
    solution = solve_channels(features, graph, backend="cuda")
    assert solution.status == ["converged"]
    truth.check_solution(solution, features, graph)


def test_rows_past_two_to_the_31_elements(monkeypatch, tmp_path):
    emulate_gpu(monkeypatch)
    graph = qc_graph(300, 6)
    operator = cuda_operator.CudaOperator(graph, PaperAffinity(), CPU)
    rows = np.array([0, 2**31 // graph.size + 1])
    count = rows[1] + 1
    # Sparse files: only the pages of the two rows ever exist.
    values, iterate, scale = (
        torch.from_numpy(np.memmap(tmp_path / name, np.float32, "w+", shape=(count, graph.size)))
        for name in "abc"
    )
    values[rows] = iterate[rows] = torch.from_numpy(mixed_channels(graph.size)[:, 0])
    mean, std, largest = (np.broadcast_to(value, count) for value in (-0.5, 0.2, 2.5))
    batch = Batch(values, mean, std, largest, iterate, scale)
    beta = np.full(2, 0.1)
    found = operator.lanczos(batch, rows, beta, StoppingRule.of(2, residual=1e-3))
    slope = operator.slope(batch, rows, beta, found.theta)
    assert found.theta[0] == found.theta[1] > 0 and slope[0] == slope[1] > 0
    assert torch.equal(iterate[0], iterate[-1]) and torch.equal(scale[0], scale[-1])


def test_a_missing_or_mismatched_cupy_names_the_package(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    graph = qc_graph(30, 4)
    older = SimpleNamespace(
        cuda=SimpleNamespace(runtime=SimpleNamespace(runtimeGetVersion=lambda: 12080))
    )
    for cupy, cause in ((None, "not installed"), (older, "built for CUDA 12")):
        monkeypatch.setitem(sys.modules, "cupy", cupy)
        with pytest.raises(BackendError, match=f"{cause}.*pip install cupy-cuda13x"):
            solve_channels(mixed_channels(30), graph, backend="cuda")
