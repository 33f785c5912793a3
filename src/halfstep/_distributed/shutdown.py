"""The end of the process. The host runs ahead of its GPU, and exiting aborts collectives that other ranks await."""

import atexit
import os
import sys
import time
import weakref
from collections.abc import Callable
from contextlib import suppress

import torch
import torch.distributed as dist

# A GPU trails its host by a short queue of launches. What takes longer awaits a rank that will never come.
PATIENCE_SECONDS = 30.0

# By process, for the sake of forks, and device. An entry outlives its wrapper, as the queued work does.
_waits: dict[tuple[int, torch.device], list[weakref.WeakMethod]] = {}


def finish_before_exit(device: torch.device, wait: Callable[[], None]) -> None:
    """`wait` is a method that orders the current stream after the collectives that a step leaves in flight."""
    key = os.getpid(), device
    _waits[key] = [alive for alive in _waits.get(key, ()) if alive()] + [weakref.WeakMethod(wait)]
    atexit.unregister(_let_devices_finish)
    atexit.register(_let_devices_finish)


def _let_devices_finish() -> None:
    """Polls, because synchronizing, like destroying a group, would hang on a collective that no peer joins."""
    if getattr(sys, "last_value", None) is not None or not dist.is_initialized():
        return  # an exception ends the whole job, and destroying the default group has finished everything
    deadline = time.monotonic() + PATIENCE_SECONDS
    for (process, device), waits in _waits.items():
        if process != os.getpid():
            continue
        with suppress(RuntimeError):  # a failed device or group has nothing left to finish
            for wait in filter(None, (reference() for reference in waits)):
                wait()
            for stream in (torch.cuda.current_stream(device), torch.cuda.default_stream(device)):
                reached = stream.record_event()
                while not reached.query() and time.monotonic() < deadline:
                    time.sleep(0.005)
