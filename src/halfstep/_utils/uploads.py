"""Moving small values to and from the device without waiting for it, also from within a CUDA graph."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from .tape import Tape, padded

K = TypeVar("K")

_NUMPY_TYPES = {torch.float64: np.float64, torch.int64: np.int64, torch.int32: np.int32, torch.bool: np.bool_}


def upload(values: Any, device: torch.device, dtype: torch.dtype = torch.float64) -> Tensor:
    array: np.ndarray = np.array(values, _NUMPY_TYPES[dtype])
    if device.type != "cuda":
        return torch.from_numpy(array).to(device)
    if tape := Tape.current():
        return tape.place(array)
    Tape.bytes_so_far += padded(array.nbytes)
    return torch.from_numpy(array).pin_memory().to(device, non_blocking=True)


def upload_together(makers: Mapping[K, Callable[[], np.ndarray]], device: torch.device) -> dict[K, Tensor]:
    """Arrays of 8-byte elements, in one copy. For a graph, each is made again before every replay."""
    arrays = {key: make() for key, make in makers.items()}
    if tape := Tape.current():
        return {key: tape.place(array, makers[key]) for key, array in arrays.items()}
    starts = np.cumsum([0, *(padded(array.nbytes) // 8 for array in arrays.values())]).tolist()
    words = np.zeros(starts[-1], np.int64)
    for start, array in zip(starts, arrays.values()):
        words[start : start + array.size] = array.reshape(-1).view(np.int64)
    integers = upload(words, device, torch.int64)
    of_kind = {"i": integers, "f": integers.view(torch.float64)}
    return {
        key: of_kind[array.dtype.kind][start : start + array.size].view(array.shape)
        for start, (key, array) in zip(starts, arrays.items())
    }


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
