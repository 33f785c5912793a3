"""Parts of a whole tensor as rectangular regions, which mean the same in every layout."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

Shape = tuple[int, ...]

# Saving and loading hold a copy of one run of elements at a time.
RUN_LENGTH = 2**22


class ShardRegion(NamedTuple):
    offset: Shape  # in the whole tensor
    values: Tensor


@dataclass
class Regions:
    """Some regions of a whole tensor. They may come from a generator, which makes each when it is needed."""

    shape: Shape
    dtype: torch.dtype
    regions: Iterable[ShardRegion]

    def read_into(self, wanted: ShardRegion) -> None:
        for region in self.regions:
            if common := overlap(region.offset, region.values.shape, wanted.offset, wanted.values.shape):
                wanted.values[common[1]].copy_(region.values[common[0]])

    def whole(self, device: torch.device | str) -> ShardRegion:
        """Zeros, to read into."""
        return ShardRegion((0,) * len(self.shape), torch.zeros(self.shape, dtype=self.dtype, device=device))

    def covers(self, offset: Shape, size: Shape) -> bool:
        found = (overlap(region.offset, region.values.shape, offset, size) for region in self.regions)
        return sum(math.prod(s.stop - s.start for s in common[0]) for common in found if common) == math.prod(size)

    def copied(self) -> "Regions":
        """On the host, and safe from further training."""
        return Regions(
            self.shape, self.dtype, [ShardRegion(at, values.to("cpu", copy=True)) for at, values in self.regions]
        )


def overlap(
    offset: Sequence[int], size: Sequence[int], other_offset: Sequence[int], other_size: Sequence[int]
) -> tuple[tuple[slice, ...], tuple[slice, ...]] | None:
    """What two regions share, as an index into each."""
    one, other = [], []
    for start, length, other_start, other_length in zip(offset, size, other_offset, other_size):
        low, high = max(start, other_start), min(start + length, other_start + other_length)
        if low >= high:
            return None
        one.append(slice(low - start, high - start))
        other.append(slice(low - other_start, high - other_start))
    return tuple(one), tuple(other)


def slabs(region: ShardRegion) -> Iterator[ShardRegion]:
    """Views of at most `RUN_LENGTH` elements."""
    offset, values = region
    if values.numel() <= RUN_LENGTH:
        yield from [region] * (values.numel() > 0)
        return
    dim = next(dim for dim, size in enumerate(values.shape) if size > 1)
    step = max(1, RUN_LENGTH * values.shape[dim] // values.numel())
    for at, part in enumerate(values.split(step, dim)):
        yield from slabs(ShardRegion((*offset[:dim], offset[dim] + at * step, *offset[dim + 1 :]), part))
