"""On a fresh clone, every rank would compile each Numba loop at once. Here one does, and the others load it."""

import fcntl
import os
import tempfile
from pathlib import Path

from numba.core.dispatcher import Dispatcher


def take_turns():
    compile_now = Dispatcher.compile
    locks = Path(tempfile.gettempdir(), f"halfstep-tests-{os.getuid()}")
    locks.mkdir(exist_ok=True)

    def compile_in_turn(dispatcher, signature):
        if dispatcher.stats.cache_path is None:  # a helper, which is compiled within a loop
            return compile_now(dispatcher, signature)
        with (locks / dispatcher.py_func.__qualname__).open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            return compile_now(dispatcher, signature)

    Dispatcher.compile = compile_in_turn
