"""An arena's gradients: what this rank has accumulated, and the sums that it owns."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._kernels.interface import Kernels
from .._plan.arena import Arena, Bucket, Param, Parcel
from .._torch.collectives import Teams
from .._torch.private import phase
from .buffer import Buffer, Owned


class Sums:
    """Nothing here is ever zeroed in advance: the ledger knows whether a write adds or overwrites."""

    def __init__(self, arena: Arena, kernels: Kernels, teams: Teams) -> None:
        self._arena, self._kernels = arena, kernels
        self._exchange, self._summed = teams[arena.family.exchange], teams[arena.family.summed]
        self._reduced = Buffer.in_owned_space(arena, arena.forms.gradients)
        # Without peers, what is accumulated is the reduced gradient itself.
        self._accumulated = None if arena.travels else self._reduced
        self._views: dict[Param, Tensor] = {}
        self.squares = torch.zeros(len(arena.params), dtype=torch.float64, device=arena.forms.gradients.place)
        self.operand = self._reduced.operand
        self.memory = self._reduced.flat, self.squares  # all that `receive` writes

    def footprint(self) -> dict[str, int]:
        apart = self._accumulated.flat.nbytes if self._accumulated and self._arena.travels else 0
        return {"gradients": self._reduced.flat.nbytes, "accumulator": apart}

    def read(self, param: Param) -> Owned:
        return Owned.of(param, self._reduced.parts[param.slot])

    def lend(self, param: Param, factor: float) -> Tensor:
        """The owned gradient in fp32, times `factor`. This consumes it."""
        return self._reduced.parts[param.slot].mul_(factor)

    def holds(self, tensor: Tensor) -> bool:
        return 0 <= tensor.data_ptr() - self._reduced.flat.data_ptr() < self._reduced.flat.nbytes

    def accumulator(self, param: Param) -> Tensor:
        """Where this rank's own gradient waits, in the parameter's shape."""
        if param not in self._views:
            self._accumulated = self._accumulated or Buffer.in_weight_space(self._arena, self._arena.forms.gradients)
            self._views[param] = param.shaped(self._accumulated.parts[param.slot])
        return self._views[param]

    def write(self, out: Tensor, value: Tensor, add: bool) -> None:
        """Into an `accumulator`, or a send buffer."""
        if not add:
            out.copy_(value)
        elif out.dtype != value.dtype and out.numel() > 4096 and out.is_contiguous() and value.is_contiguous():
            flat = out.view(-1)
            self._kernels.combine(flat, flat, value.view(-1))  # on the CPU, torch would first copy `value` to fp32
        else:
            out.add_(value)

    def pack(self, out: Tensor, neighbours: Sequence[Param], add: bool) -> None:
        """Move what is accumulated into a send buffer."""
        assert self._accumulated is not None
        accumulated = self._accumulated.flat.narrow(0, neighbours[0].offset, len(out))
        self._kernels.combine(out, *((out, accumulated) if add else (accumulated,)))

    def idle_memory(self, bucket: Bucket) -> Tensor | None:
        """Until its first sum arrives, the bucket's reduced gradient is idle, and may serve as its send buffer.

        On two ranks with a 16-bit wire it is just large enough, so a queue of buckets costs no memory.
        """
        idle, needed = self._reduced.flat[bucket.owned].view(self._arena.family.wire_dtype), bucket.stop - bucket.start
        # A parcel's sum must not overwrite a later parcel that is still to be sent.
        fits = len(idle) == needed or (len(idle) > needed and len(bucket.parcels) == 1)
        return idle[:needed] if fits else None

    def receive(self, bucket: Bucket, parcel: Parcel, add: bool, terms: Tensor) -> None:
        """Sum the ranks' terms for this rank's part of a parcel, and take the squares in the same pass."""
        with phase("halfstep.sum"):
            if parcel is bucket.parcels[0]:
                self.squares[bucket.slots].zero_()
            self._kernels.reduce(parcel.reduced, self._reduced.operand, terms, self.squares, add)

    def measure(self, bucket: Bucket) -> None:
        self.squares[bucket.slots].zero_()
        for parcel in bucket.parcels:
            self._kernels.measure(parcel.reduced, self._reduced.operand, self.squares)

    def clear(self, param: Param) -> None:
        self._reduced.parts[param.slot].zero_()

    def start_sharing(self) -> list[Any]:
        """Where every rank updates everything, send each the sums that the others own."""
        arena = self._arena
        parcels = [parcel for bucket in arena.buckets for parcel in bucket.parcels]
        shared = parcels if arena.travels and not arena.family.sharded else []
        return [work for parcel in shared for work in self._exchange.start_gather(self._reduced.flat, parcel.bounds)]

    def add_copies(self) -> None:
        self._summed.sum(self._reduced.flat)

    def keep_one_copy(self) -> None:
        """After `add_copies`, so that it can be called again with more gradient."""
        if self._summed.position:
            self._reduced.flat.zero_()
