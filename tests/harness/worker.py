"""A rank's side of the pool: run one job after another, each with a fresh default group."""

import ast
import contextlib
import faulthandler
import gc
import importlib.machinery
import io
import os
import pickle
import signal
import sys
import traceback
import warnings
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from _pytest.assertion.rewrite import rewrite_asserts

import harness
from harness import compiling, pretend_cuda, pretend_graphs, streams, strict

TESTS = Path(__file__).resolve().parents[1]
MAX_WORLD = 8


class Job(NamedTuple):
    number: int
    world: int
    strict: bool
    timeout: float
    import_path: list[str]
    call: bytes  # pickled, so that a test module that fails to import fails the job and not the worker


class Outcome(NamedTuple):
    kind: str  # "returned", "skipped", "failed" or "lost"
    value: bytes | str


def serve(pipe, device_type, rank, port, stack_file):
    stacks = stack_file.open("w")
    faulthandler.enable(stacks)
    faulthandler.register(signal.SIGUSR1, stacks)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C the pool ends its workers
    sys.meta_path.insert(0, _AssertRewriter)
    store = dist.TCPStore("127.0.0.1", port)
    if device_type == "cuda":
        if not torch.backends.cuda.is_built():
            pretend_cuda.install()
        card, variables = place(rank, torch.cuda.device_count())
        os.environ.update(variables)
        harness.device = torch.device("cuda", card)
        torch.cuda.set_device(harness.device)
    strict.register(device_type)
    compiling.take_turns()
    gc.freeze()
    pipe.send("ready")
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            pipe.send(_run(pipe.recv(), rank, store))
            pipe.recv()
            _clean_up()
            pipe.send("ready")


def place(rank, cards):
    """A rank's card, and the environment in which NCCL lets it share that card with others.

    NCCL refuses two ranks on one card only within a host. So each round of the cards poses as a host, and these talk
    over loopback, while a job that has a card for each rank keeps its usual transports. NCCL reads a host's name once
    in a process, so the name cannot depend on the job. NVIDIA does not support this: it shows order, and never speed.
    """
    if cards >= MAX_WORLD:
        return rank, {}
    host, card = divmod(rank, cards)
    return card, {"NCCL_HOSTID": f"halfstep-tests-{host}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


def _run(job, rank, store):
    try:
        sys.path[:] = job.import_path
        fn, args, kwargs = pickle.loads(job.call)
        backend = _backend(job)
        groups = strict.strict_job() if backend == strict.DEVICE_BACKEND else contextlib.nullcontext()
        with mock.patch.dict(os.environ), warnings.catch_warnings(), groups:
            if job.world:
                dist.init_process_group(
                    backend,
                    store=dist.PrefixStore(f"job{job.number}", store),
                    rank=rank,
                    world_size=job.world,
                    timeout=timedelta(seconds=job.timeout + 5),  # the pool's report of a hang says more
                )
            torch.default_generator.manual_seed(rank)
            if harness.device.type == "cuda":
                torch.cuda.manual_seed(rank)
            value = fn(*args, **kwargs)
        if harness.device.type == "cuda":
            torch.cuda.synchronize()
        buffer = io.BytesIO()
        _HostPickler(buffer).dump(value)
        return Outcome("returned", buffer.getvalue())
    except pytest.skip.Exception as skip:
        return Outcome("skipped", str(skip))
    except BaseException:  # pytest's own failures are not Exceptions
        return Outcome("failed", f"failed\n{traceback.format_exc()}")
    finally:
        sys.stdout.flush()
        sys.stderr.flush()


def _backend(job):
    if harness.device.type == "cuda":
        return strict.DEVICE_BACKEND if pretend_cuda.installed() else "nccl"
    return strict.DEVICE_BACKEND if job.strict else "gloo"


def _clean_up():
    mock.patch.stopall()
    if dist.is_initialized():
        dist.destroy_process_group()
    # Groups are named by this count. A failed init leaves it raised, and ranks would never meet again.
    dist.distributed_c10d._world.group_count = 0
    streams.reset()
    torch.set_default_dtype(torch.float32)
    torch.set_grad_enabled(True)
    torch.set_num_threads(1)
    gc.collect()
    pretend_graphs.reset()
    gc.freeze()  # the next collection need not walk the modules that this job imported


class _HostPickler(pickle.Pickler):
    def reducer_override(self, value):
        if isinstance(value, torch.Tensor) and value.device.type == "cuda":
            return value.detach().cpu().__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        return NotImplemented


class _AssertRewriter(importlib.machinery.SourceFileLoader):
    """Imports the modules under tests/ with pytest's explanatory asserts."""

    @classmethod
    def find_spec(cls, name, path=None, target=None):
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec and spec.origin and spec.origin.endswith(".py") and Path(spec.origin).is_relative_to(TESTS):
            spec.loader = cls(name, spec.origin)
            return spec
        return None

    def get_code(self, name):
        source = self.get_data(self.path)
        tree = ast.parse(source, self.path)
        rewrite_asserts(tree, source, self.path)
        return compile(tree, self.path, "exec", dont_inherit=True)
