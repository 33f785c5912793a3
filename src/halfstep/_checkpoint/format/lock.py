"""A lock on a directory, which keeps out other threads and processes and ends with its process."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_held: set[int] = set()  # descriptors


@contextmanager
def locked(directory: Path, refusal: Exception) -> Iterator[None]:
    """Raise `refusal` if someone else has the lock. Where the system has no such locks, let everyone in."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    _held.add(descriptor := os.open(directory, os.O_RDONLY))
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise refusal from None
        except OSError:  # some network file systems cannot lock a directory
            pass
        yield
    finally:
        if descriptor in _held:
            _held.remove(descriptor)
            with suppress(OSError):  # a child that is just starting may still share the descriptor
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)


def _leave_with_parent() -> None:
    """A data loader's worker may outlive a killed job, and must not keep its lock."""
    while _held:
        os.close(_held.pop())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_with_parent)
