"""Where parameters lie in a flat buffer, and which rank owns which part. Pure planning."""

import heapq
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple


class BucketPlan(NamedTuple):
    """Parameters whose gradients are sent once all have arrived.

    A bucket travels as one chunk, or as several if it is a single parameter above the capacity.
    A chunk is given by its bounds: rank r owns `bounds[r]:bounds[r + 1]`.
    """

    members: tuple[int, ...]
    offsets: tuple[int, ...]
    chunks: tuple[tuple[int, ...], ...]

    @property
    def start(self) -> int:
        return self.chunks[0][0]

    @property
    def stop(self) -> int:
        return self.chunks[-1][-1]


def plan_buckets(sizes: Sequence[int], ranks: int, capacity: int, whole: bool = False) -> list[BucketPlan]:
    """Lay out parameters of the given sizes. With `whole`, no parameter is cut between owners."""
    owners = _balanced_owners(sizes, ranks) if whole else None
    buckets: list[BucketPlan] = []
    start = 0
    for members in fill_buckets(sizes, capacity):
        if owners is None:
            buckets.append(_cut_evenly(members, sizes, start, ranks, capacity))
        else:
            buckets.append(_cut_by_owner(members, sizes, start, ranks, owners))
        start = _round_up(buckets[-1].stop, _ALIGN_LARGE)
    return buckets


def overlaps(bucket: BucketPlan, sizes: Sequence[int], start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """(position in the bucket, first element, count) for each member with elements in `start:stop`."""
    for position, (member, offset) in enumerate(zip(bucket.members, bucket.offsets)):
        low, high = max(offset, start), min(offset + sizes[member], stop)
        if low < high:
            yield position, low - offset, high - low


# Matrix products and vector loads want aligned memory; small tensors should not drown in padding.
_ALIGN_SMALL, _ALIGN_LARGE = 8, 64


def _alignment(size: int) -> int:
    return _ALIGN_LARGE if size >= 4096 else _ALIGN_SMALL


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def fill_buckets(sizes: Sequence[int], capacity: int) -> list[list[int]]:
    """Fill from the last parameter, as backward does, so that the bucket sent last is the short one."""
    buckets: list[list[int]] = []
    filling: list[int] = []
    filled = 0
    for member in reversed(range(len(sizes))):
        if sizes[member] >= capacity:
            buckets.append([member])
            continue
        if filled + sizes[member] > capacity:
            buckets.append(filling)
            filling, filled = [], 0
        filling.append(member)
        filled += sizes[member]
    return [members[::-1] for members in reversed([*buckets, filling]) if members]


def _place(members: Sequence[int], sizes: Sequence[int], start: int) -> tuple[list[int], int]:
    offsets = []
    for member in members:
        offsets.append(_round_up(start, _alignment(sizes[member])))
        start = offsets[-1] + sizes[member]
    return offsets, start


def _cut_evenly(members: list[int], sizes: Sequence[int], start: int, ranks: int, capacity: int) -> BucketPlan:
    offsets, stop = _place(members, sizes, start)
    count = max(1, -(-(stop - start) // capacity)) if len(members) == 1 else 1
    share = max(1, -(-(stop - start) // (count * ranks)))
    share = _round_up(share, _alignment(share))
    chunks = tuple(
        tuple(range(first, first + share * ranks + 1, share))
        for first in range(start, max(stop, start + 1), share * ranks)
    )
    return BucketPlan(tuple(members), tuple(offsets), chunks)


def _cut_by_owner(
    members: list[int], sizes: Sequence[int], start: int, ranks: int, owners: Sequence[int]
) -> BucketPlan:
    members = sorted(members, key=owners.__getitem__)
    offsets, _ = _place(members, sizes, start)
    ends = [start] * (ranks + 1)
    for member, offset in zip(members, offsets):
        ends[owners[member] + 1] = _round_up(offset + sizes[member], _ALIGN_SMALL)
    return BucketPlan(tuple(members), tuple(offsets), (tuple(accumulate(ends, max)),))


def _balanced_owners(sizes: Sequence[int], ranks: int) -> list[int]:
    """Largest first, each to the rank that has least so far."""
    owners = [0] * len(sizes)
    loads = [(0, rank) for rank in range(ranks)]
    for member in sorted(range(len(sizes)), key=lambda member: -sizes[member]):
        load, owners[member] = loads[0]
        heapq.heapreplace(loads, (load + sizes[member], owners[member]))
    return owners
