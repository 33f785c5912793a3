"""The moving average of the masters: each flat buffer's, in fp32, for what this rank updates, and its decay."""

from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._kernels.interface import Action, Kernels, Operand, Segments, Weights
from .._plan.flat_buffer import BufferSpec, Encoding, FlatBuffer, Param, runs
from .._plan.settings import read_decay
from .._precision.masters import Masters
from .._store.buffer import Buffer, Owned, fp32_run
from .._utils.regions import Regions


class Ema:
    """Until the first update it is the masters themselves, so it starts from whatever was loaded or edited by then."""

    def __init__(self, flat: FlatBuffer, spec: BufferSpec, masters: Masters, kernels: Kernels) -> None:
        self._flat, self._masters, self._kernels = flat, masters, kernels
        self.buffer, self.started = Buffer.whole(flat, spec), False
        # A fused kernel does not see its weights once they are rounded stochastically.
        self.moves_in_update = flat.specs.state is not None and flat.specs.weights.code is not Encoding.STOCHASTIC

    def start(self) -> None:
        for segments in () if self.started else self._flat.updated:
            self._kernels.update(Action.READ, segments, self._masters.operands(), self.buffer.operand)
        self.started = True

    def read(self, param: Param) -> Owned:
        own = Owned(param, torch.float32, partial(self.buffer.get, param))
        return own if self.started else self._masters.read(param)

    def write(self, param: Param, source: Regions) -> None:
        """Other parameters' averages start from their masters as they are now."""
        self.start()
        for run in runs(param.segments):
            self.buffer.put(param, run, fp32_run(param, run, source))

    def beside(self, weights: Weights, rest: Tensor) -> Weights:
        """For a fused update."""
        return weights._replace(average=self.buffer.operand, rest=rest) if self.moves_in_update else weights

    def only(self, slots: list[bool]) -> Operand:
        whole = self.buffer.operand
        return (
            whole
            if all(slots)
            else Operand(whole.dtype, [t if keep else None for t, keep in zip(whole.tensors, slots)])
        )

    def move(self, chosen: Operand, rest: Tensor, segments: Segments) -> None:
        """In a pass of its own."""
        self._kernels.update(Action.EMA, segments, self._masters.operands()._replace(rest=rest), chosen)


class Decay:
    """`ema_decay`, and the count that a function is given: of the steps that were not skipped."""

    def __init__(self, setting: float | Callable[[int], float] | None) -> None:
        self._setting, self._rest = setting, (-1, 0.0)
        self._taken, self._undecided = 0, deque[Callable[[], bool]]()  # the device has yet to say so of the last

    def rest(self) -> float:
        """1 - ema_decay, for this step. A function is asked once for each count."""
        if not callable(self._setting):
            return 0.0 if self._setting is None else 1 - self._setting
        if (taken := self._count_taken()) != self._rest[0]:
            self._rest = taken, 1 - read_decay(f"ema_decay({taken})", self._setting(taken))
        return self._rest[1]

    def note_outcome(self, skipped: Callable[[], bool]) -> None:
        if self._setting is not None:
            self._count_taken(but_last=1)
            self._undecided.append(skipped)

    def describe(self) -> dict[str, Any]:
        return {} if self._setting is None else {"averaged": self._count_taken()}

    def restore(self, run: Mapping[str, Any]) -> None:
        self._taken, self._undecided = run.get("averaged", 0), deque()

    def forget(self) -> None:
        self.restore({})

    def _count_taken(self, but_last: int = 0) -> int:
        while len(self._undecided) > but_last:
            self._taken += not self._undecided.popleft()()
        return self._taken
