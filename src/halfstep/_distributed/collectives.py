"""Process groups: starting the default one, a wrapper's private ones, and the step's only calls of them."""

import os
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._utils.private import copy_all, default_timeout, nccl_options
from .._utils.regions import Regions, ShardRegion
from .._utils.tensors import as_bytes, copied, unexpanded

Ranks = tuple[int, ...]
# NCCL's first all-to-all connects each of its channels to every peer, with buffers that torch's allocator never sees.
_CHANNELS, _CHANNEL_BYTES, _MOST_CHANNEL_BYTES = 32, 12 * 2**20, 768 * 2**20


def all_to_all_channels(ranks: int) -> int:
    """A power of two: as many as fit, and at least one."""
    fit = _MOST_CHANNEL_BYTES // (_CHANNEL_BYTES * (ranks - 1))
    return min(_CHANNELS, 2 ** max(fit.bit_length() - 1, 0))


def all_to_all_bytes(ranks: int) -> int:
    return all_to_all_channels(ranks) * (ranks - 1) * _CHANNEL_BYTES


def sums_on_the_way(dtype: torch.dtype, bounds: Sequence[int]) -> bool:
    """Whether NCCL's reduce-scatter will do. It sums in the wire's type, and needs equal parts."""
    return dtype == torch.float32 and _is_even(bounds)


def is_nccl(group: Any) -> bool:
    return "nccl" in dist.get_backend_config(group)


class ProcessGroup:
    """Some ranks and their private process group. A process group of one sends nothing."""

    def __init__(self, ranks: Ranks, rank: int, group: Any = None, nccl: bool = False) -> None:
        self.ranks, self.group, self.nccl = ranks, group, nccl
        self.size, self.position = len(ranks), ranks.index(rank)

    def sum(self, tensor: Tensor) -> None:
        if self.size > 1:
            dist.all_reduce(tensor, group=self.group)

    def max(self, tensor: Tensor) -> None:
        if self.size > 1:
            dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self.group)

    def start_max(self, tensor: Tensor) -> Any:
        return dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self.group, async_op=True)

    def copy_from_first(self, tensors: Sequence[Tensor], device: torch.device) -> None:
        """Overwrite tensors with the first rank's. They travel together, as bytes."""
        if self.size == 1 or not (tensors := [tensor for tensor in tensors if tensor.numel()]):
            return
        tensors = sorted(tensors, key=lambda tensor: -tensor.itemsize)  # so that each part is aligned
        with torch.inference_mode():  # in which some may have been made
            packed = torch.cat([as_bytes(tensor).to(device) for tensor in tensors])
            dist.broadcast(packed, self.ranks[0], group=self.group)
            if self.position:
                parts = packed.split([tensor.numel() * tensor.itemsize for tensor in tensors])
                _overwrite(
                    tensors, [part.view(tensor.dtype).view(tensor.shape) for tensor, part in zip(tensors, parts)]
                )

    def assemble(self, given: Regions, zeros: ShardRegion) -> Tensor:
        """Fill `zeros`, which has no gaps, with the regions that the ranks give. No two give the same element."""
        given.read_into(zeros)
        bits = as_bytes(zeros.values.as_strided((zeros.values.numel(),), (1,)))
        if len(bits):
            self.sum(bits if len(bits) % 4 else bits.view(torch.int32))  # all but one add zero bits, which is exact
        return zeros.values

    def gather_objects(self, value: Any) -> list[Any]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def scatter_rows(self, dtype: torch.dtype, bounds: Sequence[int]) -> int:
        """How many terms `start_scatter` delivers: one if NCCL can sum in fp32 itself, else one a rank."""
        return 1 if self.nccl and sums_on_the_way(dtype, bounds) else self.size

    def start_scatter(self, chunk: Tensor, bounds: Sequence[int], terms: Tensor) -> Any:
        """Send each rank its part of `chunk`, and receive the terms of this rank's part."""
        if len(terms) == 1:
            scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
            return scatter(terms[0], chunk, group=self.group, async_op=True)
        sizes = [stop - start for start, stop in pairwise(bounds)]
        return dist.all_to_all_single(
            terms.view(-1), chunk, [terms.shape[1]] * self.size, sizes, group=self.group, async_op=True
        )

    def exchange(self, sent: Tensor, sent_sizes: list[int], received_sizes: list[int]) -> Tensor:
        """Send each rank so many elements, in order, and return what they send this one."""
        received = sent.new_empty(sum(received_sizes))
        dist.all_to_all_single(received, sent, received_sizes, sent_sizes, group=self.group)
        return received

    def start_gather(self, flat: Tensor, bounds: Sequence[int], may_outlive: bool = False) -> list[Any]:
        """Fill `flat[bounds[0]:bounds[-1]]` in place with each owner's part.

        With `may_outlive`, the program might end before it waits: a group then finishes collectives, but not sends.
        """
        parts = [flat[start:stop] for start, stop in pairwise(bounds)]
        if self.nccl and _is_even(bounds):
            gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
            return [gather(flat[bounds[0] : bounds[-1]], parts[self.position], group=self.group, async_op=True)]
        # Gloo's all-gather copies through temporaries; sends and broadcasts work in place. Its broadcasts
        # wait for each other, which leaves one direction of a link idle, but only they take tensors on a GPU.
        if flat.is_cpu and not may_outlive:
            mine, others = parts[self.position], [at for at in range(self.size) if at != self.position]
            receipts = [dist.irecv(parts[at], self.ranks[at], self.group) for at in others if len(parts[at])]
            return receipts + [dist.isend(mine, self.ranks[at], self.group) for at in others if len(mine)]
        return [
            dist.broadcast(part, owner, group=self.group, async_op=True)
            for owner, part in zip(self.ranks, parts)
            if len(part)
        ]


def _overwrite(tensors: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    """With a launch for each type. The first rank's version counters stay, and so do these."""
    alike: dict[Any, list[tuple[Tensor, Tensor]]] = defaultdict(list)
    for tensor, new in zip(tensors, values):
        if tensor.layout != torch.strided:
            tensor.copy_(new.to_sparse(layout=tensor.layout))
        elif tensor.is_contiguous():
            alike[tensor.dtype, tensor.device].append((tensor.data, new))
        else:
            tensor.data[unexpanded(tensor)].copy_(new[unexpanded(tensor)])
    for pairs in alike.values():
        copy_all([tensor for tensor, _ in pairs], [new for _, new in pairs])


def _is_even(bounds: Sequence[int]) -> bool:
    return len({stop - start for start, stop in pairwise(bounds)}) == 1


@contextmanager
def waiting_for(what: str) -> Iterator[None]:
    """Around collectives, whose own errors speak only of sockets and timeouts."""
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, dist.DistError) and "gloo" not in str(error).lower():
            raise
        raise dist.DistBackendError(
            f"halfstep was waiting for {what}, and the connection failed or timed out. Usually a rank has died: look "
            "for an earlier error in the other ranks' logs. Or ranks take unequal numbers of steps: give each as "
            "many batches. At zero_stage=2 they also need equal numbers of backward calls, with opt.skip() in place of "
            "one that a rank cannot run. At zero_stage=3 they must run the same modules: "
            f"TORCH_DISTRIBUTED_DEBUG=DETAIL shows where they part. The back end said: {error}"
        ) from error


class Scatter(NamedTuple):
    pg: ProcessGroup
    bounds: Sequence[int]
    dtype: torch.dtype

    def send_zeros(self, device: torch.device) -> None:
        pg, bounds, new = self.pg, self.bounds, partial(torch.zeros, dtype=self.dtype, device=device)
        terms = new(pg.scatter_rows(self.dtype, bounds), bounds[pg.position + 1] - bounds[pg.position])
        pg.start_scatter(new(bounds[-1] - bounds[0]), bounds, terms).wait()


class _Abandoned(NamedTuple):
    """The groups of a wrapper that was dropped. Destroying them is collective."""

    groups: list[weakref.ref]
    progress: object  # ranks for which this is equal have begun the same rounds
    owed: list[Scatter]
    device: torch.device
    world: weakref.ref  # the default group, with which they end


_abandoned: dict[str, _Abandoned] = {}  # by their host group's name


class ProcessGroups:
    """One wrapper's process groups. They are private, so its buckets never meet the user's collectives."""

    def __init__(self) -> None:
        started = dist.is_available() and dist.is_initialized()
        self.rank = dist.get_rank() if started else 0
        self.everyone: Ranks = tuple(range(dist.get_world_size() if started else 1))
        self._process_groups: dict[Ranks, ProcessGroup] = {(self.rank,): ProcessGroup((self.rank,), self.rank)}
        self._groups: list[Any] = []
        self._opened: set[Ranks] = set()  # with or without this rank
        self.host = self._process_groups[(self.rank,)]
        self._has_nccl = len(self.everyone) > 1 and is_nccl(dist.group.WORLD)
        if len(self.everyone) > 1:
            self._world: weakref.ref = weakref.ref(dist.group.WORLD)
            self._timeout = default_timeout(torch.device("cuda" if self._has_nccl else "cpu"))
            # What the host knows goes over a CPU group, where it does not queue behind the GPU.
            group = self._new_group(self.everyone, "gloo" if self._has_nccl else None)
            self.host = ProcessGroup(self.everyone, self.rank, group)

    def __getitem__(self, ranks: Ranks) -> ProcessGroup:
        return self._process_groups[ranks]

    @property
    def needs_gpu(self) -> bool:
        return self._has_nccl and "cpu:" not in dist.get_backend_config()

    def uses_nccl(self, device: torch.device) -> bool:
        if self.needs_gpu and device.type != "cuda":
            raise ValueError(
                f"The model is on {device} but the process group is NCCL. "
                "Move the model to the device that halfstep.init() returns before wrapping it."
            )
        return self._has_nccl and device.type == "cuda"

    def open(self, wanted: Iterable[Ranks], all_to_all: set[Ranks], device: torch.device) -> None:
        """Create every process group that some rank wants, some for NCCL's all-to-all. All ranks take part in each."""
        for name in [name for name, one in _abandoned.items() if one.world() is not (dist.group.WORLD or False)]:
            del _abandoned[name]
        dropped_here = {(name, dropped.progress) for name, dropped in _abandoned.items()}
        all_wanted, bounded, dropped = zip(
            *self.host.gather_objects(({*wanted, self.everyone}, all_to_all, dropped_here))
        )
        for name, _ in sorted(set.intersection(*dropped)):
            groups, _, owed, owed_on, _ = _abandoned.pop(name)
            with suppress(RuntimeError):  # they may have timed out
                for scatter in owed:
                    scatter.send_zeros(owed_on)
            _destroy(ref() for ref in groups)
        all_to_all = set.union(*bounded)
        for ranks in sorted(set.union(*all_wanted)):
            if len(ranks) > 1 and ranks not in self._opened:
                self._opened.add(ranks)
                channels = all_to_all_channels(len(ranks)) if ranks in all_to_all else _CHANNELS
                options = nccl_options(channels, self._timeout) if channels < _CHANNELS else None
                group = self._new_group(ranks, None, options)
                if self.rank in ranks:
                    self._process_groups[ranks] = ProcessGroup(ranks, self.rank, group, self.uses_nccl(device))

    def close(self) -> None:
        _destroy(self._groups)
        self._groups = []

    def abandon(self, progress: object, owed: list[Scatter], device: torch.device) -> None:
        """Let a later construction destroy these groups, once every rank has dropped them."""
        if self._groups:
            _abandoned[self._groups[0].group_name] = _Abandoned(
                [*map(weakref.ref, self._groups)], progress, owed, device, self._world
            )

    def _new_group(self, ranks: Ranks, backend: str | None, options: Any = None) -> Any:
        try:
            group = dist.new_group(list(ranks), timeout=self._timeout, backend=backend, pg_options=options)
        except RuntimeError as error:
            if backend != "gloo":
                raise
            raise RuntimeError(
                "halfstep could not connect the gloo group that it keeps beside NCCL. Unless a rank has died, gloo "
                "chose an address that other hosts cannot reach, as it does where a host's name resolves to loopback. "
                "On every rank, set GLOO_SOCKET_IFNAME to the interface that joins the hosts, such as eth0. "
                f"Gloo said: {error}"
            ) from error
        if self.rank in ranks:
            self._groups.append(group)
        return group


def _destroy(groups: Iterable[Any]) -> None:
    for group in groups:
        if group is not None:
            with suppress(ValueError):  # it went with an earlier default group
                dist.destroy_process_group(group)


def raise_together(host: ProcessGroup, error: Exception | None, payload: Any = None) -> list[Any]:
    """Gather every rank's payload or, if any rank has an error, raise on all of them."""
    kind = next(
        (
            kind
            for kind in (TypeError, ValueError, OSError, MemoryError, torch.OutOfMemoryError)
            if isinstance(error, kind)
        ),
        RuntimeError,
    )
    replies = host.gather_objects((None if error is None else (kind, str(error)), payload))
    if error is not None:
        raise error
    for rank, (failure, _) in zip(host.ranks, replies):
        if failure is not None:
            raise failure[0](f"On rank {rank}: {failure[1]}")
    return [payload for _, payload in replies]


def together(pg: ProcessGroup, work: Callable[[], Any]) -> list[Any]:
    """Every rank's result or, if `work` fails on any, an error on all."""
    error = result = None
    try:
        result = work()
    except Exception as failure:  # the other ranks must hear of it, or they would wait for this one
        error = failure
    return raise_together(pg, error, result)


def put_together(host: ProcessGroup, give: Callable[[], dict[Any, Any]]) -> Iterator[tuple[Any, Any, bool]]:
    """All that the ranks give, one at a time, and whether it was assembled from regions. Every rank goes through it."""
    parts: dict[Any, Any] = {}

    def offer() -> dict[Any, Any]:
        parts.update(give())
        return {
            k: Regions(v.shape, v.dtype, []) if isinstance(v, Regions) else copied(v, "cpu") for k, v in parts.items()
        }

    for key, found in {key: found for theirs in together(host, offer) for key, found in theirs.items()}.items():
        if isinstance(found, Regions):
            yield key, host.assemble(parts.get(key, found), found.whole("cpu")), True
        else:
            yield key, found, False


def init() -> torch.device:
    """Return this rank's device and, under `torchrun`, start the process group that suits it.

    Optional: any initialised process group works, and with none the world is one rank.
    """
    device = torch.device("cpu")
    if torch.cuda.is_available():
        index = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
        if torch.cuda.device_count() == 1 and os.environ.get("LOCAL_WORLD_SIZE", "1") == "1":
            index = 0  # the launcher shows each rank only its own card
        if index >= torch.cuda.device_count():
            raise RuntimeError(
                f"Local rank {index} has no GPU: this host shows {torch.cuda.device_count()}. Start one rank "
                'per GPU, or set CUDA_VISIBLE_DEVICES="" to run on the CPU.'
            )
        device = torch.device("cuda", index)
        torch.cuda.set_device(device)
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ and not dist.is_initialized():
        store, rank, world = next(dist.rendezvous("env://"))
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=unused_part(store, rank, world), rank=rank, world_size=world)
    return device


def unused_part(store: Any, rank: int, world: int) -> dist.Store:
    """A part of `store` that no earlier start of the job has written to.

    torchrun keeps its store when it restarts ranks, and they would dial their dead peers' addresses. Hosts count
    restarts differently, so the first rank names the part, in reply to a ticket that each other rank draws.
    """
    if rank > 0:
        name = store.get(f"halfstep/reply/{store.add('halfstep/tickets', 1)}").decode()
        store.add(f"{name}/joined", 1)
        return dist.PrefixStore(name, store)
    name, answered = f"halfstep/start/{store.add('halfstep/starts', 1)}", 0
    deadline = time.monotonic() + store.timeout.total_seconds()
    while (joined := 1 + store.add(f"{name}/joined", 0)) < world:
        if time.monotonic() > deadline:
            raise TimeoutError(f"Only {joined} of {world} ranks called halfstep.init(). Has one of them died?")
        for _ in range(store.add("halfstep/tickets", 0) - answered):
            answered += 1
            store.set(f"halfstep/reply/{answered}", name)
        time.sleep(0.005)
    return dist.PrefixStore(name, store)
