"""Keeping Python's signal handlers out of a stretch of code that must not be left halfway."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGALRM", "SIGUSR1", "SIGUSR2")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


@contextmanager
def holding_signals() -> Iterator[None]:
    """A handler runs once the block has ended. Only a second Ctrl-C acts at once."""
    handlers = {number: handler for number in _SIGNALS if callable(handler := signal.getsignal(number))}
    held: list[int] = []
    holding = True

    def hold(number: int, frame: object) -> None:
        if holding and (number not in held or number != signal.SIGINT):
            held.append(number)
        else:
            handlers[number](number, frame)  # type: ignore[arg-type]

    try:
        for number in handlers if threading.current_thread() is threading.main_thread() else ():
            signal.signal(number, hold)
        yield
    finally:
        holding = False
        with ExitStack() as stack:  # each callback runs, even if a handler raises
            for number in reversed(held):
                stack.callback(handlers[number], number, None)
            for number, handler in handlers.items():
                if signal.getsignal(number) is hold:
                    stack.callback(signal.signal, number, handler)
