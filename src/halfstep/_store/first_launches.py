"""Launches, on scratch memory, each kernel that halfstep runs during a backward.

CUDA loads a kernel at its first launch, which waits for every stream. With a collective in flight, that is a wait
for another rank. Both Triton and torch choose a kernel by its operands' types and by their alignment.
"""

from itertools import product

import torch
from torch import Tensor

from .._kernels.interface import Operand, Segment, Segments
from .._plan.arena import Arena, Code
from .store import Store

_ALIGNED = 8  # elements, which are a multiple of 16 bytes in every type
_SHORT = 64


def load_kernels(store: Store) -> None:
    plan, loaded = store.plan, {arena.family for arena in store.plan.earlier}
    for arena in (arena for arena in plan.arenas if plan.device.type == "cuda" and arena.family not in loaded):
        _load_writes(store, arena)
        if arena.travels:
            _load_sending(store, arena)


def _load_writes(store: Store, arena: Arena) -> None:
    """A gradient, or a fused layer's product, goes into the accumulator or a send buffer."""
    sums, device = store.sums[arena], store.plan.device
    sources = {arena.forms.weights.dtype, store.plan.settings.precision}
    targets = {arena.forms.gradients.dtype, *(sources if arena.is_alone else ())} | (
        {arena.family.wire_dtype} if arena.travels else set()
    )
    # `write` has a kernel of its own for long gradients.
    lengths = {_SHORT, min(max(_SHORT, *(param.size for param in arena.params)), 2**13)}
    for source, target, add in product(sources, targets, (False, True)):
        square = _scratch(device, source).view(-1, 8)
        for length, out_skew, value_skew in product(lengths, _skews(arena), (0, 1)):  # a gradient may be a view
            out, value = _scratch(device, target, out_skew, length), _scratch(device, source, value_skew, length)
            sums.write([out], [value], [add])
            sums.write([out, _scratch(device, target).view(8, -1).t()], [value, square], [add] * 2)  # one by one
    for source in sources if arena.forms.gradients.code is Code.STOCHASTIC else ():
        _load_sum(store, arena, source)
    for source in sources:  # for a loss whose weight may be 0
        torch.where(torch.ones((), dtype=torch.bool, device=device), _scratch(device, source), 0)


def _load_sending(store: Store, arena: Arena) -> None:
    """A send buffer is packed, and the terms that arrive are summed."""
    device, wire, kept = store.plan.device, arena.family.wire_dtype, arena.forms.gradients.dtype
    for out_skew, kept_skew in product(_skews(arena), repeat=2):
        out, accumulated = _scratch(device, wire, out_skew).zero_(), _scratch(device, kept, kept_skew)
        store.kernels.combine(out, accumulated)
        store.kernels.combine(out, out, accumulated)
    for first in (1, 2):
        _scratch(device, torch.float64)[first:].zero_()
    _load_sum(store, arena, wire)


def _load_sum(store: Store, arena: Arena, dtype: torch.dtype) -> None:
    device, kept = store.plan.device, arena.forms.gradients
    segments, out = Segments([Segment(0, 0, 0, _SHORT)]), Operand(kept.dtype, [_scratch(device, kept.dtype)])
    draw = 0 if kept.code is Code.STOCHASTIC else None
    store.kernels.reduce(
        segments, out, _scratch(device, dtype).view(1, -1), _scratch(device, torch.float64), False, draw
    )


def _skews(arena: Arena) -> tuple[int, ...]:
    """Each variant takes time to compile, so those for unaligned memory are left out where none can occur."""
    starts = [param.offset for param in arena.params]
    starts += [start for bucket in arena.buckets for start in (bucket.start, bucket.owned.start)]
    return (0, 1) if any(start % _ALIGNED for start in starts) else (0,)


def _scratch(device: torch.device, dtype: torch.dtype, skew: int = 0, length: int = _SHORT) -> Tensor:
    return torch.zeros(skew + length, dtype=dtype, device=device)[skew:]
