"""`ksse doctor`: what is installed, and whether each back end gives right answers here."""

import argparse

from ksse.cli.arguments import SUBCOMMANDS
from ksse.runs.failures import describe

_AGREEMENT = 1e-3  # relative, on beta


def main(argv: list[str]) -> int:
    argparse.ArgumentParser(prog="ksse doctor", description=SUBCOMMANDS["doctor"]).parse_args(argv)

    import torch

    from ksse.devices import cuda_works, gpu_problem
    from ksse.runs.provenance import provenance
    from ksse.solver.cuda.runtime import cupy_problem

    found = provenance(seed=None)
    hardware = found["hardware"]
    for name, version in found["versions"].items():
        _show(name, version)
    _show("cpu", f"{hardware['cpu']}, {torch.backends.cpu.get_cpu_capability()}")
    _show("threads", hardware["threads"])
    _show("memory", f"{hardware['memory_bytes'] / 2**30:.0f} GiB")
    _show("torch's CUDA", hardware["cuda"] or "none")
    _show("gpus", ", ".join(hardware["gpus"]) or "none")
    _show("cupy", cupy_problem() or _cupy_version())

    healthy = _check("numba")
    if cuda_works():
        healthy &= _check("cuda")
    else:
        _show("cuda back end", f"not checked: {gpu_problem() or 'there is no GPU'}")
    return 0 if healthy else 1


def _show(name: str, value: object) -> None:
    print(f"{name:<16}{value}", flush=True)


def _cupy_version() -> str:
    import cupy

    return cupy.__version__


def _check(backend: str) -> bool:
    """Solve a tiny problem. On a GPU, that begins with the kernels' own first-use check."""
    import numpy as np

    from ksse.graph import qc_graph
    from ksse.solver import solve_channels

    graph = qc_graph(211, 12)
    features = np.random.default_rng(0).standard_normal((graph.size, 3))
    exact = solve_channels(features, graph, tol=1e-8, backend="torch").beta
    try:
        error = (solve_channels(features, graph, backend=backend).beta / exact - 1).abs().max()
    except Exception as failure:  # whatever it is, it is the diagnosis
        _show(f"{backend} back end", f"FAILED: {describe(failure)}")
        return False
    agrees = bool(error < _AGREEMENT)
    verdict = "ok" if agrees else "FAILED"
    _show(f"{backend} back end", f"{verdict}: beta differs from float64 torch by {error:.0e}")
    return agrees
