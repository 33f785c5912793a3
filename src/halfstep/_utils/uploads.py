"""Moving small values to and from the device without waiting for it, also from within a CUDA graph."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

K = TypeVar("K")

_ALIGNMENT = 16  # bytes. Triton compiles a program again for an argument that is aligned otherwise
_NUMPY_TYPES = {torch.float64: np.float64, torch.int64: np.int64, torch.int32: np.int32, torch.bool: np.bool_}


class Tape:
    """What the host does around each replay of a graph, which runs none of its Python.

    Whatever is uploaded during the capture gets a place in one buffer, which is filled again before each replay. That
    buffer is allocated beforehand: the graph's own memory would be overwritten by whatever used it earlier.
    """

    bytes_so_far = 0  # that were uploaded by anyone, with or without a tape
    _recording: "Tape | None" = None

    def __init__(self, device: torch.device, size: int) -> None:
        self._host, self._device = np.zeros(size, np.uint8), torch.zeros(size, dtype=torch.uint8, device=device)
        self._used = 0
        self.before: list[Callable[[], Any]] = []
        self.after: list[Callable[[], Any]] = []

    @classmethod
    def current(cls) -> "Tape | None":
        """Other threads may be at work on streams that are not captured."""
        return cls._recording if cls._recording and torch.cuda.is_current_stream_capturing() else None

    @contextmanager
    def recording(self) -> Iterator[None]:
        Tape._recording = self
        try:
            yield
        finally:
            Tape._recording = None

    def place(self, array: np.ndarray, remake: Callable[[], np.ndarray] | None = None) -> Tensor:
        span = slice(self._used, self._used + array.nbytes)
        if span.stop > len(self._host):
            raise RuntimeError("it did far more than in the calls before")
        self._used += _padded(array.nbytes)
        host = self._host[span].view(array.dtype).reshape(array.shape)
        host[...] = array
        if remake:
            self.before.append(lambda: np.copyto(host, remake()))
        return self._device[span].view(torch.from_numpy(host).dtype).view(array.shape)

    def send(self) -> None:
        if self._used:
            self._device[: self._used].copy_(torch.from_numpy(self._host[: self._used]).pin_memory(), non_blocking=True)


def before_replay(action: Callable[[], Any]) -> None:
    """Do this now or, during a capture, before each replay."""
    tape.before.append(action) if (tape := Tape.current()) else action()


def after_replay(action: Callable[[], Any]) -> None:
    tape.after.append(action) if (tape := Tape.current()) else action()


def changing_number(make: Callable[[], int]) -> int | Tensor:
    """An argument for a kernel. A graph would freeze a number, so there it is a tensor."""
    if tape := Tape.current():
        remake = partial(_as_array, make)
        return tape.place(remake(), remake)
    Tape.bytes_so_far += _ALIGNMENT
    return make()


def upload(values: Any, device: torch.device, dtype: torch.dtype = torch.float64) -> Tensor:
    array: np.ndarray = np.array(values, _NUMPY_TYPES[dtype])
    if device.type != "cuda":
        return torch.from_numpy(array).to(device)
    if tape := Tape.current():
        return tape.place(array)
    Tape.bytes_so_far += _padded(array.nbytes)
    return torch.from_numpy(array).pin_memory().to(device, non_blocking=True)


def upload_together(makers: Mapping[K, Callable[[], np.ndarray]], device: torch.device) -> dict[K, Tensor]:
    """Arrays of 8-byte elements, in one copy. For a graph, each is made again before every replay."""
    arrays = {key: make() for key, make in makers.items()}
    if tape := Tape.current():
        return {key: tape.place(array, makers[key]) for key, array in arrays.items()}
    starts = np.cumsum([0, *(_padded(array.nbytes) // 8 for array in arrays.values())]).tolist()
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


def _padded(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _as_array(make: Callable[[], int]) -> np.ndarray:
    return np.array(make(), np.int64)
