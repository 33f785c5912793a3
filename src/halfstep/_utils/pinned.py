"""Host memory that a GPU's kernels can read and write, in any size."""

import ctypes
import mmap
import os
import re
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

_PORTABLE_AND_MAPPED = 3  # flags of cudaHostRegister
_on_device: dict[int, int | None] = {}  # for the host's address of what is pinned here, the device's if it is known


class _Pages(mmap.mmap):
    """They are unpinned when the last tensor on them has gone."""

    pinned: tuple[int, torch.device] | None = None

    def __del__(self) -> None:
        if self.pinned is not None:
            with suppress(Exception):  # at exit, CUDA may be gone already
                del _on_device[self.pinned[0]]
                torch.cuda.synchronize(self.pinned[1])  # a kernel may still be at work here
                torch.cuda.cudart().cudaHostUnregister(self.pinned[0])


def pinned_zeros(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Torch's own pinned allocator would round the size up to a power of two, and never give it back."""
    if not size:
        return torch.empty(0, dtype=dtype, device="cpu")
    try:
        pages = _Pages(-1, size * dtype.itemsize, **({"flags": mmap.MAP_PRIVATE} if os.name == "posix" else {}))
    except OSError as error:
        raise _cannot_pin(size * dtype.itemsize, error.strerror) from None
    if hasattr(mmap, "MADV_DONTFORK"):  # a data loader's worker would get a copy of pinned pages
        pages.madvise(mmap.MADV_DONTFORK)
    tensor = torch.frombuffer(pages, dtype=dtype)
    with torch.cuda.device(device):
        if failure := int(torch.cuda.cudart().cudaHostRegister(tensor.data_ptr(), tensor.nbytes, _PORTABLE_AND_MAPPED)):
            with suppress(RuntimeError):  # CUDA would report it again at the next launch
                torch.zeros(1, device=device)
            raise _cannot_pin(tensor.nbytes, f"CUDA error {failure}")
        _on_device[tensor.data_ptr()] = _ask_driver(tensor.data_ptr())
    pages.pinned = tensor.data_ptr(), device
    return tensor


def address_on_device(pinned: Tensor) -> int:
    """Where a kernel finds it. Under WSL2, for one, only what torch has pinned has the same address as on the host."""
    start = pinned.untyped_storage().data_ptr()
    if (mapped := _on_device.get(start, start)) is None:
        raise OSError("the driver gives no address on the device for pinned memory")
    return pinned.data_ptr() and pinned.data_ptr() - start + mapped


def _ask_driver(address: int) -> int | None:
    """Torch has no binding for this."""
    library, function = "nvcuda.dll" if os.name == "nt" else "libcuda.so.1", "cuMemHostGetDevicePointer_v2"
    if torch.version.hip:
        library, function = "libamdhip64.so", "hipHostGetDevicePointer"
    mapped = ctypes.c_void_p()
    try:
        failure = getattr(ctypes.CDLL(library), function)(ctypes.byref(mapped), ctypes.c_void_p(address), 0)
    except (OSError, AttributeError):
        return None
    return None if failure else mapped.value


def _cannot_pin(size: int, why: object) -> MemoryError:
    return MemoryError(
        f"The host could not pin {size:,} more bytes for offload=True ({why}). Free host memory, or leave offload out, "
        "and offload_gradients with it."
    )


def free_host_bytes() -> float:
    """What this host, and any container around this process, could still give. Infinite where that is unknown."""
    free = float("inf")
    with suppress(OSError, TypeError):
        free = 1024 * _number_in("/proc/meminfo", "MemAvailable:")
    with suppress(OSError, TypeError):  # without a limit, the file says "max"
        used = _number_in("/sys/fs/cgroup/memory.stat", "anon")  # cached files would make way
        free = min(free, _number_in("/sys/fs/cgroup/memory.max", "") - used)
    return free


def _number_in(file: str, label: str) -> int:
    return int(re.search(rf"^{label}\s*(\d+)", Path(file).read_text(), re.MULTILINE)[1])  # type: ignore[index]
