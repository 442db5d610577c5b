"""A stand-in for GPUs: tensors that claim to be on `cuda:N`, and compute on the CPU.

A tensor's device is a mark on its storage, so views, parameters and `.data` follow by themselves.
Every torch call passes through `StandInGPU`, which applies CUDA's rules, marks the results and
counts what crosses. It cannot show streams, speed, autocast or a GPU's rounding.
"""

import contextlib
import threading
import warnings
import weakref
from collections import Counter
from functools import cache
from types import SimpleNamespace

import torch
from torch.overrides import TorchFunctionMode

from ksse.solver import backends
from ksse.solver.cuda import runtime as cuda_runtime
from tests.solver.emulation import emulate_kernels

HOST = None
# These take a second tensor for its shape or type alone.
_ANY_DEVICES = {"expand_as", "view_as", "reshape_as", "_has_compatible_shallow_copy_type"}
_UNTOUCHED = {"device", "_parse_to", "__set__", "untyped_storage", "data_ptr", "__hash__"}
_READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "equal", "allclose"}
_SIZED_BY_VALUES = {"nonzero", "unique", "masked_select", "bincount"}  # these also wait for a GPU
_FROM_DATA = {"tensor", "as_tensor", "asarray", "new_tensor"}
_ATOMIC = {"scatter_add", "scatter_add_", "index_add", "index_add_", "bincount", "histc"}
_HOST_ONLY = {"numpy", "__array__", "to_mkldnn", "pin_memory"}


class DeviceError(RuntimeError):
    """What a real GPU would refuse, or would not repeat bit for bit."""


def _tensors(value):
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            if not isinstance(item, int | float | str):
                yield from _tensors(item)


def _memory(tensor):
    return tensor.untyped_storage() if tensor.layout == torch.strided else tensor


def _place(tensor):
    return getattr(_memory(tensor), "stand_in_gpu", HOST)


def _bytes(tensor):
    return tensor.numel() * tensor.element_size()


class StandInGPU(TorchFunctionMode):
    def __init__(self, count=2, memory=8 << 30):
        super().__init__()
        self.count, self.memory, self.current = count, memory, 0
        self.allocated = Counter()
        self.reset()

    def reset(self):
        self.uploaded = self.downloaded = self.waits = self.launches = 0
        self.peak = sum(self.allocated.values())
        self.touched = set()

    def index(self, device=None):
        """The GPU that torch takes `device` to mean, or HOST."""
        if isinstance(device, int):
            return device
        device = torch.device("cuda" if device is None else device)
        if device.type != "cuda":
            return HOST
        return self.current if device.index is None else device.index

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            return self._attribute(func, args[0])
        if name in _UNTOUCHED:
            return func(*args, **kwargs)
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._move(name, *args, **kwargs)
        if name == "copy_":
            self._cross(_bytes(args[0]), _place(args[1]), _place(args[0]))
            return func(*args, **kwargs)

        asked = kwargs.get("device")
        if asked is not None:
            place = self.index(asked)
            kwargs["device"] = asked if place is HOST else "cpu"
        elif name in _ANY_DEVICES:
            place = _place(args[0])
        elif name in ("__getitem__", "__setitem__"):
            place = self._indexed(*args)
        elif name in ("new_tensor", "__deepcopy__"):
            place = _place(args[0])
        else:
            place = self._common_place(name, list(_tensors((args, kwargs))))
        if place is not HOST:
            self._apply_gpu_rules(func, name, args, kwargs)
        if name == "pin_memory":
            return args[0]
        kwargs.pop("pin_memory", None)
        result = func(*args, **kwargs)
        if name in _FROM_DATA:
            data = args[-1] if args else kwargs["data"]
            source = _place(data) if isinstance(data, torch.Tensor) else HOST
            self._cross(_bytes(result), source, place)
            result = result.clone() if source != place else result
        if place is not HOST:
            given = {id(_memory(tensor)) for tensor in _tensors((args, kwargs))}
            for tensor in _tensors(result):
                if id(_memory(tensor)) not in given:
                    self._mark(tensor, place)
        return result

    def _attribute(self, getter, tensor):
        name, place = getattr(getter.__self__, "__name__", ""), _place(tensor)
        if place is HOST:
            return getter(tensor)
        claims = {"device": torch.device("cuda", place), "is_cuda": True, "is_cpu": False}
        value = claims[name] if name in claims else getter(tensor)
        # Autograd makes gradients out of this mode's sight.
        return self._mark(value, place) if isinstance(value, torch.Tensor) else value

    def _move(self, name, tensor, *args, **kwargs):
        source = place = _place(tensor)
        args = list(args)
        if args and isinstance(args[0], torch.Tensor):
            place, args[0] = _place(args[0]), args[0].dtype
        elif name != "to":
            device = args[0] if args else kwargs.get("device")
            place, args, kwargs = HOST if name == "cpu" else self.index(device), [], {}
        elif args and isinstance(args[0], str | int | torch.device):
            if str(args[0]) == "meta":
                return tensor.to(*args, **kwargs)
            place, args[0] = self.index(args[0]), "cpu"
        elif kwargs.get("device") is not None:
            place, kwargs["device"] = self.index(kwargs["device"]), "cpu"
        moved = tensor.to(*args, **kwargs)
        if place != source:
            self._cross(_bytes(moved), source, place)
            moved = moved.clone() if _memory(moved) is _memory(tensor) else moved
        return moved if place is HOST else self._mark(moved, place)

    def _common_place(self, name, tensors):
        """Only a scalar on the host may join a GPU's tensors."""
        places = {_place(t) for t in tensors if t.ndim or _place(t) is not HOST}
        if name in ("cat", "stack"):
            places = set(map(_place, tensors))
        if name.endswith("_") and not name.endswith("__") and tensors:
            places.add(_place(tensors[0]))
        if len(places) > 1:
            found = sorted("cpu" if place is HOST else f"cuda:{place}" for place in places)
            raise DeviceError(f"{name} expected all tensors on one device, but found {found}")
        return places.pop() if places else HOST

    def _indexed(self, tensor, index, value=None):
        place, indices = _place(tensor), [t for t in _tensors(index) if t.ndim]
        for part in indices:
            if _place(part) not in (HOST, place):
                raise DeviceError("indices must be on the CPU or on the indexed tensor's device")
            self._cross(_bytes(part), _place(part), place)
            self.waits += _place(part) is not HOST and part.dtype == torch.bool
        if isinstance(value, torch.Tensor) and value.ndim and _place(value) != place:
            parts = index if isinstance(index, tuple) else (index,)
            if any(isinstance(part, list) or getattr(part, "ndim", 0) for part in parts):
                raise DeviceError("index_put_ expected the values on the indexed tensor's device")
            self._cross(_bytes(value), _place(value), place)
        return place

    def _apply_gpu_rules(self, func, name, args, kwargs):
        if name in _HOST_ONLY or "mkldnn" in str(getattr(func, "_qualified_op_name", "")):
            raise DeviceError(f"{name} cannot take a tensor on a GPU")
        if kwargs.get("generator") is not None:
            raise DeviceError(f"{name} expected a generator on the GPU, and has one on the CPU")
        if name in _ATOMIC:
            terms = [t for t in _tensors((args[1:], kwargs)) if t.is_floating_point()]
            if any((term != term.round()).any() for term in terms):
                raise DeviceError(f"{name} adds floats with atomics, in an order that varies")
        self.waits += name in _READS or name in _SIZED_BY_VALUES
        self.downloaded += _bytes(args[0]) if name == "tolist" else 0

    def _cross(self, size, source, target):
        if source != target:
            self.uploaded += size * (target is not HOST)
            self.downloaded += size * (source is not HOST)
            self.waits += target is HOST

    def _mark(self, tensor, place):
        memory = _memory(tensor)
        if not hasattr(memory, "stand_in_gpu"):
            if place >= self.count:
                raise DeviceError(f"invalid device ordinal {place}")
            size = memory.nbytes() if memory is not tensor else 0
            if self.allocated[place] + size > self.memory:
                raise torch.OutOfMemoryError(f"cuda:{place} has no room for {size:,} more bytes")
            memory.stand_in_gpu = place
            self.allocated[place] += size
            self.peak = max(self.peak, self.allocated[place])
            weakref.finalize(memory, self.allocated.subtract, {place: size})
            self.touched.add(place)
        return tensor

    def select(self, device):
        self.current = self.index(device)
        self.touched.add(self.current)

    def switch_class(self):
        """What stands in for `torch.cuda.device`."""
        gpu = self

        class Switch:
            def __init__(self, device):
                self.idx = gpu.index(device)

            def __enter__(self):
                self.previous = gpu.current
                if self.idx >= 0:
                    gpu.select(self.idx)

            def __exit__(self, *_):
                if self.idx >= 0:
                    gpu.current = self.previous

        return Switch

    def free_and_total(self, device=None):
        self.touched.add(self.index(device))
        return self.memory - self.allocated[self.index(device)], self.memory


def _cuda_module(gpu):
    """What stands in for the functions of `torch.cuda`."""
    card = SimpleNamespace(name="stand-in", total_memory=gpu.memory, multi_processor_count=2)
    generators = tuple(torch.Generator() for _ in range(gpu.count))
    constants = {
        **dict.fromkeys(["synchronize", "empty_cache", "init", "reset_peak_memory_stats"]),
        **dict.fromkeys(["manual_seed", "manual_seed_all", "set_rng_state", "set_rng_state_all"]),
        "is_available": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": gpu.count,
        "get_device_name": card.name,
        "get_device_properties": card,
        "get_device_capability": (9, 0),
        "get_rng_state": generators[0].get_state(),
        "get_rng_state_all": [],
        "current_stream": SimpleNamespace(synchronize=lambda: None),
    }
    return {
        **{name: lambda *_, value=value, **__: value for name, value in constants.items()},
        "default_generators": generators,
        "current_device": lambda: gpu.current,
        "set_device": gpu.select,
        "device": gpu.switch_class(),
        "mem_get_info": gpu.free_and_total,
        "memory_allocated": lambda device=None: gpu.allocated[gpu.index(device)],
        "memory_reserved": lambda device=None: gpu.allocated[gpu.index(device)],
        "max_memory_allocated": lambda device=None: gpu.peak,
    }


@contextlib.contextmanager
def stand_in_gpu(monkeypatch, **hardware):
    """Within it the machine has GPUs, and the CUDA kernels run behind `cuda_shim.h`."""
    gpu = StandInGPU(**hardware)
    emulate_kernels(monkeypatch)
    for name, value in _cuda_module(gpu).items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(torch._C, "_cuda_clearCublasWorkspaces", lambda: None, raising=False)
    # A real GPU beside the stand-in must not pin the loaders' memory.
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    monkeypatch.setattr(cuda_runtime, "cupy_problem", lambda: None)
    monkeypatch.setattr(backends, "_fastest_backend", cache(backends._fastest_backend.__wrapped__))
    launch, run = cuda_runtime.launch, threading.Thread.run

    def launch_on_gpu(formula, name, device, blocks, threads, *arguments):
        if any(tensor.device != device for tensor in _tensors(arguments)) or device.type != "cuda":
            raise DeviceError(f"the kernel {name} got memory that is not on {device}")
        gpu.launches += 1
        with torch._C.DisableTorchFunction():
            launch(formula, name, device, blocks, threads, *arguments)

    def run_with_gpu(thread):  # a mode belongs to one thread
        with gpu:
            run(thread)

    monkeypatch.setattr(cuda_runtime, "launch", launch_on_gpu)
    monkeypatch.setattr(threading.Thread, "run", run_with_gpu)
    with gpu, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "'pin_memory' argument is set")
        yield gpu
