"""A flat buffer's moving average of its masters, in fp32, for the elements that this rank updates."""

from functools import partial

import torch
from torch import Tensor

from .._kernels.interface import Action, Kernels, Operand, Segments, Weights
from .._plan.flat_buffer import BufferSpec, Encoding, FlatBuffer, Param, runs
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
