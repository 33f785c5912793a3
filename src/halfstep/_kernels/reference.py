"""The kernels in plain torch: the specification of the other back ends, and the fallback on any device.

No value is ever read on the host, so a decision that depends on a coefficient is a `torch.where`.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .._utils.regions import RUN_LENGTH
from . import decision
from .interface import (
    PLACE_STEP,
    Action,
    Adam,
    Draw,
    Kernels,
    Noise,
    Operand,
    Segment,
    Segments,
    Sgd,
    State,
    Weights,
    checked_draw,
)
from .packed import moments_to_update, pack_stochastically

_LOW32 = 0xFFFFFFFF


def scramble(x: Tensor) -> Tensor:
    """A bijection of 32-bit integers (held in int64) in which every input bit reaches every output bit."""
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) & _LOW32
    x = ((x ^ (x >> 15)) * 0x735A2D97) & _LOW32
    return x ^ (x >> 15)


def random_bits(row: Segment, draw: Draw, device: torch.device, noise: Noise = Noise.WEIGHTS) -> Tensor:
    """32 bits for each element of `row`, a function of `noise`, its key, `draw` and its logical index alone."""
    key, base, sizes, strides = row.numbering
    position = torch.arange(row.first, row.first + row.length, device=device)
    index = torch.full_like(position, base)
    for size, stride in zip(sizes[:0:-1], strides[:0:-1]):
        if size != 1:
            index += position % size * stride
            position = position // size
    index += position * strides[0]
    stream = scramble(scramble((position.new_zeros(()) + draw + noise) & _LOW32) ^ (key & _LOW32))
    if noise == Noise.WEIGHTS:
        return scramble((scramble((index & _LOW32) ^ stream) + stream + (index >> 32)) & _LOW32)
    # Sums and state get a hash that a CPU has time for. It is a bijection of `stream`, so each element's bits are
    # uniform and new at every draw; only those of different elements are less well mixed. It repeats after 2**32.
    counter = ((index & _LOW32) * PLACE_STEP + stream) & _LOW32
    return ((counter ^ (counter >> 16)) * 0x735A2D97) & _LOW32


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


def _round_to_bf16(values: Tensor, noise: Tensor) -> Tensor:
    """With the one NaN that the other back ends store."""
    return round_stochastically(values, torch.bfloat16, noise).masked_fill(values.isnan(), torch.nan)


def split_master(values: Tensor) -> tuple[Tensor, Tensor]:
    """The bf16 weight and the int16 remainder that `join_master` joins, exactly unless the weight is 0 or inf."""
    # Rounding an arbitrary NaN's bits could carry into the sign, or leave an infinity.
    bits = values.view(torch.int32).masked_fill(values.isnan(), 0x7FC00000)
    high = (bits + 0x8000) >> 16
    return high.to(torch.int16).view(torch.bfloat16), (bits - (high << 16)).to(torch.int16)


def weight_of(master: Tensor, dtype: torch.dtype) -> Tensor:
    """The 16-bit weight that goes with a master."""
    if dtype == torch.bfloat16:
        return split_master(master)[0]
    return torch.where((master != 0) & (master.abs() < 2.0**-24), master.sign() * 2.0**-24, master).to(dtype)


def join_master(weight: Tensor, extra: Tensor) -> Tensor:
    """Beside a weight that is zero or not finite the remainder is dropped: it could make a NaN, or undo an edit."""
    high = weight.view(torch.int16).int()
    magnitude = high & 0x7FFF
    low = extra.int().masked_fill((magnitude == 0) | (magnitude >= 0x7F80), 0)
    return ((high << 16) + low).view(torch.float32)


def _run(operand: Operand, row: Segment, start: int | None = None) -> Tensor:
    """A flat view of the row's elements, which begin at `row.owned` unless told otherwise."""
    if (tensor := operand.tensors[row.slot]) is None:
        raise ValueError(f"an operand has 0 elements in slot {row.slot}, too few for its segment")
    memory = tensor.data.as_strided((tensor.numel(),), (1,))  # like a compiled kernel, this moves no version counter
    return memory.narrow(0, row.owned if start is None else start, row.length)


def _rows(segments: Segments, lead: Operand) -> Iterator[Segment]:
    """Each row that is not left out, in pieces: the arithmetic makes a dozen copies of what it works on."""
    for row in (row for row in segments.rows if row.length and lead.tensors[row.slot] is not None):
        for at in range(0, row.length, RUN_LENGTH):
            length = min(RUN_LENGTH, row.length - at)
            yield row._replace(first=row.first + at, owned=row.owned + at, column=row.column + at, length=length)


@contextmanager
def _fetched(runs: Sequence[Tensor], device: torch.device, written: bool = True) -> Iterator[list[Tensor]]:
    """The runs on `device`. Those in pinned memory are copied there and back in the stream's order, with no wait."""
    copies = [run.to(device, non_blocking=True) for run in runs]
    yield copies
    for run, copy in zip(runs, copies):
        if written and copy is not run:
            run.copy_(copy, non_blocking=True)


def _assign(target: Tensor, values: Tensor, condition: Tensor | None) -> None:
    target.copy_(values if condition is None else torch.where(condition, values, target))


def _load(weight: Tensor, extra: Tensor | None = None) -> Tensor:
    if extra is None:
        return weight.float()
    if extra.dtype == torch.int16:
        return join_master(weight, extra)
    return torch.where(weight_of(extra, weight.dtype) == weight, extra, weight.float())


def _store(
    master: Tensor, row: Segment, draw: Draw | None, active: Tensor | None, weight: Tensor, extra: Tensor | None = None
) -> None:
    if extra is not None:
        rounded, rest = (
            split_master(master) if extra.dtype == torch.int16 else (weight_of(master, weight.dtype), master)
        )
        _assign(extra, rest, active)
    elif draw is not None and weight.dtype != torch.float32:
        rounded = round_stochastically(master, weight.dtype, random_bits(row, draw, master.device))
    else:
        rounded = master.to(weight.dtype)
    _assign(weight, rounded, active)


@contextmanager
def _widened(state: list[Tensor], row: Segment, draw: Draw, active: Tensor) -> Iterator[Sequence[Tensor]]:
    """The state in fp32. A 16-bit one is rounded back afterwards, where `active`."""
    if not state or state[0].dtype == torch.float32:
        yield state
        return
    narrow, noise = state[0], random_bits(row, draw, active.device, Noise.STATE)
    if narrow.dtype == torch.int16:
        m, v = moments_to_update(narrow)
        yield m, v
        _assign(narrow, pack_stochastically(m, v, noise), active)
    else:
        buffer = narrow.float()
        yield (buffer,)
        _assign(narrow, _round_to_bf16(buffer, noise), active)


class TorchKernels(Kernels):
    def __init__(self, description: str = "plain torch") -> None:
        self.description = description

    @torch.no_grad()
    def combine(self, out: Tensor, a: Tensor, b: Tensor | None = None) -> None:
        out.copy_(a if b is None else a.float() + b)

    @torch.no_grad()
    def reduce(
        self,
        segments: Segments,
        grad: Operand,
        parts: Tensor | None,
        squares: Tensor,
        add: bool,
        draw: Draw | None = None,
    ) -> None:
        for row in _rows(segments, grad):
            grad.check_place("grad", squares.device, offloadable=True)
            with _fetched([_run(grad, row)], squares.device, written=parts is not None) as (stored,):
                if parts is not None:
                    total = stored.float()  # the same tensor, if it is fp32
                    for rank, part in enumerate(parts.narrow(1, row.column, row.length)):
                        if add or rank:
                            total.add_(part)
                        else:
                            total.copy_(part)
                    if total is not stored:
                        noise = random_bits(row, checked_draw(draw, grad), total.device, Noise.SUMS)
                        stored.copy_(_round_to_bf16(total, noise))
                squares[row.slot].add_(stored.double().square_().sum())

    @torch.no_grad()
    def update(
        self, action: Action, segments: Segments, weights: Weights, lead: Operand,
        table: Any = None, state: State = (), draw: Draw | None = None,
    ) -> None:  # fmt: skip
        extras = [weights.extra] if weights.extra else []
        writes_masters = action not in (Action.READ, Action.EMA)
        for row in _rows(segments, lead):
            weight = _run(weights.values, row, row.first)
            device = weight.device
            for operand in (lead, *extras, *state):
                operand.check_place("a gradient, master or state", device, offloadable=True)
            values = _run(lead, row)
            with _fetched([_run(extra, row) for extra in extras], device, writes_masters) as rest:
                if action == Action.READ:
                    values.copy_(_load(weight, *rest), non_blocking=True)
                elif action == Action.WRITE:
                    _store(values.to(device, non_blocking=True), row, weights.draw, None, weight, *rest)
                elif action == Action.EMA:
                    _move_ema(values, _load(weight, *rest), weights.rest)
                else:
                    c, grad = table[row.slot].unbind(), values.to(device, non_blocking=True).float()
                    master = _step(action, c, _load(weight, *rest), grad, row, state, draw)
                    _store(master, row, weights.draw, c[Adam.ACTIVE] != 0, weight, *rest)
                    if weights.average:
                        _move_ema(_run(weights.average, row), master, weights.rest * (c[Adam.ACTIVE] != 0))

    def tally(self, totals: decision.Totals, given: Tensor, mine: decision.Tally) -> None:
        decision.tally(torch, totals, given, mine)

    def decide(self, totals: decision.Totals, given: Tensor, scaler: Tensor) -> None:
        decision.decide(torch, totals, given, scaler)

    def coefficients(self, totals: decision.Totals, slots: decision.Slots) -> None:
        decision.coefficients(torch, totals, slots)


def _move_ema(stored: Tensor, master: Tensor, rest: Any) -> None:
    with _fetched([stored], master.device) as (average,):
        gap = (master - average).masked_fill(master == average, 0)  # inf - inf is NaN
        _assign(average, average + gap * rest.float(), rest != 0)


def _step(
    action: Action, c: Sequence[Tensor], w: Tensor, grad: Tensor, row: Segment, state: State, draw: Draw | None
) -> Tensor:
    """Updates the state, and returns the new masters. The first three coefficients are the same for both rules."""
    penalised = torch.where(c[Adam.L2] != 0, w, torch.zeros_like(w).copysign(w))  # 0 * inf is NaN
    g, active = grad * c[Adam.FACTOR] + c[Adam.L2] * penalised, c[Adam.ACTIVE] != 0
    formula, changing = (_adam, active) if action == Action.ADAM else (_sgd, active & (c[Sgd.MOMENTUM] != 0))
    if state and state[0].dtype == torch.int16:
        c, root = list(c), c[Adam.ROOT_BIAS2]
        c[Adam.STEP_SIZE], c[Adam.EPS] = c[Adam.STEP_SIZE] * root, c[Adam.EPS] * root
        c[Adam.ROOT_BIAS2] = torch.ones_like(root)
    with (
        _fetched([_run(operand, row) for operand in state], w.device) as stored,
        _widened(stored, row, checked_draw(draw, state[0]) if state else 0, changing) as wide,
    ):
        return formula(c, active, w, g, *wide)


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
    root = u.double().sqrt().float() if u.is_cpu else u.sqrt()  # a CPU's vector library may miss the nearest by a bit
    return w * c[Adam.DECAY] - c[Adam.STEP_SIZE] * m / (root / c[Adam.ROOT_BIAS2] + c[Adam.EPS])


def _sgd(c: Sequence[Tensor], active: Tensor, w: Tensor, g: Tensor, *state: Tensor) -> Tensor:
    if state:
        moving = c[Sgd.MOMENTUM] != 0
        b = torch.where(c[Sgd.FIRST] != 0, g, state[0] * c[Sgd.MOMENTUM] + g * c[Sgd.UNDAMPED])
        _assign(state[0], b, active & moving)
        g = torch.where(moving, torch.where(c[Sgd.NESTEROV] != 0, g + c[Sgd.MOMENTUM] * b, b), g)
    return w - c[Sgd.LR] * g
