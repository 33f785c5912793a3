"""Runs one kind of launch on a back end and on the specification, and compares all the memory that it was given.

Users have cards, drivers and compilers that no test has seen. Each launch gets aligned and odd segments, one of
several pieces, and one that it must leave alone. The specification runs on the CPU.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from .._utils.pinned import pinned_zeros
from .decision import ADAM_OPTIONS, SGD_OPTIONS, UNUSED, Given, Outcome, Slots, Tally, Totals
from .interface import Action, Adam, Kernels, Numbering, Operand, Segment, Segments, Sgd, Weights
from .packed import pack_moments
from .reference import TorchKernels, split_master, weight_of

_CPU, _DRAW, _SLOTS = torch.device("cpu"), 0x7E3779B1, 4


class _Memory:
    """Makes the same values on any device, and keeps every tensor that it has made."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._generator = device, np.random.default_rng(0)
        self.made: list[Tensor] = []

    def draw(self, *shape: int) -> Tensor:
        """Over five decades. Not from torch's generator, which is the user's."""
        values = self._generator.normal(size=shape) * 10 ** self._generator.uniform(-4, 1, shape)
        return torch.from_numpy(values).float()

    def put(self, values: Tensor, offloaded: bool = False) -> Tensor:
        if offloaded and self._device != _CPU:
            self.made.append(pinned_zeros(len(values), values.dtype, self._device).copy_(values))
        else:
            self.made.append(values.to(self._device, copy=True))
        return self.made[-1]

    def numbers(self, values: Sequence[object], dtype: torch.dtype = torch.float64) -> Tensor:
        return self.put(torch.tensor(values, dtype=dtype, device=_CPU))

    def operand(self, values: Tensor, offloaded: bool = False) -> Operand:
        """The last slot is left out."""
        return Operand(values.dtype, [self.put(values, offloaded)] * (_SLOTS - 1) + [None])


def _segments(longest: int) -> tuple[Segments, int]:
    """With gaps between them, and the size of a tensor that holds them."""
    transposed = Numbering(0xDEADBEEF, 2**32 - 9, (1, 5, 3, 1), (15, 1, 5, 0))
    rows = [
        Segment(1, 3, 5, 37, 1, transposed),
        Segment(2, 48, 56, 24, 48, Numbering(1)),
        Segment(3, 80, 88, 7, 80),
        Segment(0, 96, 104, longest, 112, Numbering(2, 77)),
    ]
    return Segments(rows), longest // 8 * 8 + 128


class Launch(Protocol):
    def run(self, kernels: Kernels, memory: _Memory) -> None: ...


@dataclass(frozen=True)
class Combine:
    out: torch.dtype
    terms: tuple[torch.dtype, ...]
    in_place: bool = False  # `out` is the first term

    def run(self, kernels: Kernels, memory: _Memory) -> None:
        for start, length in ((0, 4104), (1, 203)):
            out, *terms = (
                memory.put(memory.draw(length + 8).to(dtype))[start : start + length]
                for dtype in (self.out, *self.terms)
            )
            kernels.combine(out, *[out] * self.in_place, *terms)


@dataclass(frozen=True)
class Reduce:
    sums: torch.dtype
    offloaded: bool = False
    terms: torch.dtype | None = None  # None: it only measures
    ranks: int = 1

    def run(self, kernels: Kernels, memory: _Memory) -> None:
        segments, size = _segments(4107)
        parts = None if self.terms is None else memory.put(memory.draw(self.ranks, size).to(self.terms))
        squares = memory.numbers([0.5] * _SLOTS)
        for add in (True,) if parts is None else (False, True):
            sums = memory.operand(memory.draw(size).to(self.sums), self.offloaded)
            kernels.reduce(segments, sums, parts, squares, add, _DRAW)


@dataclass(frozen=True)
class Update:
    action: Action
    weights: torch.dtype
    extra: torch.dtype | None = None
    stochastic: bool = False
    offloaded: bool = False  # the extra, the state and the average
    lead: torch.dtype = torch.float32
    lead_offloaded: bool = False
    state: tuple[torch.dtype, ...] = ()
    average: bool = False

    def run(self, kernels: Kernels, memory: _Memory) -> None:
        segments, size = _segments(1035)
        weights = self._weights(memory, size)
        lead = memory.operand(memory.draw(size).to(self.lead), self.lead_offloaded)
        mean, square = memory.draw(size), memory.draw(size).square()
        values = [pack_moments(mean, square)] if self.state == (torch.int16,) else [mean, square, square.flip(0)]
        state = [memory.operand(value.to(dtype), self.offloaded) for value, dtype in zip(values, self.state)]
        kernels.update(self.action, segments, weights, lead, self._table(memory), state, _DRAW)

    def _weights(self, memory: _Memory, size: int) -> Weights:
        masters = memory.draw(size)
        masters[::29], masters[::101] = 0, -torch.inf  # pruned and masked
        values, extra = masters.to(self.weights), None
        if self.extra is not None:
            # A weight and its extra lie 8 elements apart in the longest segment.
            values = weight_of(masters, self.weights)
            extra = memory.operand(
                (split_master(masters)[1] if self.extra == torch.int16 else masters).roll(8), self.offloaded
            )
        average = memory.operand(memory.draw(size), self.offloaded) if self.average else None
        return Weights(
            memory.operand(values), extra, _DRAW if self.stochastic else None, average, memory.numbers([0.1])[0]
        )

    def _table(self, memory: _Memory) -> Tensor | None:
        """The third slot is not active."""
        if self.action == Action.ADAM:
            rows = [[slot != 2, 0.7, 0.01 * slot, 0.99, 0.1, 0.95, 0.05, 0.02, 0.6, 1e-6, 1] for slot in range(_SLOTS)]
        elif self.action == Action.SGD:
            momentum = 0.9 if self.state else 0
            rows = [[slot != 2, 0.7, 0.01 * slot, 0.02, momentum, 0.8, slot == 1, slot == 0] for slot in range(_SLOTS)]
        else:
            return None
        return memory.numbers(rows, torch.float32)


@dataclass(frozen=True)
class Decide:
    """A weighted and clipped step whose loss scale grows, and one that overflows."""

    action: Action

    def run(self, kernels: Kernels, memory: _Memory) -> None:
        numbers = memory.numbers
        unset = (Given.CLIPPED, Given.FP16)
        values = {Given.SPIKE: 1e9, Given.GROWTH_FACTOR: 2, Given.BACKOFF_FACTOR: 0.5, Given.HIGHEST: 64}
        given = numbers([*(values.get(key, key not in unset) for key in list(Given)[:-1]), 0.25, torch.inf])
        options, columns = (ADAM_OPTIONS, Adam) if self.action == Action.ADAM else (SGD_OPTIONS, Sgd)
        clips, scaler = numbers([0, 1, 0, UNUSED], torch.int64), numbers([8, 0, 0, 1])
        for square in (2.5, torch.inf):
            totals = Totals(*(numbers([0] * size) for size in (len(Outcome), 2, 1, 3, 3, 2, 4)))
            squares, indices = numbers([300, square, 7, 0]), numbers([2, 3, 0, 1], torch.int64)
            kernels.tally(
                totals, given, Tally(squares, numbers([1, 1, 0, 0]), clips, indices, *map(numbers, ([3], [2])))
            )
            kernels.decide(totals, given, scaler)
            table = numbers([[0] * len(columns)] * 3, torch.float32)
            rows = numbers([[0.9, 0.99, 0.01, 1e-3, 0.1, 1, 0, 0][: len(options)], [0.5] * len(options)])
            slots = Slots(table, numbers([0, 5, 900]), clips[:-1], numbers([0, 1, 0], torch.int64), rows)
            kernels.coefficients(totals, slots)
            table.masked_fill_(table[:, :1] == 0, 0)  # only the first column of an inactive slot is specified


def is_right(kernels: Kernels, device: torch.device, launch: Launch) -> bool:
    """Bit for bit, but for the order of a sum in fp64 and the powers of Adam's betas. This waits for the device."""
    actual, expected = _Memory(device), _Memory(_CPU)
    with torch.no_grad():
        launch.run(kernels, actual)
        launch.run(TorchKernels(), expected)
    for found, wanted in zip(actual.made, expected.made, strict=True):
        slack = 1e-12 if wanted.dtype == torch.float64 else 2.0**-23 if isinstance(launch, Decide) else 0
        # Pinned memory is read by way of the device, in whose order it is written.
        if not torch.allclose(found.to(device).cpu().double(), wanted.double(), slack, 0, equal_nan=True):
            return False
    return True
