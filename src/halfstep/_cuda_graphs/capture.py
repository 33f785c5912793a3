"""Capturing a CUDA graph so that a failure leaves the process sound, and letting go of graphs in time."""

import atexit
import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist

from .._utils.private import stop_allocating_to_pool


def capture(run: Callable[[], None], stream: Any, pool: Any) -> Any:
    """The graph of what `run` launches. None of that has happened yet."""
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize(stream.device)
    gc.collect()
    torch.cuda.empty_cache()  # the graph cannot use what eager calls left in the cache, nor free it while capturing
    with torch.cuda.stream(stream), _capture_settings():
        try:
            # Other threads, such as NCCL's watchdog and a DataLoader's, may go on calling CUDA.
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            # Torch 2.14 sets up the capture's random state at its first use, and waits for the device to do so.
            torch.cuda.get_rng_state(stream.device)
            # A wait then raises in torch, before CUDA hears of it and spoils the capture. That holds for every thread.
            with _sync_mode("error"):
                run()
            graph.capture_end()
        except BaseException:
            with warnings.catch_warnings(action="ignore"):  # that a graph is empty
                _abandon(graph, stream, pool)
                _reset_generator(stream)
            raise
    return graph


def _abandon(graph: Any, stream: Any, pool: Any) -> None:
    """Undo a capture that got however far. Errors are dropped, as the one that led here says more."""
    if torch.cuda.is_current_stream_capturing():  # also after a `capture_begin` that failed halfway
        with suppress(RuntimeError):
            graph.capture_end()
    with suppress(RuntimeError):
        graph.reset()  # the error's traceback may keep it, and with it memory and NCCL's work
    with suppress(RuntimeError):  # last, as a `reset` that does this itself fails if it is done already
        stop_allocating_to_pool(stream.device.index, pool)


def _reset_generator(stream: Any) -> None:
    """Before torch 2.13, a failed capture leaves the random generator in capture mode until a sound one ends."""
    empty, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
    try:
        with suppress(RuntimeError):
            empty.capture_begin(pool=pool, capture_error_mode="thread_local")
    finally:
        _abandon(empty, stream, pool)


@contextmanager
def _capture_settings() -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(_sync_mode("default"))  # torch 2.13 waits in `capture_begin`, whatever the program forbids
        stack.enter_context(torch.compiler.set_stance("fail_on_recompile"))  # tuning a kernel waits for the device
        if gc.isenabled():  # it might destroy another graph, which is not allowed during a capture
            stack.callback(gc.enable)
            gc.disable()
        yield


@contextmanager
def _sync_mode(mode: str) -> Iterator[None]:
    outer = torch.cuda.get_sync_debug_mode()
    try:
        _set_sync_mode(mode)
        yield
    finally:
        _set_sync_mode(outer)


def _set_sync_mode(mode: int | str) -> None:
    with warnings.catch_warnings(action="ignore"):  # that this feature is a prototype
        torch.cuda.set_sync_debug_mode(mode)


class BeforeGroupsEnd:
    """NCCL will not destroy a communicator while a graph holds its work, and waits for ever.

    Torch has no hook for that moment, so `ProcessGroup.shutdown` is wrapped for as long as such a graph exists.
    """

    def __init__(self) -> None:
        self._releases: list[Callable[[], None]] = []
        self._shutdown: Any = None

    def add(self, release: Callable[[], None]) -> None:
        """`release` must `discard` itself."""
        if not self._releases:
            self._shutdown = shutdown = vars(dist.ProcessGroup)["shutdown"]

            def release_and_shut_down(group: Any) -> None:
                self._release_all()
                shutdown.__get__(group)()

            dist.ProcessGroup.shutdown = release_and_shut_down  # type: ignore[method-assign, assignment]
            atexit.register(self._release_all)
        if release not in self._releases:
            self._releases.append(release)

    def discard(self, release: Callable[[], None]) -> None:
        if release in self._releases:
            self._releases.remove(release)
            if not self._releases:
                dist.ProcessGroup.shutdown = self._shutdown  # type: ignore[method-assign]
                atexit.unregister(self._release_all)

    def _release_all(self) -> None:
        for release in list(self._releases):
            release()


before_groups_end = BeforeGroupsEnd()
