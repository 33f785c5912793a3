"""A wrapper's private process groups: creating them, with their timeout and NCCL's channels, and destroying them."""

import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .._utils.private import default_timeout, nccl_options
from .collectives import ProcessGroup, Ranks

# NCCL's first all-to-all connects each of its channels to every peer, with buffers that torch's allocator never sees.
_CHANNELS, _CHANNEL_BYTES, _MOST_CHANNEL_BYTES = 32, 12 * 2**20, 768 * 2**20


def all_to_all_channels(ranks: int) -> int:
    """A power of two: as many as fit, and at least one."""
    fit = _MOST_CHANNEL_BYTES // (_CHANNEL_BYTES * (ranks - 1))
    return min(_CHANNELS, 2 ** max(fit.bit_length() - 1, 0))


def all_to_all_bytes(ranks: int) -> int:
    return all_to_all_channels(ranks) * (ranks - 1) * _CHANNEL_BYTES


def is_nccl(group: Any) -> bool:
    return "nccl" in dist.get_backend_config(group)


class Scatter(NamedTuple):
    pg: ProcessGroup
    bounds: Sequence[int]
    dtype: torch.dtype

    def send_zeros(self, device: torch.device) -> None:
        pg, bounds, new = self.pg, self.bounds, partial(torch.zeros, dtype=self.dtype, device=device)
        terms = new(pg.scatter_rows(self.dtype), bounds[pg.position + 1] - bounds[pg.position])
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
        self._bounded: set[Ranks] = set()  # ... and those that have a second group, for the all-to-all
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
        for ranks in sorted(set.union(*all_wanted)):
            if len(ranks) > 1 and ranks not in self._opened:
                self._opened.add(ranks)
                group = self._new_group(ranks, None)
                if self.rank in ranks:
                    self._process_groups[ranks] = ProcessGroup(ranks, self.rank, group, self.uses_nccl(device))
        # A bound on a group's channels would also throttle its gather of the weights.
        for ranks in sorted(set.union(*bounded) - self._bounded):
            if (channels := all_to_all_channels(len(ranks))) < _CHANNELS:
                self._bounded.add(ranks)
                group = self._new_group(ranks, None, nccl_options(channels, self._timeout))
                if self.rank in ranks:
                    self._process_groups[ranks].pairwise = group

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
