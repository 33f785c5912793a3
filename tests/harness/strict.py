"""A process group that lets nothing pass by luck. Gloo does the work, on private copies of the tensors."""

import contextlib
import functools
import json
import random
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from harness import pretend_graphs, streams
from harness.pretend_cuda import on_host, poison, same_bytes, snapshot, tensors_in

DEVICE_BACKEND, HOST_BACKEND = "strict", "strict_host"


class CollectiveFault(RuntimeError):
    """A use of a collective that gloo might forgive and NCCL would not."""


class Call(NamedTuple):
    op: str
    ranks: tuple[int, ...]  # the group's global ranks
    dtype: torch.dtype | None
    bytes: int  # of this rank's input, or of the tensor that a broadcast or recv fills
    host: bool  # the group was made with backend="gloo"
    sent: tuple[int, ...] | None  # for all_to_all_single, the bytes for each rank of the group
    channels: int | None  # the most that NCCL's options allow its group


class _Job:
    def __init__(self):
        self.log = []
        self.on_card = []  # (op, events): one event for its end, once a stream has waited for it
        self.draw_delay = lambda: 0


_job = None


def collective_log():
    """This rank's calls so far, oldest first: a live list, which the job may clear."""
    return _strict_job().log


def delay_completion(seed, max_polls=5):
    """For the rest of the job, each `is_completed()` stays false for a seeded number of extra polls."""
    generator = random.Random(f"{seed} {dist.get_rank()}")
    _strict_job().draw_delay = lambda: generator.randint(0, max_polls)


def unfinished_collectives():
    """Those on the card that the host does not know to have ended. Exiting now would abort them."""
    return [op for op, ends in _strict_job().on_card if not (ends and streams.host_knows(ends[0].clock))]


def overlapped_collectives():
    """Those on the card that the current stream's next operation need not wait for."""
    ended = [(op, ends[0].clock) for op, ends in _strict_job().on_card if ends]
    return [op for op, clock in ended if not all(streams.follows(*each) for each in clock.items())]


def stands_for_nccl(group=None):
    """True for a strict or NCCL group, unless it was made with backend="gloo"."""
    return dist.get_backend(group) in (DEVICE_BACKEND, "nccl")


def _strict_job():
    if _job is None:
        if dist.is_initialized() and dist.get_backend() == "nccl":
            pytest.skip("needs the strict group, and real GPUs use NCCL")
        raise RuntimeError("this needs ranks.run(..., strict=True)")
    return _job


def register(device_type):
    for backend, kind in ((DEVICE_BACKEND, device_type), (HOST_BACKEND, "cpu")):

        def create(options, nccl, backend=backend, kind=kind):
            return StrictGroup(options, backend, kind, nccl and nccl.config.max_ctas)

        dist.Backend.register_backend(backend, create, extended_api=True, devices=[kind])


@contextlib.contextmanager
def strict_job():
    """Start a new log, and make the groups that ask for gloo by name strict too."""
    global _job
    create = distributed_c10d._new_process_group_helper

    def create_strict(size, rank, ranks, backend, *args, **kwargs):
        return create(size, rank, ranks, HOST_BACKEND if backend == "gloo" else backend, *args, **kwargs)

    _job = _Job()
    try:
        with mock.patch.object(distributed_c10d, "_new_process_group_helper", create_strict):
            yield
    finally:
        _job = None


class _Work(dist.Work):
    def __init__(self, op, launch, outputs, inputs):
        super().__init__()
        self._op, self._polls_left = op, _job.draw_delay() if _job else 0
        self._outputs, self._inputs = ([t.data for t in tensors_in(each)] for each in (outputs, inputs))
        with on_host(op, self._inputs, self._outputs):
            sent = [snapshot(tensor) for tensor in self._inputs]
            self._results = sent if outputs is inputs else [snapshot(tensor) for tensor in self._outputs]
            self._gloo = launch(_nest(outputs, iter(self._results)), _nest(inputs, iter(sent)))
            for tensor in self._outputs:
                poison(tensor)
            if op == "all_gather":  # in place, a rank's own part stays readable
                for tensor, original in zip(self._inputs, sent):
                    if not same_bytes(tensor, original):
                        tensor.copy_(original)
            self._expected = [snapshot(tensor) for tensor in self._inputs + self._outputs]
        self._on_card = any(tensor.is_cuda for tensor in self._inputs + self._outputs)
        self._latest, self._ends = streams.now.stream.record_event(), []
        if self._on_card and _job:
            _job.on_card.append((op, self._ends))

    def is_completed(self):
        self._polls_left -= 1
        return self._gloo is None or (self._polls_left < 0 and self._gloo.is_completed())

    def wait(self, timeout=None):
        if self._on_card:
            self._latest.wait()  # as with NCCL, only the current stream is ordered after the collective
        if self._gloo is not None:
            self._gloo.wait(*([timeout] if timeout else []))
            with on_host(self._op, self._inputs, self._outputs):
                for index, pair in enumerate(zip(self._inputs + self._outputs, self._expected)):
                    if not same_bytes(*pair):
                        kind = "input" if index < len(self._inputs) else "output"
                        raise CollectiveFault(f"an {kind} of {self._op} was written to before wait()")
                for tensor, result in zip(self._outputs, self._results):
                    tensor.copy_(result)
            self._latest.record()
            self._ends.append(self._latest)
            self._gloo = self._inputs = self._outputs = self._results = self._expected = None
        return True


class _Captured(dist.Work):
    """A collective in a graph. It starts, and is waited for, at the same places in each replay."""

    def __init__(self, group, arguments):
        super().__init__()
        op, _, outputs, inputs, *_ = arguments
        self._access = functools.partial(streams.access, op, tensors_in(inputs), tensors_in(outputs))
        self._access()
        self._started, self._works, self._capture = streams.now.stream.record_event(), [], streams.now.capture
        self._capture.unawaited += 1
        self._capture.groups.add(group)
        in_place, works = outputs is inputs, self._works

        def start(op, launch, outputs, inputs, *rest):
            works.append(group._start(op, launch, inputs if in_place else outputs, inputs, *rest))

        pretend_graphs.note(start, arguments, {}, [])

    def wait(self, timeout=None):
        self._started.wait()
        if self._access:
            self._access()
            self._started.record()
            self._access, works = None, self._works
            self._capture.unawaited -= 1
            pretend_graphs.note(lambda: works.pop().wait(), (), {}, [])
        return True


class _Then:
    """A gloo work with one more step at its end."""

    def __init__(self, work, finish):
        self._work, self._finish, self.is_completed = work, finish, work.is_completed

    def wait(self, *timeout):
        self._work.wait(*timeout)
        self._finish()


class StrictGroup(dist.ProcessGroup):
    def __init__(self, options, backend, device_type, channels):
        rank, size = options.group_rank, options.group_size
        super().__init__(rank, size)
        self._backend, self._device_type, self._store = backend, device_type, options.store
        self._ranks = tuple(options.global_ranks_in_group or range(size))
        self._calls, self._channels = 0, channels
        self._gloo = dist.ProcessGroupGloo(dist.PrefixStore("gloo", self._store), rank, size, options.timeout)
        # From this torch learns the group's device, name and timeout.
        self._register_backend(torch.device(device_type), self.BackendType.CUSTOM, self._gloo)
        self._set_default_backend(self.BackendType.CUSTOM)

    def getBackendName(self):
        return self._backend

    def shutdown(self):
        super().shutdown()
        if pretend_graphs.hold_work_of(self):
            raise CollectiveFault("NCCL would wait for ever: a graph still holds work of the group that is destroyed")

    def allreduce(self, tensors, opts):
        def launch(results, _):
            return self._gloo.allreduce(results, opts)

        return self._start("all_reduce", launch, tensors, tensors, opts)

    def reduce(self, tensors, opts):
        def launch(results, _):
            return self._gloo.reduce(results, opts)

        return self._start("reduce", launch, tensors, tensors, opts)

    def broadcast(self, tensors, opts):
        def launch(results, sent):
            return self._gloo.broadcast(results or sent, opts)

        outputs, inputs = ([], tensors) if opts.rootRank == self.rank() else (tensors, [])
        return self._start("broadcast", launch, outputs, inputs, opts)

    def allgather(self, outputs, inputs, opts):
        return self._start("all_gather", lambda *pair: self._gloo.allgather(*pair, opts), outputs, inputs)

    def gather(self, outputs, inputs, opts):
        return self._start("gather", lambda *pair: self._gloo.gather(*pair, opts), outputs, inputs, opts)

    def scatter(self, outputs, inputs, opts):
        return self._start("scatter", lambda *pair: self._gloo.scatter(*pair, opts), outputs, inputs, opts)

    def all_gather_single(self, output, input, opts):
        def launch(result, sent):
            return self._gloo.allgather([list(result.view(self.size(), sent.numel()))], [sent.view(-1)], opts)

        self._check_part("all_gather", input, output)
        return self._start("all_gather", launch, output, input)

    def reduce_scatter_single(self, output, input, opts):
        def launch(result, sent):
            # Gloo's own reduce-scatter never reports completion.
            mine = sent.view(self.size(), *result.shape)[self.rank()]
            return _Then(self._gloo.allreduce([sent], opts.reduceOp), lambda: result.copy_(mine))

        self._check_part("reduce_scatter", output, input)
        return self._start("reduce_scatter", launch, output, input, opts)

    def all_gather_single_coalesced(self, outputs, inputs, opts):
        return _All([self.all_gather_single(*pair, opts) for pair in zip(outputs, inputs)])

    def reduce_scatter_single_coalesced(self, outputs, inputs, opts):
        return _All([self.reduce_scatter_single(*pair, opts) for pair in zip(outputs, inputs)])

    def all_to_all_single(self, output, input, output_splits, input_splits, opts):
        def launch(result, sent):
            return self._gloo.alltoall_base(result, sent, output_splits, input_splits, opts)

        if _overlap(output, input) or output.dtype != input.dtype:
            raise CollectiveFault("all_to_all needs an input and an output of one dtype that do not overlap")
        splits = self._split_bytes(input, input_splits), self._split_bytes(output, output_splits)
        return self._start("all_to_all", launch, output, input, splits=splits)

    def barrier(self, opts):
        if self._device_type == "cuda":
            streams.block_host("a barrier on the device's group")
        return self._start("barrier", lambda *_: self._gloo.barrier(), [], [])

    def send(self, tensors, peer, tag):
        return self._start("send", lambda _, sent: self._gloo.send(sent, peer, tag), [], tensors)

    def recv(self, tensors, peer, tag):
        return self._start("recv", lambda results, _: self._gloo.recv(results, peer, tag), tensors, [])

    # The names before torch 2.13.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def _start(self, op, launch, outputs, inputs, opts=None, splits=None):
        tensors = tensors_in([inputs, outputs])
        for tensor in tensors:
            self._check_tensor(op, tensor)
        if streams.now.capture and self._device_type == "cuda":
            return _Captured(self, (op, launch, outputs, inputs, opts, splits))
        dtype, size = (tensors[0].dtype, tensors[0].nbytes) if tensors else (None, 0)
        if op not in ("send", "recv"):
            words = [op, str(dtype)] + ([] if splits else [f"{size} bytes"])
            words += [opts.reduceOp.op.name] if hasattr(opts, "reduceOp") else []
            words += [f"root {opts.rootRank}"] if hasattr(opts, "rootRank") else []
            self._compare_with_peers(", ".join(words), splits)
        if _job:
            host = self._backend == HOST_BACKEND
            _job.log.append(Call(op, self._ranks, dtype, size, host, splits and splits[0], self._channels))
        return _Work(op, launch, outputs, inputs)

    def _check_tensor(self, op, tensor):
        if tensor.device.type != self._device_type:
            raise CollectiveFault(f"{op} got a {tensor.device} tensor on a group for {self._device_type}")
        if op in ("all_reduce", "reduce", "broadcast", "send", "recv"):  # any order of dimensions will do
            tensor = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
        if not tensor.is_contiguous():
            raise CollectiveFault(f"{op} got a tensor that is not contiguous")
        if tensor.dtype == torch.int16:
            raise CollectiveFault(f"{op} got int16, which NCCL lacks")

    def _check_part(self, op, part, whole):
        if part.dtype != whole.dtype or part.numel() * self.size() != whole.numel():
            raise CollectiveFault(f"{op} needs one dtype, and a whole of {self.size()} times the part")
        if _overlap(part, whole) and part.data_ptr() != whole.data_ptr() + self.rank() * part.nbytes:
            raise CollectiveFault(f"in place, {op} needs the part to be this rank's slice of the whole")

    def _split_bytes(self, tensor, splits):
        rows = len(tensor)
        splits = splits or [rows // self.size()] * self.size()
        if len(splits) != self.size() or sum(splits) != rows:
            raise CollectiveFault(f"all_to_all cannot split {rows} rows as {splits} for {self.size()} ranks")
        return tuple(split * tensor.nbytes // max(rows, 1) for split in splits)

    def _compare_with_peers(self, signature, splits):
        """Compare with the ranks that came first. Waiting for the others would change what can deadlock."""
        self._calls += 1
        me, key = self.rank(), f"call{self._calls}"
        self._store.append(key, json.dumps([me, signature, splits]) + "\n")
        for peer, their_signature, their_splits in map(json.loads, self._store.get(key).splitlines()):
            where = f"ranks {self._ranks[me]} and {self._ranks[peer]} differ at call {self._calls}"
            if their_signature != signature:
                raise CollectiveFault(f"{where} of group {self._ranks}: ({signature}), ({their_signature})")
            if splits and (splits[0][peer], splits[1][peer]) != (their_splits[1][me], their_splits[0][me]):
                raise CollectiveFault(f"{where}: all_to_all (sends, expects) {splits} and {their_splits}")


class _All(dist.Work):
    def __init__(self, works):
        super().__init__()
        self._works = works

    def is_completed(self):
        return all(work.is_completed() for work in self._works)

    def wait(self, timeout=None):
        return all(work.wait(timeout) for work in self._works)


def _overlap(first, second):
    (low, high), (start, end) = streams.byte_range(first), streams.byte_range(second)
    return max(low, start) < min(high, end)


def _nest(like, tensors):
    return next(tensors) if isinstance(like, torch.Tensor) else [_nest(item, tensors) for item in like]
