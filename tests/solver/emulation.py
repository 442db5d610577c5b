"""A stand-in for CuPy and the GPU that runs the real kernel source through `cuda_shim.h`."""

import contextlib
import ctypes
import re
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from ksse.solver import backends
from ksse.solver.cuda import check as cuda_check
from ksse.solver.cuda import runtime as cuda_runtime

SCALARS = {"int": np.int32, "long long": np.int64, "float": np.float32, "double": np.float64}
POINTEES = {
    "int": torch.int32,
    "long long": torch.int64,
    "float": torch.float,
    "double": torch.double,
}


def signatures(source):
    """Each kernel's parameters, as (type, is a pointer)."""
    kernels = re.findall(r'extern "C" __global__ void \S+\s+(\w+)\(([^)]*)\)', source)
    parameter = re.compile(r"\s*(?:const )?([a-z ]+?)(\*?) \w+")
    return {
        name: [parameter.fullmatch(part).groups() for part in parameters.split(",")]
        for name, parameters in kernels
    }


def check_arguments(parameters, arguments):
    for position, ((kind, pointer), argument) in enumerate(zip(parameters, arguments, strict=True)):
        if pointer:
            assert argument.dtype == POINTEES[kind] and argument.is_contiguous(), position
        else:
            assert type(argument) is SCALARS[kind], position


@cache
def compile_for_cpu(source):
    exports = "".join(f"\nEXPORT({name})" for name in signatures(source))
    shim = Path(__file__).with_name("cuda_shim.h")
    with tempfile.TemporaryDirectory() as directory:
        library = Path(directory, "kernels.so")
        flags = ["-std=c++17", "-O2", "-fno-strict-aliasing", "-shared", "-fPIC", "-include", shim]
        command = ["g++", *flags, "-x", "c++", "-", "-o", library]
        subprocess.run(command, input=source + exports, text=True, check=True)
        return ctypes.CDLL(str(library))


class RawModule:
    def __init__(self, *, code, options):
        self.library = compile_for_cpu(code)

    def get_function(self, name):
        entry = getattr(self.library, f"launch_{name}")
        entry.restype = ctypes.c_bool

        def launch(grid, block, arguments):
            assert grid[0] > 0 and 0 < block[0] <= 1024 and block[0] % 32 == 0
            values = [np.array(argument) for argument in arguments]
            pointers = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
            assert entry(grid[0], block[0], pointers), "threads parted ways at a barrier"

        return launch


def emulate_gpu(monkeypatch, edit=lambda source: source):
    """Make backend="cuda" run on CPU tensors."""
    emulate_kernels(monkeypatch, edit)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: None)
    monkeypatch.setattr(cuda_runtime, "cuda_device", lambda device: torch.device("cpu"))
    monkeypatch.setattr(backends, "_fastest_backend", lambda: "numba")


def emulate_kernels(monkeypatch, edit=lambda source: source):
    """Send every launch to the shim, checked against the kernel's signature."""
    real_launch, real_source = cuda_runtime.launch, cuda_runtime.kernel_source

    def checked_launch(formula, name, device, blocks, threads, *arguments):
        check_arguments(signatures(real_source(formula))[name], arguments)
        if name == "extend":
            return real_launch(formula, name, device, blocks, threads, *arguments)
        scratch = arguments[6]
        assert scratch.shape == (blocks, arguments[7])
        # Unwritten scratch must never be read, and nothing may be written on either side of it.
        fenced = torch.full((scratch.numel() + 128,), torch.nan)
        arguments = *arguments[:6], fenced[64:-64], *arguments[7:]
        real_launch(formula, name, device, blocks, threads, *arguments)
        assert fenced[:64].isnan().all() and fenced[-64:].isnan().all()

    stream = SimpleNamespace(from_external=contextlib.nullcontext)
    cuda = SimpleNamespace(Device=contextlib.nullcontext, Stream=stream)
    cupy = SimpleNamespace(RawModule=RawModule, cuda=cuda, __version__="emulated")
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setattr(cuda_runtime, "resident_blocks", lambda device, threads: 2)
    monkeypatch.setattr(cuda_runtime, "launch", checked_launch)
    monkeypatch.setattr(cuda_runtime, "kernel_source", lambda formula: edit(real_source(formula)))
    # Fresh caches, so that nothing emulated outlives the test.
    for module, name in ((cuda_runtime, "_module"), (cuda_check, "check_kernels")):
        monkeypatch.setattr(module, name, cache(getattr(module, name).__wrapped__))
