"""The kernels in plain torch: the specification of the other back ends, and the fallback on any device.

No value is ever read on the host, so a decision that depends on a coefficient is a `torch.where`.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .interface import Action, Adam, Kernels, Operand, Segment, Segments, Sgd, State, Weights

_LOW32 = 0xFFFFFFFF


def scramble(x: Tensor) -> Tensor:
    """A bijection of 32-bit integers (held in int64) in which every input bit reaches every output bit."""
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) & _LOW32
    x = ((x ^ (x >> 15)) * 0x735A2D97) & _LOW32
    return x ^ (x >> 15)


def random_bits(row: Segment, draw: int, device: torch.device) -> Tensor:
    """32 bits for each element of `row`, a function of its key, `draw` and its logical index alone."""
    key, base, sizes, strides = row.numbering
    position = torch.arange(row.first, row.first + row.length, device=device)
    index = torch.full_like(position, base)
    for size, stride in zip(sizes[:0:-1], strides[:0:-1]):
        if size != 1:
            index += position % size * stride
            position = position // size
    index += position * strides[0]
    stream = scramble(scramble(position.new_full((), (draw + 0x3C6EF372) & _LOW32)) ^ (key & _LOW32))
    return scramble((scramble((index & _LOW32) ^ stream) + stream + (index >> 32)) & _LOW32)


def checksum(weights: Tensor, first: int) -> Tensor:
    """The int32 checksum of a flat run of weights that starts at position `first` of its parameter."""
    bits = weights.view(torch.int32).long() if weights.itemsize == 4 else weights.view(torch.int16).long() & 0xFFFF
    position = torch.arange(first, first + len(weights), device=weights.device) & _LOW32
    return scramble((bits + position * 0x61C88647) & _LOW32).sum().to(torch.int32)


def round_stochastically(values: Tensor, dtype: torch.dtype, noise: Tensor) -> Tensor:
    """Add random bits below the last kept bit, then truncate: up with probability equal to the remainder."""
    bits = values.view(torch.int32)
    magnitude = (bits & 0x7FFFFFFF).long()
    if dtype == torch.bfloat16:
        rounded = (magnitude + (noise & 0xFFFF)) >> 16
    else:
        normal = ((magnitude - (112 << 23) + (noise & 0x1FFF)) >> 13).clamp(max=0x7C00)
        # Subnormals are multiples of 2^-24: count those in fixed point, with 20 bits of fraction.
        tiny = magnitude < (113 << 23)
        fixed = (values.abs().masked_fill(~tiny, 0) * 2.0**44).long()
        rounded = torch.where(tiny, (fixed + (noise & 0xFFFFF)) >> 20, normal)
    rounded = rounded.masked_fill(values.isnan(), 0x7FFF)
    return (rounded | ((bits >> 16) & -0x8000)).to(torch.int16).view(dtype)


def split_master(values: Tensor) -> tuple[Tensor, Tensor]:
    """The bf16 weight and the int16 remainder that `join_master` turns back into `values`."""
    # Rounding an arbitrary NaN's bits could carry into the sign, or leave an infinity.
    bits = values.view(torch.int32).masked_fill(values.isnan(), 0x7FC00000)
    high = (bits + 0x8000) >> 16
    return high.to(torch.int16).view(torch.bfloat16), (bits - (high << 16)).to(torch.int16)


def join_master(weight: Tensor, extra: Tensor) -> Tensor:
    high, low = weight.view(torch.int16).int(), extra.int()
    low = low.masked_fill(((high & 0x7FFF) == 0) & (low < 0), 0)
    return ((high << 16) + low).view(torch.float32)


def _run(operand: Operand, row: Segment, start: int | None = None) -> Tensor:
    """A flat view of the row's elements, which begin at `row.owned` unless told otherwise."""
    if (tensor := operand.tensors[row.slot]) is None:
        raise ValueError(f"an operand has 0 elements in slot {row.slot}, too few for its segment")
    memory = tensor.data.as_strided((tensor.numel(),), (1,))  # like a compiled kernel, this moves no version counter
    return memory.narrow(0, row.owned if start is None else start, row.length)


def _rows(segments: Segments, lead: Operand) -> Iterator[Segment]:
    """Each row that has elements and is not left out."""
    return (row for row in segments.rows if row.length and lead.tensors[row.slot] is not None)


def _add_checksum(weights: Weights, row: Segment, active: Tensor | None = None) -> None:
    if weights.prints is not None:
        total = checksum(_run(weights.values, row, row.first), row.first)
        weights.prints[row.slot].add_(total if active is None else total * active)


def _assign(target: Tensor, values: Tensor, condition: Tensor | None) -> None:
    target.copy_(values if condition is None else torch.where(condition, values, target))


def _load(weights: Weights, row: Segment) -> Tensor:
    weight = _run(weights.values, row, row.first)
    if weights.extra is None:
        return weight.float()
    extra = _run(weights.extra, row)
    return join_master(weight, extra) if extra.dtype == torch.int16 else extra


def _store(weights: Weights, row: Segment, master: Tensor, active: Tensor | None = None) -> None:
    values, extra, draw, _ = weights
    if extra is not None:
        split = extra.dtype == torch.int16
        weight, rest = split_master(master) if split else (master.to(values.dtype), master)
        _assign(_run(extra, row), rest, active)
    elif draw is not None and values.dtype != torch.float32:
        weight = round_stochastically(master, values.dtype, random_bits(row, draw, master.device))
    else:
        weight = master.to(values.dtype)
    _assign(_run(values, row, row.first), weight, active)


class TorchKernels(Kernels):
    def __init__(self, description: str = "plain torch") -> None:
        self.description = description

    @torch.no_grad()
    def combine(self, out: Tensor, a: Tensor, b: Tensor | None = None) -> None:
        out.copy_(a if b is None else a.float() + b)

    @torch.no_grad()
    def reduce(self, segments: Segments, grad: Operand, parts: Tensor | None, squares: Tensor, add: bool) -> None:
        for row in _rows(segments, grad):
            total = _run(grad, row)
            for rank, part in enumerate(() if parts is None else parts.narrow(1, row.column, row.length)):
                if add or rank:
                    total.add_(part)
                else:
                    total.copy_(part)
            squares[row.slot].add_(total.double().square_().sum())

    @torch.no_grad()
    def update(
        self, action: Action, segments: Segments, weights: Weights, lead: Operand, table: Any = None, state: State = ()
    ) -> None:
        for row in _rows(segments, lead):
            if action == Action.CHECKSUM:
                _add_checksum(weights, row)
            elif action == Action.READ:
                _run(lead, row).copy_(_load(weights, row))
            elif action == Action.WRITE:
                _store(weights, row, _run(lead, row))
            else:  # the first three coefficients are the same for both rules
                c, w = table[row.slot].unbind(), _load(weights, row)
                g, active = _run(lead, row) * c[Adam.FACTOR] + c[Adam.L2] * w, c[Adam.ACTIVE] != 0
                formula = _adam if action == Action.ADAM else _sgd
                _store(weights, row, formula(c, active, w, g, *(_run(operand, row) for operand in state)), active)
                _add_checksum(weights, row, active)


def _adam(c: Sequence[Tensor], active: Tensor, w: Tensor, g: Tensor, *state: Tensor) -> Tensor:
    mean, square, *peaks = state
    m = mean + (g - mean) * c[Adam.REST1]
    u = v = square * c[Adam.BETA2] + g * g * c[Adam.REST2]
    if peaks:
        amsgrad = c[Adam.AMSGRAD] != 0
        u = torch.where(amsgrad, torch.maximum(peaks[0], v), v)
        _assign(peaks[0], u, active & amsgrad)
    _assign(mean, m, active)
    _assign(square, v, active)
    return w * c[Adam.DECAY] - c[Adam.STEP_SIZE] * m / (u.sqrt() / c[Adam.ROOT_BIAS2] + c[Adam.EPS])


def _sgd(c: Sequence[Tensor], active: Tensor, w: Tensor, g: Tensor, *state: Tensor) -> Tensor:
    if state:
        moving = c[Sgd.MOMENTUM] != 0
        b = torch.where(c[Sgd.FIRST] != 0, g, state[0] * c[Sgd.MOMENTUM] + g * c[Sgd.UNDAMPED])
        _assign(state[0], b, active & moving)
        g = torch.where(moving, torch.where(c[Sgd.NESTEROV] != 0, g + c[Sgd.MOMENTUM] * b, b), g)
    return w - c[Sgd.LR] * g
