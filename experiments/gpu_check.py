"""Everything that needs a GPU: parity, compute-sanitizer and the benchmarks.

    python -m experiments.gpu_check --json gpu.json

It runs from a checkout, and downloads nothing. A failed step does not stop the others; it is
recorded with its traceback, and the exit code is 1. A missed speed target is recorded, not failed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from experiments import peers
from experiments.extraction_speed import write_images
from experiments.verification import true_residuals
from experiments.whole_job import whole_job
from experiments.workloads import hardware, make_features, timed
from ksse import (
    GaussianAffinity,
    PaperAffinity,
    critical_point,
    extract_features,
    qc_graph,
    solve_channels,
)
from ksse.data import Backbone
from ksse.data.network import create_network, resolve
from ksse.solver.cuda.check import check_kernels
from ksse.solver.cuda.runtime import cuda_device
from tests import truth
from tests.solver.problems import GRAPHS, irregular_graph, mixed_channels

SANITIZERS = ("memcheck", "racecheck", "synccheck", "initcheck")
_SANITIZER_SECONDS = 120
_SANITIZED = "from experiments.gpu_check import first_use; first_use()"
_PEER_CHANNELS = 24
TOL = 1e-4
# For an H100.
SOLVE_SECONDS, JOB_SECONDS, SHARE_OF_NETWORK_RATE = 0.25, 10, 0.9
Findings = dict[str, Any]


def gpu() -> torch.device:
    return cuda_device(torch.device("cpu"))


def first_use() -> Findings:
    return {"largest_difference": check_kernels(PaperAffinity().formula, gpu())}


def parity() -> Findings:
    """Against dense float64, on a stream of its own."""
    statuses = {}
    with torch.cuda.stream(torch.cuda.Stream()):
        for name, make_graph in {**GRAPHS, "large": lambda: qc_graph(5003, 28)}.items():
            graph = make_graph()
            features = mixed_channels(graph.size)
            solution = solve_channels(torch.from_numpy(features).to(gpu()), graph, TOL, "cuda")
            truth.check_solution(solution, features, graph)
            assert "converged" in solution.status, name
            statuses[name] = Counter(solution.status)
        solution = solve_channels(features, graph, TOL, "cuda", affinity=GaussianAffinity(clip=3))
        truth.check_solution(
            solution, features, graph, similarity=lambda d: np.exp(-d * d / 2), clip=3
        )
        graph = irregular_graph()
        edges, couplings = graph.edges().numpy(), np.linspace(-0.5, 2, graph.edge_count)
        found = critical_point(edges, couplings, graph.size, backend="cuda").beta
        assert abs(found / truth.first_crossing(edges, couplings, graph.size) - 1) < 1e-3
    return statuses


def sanitize() -> Findings:
    """All four tools at once, on the launches of the first-use check."""
    # Without torch's allocator every tensor is an allocation of its own, so overruns show.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    running = {
        tool: subprocess.Popen(
            [
                *("timeout", str(_SANITIZER_SECONDS), "compute-sanitizer", f"--tool={tool}"),
                *("--error-exitcode=1", "--report-api-errors=no", sys.executable, "-c", _SANITIZED),
            ],
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for tool in SANITIZERS
    }
    output = {tool: process.communicate()[0][-2000:] for tool, process in running.items()}
    failed = {tool: output[tool] for tool, process in running.items() if process.returncode}
    assert not failed, failed
    return output


def benchmark(size: int = 45_000, column_weight: int = 48, channels: int = 1792) -> Findings:
    graph, features = qc_graph(size, column_weight), make_features(size, channels)
    on_gpu = torch.from_numpy(features).to(gpu())
    first = solve_channels(on_gpu, graph, TOL, "cuda")
    seconds, solution = timed(lambda: solve_channels(on_gpu, graph, TOL, "cuda"), repeats=5)
    from_host, _ = timed(lambda: solve_channels(features, graph, TOL, "cuda"), repeats=2)
    vectors = solution.eigenvectors.cpu().numpy()
    worst = float(true_residuals(features, graph, solution.beta.numpy(), vectors).max())
    assert worst <= TOL, worst
    assert torch.equal(first.embedding, solution.embedding), "the same input gave other bits"
    return {
        "shape": [size, column_weight, channels],
        "seconds": seconds,
        "meets_target": seconds <= SOLVE_SECONDS,
        "seconds_from_and_to_host_memory": from_host,
        "largest_residual": worst,
        "statuses": Counter(solution.status),
    }


def job() -> Findings:
    found = whole_job()
    assert found["max_residual"] <= TOL, found
    return found | {"meets_target": found["seconds"] <= JOB_SECONDS}


def extraction(images: int = 30_000, batch: int = 256) -> Findings:
    """From 500 x 375 JPEG files into the cache, against B4 on a batch already on the GPU."""
    backbone = Backbone(pretrained=False)
    network = create_network(backbone).eval()
    side, layout = resolve(backbone, network).side, torch.channels_last
    network.to(gpu(), torch.float16, memory_format=layout)
    pixels = torch.randn(batch, 3, side, side).to(gpu(), torch.float16, memory_format=layout)
    with torch.inference_mode(), torch.backends.cudnn.flags(enabled=True, benchmark=True):
        own_rate = batch / timed(lambda: network(pixels), repeats=6)[0]
    with tempfile.TemporaryDirectory() as folder:
        paths = write_images(Path(folder), (500, 375), ".jpg", images)
        cache = Path(folder, "cache")
        rate = images / timed(lambda: extract_features(paths, backbone, cache_dir=cache))[0]
    return {
        "images_per_second": round(rate),
        "network_alone": round(own_rate),
        "meets_target": rate >= SHARE_OF_NETWORK_RATE * own_rate,
    }


def cupy_loop(size: int = 45_000, column_weight: int = 48, channels: int = 1792) -> Findings:
    """The tuned recipe over `cupyx` `eigsh` on a sample of the same channels, scaled up."""
    import cupy
    from cupyx.scipy import sparse

    graph, features = qc_graph(size, column_weight), make_features(size, _PEER_CHANNELS)
    problem = peers.CsrProblem(graph, xp=cupy, sp=sparse)
    columns = cupy.asarray(features.T.copy())

    def run(basis_size: int) -> tuple[float, list[tuple[float, Any]]]:
        eigensolver = peers.cupy_lanczos(basis_size)
        peers.newton(problem, columns[0], eigensolver)
        return timed(lambda: [peers.newton(problem, x, eigensolver) for x in columns])

    runs = {basis_size: run(basis_size) for basis_size in (6, 8, 12, 20)}
    best = min(runs, key=lambda basis_size: runs[basis_size][0])
    seconds, solved = runs[best]
    beta, vectors = np.array([b for b, _ in solved]), np.stack([v.get() for _, v in solved], 1)
    return {
        "seconds": seconds * channels / _PEER_CHANNELS,
        "channels_solved": _PEER_CHANNELS,
        "ncv": best,
        "largest_residual": float(true_residuals(features, graph, beta, vectors).max()),
    }


def attempt(step: Callable[[], Findings]) -> Findings:
    start = time.perf_counter()
    try:
        findings = {"passed": True, **step()}
    except Exception:
        findings = {"passed": False, "traceback": traceback.format_exc()}
    findings["step_seconds"] = round(time.perf_counter() - start, 1)
    print(step.__name__, json.dumps(findings, indent=1), flush=True)
    return findings


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--json", type=Path, default=Path("gpu-check.json"))
    every = first_use, parity, benchmark, job, extraction, cupy_loop, sanitize
    parser.add_argument("--only", nargs="+", choices=[step.__name__ for step in every])
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    steps = [step for step in every if not arguments.only or step.__name__ in arguments.only]
    report: Findings = {"hardware": hardware()}
    for step in steps:
        report[step.__name__] = found = attempt(step)
        if step is cupy_loop and found["passed"] and report.get("benchmark", {}).get("passed"):
            report["speed_up"] = found["seconds"] / report["benchmark"]["seconds"]
        arguments.json.write_text(json.dumps(report, indent=1))
    return int(not all(report[step.__name__]["passed"] for step in steps))


if __name__ == "__main__":
    sys.exit(main())
