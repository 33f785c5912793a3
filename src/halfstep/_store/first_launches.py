"""Launches, on scratch memory, each kernel that halfstep runs during a backward.

CUDA loads a kernel at its first launch, which waits for every stream. With a collective in flight, that is a wait
for another rank. Both Triton and torch choose a kernel by its operands' types and by their alignment.
"""

from itertools import product

import torch
from torch import Tensor

from .._kernels.interface import Operand, Segment, Segments
from .._plan.flat_buffer import Encoding, FlatBuffer
from .store import Store

_ALIGNED = 8  # elements, which are a multiple of 16 bytes in every type
_SHORT = 64


def load_kernels(store: Store) -> None:
    plan, loaded = store.plan, {flat.family for flat in store.plan.earlier}
    for flat in (flat for flat in plan.flats if plan.device.type == "cuda" and flat.family not in loaded):
        _load_writes(store, flat)
        if flat.travels:
            _load_sending(store, flat)


def _load_writes(store: Store, flat: FlatBuffer) -> None:
    """A gradient, or a fused layer's product, goes into the accumulator or a send buffer."""
    sums, device = store.grad_storage[flat], store.plan.device
    sources = {flat.specs.weights.dtype, store.plan.settings.precision, *[torch.float32] * flat.family.gathered}
    targets = {flat.specs.gradients.dtype, *(sources if flat.is_alone else ())} | (
        {flat.family.wire_dtype} if flat.travels else set()
    )
    # `write` has a kernel of its own for long gradients.
    lengths = {_SHORT, min(max(_SHORT, *(param.size for param in flat.params)), 2**13)}
    for source, target, add in product(sources, targets, (False, True)):
        square = _scratch(device, source).view(-1, 8)
        for length, out_skew, value_skew in product(lengths, _skews(flat), (0, 1)):  # a gradient may be a view
            out, value = _scratch(device, target, out_skew, length), _scratch(device, source, value_skew, length)
            sums.write([out], [value], [add])
            sums.write([out, _scratch(device, target).view(8, -1).t()], [value, square], [add] * 2)  # one by one
    for source in sources if flat.specs.gradients.code is Encoding.STOCHASTIC or flat.offloads_gradients else ():
        _load_sum(store, flat, source)
    for source in sources:  # for a loss whose weight may be 0
        torch.where(torch.ones((), dtype=torch.bool, device=device), _scratch(device, source), 0)


def _load_sending(store: Store, flat: FlatBuffer) -> None:
    """A send buffer is packed, and the terms that arrive are summed."""
    device, wire, kept = store.plan.device, flat.family.wire_dtype, flat.specs.gradients.dtype
    for out_skew, kept_skew in product(_skews(flat), repeat=2):
        out, accumulated = _scratch(device, wire, out_skew).zero_(), _scratch(device, kept, kept_skew)
        store.kernels.combine(out, accumulated)
        store.kernels.combine(out, out, accumulated)
    for first in (1, 2):
        _scratch(device, torch.float64)[first:].zero_()
    _load_sum(store, flat, wire)


def _load_sum(store: Store, flat: FlatBuffer, dtype: torch.dtype) -> None:
    device, kept = store.plan.device, flat.specs.gradients
    segments, out = Segments([Segment(0, 0, 0, _SHORT)]), Operand(kept.dtype, [_scratch(device, kept.dtype)])
    draw = 0 if kept.code is Encoding.STOCHASTIC else None
    store.kernels.reduce(
        segments, out, _scratch(device, dtype).view(1, -1), _scratch(device, torch.float64), False, draw
    )


def _skews(flat: FlatBuffer) -> tuple[int, ...]:
    """Each variant takes time to compile, so those for unaligned memory are left out where none can occur."""
    starts = [param.offset for param in flat.params]
    starts += [start for bucket in flat.buckets for start in (bucket.start, bucket.owned.start)]
    return (0, 1) if any(start % _ALIGNED for start in starts) else (0,)


def _scratch(device: torch.device, dtype: torch.dtype, skew: int = 0, length: int = _SHORT) -> Tensor:
    return torch.zeros(skew + length, dtype=dtype, device=device)[skew:]
