"""Saves that run while training goes on: one at a time, and no error unseen."""

import atexit
import logging
import os
import pickle
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist

from .._distributed.collectives import ProcessGroup
from .._distributed.process_groups import is_nccl
from .._utils.private import default_store, default_timeout

_log = logging.getLogger("halfstep")
_KEPT = "A checkpoint that was at the path is whole, or wholly replaced."


class _Save(Future[None]):
    seen = False  # whether the program has been given its outcome

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.seen = True
        return error


_pending: list[_Save] = []


def start(work: Callable[[], None]) -> Future[None]:
    def run() -> None:
        try:
            work()
        except BaseException as error:
            _log.error("A save with wait=False failed: %s", error)
            future.set_exception(error)
        else:
            future.set_result(None)

    future = _Save()
    future.set_running_or_notify_cancel()  # the other ranks count on this one: it cannot be cancelled
    threading.Thread(target=run, name="halfstep-save", daemon=False).start()
    _pending.append(future)
    return future


def finish() -> None:
    """Wait for the save in flight, and raise its error unless the program has had it."""
    for future in list(_pending):
        seen, error = future.seen, future.exception()
        with suppress(ValueError):  # another thread waited for it too
            _pending.remove(future)
        if error is not None and not seen:
            kind = OSError if isinstance(error, OSError) else RuntimeError
            raise kind(f"An earlier save with wait=False failed: {error}") from error


@atexit.register
def _fail_the_program() -> None:
    """Python has joined the thread by now. It ignores errors here, and a lost checkpoint must not look like success."""
    try:
        finish()
    except (OSError, RuntimeError) as error:
        print(error, file=sys.stderr, flush=True)
        sys.stdout.flush()
        logging.shutdown()
        os._exit(1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pending.clear)  # the thread stays with the parent


class StoreGroup(ProcessGroup):
    """All ranks, meeting in the job's key-value store.

    A process group would mix with training's collectives, or be destroyed by the program before the save ends.
    """

    def __init__(self, host: ProcessGroup, save_id: str) -> None:
        super().__init__(host.ranks, host.ranks[host.position])
        store: Any = default_store() if self.size > 1 else dist.HashStore()
        self._store = store
        self._prefix, self._meetings = f"halfstep/{save_id}", 0
        timeout = default_timeout(torch.device("cuda" if is_nccl(None) else "cpu")) if self.size > 1 else None
        self._patience = (timeout or dist.default_pg_timeout).total_seconds()

    def gather_objects(self, value: Any) -> list[Any]:
        self._meetings += 1
        *keys, count = self._keys(self._meetings)
        try:
            self._store.set(keys[self.position], pickle.dumps(value))
            self._store.add(count, 1)
            self._await_all(count)
            return [pickle.loads(value) for value in self._store.multi_get(keys)]
        except dist.DistError as error:
            self._patience = 0
            raise ConnectionError(
                f"The job's store did not answer during the save. Has rank 0 died? {_KEPT}"
            ) from error

    def leave(self) -> None:
        """The first rank may be the store's server, so it goes last."""
        left = f"{self._prefix}/left"
        self._store.add(left, 1)
        if self.position == 0:
            self._await_all(left)
            for key in [left, *(key for meeting in range(self._meetings) for key in self._keys(meeting + 1))]:
                self._store.delete_key(key)

    def _keys(self, meeting: int) -> list[str]:
        return [f"{self._prefix}/{meeting}/{who}" for who in (*self.ranks, "count")]

    def _await_all(self, count: str) -> None:
        """Polls, because a blocking wait would hold the store's lock against the training thread."""
        began = time.monotonic()
        while (arrived := self._store.add(count, 0)) < self.size:
            if (waited := time.monotonic() - began) > self._patience:
                self._patience = 0
                raise TimeoutError(
                    f"Only {arrived} of {self.size} ranks finished the save within the process group's timeout. Has "
                    f"one of them died? If their disks are only slow, raise that timeout. {_KEPT}"
                )
            time.sleep(min(0.002 + waited / 10, 1))
