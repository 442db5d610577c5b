import logging
import os

import numpy as np
import pytest
import torch

from ksse import (
    GaussianAffinity,
    InputError,
    PaperAffinity,
    critical_point,
    devices,
    qc_graph,
    solve_channels,
)
from ksse.solver import extend_embedding
from ksse.solver.cuda.check import check_kernels
from ksse.solver.fft import FFTSolver
from tests import truth
from tests.solver.problems import irregular_graph, mixed_channels

GRAPH = qc_graph(1500, 8)
FEATURES = mixed_channels(GRAPH.size)[:, :3]
OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 11040)."


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_a_solve_stays_on_its_own_gpu(gpu, backend):
    features = torch.tensor(FEATURES).to("cuda:1")
    cold = solve_channels(features, GRAPH, backend=backend)
    gpu.reset()
    warm = solve_channels(features, GRAPH, backend=backend, start=(cold.beta, cold.embedding))
    assert warm.embedding.device == features.device and gpu.touched == {1}
    if backend == "auto":
        assert warm.backend == "cuda" and gpu.waits < 25
        # One vector of noise for the second starts goes up, and a few numbers per channel.
        assert gpu.uploaded < FEATURES.nbytes / 2 and gpu.downloaded < FEATURES.nbytes / 10
    truth.check_solution(warm, FEATURES, GRAPH)


def test_the_first_use_check_keeps_to_its_gpu(gpu):
    assert check_kernels.__wrapped__(GaussianAffinity().formula, torch.device("cuda:1")) < 1e-4
    assert gpu.touched == {1} and gpu.launches == 10


def test_host_features_cross_once_and_come_back(gpu):
    with devices.working_on(torch.device("cuda:1")):
        solution = solve_channels(FEATURES, GRAPH)
    assert solution.embedding.is_cpu and gpu.touched == {1} and gpu.current == 0
    assert FEATURES.nbytes <= gpu.uploaded < 1.5 * FEATURES.nbytes
    truth.check_solution(solution, FEATURES, GRAPH)


def test_a_small_gpu_takes_the_channels_in_batches(gpu):
    graph = qc_graph(300, 16)
    features = np.hstack([mixed_channels(300, seed) for seed in range(16)])
    solve_channels(features, graph)
    gpu.memory = gpu.peak - 1
    assert set(solve_channels(features, graph).status) == {"converged"}


def test_the_inductive_formula_is_one_launch(gpu):
    solved = solve_channels(FEATURES, GRAPH, backend="numba")
    rows = [torch.tensor(FEATURES[16:]), torch.tensor(FEATURES[:16]), solved.embedding[:16]]
    rest = solved.beta, solved.mean, solved.std, PaperAffinity()
    expected = extend_embedding(*rows, *rest, "numba")
    rows = [part.to("cuda:1") for part in rows]
    gpu.reset()
    found = extend_embedding(*rows, *rest)
    assert (gpu.launches, gpu.touched, found.device) == (1, {1}, rows[0].device)
    assert gpu.uploaded < 100 and gpu.downloaded == 0
    torch.testing.assert_close(found.cpu(), expected)


def test_the_fft_solver_gives_the_hosts_result(gpu):
    graph = qc_graph(120, 6, blocks=2)
    features = torch.tensor(mixed_channels(120))
    there, here = FFTSolver()(features.cuda(1), graph), FFTSolver()(features, graph)
    assert there.embedding.is_cuda and gpu.touched == {1}
    torch.testing.assert_close(there.beta, here.beta, rtol=1e-4, atol=0)


def test_critical_point(gpu):
    graph = irregular_graph()
    couplings = torch.linspace(-0.5, 2, graph.edge_count)
    found = critical_point(graph.edges().cuda(1), couplings.cuda(1), graph.size)
    exact = truth.first_crossing(graph.edges().numpy(), couplings.double().numpy(), graph.size)
    assert found.beta == pytest.approx(exact, rel=1e-3)
    assert found.vector.is_cuda and gpu.touched == {1}


@pytest.fixture
def old_driver(monkeypatch):
    """NVML counts a GPU on which CUDA does not start, and Lightning has made torch ask NVML."""

    def start():
        raise RuntimeError(OLD_DRIVER)

    def is_available():
        return os.environ.get("PYTORCH_NVML_BASED_CUDA_CHECK") == "1"

    monkeypatch.setenv("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "_lazy_init", start)
    monkeypatch.setattr(torch.cuda.random, "_lazy_init", start)
    devices._warn_once.cache_clear()


def test_an_old_driver_means_the_cpu_and_a_reason(old_driver, caplog):
    with caplog.at_level(logging.WARNING, logger="ksse"):
        assert devices.choose_device("auto") == devices.choose_device("auto") == torch.device("cpu")
    assert caplog.text.count(OLD_DRIVER) == 1
    with pytest.raises(InputError, match="too old"):
        devices.choose_device("cuda")


def test_lightning_trains_on_the_cpu_beside_an_old_driver(old_driver):
    from lightning.pytorch.demos.boring_classes import BoringModel

    from ksse.modules.trainer import contained_trainer

    with contained_trainer(torch.device("cpu"), {}, max_steps=2) as trainer:
        trainer.fit(BoringModel())
    assert trainer.global_step == 2
