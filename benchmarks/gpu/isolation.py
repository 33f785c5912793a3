"""Runs a function in a process of its own, so that nothing it does can cost another's figures."""

import faulthandler
import multiprocessing
import os
import signal
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

# What a function returned, or else {"missing": kind, "reason": text}.
Result = dict[str, Any]

FAULTS = ("failed", "crashed", "hung")  # the kinds that are somebody's bug


def missing(kind: str, reason: str) -> Result:
    return {"missing": kind, "reason": reason}


def isolated(start_method: str, seconds: float, function: Callable[..., Result], *args: Any) -> Result:
    context = multiprocessing.get_context(start_method)
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_serve, args=(theirs, seconds, function, args))
    process.start()
    theirs.close()
    try:
        # The pipe alone would not show a crash if a compiler's worker had inherited it.
        if not wait([ours, process.sentinel], seconds):
            return missing("hung", f"not done within {seconds:.0f} s")
        try:
            if ours.poll():
                return ours.recv()
        except EOFError:
            pass
        process.join(5)
        code = process.exitcode
        return missing("crashed", signal.strsignal(-code) if code and code < 0 else f"exit status {code}")
    finally:
        process.kill()  # also after a result: a peer's threads or NCCL could hang in their clean-up
        process.join()  # its memory is free for the next
        ours.close()


def _serve(pipe: Connection, seconds: float, function: Callable[..., Result], args: tuple[Any, ...]) -> None:
    os.dup2(2, 1)  # the peers' logs stay out of the tables
    faulthandler.enable()
    faulthandler.dump_traceback_later(seconds * 0.95)  # the log then shows where it hung
    try:
        result = function(*args)
    except Exception as error:
        if _ran_out_of_memory(error):
            result = missing("out of memory", "out of memory")
        else:
            traceback.print_exc()
            first_line = str(error).strip().partition("\n")[0]
            result = missing("failed", f"{type(error).__name__}: {first_line[:200]}")
    sys.stdout.flush()
    sys.stderr.flush()
    pipe.send(result)


def _ran_out_of_memory(error: BaseException | None) -> bool:
    """Also where a compiler or a failed capture has raised an error of its own on top."""
    while error is not None:
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or "out of memory" in str(error).lower():
            return True
        error = error.__context__
    return False
