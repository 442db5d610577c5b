"""Compile CUDA source with the NVRTC that ships with torch. It needs no GPU."""

from cuda.bindings import nvrtc

from ksse.solver.cuda.runtime import NVRTC_OPTIONS


def compile_kernels(source: str, architecture: str) -> tuple[bytes, str]:
    """The cubin and the assembler's report, with the options that CuPy uses."""
    options = [
        *NVRTC_OPTIONS,
        "-ftz=true",
        f"-arch={architecture}",
        "--ptxas-options=-v",
        "-no-cache",
    ]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], [])
    (failed,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    if failed:
        raise RuntimeError(log.decode())
    cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
    nvrtc.nvrtcGetCUBIN(program, cubin)
    nvrtc.nvrtcDestroyProgram(program)
    return bytes(cubin), log.decode()
