"""Compile `kernels/` with CuPy, and launch on torch's tensors, device and current stream."""

from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
import torch

from ksse.affinity import translate
from ksse.devices import cuda_works, gpu_problem, working_on
from ksse.errors import BackendError
from ksse.resources import shipped_directory

NVRTC_OPTIONS = ("--std=c++17",)
_C_OPERATIONS = {
    "add": "({} + {})",
    "sub": "({} - {})",
    "mul": "({} * {})",
    "div": "__fdividef({}, {})",
    "neg": "(-{})",
    "pow": "powf({}, {})",
}


def kernel_source(formula: str) -> str:
    """`lanczos.cu` with an affinity's formula in it."""

    def apply(name: str, *operands: str) -> str:
        return _C_OPERATIONS.get(name, name + "f({})").format(*operands)

    expression = translate(formula, "(d)", lambda number: f"{number:.9e}f", apply)
    source = (shipped_directory("kernels") / "lanczos.cu").read_text(encoding="utf-8")
    return f"#define SIMILARITY(d) {expression}\n#line 1\n{source}"


def cupy_problem() -> str | None:
    """Why CuPy cannot serve this build of torch, if it cannot."""
    if torch.version.cuda is None:
        return "this build of torch has no CUDA support"
    major = int(torch.version.cuda.split(".")[0])
    package = f"cupy-cuda{major}x"
    try:
        version = import_module("cupy").cuda.runtime.runtimeGetVersion()
    except ModuleNotFoundError:
        return f"CuPy is not installed; run `pip install {package}`"
    except (ImportError, RuntimeError) as error:
        cause = " ".join(str(error).split())[:200]
        return f"CuPy does not load ({cause}); uninstall it and run `pip install {package}`"
    if version // 1000 != major:
        return (
            f"CuPy is built for CUDA {version // 1000} and torch for CUDA {major}; "
            f"uninstall CuPy and run `pip install {package}`"
        )
    return None


def cuda_device(data_device: torch.device) -> torch.device:
    """The data's own GPU, or else torch's current one."""
    if not cuda_works():
        cause = gpu_problem() or "torch sees none"
        raise BackendError(f"the cuda back end needs a GPU; use backend='auto' ({cause})")
    if problem := cupy_problem():
        raise BackendError(f"the cuda back end cannot run: {problem}")
    if data_device.type == "cuda":
        return data_device
    return torch.device("cuda", torch.cuda.current_device())


def resident_blocks(device: torch.device, threads: int) -> int:
    """How many blocks run at once, at 64 registers a thread."""
    return torch.cuda.get_device_properties(device).multi_processor_count * (1024 // threads)


@cache
def _module(formula: str) -> Any:
    return import_module("cupy").RawModule(code=kernel_source(formula), options=NVRTC_OPTIONS)


def launch(
    formula: str, name: str, device: torch.device, blocks: int, threads: int, *arguments: Any
) -> None:
    """Arguments are contiguous tensors on `device`, or NumPy scalars of the exact C types."""
    cuda = import_module("cupy").cuda
    raw = [np.uint64(a.data_ptr()) if isinstance(a, torch.Tensor) else a for a in arguments]
    stream = torch.cuda.current_stream(device)
    # torch switches first. CuPy's own switch back to GPU 0 would create a context there.
    with working_on(device), cuda.Device(device.index), cuda.Stream.from_external(stream):
        _module(formula).get_function(name)((blocks,), (threads,), tuple(raw))
