"""Capturing a CUDA graph so that a failure leaves the process sound, and letting go of graphs in time."""

import atexit
import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist

from .private import stop_allocating_to_pool


def capture(run: Callable[[], None], stream: Any, pool: Any) -> Any:
    """The graph of what `run` launches. None of that has happened yet."""
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize(stream.device)
    gc.collect()
    torch.cuda.empty_cache()  # the graph cannot use what eager calls left in the cache, nor free it while capturing
    with torch.cuda.stream(stream), _capture_settings():
        # Other threads, such as NCCL's watchdog and a DataLoader's, may go on calling CUDA.
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        try:
            try:
                run()
            except BaseException:
                with suppress(RuntimeError), warnings.catch_warnings(action="ignore"):  # the first error says more
                    _end(graph, stream, pool)
                raise
            _end(graph, stream, pool)
        except BaseException:
            graph.reset()  # the error's traceback may keep it, and with it memory and NCCL's work
            raise
    return graph


def _end(graph: Any, stream: Any, pool: Any) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        # Torch has left its allocator and its random generator in capture mode. A sound capture resets the latter.
        with suppress(RuntimeError):
            stop_allocating_to_pool(stream.device.index, pool)
        with warnings.catch_warnings(action="ignore"):
            empty = torch.cuda.CUDAGraph()
            empty.capture_begin(capture_error_mode="thread_local")
            empty.capture_end()
        raise


@contextmanager
def _capture_settings() -> Iterator[None]:
    with ExitStack() as stack:
        # A wait for the device then raises in torch, before CUDA hears of it and spoils the capture.
        # That holds for every thread, for these moments.
        stack.callback(_set_sync_mode, torch.cuda.get_sync_debug_mode())
        _set_sync_mode("error")
        stack.enter_context(torch.compiler.set_stance("fail_on_recompile"))  # tuning a kernel waits for the device
        if gc.isenabled():  # it might destroy another graph, which is not allowed during a capture
            stack.callback(gc.enable)
            gc.disable()
        yield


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
