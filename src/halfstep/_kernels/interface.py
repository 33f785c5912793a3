"""What every kernel back end provides, and the tables that tell a kernel where to work.

Each parameter has a *slot*, under which every `Operand` holds one tensor for it, anywhere in memory. The weights'
tensor is the parameter's own memory. Every other holds only what this rank *owns* of it: gradient, master or state.
Elements outside the segments are never read or written.

All tensors of a call are on one device, except that on CUDA any operand but the weights may lie in pinned host
memory. The call is then only queued: the host must wait for its stream before it reads, writes or frees that memory.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import Any, Final, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .decision import Slots, Tally, Totals

INDEX_DIMS = 4
PLACE_STEP = 0x61C88647  # 2**32 over the golden ratio squared: its multiples spread positions evenly over 32 bits

Draw = int | Tensor  # for stochastic rounding. In a graph it is one int64 on the device, from 0 to 2**32


class Numbering(NamedTuple):
    """Maps a position in a parameter's memory to its index in the whole, row-major tensor.

    Unravel the position over `sizes` (the last varies fastest; the first is unbounded), multiply by
    `strides` and add `base`. Stochastic rounding draws on the result, so layout does not affect it.
    """

    key: int = 0  # 32 bits, from the run's seed and the parameter's name
    base: int = 0
    sizes: tuple[int, ...] = (1,) * INDEX_DIMS
    strides: tuple[int, ...] = (1,) + (0,) * (INDEX_DIMS - 1)


class Noise(IntEnum):
    """What is rounded. Each is added to the draw, so that the same draw gives them unrelated bits."""

    WEIGHTS = 0x3C6EF372
    STATE = 0x510E527F
    SUMS = 0x1F83D9AB


class Segment(NamedTuple):
    """A run of one parameter's elements."""

    slot: int  # the parameter's place in every operand, and its row in `squares` and `coefficients`
    first: int  # where the run starts in the parameter's own memory
    owned: int  # ... and among the elements of it that this rank owns
    length: int
    column: int = 0  # where it starts in the `parts` of `reduce`
    numbering: Numbering = Numbering()


@dataclass
class Segments:
    """The work of one launch. It may be empty; no two rows share a slot; rows never change."""

    rows: Sequence[Segment]
    prepared: dict[Any, Any] = field(default_factory=dict)  # the back ends' tables, built once


def _is_dense(tensor: Tensor) -> bool:
    return torch.empty_like(tensor, device="meta").stride() == tensor.stride()


class Operand:
    """A tensor or None for each slot. Each is read in memory order, and must keep its memory while this is in use.

    None in a call's `grad` or `lead` leaves that slot out of the call, so its other operands may lack it too.
    """

    def __init__(self, dtype: torch.dtype, tensors: Sequence[Tensor | None]) -> None:
        self.dtype: Final = dtype
        self.tensors: Final = tuple(tensors)
        present = [tensor for tensor in self.tensors if tensor is not None]
        self.device: Final = present[0].device if present else None
        self.prepared: Final[dict[Any, Any]] = {}  # as in `Segments`
        self.table: Tensor | None = None  # `addresses`, if the caller has put them on the device
        for tensor in present:
            if (
                tensor.dtype != dtype
                or tensor.device != self.device
                or not (tensor.is_contiguous() or _is_dense(tensor))
            ):
                raise ValueError(
                    f"an operand's tensors must all be {dtype}, on {self.device} and without gaps or overlaps; one is "
                    f"{tensor.dtype} on {tensor.device} with shape {tuple(tensor.shape)} and strides {tensor.stride()}"
                )

    @cached_property
    def addresses(self) -> np.ndarray:
        """By slot. A kernel leaves out a slot whose address is 0."""
        return np.array([0 if tensor is None else tensor.data_ptr() for tensor in self.tensors], np.int64)

    @cached_property
    def _is_pinned(self) -> bool:
        return all(tensor is None or not tensor.numel() or tensor.is_pinned() for tensor in self.tensors)

    def check_place(self, name: str, device: torch.device, offloadable: bool = False) -> None:
        if self.device in (device, None):
            return
        if not (offloadable and device.type == "cuda" and self.device == torch.device("cpu")):
            raise ValueError(f"a kernel's tensors must share a device: {name} is on {self.device}, not {device}")
        if not self._is_pinned:
            raise ValueError(f"{name} is in host memory that is not pinned, which {device} cannot reach")


class Weights(NamedTuple):
    """Weights and whatever makes fp32 masters of them.

    | `values`   | `extra` | the master is                      | the weight is the master, rounded  |
    |------------|---------|------------------------------------|------------------------------------|
    | fp32       | None    | the weight                         |                                    |
    | bf16       | int16   | bits `(weight << 16) + extra`      | to nearest, ties away from zero    |
    | fp16       | fp32    | `extra`                            | to nearest even, but not to zero   |
    | bf16, fp16 | None    | the weight                         | stochastically, or to nearest even |

    The weight is the truth: whatever reads a master takes the weight as it is now, so an edit needs no tracking.

    - bf16: `extra` counts for nothing where the weight is zero, infinite or NaN.
    - fp16: `extra` counts only while it rounds to the weight, compared by value. Otherwise the weight is the master.
      No other master than zero rounds to zero, so a pruned weight is seen, and tiny updates still add up.

    With an `average`, ADAM and SGD move it by `rest * (master - average)`, in fp32, for the masters that they write.
    An average that equals its master stays, even if both are infinite.
    """

    values: Operand
    extra: Operand | None = None
    draw: Draw | None = None  # the step that stochastic rounding draws for; None rounds to nearest
    average: Operand | None = None  # fp32
    rest: Tensor | None = None  # one fp64


class Adam(IntEnum):
    """Columns of Adam's fp32 coefficients. For a slot whose ACTIVE is not 0:

    g = grad * FACTOR + L2 * w;  m += (g - m) * REST1;  v = v * BETA2 + g * g * REST2
    u = v, or with AMSGRAD the running maximum of v
    w = w * DECAY - STEP_SIZE * m / (sqrt(u) / ROOT_BIAS2 + EPS)

    Where L2 is 0 its term is 0, even for a `w` that is not finite, such as a masked bias.
    With packed moments ROOT_BIAS2 multiplies STEP_SIZE and EPS instead, which saves a division and differs in rounding.
    """

    ACTIVE = 0
    FACTOR = 1
    L2 = 2
    DECAY = 3
    REST1 = 4
    BETA2 = 5
    REST2 = 6
    STEP_SIZE = 7
    ROOT_BIAS2 = 8
    EPS = 9
    AMSGRAD = 10


class Sgd(IntEnum):
    """Columns of SGD's fp32 coefficients. For a slot whose ACTIVE is not 0:

    g = grad * FACTOR + L2 * w
    where MOMENTUM is not 0:  b = g if FIRST else b * MOMENTUM + g * UNDAMPED
                              g = g + MOMENTUM * b if NESTEROV else b
    w -= LR * g

    Where L2 is 0 its term is 0, as in `Adam`.
    """

    ACTIVE = 0
    FACTOR = 1
    L2 = 2
    LR = 3
    MOMENTUM = 4
    UNDAMPED = 5
    FIRST = 6
    NESTEROV = 7


class Action(IntEnum):
    """What the update kernel does with each master."""

    READ = 0  # writes it to `lead`, which may be `weights.extra` itself
    WRITE = 1  # sets it from `lead`, which may be that too
    ADAM = 2  # the state is m, v and optionally u, or one operand of int16: see packed.py
    SGD = 3  # the state is b, in fp32 or bf16, or nothing
    EMA = 4  # moves the average, which is `lead`, unless `rest` is 0


State = Sequence[Operand]
WITH_FP32_LEAD = (Action.READ, Action.WRITE, Action.EMA)


def checked_draw(draw: Draw | None, rounded: Operand) -> Draw:
    """32 bits of `draw`. A 16-bit sum or state needs one: rounded to nearest, it would lose every small change."""
    if draw is None and rounded.dtype != torch.float32:
        raise ValueError(f"a sum or state in {rounded.dtype} is rounded stochastically, and needs a `draw`")
    return low_bits(draw)


def low_bits(draw: Draw | None) -> Draw:
    return draw if isinstance(draw, Tensor) else (draw or 0) & 0xFFFFFFFF


class Kernels(ABC):
    """Arithmetic is fp32, squares are summed in fp64, results repeat, and nothing waits for the device."""

    description: str  # which kernels these are and why they were chosen, for `summary()`

    @abstractmethod
    def combine(self, out: Tensor, a: Tensor, b: Tensor | None = None) -> None:
        """`out = a + b`, or `out = a`: 1-D, in any mix of fp32, bf16 and fp16, rounded once. `out` may be `a`."""

    @abstractmethod
    def reduce(
        self,
        segments: Segments,
        grad: Operand,
        parts: Tensor | None,
        squares: Tensor,
        add: bool,
        draw: Draw | None = None,
    ) -> None:
        """Sum any rows of `parts` in order into `grad`, on top if `add`. Add its squares to `squares[slot]`.

        A bf16 `grad` gets the fp32 sum, rounded once and stochastically; the squares are of what is stored.
        """

    def measure(self, segments: Segments, grad: Operand, squares: Tensor) -> None:
        """`grad` is fp32, bf16 or fp16. Equal values give equal bits in each, here and in `update`."""
        self.reduce(segments, grad, None, squares, True)

    @abstractmethod
    def update(
        self, action: Action, segments: Segments, weights: Weights, lead: Operand,
        table: Any = None, state: State = (), draw: Draw | None = None,
    ) -> None:  # fmt: skip
        """`lead` is the gradient, or fp32 masters. `table` has the coefficients. An inactive slot is left untouched.

        A 16-bit state is rounded stochastically from `draw`, after the weight's update has used it unrounded.
        """

    # These three are specified in decision.py.

    @abstractmethod
    def tally(self, totals: Totals, given: Tensor, mine: Tally) -> None: ...

    @abstractmethod
    def decide(self, totals: Totals, given: Tensor, scaler: Tensor) -> None: ...

    @abstractmethod
    def coefficients(self, totals: Totals, slots: Slots) -> None: ...
