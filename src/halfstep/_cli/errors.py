"""How a command ends: a user's mistake gets one line, and only a bug gets a traceback."""

import io
import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch


class UserError(Exception):
    """A mistake in flags or files. Every rank raises it, and the message names the cause and the fix."""

    status = 2


class RunError(UserError):
    """Like a `UserError`, but met once the work has begun, as a full disk is."""

    status = 1


def signal_status(number: int) -> int:
    """The status by which a shell knows that a signal ended a program."""
    return 128 + number


@contextmanager
def handling(numbers: Iterable[int], handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Send these signals to `handler` for a while."""
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


def exit_status(command: Callable[[], int]) -> int:
    """Run `command`, turning the failures that are not bugs into a message and a status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A sample may hold any character, and a pipe should show progress as it happens.
        sys.stdout.reconfigure(errors="replace", line_buffering=True)
    try:
        return command()
    except UserError as error:
        # One rank speaks for its host. Were the others to fail first, torchrun would kill it unheard.
        if os.environ.get("LOCAL_RANK", "0") != "0":
            return 0
        complain(str(error))
        return error.status
    except OSError as error:
        complain(str(error))
        return 1
    except torch.OutOfMemoryError:
        complain("the GPU ran out of memory: lower --width or --layers, raise --accumulate, or try --moments packed")
        return 1
    except MemoryError as error:
        complain(str(error) or "the host ran out of memory: lower --width or --layers")
        return 1
    except KeyboardInterrupt:
        return signal_status(signal.SIGINT)


def complain(message: str) -> None:
    print("halfstep: error:", *message.splitlines(), file=sys.stderr)
