"""The pretend card's driver: its own addresses for registered host memory, and the kernels that it has loaded.

As under WSL2, a kernel reaches memory from `cudaHostRegister` only at the address that the driver gives for it.
"""

import contextlib
import ctypes
import os
import sys
import types

import numpy as np

_ELSEWHERE = 1 << 60  # is added to the host's address
registered = {}  # sizes, by the host's address
_watchers = []


def install():
    class Library(ctypes.CDLL):
        def __init__(self, name, *args, **kwargs):
            super().__init__(None if name == "libcuda.so.1" else name, *args, **kwargs)
            if name == "libcuda.so.1":
                self.cuMemHostGetDevicePointer_v2 = _device_pointer

    ctypes.CDLL = Library


def register(address, size):
    """A size of 0 undoes it."""
    registered.pop(address, None)
    if size:
        registered[address] = size


def _device_pointer(result, host, flags):
    if flags or not any(start <= host.value < start + size for start, size in registered.items()):
        return 1  # CUDA_ERROR_INVALID_VALUE
    result._obj.value = host.value + _ELSEWHERE
    return 0


def _on_host(pointers, mask):
    used = pointers[mask]
    if any(((start <= used) & (used < start + size)).any() for start, size in registered.items()):
        # Nothing recovers from this on a card, so no `except` may here.
        print("an illegal memory access: a kernel got the host's address of registered memory", file=sys.stderr)
        os._exit(1)
    return pointers & np.uint64(_ELSEWHERE - 1)


def interpret_triton():
    """Run Triton's programs in its interpreter. It chooses that on import, so the process cannot be reused."""
    os.environ["TRITON_INTERPRET"] = "1"
    for name in [name for name in sys.modules if name.partition(".")[0] == "triton" and "._C" not in name]:
        del sys.modules[name]  # torch has imported it already
    from triton.runtime import interpreter

    native = interpreter._interpreter
    checked = {
        "load": lambda pointers, mask, *rest: native.load(_on_host(pointers, mask), mask, *rest),
        "store": lambda pointers, values, mask: native.store(_on_host(pointers, mask), values, mask),
    }
    interpreter._interpreter = types.SimpleNamespace(**vars(native) | checked)


def launch(name, tensors):
    """Torch has a kernel for each operator, for its operands' types, and for whether they are contiguous."""
    for watch in _watchers:
        watch((name, *dict.fromkeys((tensor.dtype, tensor.is_contiguous()) for tensor in tensors)))


@contextlib.contextmanager
def launches_from(folder):
    """The set of kernels that code in this folder launches itself. CUDA loads each at its first launch."""
    found = set()

    def watch(kernel):
        frame = sys._getframe()
        while os.path.dirname(frame.f_code.co_filename) == os.path.dirname(__file__):
            frame = frame.f_back
        if folder in frame.f_code.co_filename:
            found.add(kernel)

    _watchers.append(watch)
    try:
        yield found
    finally:
        _watchers.remove(watch)
