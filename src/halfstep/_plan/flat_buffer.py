"""Where trained parameters lie. A flat buffer holds those that share a dtype, an optimizer and their peers.

Weight space is the flat buffer's run of weights. Owned space is what this rank keeps gradients, masters
and state for: its part of each chunk when sharded, and otherwise all of weight space.
"""

import math
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Any, Final, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._distributed.collectives import Ranks
from .._kernels.interface import INDEX_DIMS, Numbering, Segment, Segments
from .._utils.regions import RUN_LENGTH, Shape, ShardRegion
from .layout import BucketPlan, overlaps, plan_buckets
from .model import Shard, memory_order
from .topology import Role


class Encoding(Enum):
    """How a buffer's elements stand for fp32 values."""

    PLAIN = "the value, rounded to nearest"
    STOCHASTIC = "the value, rounded stochastically"
    PACKED = "both of Adam's moments, rounded stochastically"
    LOW_BITS = "the 16 bits of a master that its bf16 weight lacks"


class BufferSpec(NamedTuple):
    dtype: torch.dtype
    place: torch.device
    code: Encoding = Encoding.PLAIN


class BufferSpecs(NamedTuple):
    """How each of a flat buffer's buffers is kept."""

    weights: BufferSpec
    masters: BufferSpec | None  # None: the weights are the masters
    gradients: BufferSpec
    state: BufferSpec | None  # None: the optimizer runs its own step(), and keeps its own state
    average: BufferSpec | None

    @property
    def draw(self) -> bool:
        """Whether some are rounded stochastically."""
        return any(spec and spec.code in (Encoding.STOCHASTIC, Encoding.PACKED) for spec in self)


class Family(NamedTuple):
    """What the parameters of one flat buffer share."""

    specs: BufferSpecs
    wire_dtype: torch.dtype
    optimizer: int
    exchange: Ranks
    summed: Ranks
    sharded: bool
    whole: bool  # each parameter has one owner
    capacity: int  # of a bucket, in elements
    gathered: bool  # they are FSDP2's shards


@dataclass(frozen=True, eq=False)
class Member:
    name: str
    tensor: Any  # the user's Parameter
    role: Role
    options: dict[str, Any]  # its live parameter group
    tp_dim: int | None  # of a DTensor's own mesh
    shape: Shape  # of this rank's part
    strides: Shape
    size: int
    shard: Shard | None

    @property
    def padded_size(self) -> int:
        """FSDP2 gathers as many elements from every rank."""
        return self.shard.padded_size if self.shard else self.size


@dataclass(frozen=True, eq=False)
class Param(Member):
    """A `Member`, once it has its place."""

    flat: "FlatBuffer"
    index: int  # among this rank's trained parameters
    slot: int  # ... and among the flat buffer's
    offset: int  # in weight space
    owned: slice  # in owned space
    numbering: Numbering
    segments: list[Segment]  # what this rank updates
    reduced: list[Segment]  # what this rank sums; no two ranks' overlap

    @property
    def owned_size(self) -> int:
        return self.owned.stop - self.owned.start

    @property
    def all_of_it(self) -> Segment:
        """All that this rank holds, for operands that have only this parameter."""
        return Segment(0, 0, 0, self.size, 0, self.numbering)

    @cached_property
    def as_segments(self) -> Segments:
        return Segments([self.all_of_it])

    def shaped(self, flat: Tensor, offset: int = 0) -> Tensor:
        """View `flat[offset:]` as the parameter lies in memory."""
        return flat.as_strided(self.shape, self.strides, flat.storage_offset() + offset)

    def flattened(self, like: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
        """A tensor of the parameter's shape, in the order of the parameter's memory. May be a view."""
        if (like.dtype, like.device, like.stride()) == (dtype, device, self.strides):
            return like.detach().as_strided((self.size,), (1,))
        flat = torch.empty(self.size, dtype=dtype, device=device)
        self.shaped(flat).copy_(like.detach())
        return flat

    def owned_part(self, flat: Tensor) -> Tensor:
        """A copy of the elements that this rank updates, from a `flattened` tensor."""
        return torch.cat([flat[:0], *(flat[s.first : s.first + s.length] for s in self.segments)])

    def places(self, run: Segment) -> Iterator[tuple[int, Shape, Shape]]:
        """Cut a run of the parameter's memory into regions: (position in the run, offset in the whole tensor, size)."""
        outermost_first = sorted((d for d, size in enumerate(self.shape) if size > 1), key=lambda d: -self.strides[d])
        at, stop = run.first, run.first + run.length
        while at < stop:
            index, size = [0] * len(self.shape), list(self.shape)
            for dim in outermost_first:
                stride = self.strides[dim]
                index[dim], size[dim] = at // stride % self.shape[dim], 1
                if at % stride == 0 and stop - at >= stride:
                    size[dim] = min((stop - at) // stride, self.shape[dim] - index[dim])
                    break
            yield at - run.first, tuple(map(sum, zip(index, self.role.offset))), tuple(size)
            at += math.prod(size)

    def regions(self, run: Segment, values: Tensor) -> Iterator[ShardRegion]:
        """Views of `values`, which holds the run."""
        for at, offset, size in self.places(run):
            yield ShardRegion(offset, values.as_strided(size, self.strides, values.storage_offset() + at))


class Chunk(NamedTuple):
    bounds: tuple[int, ...]  # in weight space: rank r sums bounds[r]:bounds[r + 1]
    reduced: Segments
    updated: Segments


@dataclass(frozen=True, eq=False, slots=True)
class Bucket:
    flat: "FlatBuffer"
    params: list[Param]
    start: int  # in weight space
    stop: int
    owned: slice
    chunks: list[Chunk]

    @property
    def slots(self) -> slice:
        return slice(self.params[0].slot, self.params[-1].slot + 1)

    @property
    def indices(self) -> slice:
        return slice(self.params[0].index, self.params[-1].index + 1)


class FlatBuffer:
    def __init__(self, family: Family, members: Sequence[Member], rank: int, first_index: int) -> None:
        self.family: Final = family
        self.specs: Final = family.specs
        self.position: Final = family.exchange.index(rank)
        self.travels: Final = len(family.exchange) > 1
        self.is_alone: Final = not self.travels and len(family.summed) == 1
        # A shard's first sum is kept in bf16, as a lone gradient is. In fp16 it could overflow where no term does.
        is_plain_bf16 = self.specs.weights.dtype == torch.bfloat16 and self.specs.gradients.code is Encoding.PLAIN
        self.narrows_sums: Final = family.gathered and self.is_alone and is_plain_bf16
        self.offloads_gradients: Final = self.specs.gradients.place != self.specs.weights.place
        self.packs_moments: Final = self.specs.state is not None and self.specs.state.code is not Encoding.PLAIN
        self.params: Final[list[Param]] = []
        self.buckets: Final[list[Bucket]] = []
        sizes, padded = [member.size for member in members], [member.padded_size for member in members]
        for plan in plan_buckets(padded, len(family.exchange), family.capacity, family.whole):
            self.buckets.append(self._lay_out(plan, members, sizes, first_index))
            self.params.extend(self.buckets[-1].params)
        self.indices: Final = slice(first_index, first_index + len(self.params))
        self.size: Final = self.buckets[-1].stop
        self.owned_size: Final = self.buckets[-1].owned.stop
        self.job_indices: Final = np.array([param.role.index for param in self.params])

    @cached_property
    def updated(self) -> list[Segments]:
        """All that this rank updates, in as few launches as can be. Unsharded, that is one, with whole parameters."""
        if self.family.sharded:
            return [chunk.updated for bucket in self.buckets for chunk in bucket.chunks]
        return [Segments([param.all_of_it._replace(slot=param.slot) for param in self.params])]

    def _lay_out(self, plan: BucketPlan, members: Sequence[Member], sizes: Sequence[int], first_index: int) -> Bucket:
        sharded, first_slot = self.family.sharded, len(self.params)
        held = [members[member] for member in plan.members]
        numberings = [_numbering(member) if self.specs.draw else Numbering() for member in held]
        updated: list[list[Segment]] = [[] for _ in held]
        reduced: list[list[Segment]] = [[] for _ in held]
        owned = [slice(0, 0)] * len(held)

        def cut(start: int, stop: int, lists: list[list[Segment]]) -> Segments:
            rows = []
            for at, first, count in overlaps(plan, sizes, start, stop):
                kept = sum(segment.length for segment in lists[at]) if sharded else first
                rows.append(
                    Segment(first_slot + at, first, kept, count, plan.offsets[at] + first - start, numberings[at])
                )
                lists[at].append(rows[-1])
            return Segments(rows)

        begin = end = (self.buckets[-1].owned.stop if self.buckets else 0) if sharded else plan.start
        chunks = []
        for bounds in plan.chunks:
            share = bounds[self.position], bounds[self.position + 1]
            start, stop = share if sharded else (bounds[0], bounds[-1])
            chunks.append(Chunk(bounds, cut(*share, reduced), cut(start, stop, updated)))
            for row in chunks[-1].updated.rows:  # a parameter's segments lie side by side in owned space
                owned[row.slot - first_slot] = slice(end + row.column - row.owned, end + row.column + row.length)
            end += stop - start
        params = [
            Param(
                **vars(member),
                flat=self,
                index=first_index + first_slot + at,
                slot=first_slot + at,
                offset=plan.offsets[at],
                owned=owned[at],
                numbering=numberings[at],
                segments=updated[at],
                reduced=reduced[at],
            )
            for at, member in enumerate(held)
        ]
        return Bucket(self, params, plan.start, plan.stop, slice(begin, end), chunks)


def runs(segments: Iterable[Segment]) -> Iterator[Segment]:
    """The segments, in pieces small enough to copy."""
    for s in segments:
        for at in range(0, s.length, RUN_LENGTH):
            yield s._replace(owned=s.owned + at, first=s.first + at, length=min(RUN_LENGTH, s.length - at))


def logical_runs(local: Tensor, whole_shape: Sequence[int]) -> list[tuple[int, int]]:
    """(size, stride in the whole row-major tensor) of each level of `local`'s memory, outermost first."""
    strides = torch.empty(tuple(whole_shape), device="meta").stride()
    levels: list[tuple[int, int]] = []
    for dim in memory_order(local):
        size, stride = local.shape[dim], strides[dim]
        if levels and levels[-1][1] == size * stride:
            size *= levels.pop()[0]
        levels.append((size, stride))
    return levels or [(1, 1)]


def _numbering(member: Member) -> Numbering:
    role = member.role
    levels = logical_runs(torch.empty_strided(member.shape, member.strides, device="meta"), role.shape)
    sizes, strides = zip(*levels, *[(1, 0)] * (INDEX_DIMS - len(levels)))
    whole = torch.empty(role.shape, device="meta").stride()
    base = sum(offset * stride for offset, stride in zip(role.offset, whole))
    return Numbering(zlib.crc32(role.name.encode()), base, (1, *sizes[1:]), strides)
