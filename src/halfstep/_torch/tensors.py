"""Small operations on any tensor, and moving small values to and from the device without waiting for it."""

import zlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .private import cpu_capabilities, leaves, map_leaves

HALVES = (torch.bfloat16, torch.float16)


def as_bytes(tensor: Tensor) -> Tensor:
    """The elements in row-major order: the tensor's own memory, if it is contiguous."""
    return tensor.detach().to_dense().contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def checksum(tensor: Tensor) -> int:
    return zlib.crc32(as_bytes(tensor).cpu().numpy().data)


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_quantized


def unexpanded(tensor: Tensor) -> tuple[slice, ...]:
    """An index that takes each element of an expanded tensor once, so that it can be written."""
    return tuple(slice(0, 1) if stride == 0 else slice(None) for stride in tensor.stride())


def overflowed(values: Tensor, cast: Tensor) -> bool:
    return cast.dtype != values.dtype and bool((cast.float().isinf() & values.isfinite().cpu()).any())


def copied(value: Any, device: torch.device | str | None = None) -> Any:
    """Nested containers, with copies of their tensors."""
    return map_leaves(Tensor, lambda tensor: tensor.detach().to(device or tensor.device, copy=True), value)


def bytes_in(value: Any) -> int:
    return sum(leaf.numel() * leaf.element_size() for leaf in leaves(value) if isinstance(leaf, Tensor))


def upload(values: Any, device: torch.device, dtype: torch.dtype = torch.float64) -> Tensor:
    host = torch.from_numpy(np.array(values)).to(dtype)
    if device.type == "cuda":
        return host.pin_memory().to(device, non_blocking=True)
    return host.to(device)


class Download:
    """A copy to the host that starts now and is waited for only when it is read."""

    def __init__(self, tensor: Tensor) -> None:
        self._copied = None
        self._host = tensor.to("cpu", non_blocking=tensor.is_cuda)
        if tensor.is_cuda:
            self._copied = torch.cuda.Event()
            self._copied.record(torch.cuda.current_stream(tensor.device))

    def read(self) -> np.ndarray:
        if self._copied is not None:
            self._copied.synchronize()
            self._copied = None
        return self._host.numpy()


def has_instructions_for(dtype: torch.dtype) -> bool:
    """Whether this processor multiplies matrices of `dtype` itself, rather than by slow emulation."""
    names = {
        torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"),
        torch.float16: ("avx512_fp16", "amx_fp16", "fp16_arith"),
    }
    capabilities = cpu_capabilities()
    return dtype not in names or any(capabilities.get(name) for name in names[dtype])
