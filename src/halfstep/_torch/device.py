"""Moving small values to and from the device without waiting for it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .private import cpu_capabilities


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
