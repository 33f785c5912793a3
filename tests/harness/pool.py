"""The test process's side of the pool: start workers, hand out a job, gather results, replace the stuck."""

import contextlib
import itertools
import multiprocessing
import os
import pickle
import shutil
import signal
import socket
import sys
import tempfile
import time
from multiprocessing.connection import wait
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from harness import pretend_cuda, worker
from harness.worker import MAX_WORLD

GRACE_SECONDS = 2.0  # for the other ranks to end, once one has failed
START_SECONDS = 120.0
CLEANUP_SECONDS = 10.0
# Imported once for all workers. Every stock optimizer imports dynamo, which takes longer than torch itself, and
# Numba imports these before it loads its first kernel. A name that a version lacks is passed over.
PRELOADED = [
    *("torch", "torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.pipelining", "pytest"),
    *("numba.np.arraymath", "numba.np.linalg", "numba.cpython.charseq", "numba.typed.typeddict"),
    *("halfstep", "halfstep._kernels.cpu.kernels", "torch.distributed.fsdp"),
    *("transformers.models.llama.modeling_llama", "transformers.trainer", "peft"),
]


class RanksFailed(AssertionError):
    """A job failed, died or hung. The message has each such rank's traceback, earliest first."""


class _Worker:
    def __init__(self, context, device_type, index, port, directory):
        self.stack_file = Path(directory, f"{device_type}-{index}.stacks")
        self.pipe, theirs = context.Pipe()
        arguments = (theirs, device_type, index, port, self.stack_file)
        self.process = context.Process(target=worker.serve, args=arguments)
        self.process.start()
        theirs.close()

    def receive(self, timeout=0.0):
        """The next message, or None from a worker that is silent or dead."""
        try:
            return self.pipe.recv() if self.pipe.poll(timeout) else None
        except (EOFError, OSError):
            return None

    def send(self, message):
        with contextlib.suppress(OSError):  # the next receive notices a dead worker
            self.pipe.send(message)

    def stacks(self):
        """Where a live worker stands, or where a dead one crashed."""
        if self.process.is_alive():
            os.kill(self.process.pid, signal.SIGUSR1)
            deadline = time.monotonic() + 1
            while not self.stack_file.stat().st_size and time.monotonic() < deadline:
                time.sleep(0.01)
            time.sleep(0.05)
        return self.stack_file.read_text()

    def kill(self):
        self.process.kill()
        self.process.join()
        self.pipe.close()


class Ranks:
    def __init__(self):
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(PRELOADED)
        self._directory = tempfile.TemporaryDirectory(prefix="ranks-")
        self._workers = {}
        self._job_numbers = itertools.count()
        listener = socket.create_server(("127.0.0.1", 0))  # left alone, the store listens on every interface
        self._port = listener.getsockname()[1]
        self._store = dist.TCPStore(
            "127.0.0.1",
            self._port,
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )

    def run(self, world, fn, /, *args, device="cpu", strict=False, timeout=60, **kwargs):
        """Call `fn(*args, **kwargs)` on each of `world` ranks, and return their values in order."""
        __tracebackhide__ = True
        if not 0 <= world <= MAX_WORLD:
            raise ValueError(f"world must be from 0 to {MAX_WORLD}, not {world}")
        device_type, count = torch.device(device).type, max(world, 1)
        if device_type == "cuda":
            _require_cuda()
        call = pickle.dumps((fn, args, kwargs))
        job = worker.Job(next(self._job_numbers), world, strict, timeout, sys.path, call)
        workers = self._start(device_type, count)
        reusable = []
        try:
            for each in workers:
                each.send(job)
            outcomes = _gather(workers, timeout)
            failed = any(outcome.kind != "returned" for outcome in outcomes.values())
            deadline = time.monotonic() + (GRACE_SECONDS if failed else CLEANUP_SECONDS)
            for rank, outcome in outcomes.items():
                if outcome.kind != "lost" and workers[rank].receive(max(deadline - time.monotonic(), 0)):
                    reusable.append(rank)
        finally:
            for rank in set(range(count)).difference(reusable):
                self._workers.pop((device_type, rank)).kill()

        for outcome in outcomes.values():
            if outcome.kind == "skipped":
                pytest.skip(outcome.value)
            if outcome.kind != "returned":
                reports = (f"--- rank {r} {o.value}" for r, o in outcomes.items() if o.kind != "returned")
                raise RanksFailed(f"the job failed on a world of {world}\n" + "\n".join(reports))
        return [pickle.loads(outcomes[rank].value) for rank in range(count)]

    def close(self):
        for each in self._workers.values():
            each.pipe.close()  # a worker that ends by itself releases its semaphores and flushes its files
        for each in self._workers.values():
            each.process.join(GRACE_SECONDS)
            each.kill()
        self._directory.cleanup()

    def _start(self, device_type, count):
        keys = [(device_type, index) for index in range(count)]
        new = [key for key in keys if key not in self._workers or not self._workers[key].process.is_alive()]
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        with mock.patch.dict(os.environ, OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME=loopback):
            for key in new:
                self._workers[key] = _Worker(self._context, *key, self._port, self._directory.name)
        if not all([self._workers[key].receive(START_SECONDS) for key in new]):
            for key in new:
                self._workers.pop(key).kill()
            raise RanksFailed(f"a {device_type} worker did not start; see the captured stderr")
        return [self._workers[key] for key in keys]


def _require_cuda():
    if torch.backends.cuda.is_built():
        if not torch.cuda.device_count():  # one will do, as ranks can share it
            pytest.skip("needs a GPU: a CUDA build of torch cannot have the pretend one")
    elif sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("the pretend CUDA device needs Linux and g++")
    else:
        pretend_cuda.build()


def _gather(workers, timeout):
    """Each rank's outcome, in order of arrival. Tells the ranks that ended to drop their groups."""
    outcomes, unreleased = {}, []
    running = {each.pipe: rank for rank, each in enumerate(workers)}
    deadline, failed = time.monotonic() + timeout, False
    while running and (ready := wait(running, max(deadline - time.monotonic(), 0))):
        for pipe in ready:
            rank = running.pop(pipe)
            each = workers[rank]
            outcome = each.receive()
            if outcome is None:
                each.process.join(GRACE_SECONDS)
                outcome = worker.Outcome("lost", f"died with code {each.process.exitcode}\n{each.stacks()}")
            outcomes[rank] = outcome
            unreleased.append(each)
            if outcome.kind != "returned" and not failed:
                deadline, failed = min(deadline, time.monotonic() + GRACE_SECONDS), True
        # Closing a group breaks peers that still use it: harmful to a sound job, a quick end to a failed one.
        while unreleased and (failed or not running):
            unreleased.pop().send("release")
    why = "was still running after another rank failed" if failed else f"hung for {timeout} s"
    for rank in running.values():
        outcomes[rank] = worker.Outcome("lost", f"{why}\n{workers[rank].stacks()}")
    for each in unreleased:  # only now, or the stacks would no longer show the hang
        each.send("release")
    return outcomes
