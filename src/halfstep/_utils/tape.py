"""The tape: what the host does around each replay of a CUDA graph, which runs none of its Python."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

_ALIGNMENT = 16  # bytes. Triton compiles a program again for an argument that is aligned otherwise


class Tape:
    """Whatever is uploaded during the capture gets a place in one buffer, which is filled again before each replay.

    That buffer is allocated beforehand: the graph's own memory would be overwritten by whatever used it earlier.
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
        self._used += padded(array.nbytes)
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


def padded(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _as_array(make: Callable[[], int]) -> np.ndarray:
    return np.array(make(), np.int64)
