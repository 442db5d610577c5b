"""Which operator does the work."""

import logging
from functools import cache

import torch

from ksse.affinity import Affinity
from ksse.devices import usable_gpus
from ksse.errors import InputError
from ksse.graph import Graph
from ksse.solver.operator import Operator
from ksse.solver.torch_operator import TorchOperator

BACKENDS = ("auto", "cuda", "numba", "torch")
FLOAT32_TOLERANCE = 1e-5  # tighter residuals drown in float32's rounding
_FLOAT64_TOLERANCE = 1e-13

log = logging.getLogger(__name__)


def resolve_backend(backend: str, tol: float = 1e-4) -> str:
    """The fastest back end at hand that can reach `tol`, or the one asked for."""
    if backend not in BACKENDS:
        raise InputError(f"backend must be one of {', '.join(BACKENDS)}, not {backend!r}")
    if tol < _FLOAT64_TOLERANCE:
        raise InputError(f"tol must be at least {_FLOAT64_TOLERANCE:g}, not {tol:g}")
    if tol < FLOAT32_TOLERANCE:
        if backend in ("cuda", "numba"):
            raise InputError(
                f"the {backend} back end works in float32 and needs tol >= {FLOAT32_TOLERANCE:g}; "
                f"for tol={tol:g} use backend='torch'"
            )
        return "torch"
    return _fastest_backend() if backend == "auto" else backend


@cache
def _fastest_backend() -> str:
    if not usable_gpus():
        return "numba"
    from ksse.solver.cuda.runtime import cupy_problem

    if problem := cupy_problem():
        log.warning("The solver stays on the CPU: %s", problem)
    return "numba" if problem else "cuda"


def backend_device(backend: str, data_device: torch.device) -> torch.device:
    """Where a resolved back end works on data that lie on `data_device`."""
    if backend == "numba":
        return torch.device("cpu")
    if backend == "cuda":
        from ksse.solver.cuda.runtime import cuda_device

        return cuda_device(data_device)
    return data_device


def make_operator(
    backend: str, graph: Graph, affinity: Affinity, data: torch.Tensor, tol: float
) -> Operator:
    resolved = resolve_backend(backend, tol)
    device = backend_device(resolved, data.device)
    if backend == "auto":
        log.info("Solving with the %s back end on %s", resolved, device)
    if resolved == "numba":
        from ksse.solver.cpu.operator import NumbaOperator

        return NumbaOperator(graph, affinity)
    if resolved == "cuda":
        from ksse.solver.cuda.check import check_kernels
        from ksse.solver.cuda.operator import CudaOperator

        check_kernels(affinity.formula, device)
        return CudaOperator(graph, affinity, device)
    precise = data.dtype == torch.float64 or tol < FLOAT32_TOLERANCE
    return TorchOperator(graph, affinity, device, torch.float64 if precise else torch.float32)
