"""The gradients of an arena without peers. One that arrives once stays in the tensor that autograd made."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from .._kernels.interface import Kernels, Operand
from .._plan.arena import Arena, Param
from .._torch.collectives import Teams
from .counters import Counters
from .sums import Sums


class LoneSums(Sums):
    """Autograd's tensors are only ever read: two parameters' gradients may be views of one."""

    def __init__(self, arena: Arena, kernels: Kernels, teams: Teams, counters: Counters) -> None:
        super().__init__(arena, kernels, teams, counters)
        self._held: list[Tensor | None] = [None] * len(arena.params)  # by slot, laid out as the parameter is
        self._own: set[Param] = set()  # whose tensor was allocated here
        self._operands: list[Operand] | None = None
        # On a CPU new memory costs a page fault every 4 KiB, so what every step needs is kept for the next.
        self._reuses = self._form.place.type == "cpu"
        self._spares: dict[Param, Tensor] = {}
        self._needed: set[Param] = set()  # in this step
        self._has_added = False

    def has_accumulator(self) -> bool:
        return self._has_added

    def operands(self) -> Sequence[Operand]:
        if self._operands is None:
            self._operands = [
                Operand(dtype, [held if held is not None and held.dtype == dtype else None for held in self._held])
                for dtype in {held.dtype: None for held in self._held if held is not None}
            ]
        return self._operands

    def accumulate(self, param: Param, value: Tensor, add: bool, may_keep: bool) -> None:
        if not add and not (self._rounds and value.dtype == torch.float32):
            if may_keep and param not in self._spares and value.stride() == param.strides:
                self._hold(param, value, own=False)
            else:
                self._fresh(param, value.dtype).copy_(value)
            self._writes[param] = 0
        elif self._rounds:
            out = self._widened(param) if add else self._fresh(param, self._form.dtype)
            self._write_rounded(param, out, value, add)
        else:
            self.write(self._widened(param), value, add=True)

    def destination(self, param: Param, add: bool, dtype: torch.dtype) -> Tensor | None:
        if self._rounds and (add or dtype == torch.float32):
            return None
        if add:
            return self._widened(param)
        self._writes[param] = 0
        out = self._fresh(param, dtype)
        if out.dtype == dtype:
            self._needed.add(param)
        return out

    def lend(self, param: Param, factor: float) -> Tensor:
        owned, is_own = self._owned(param), param in self._own
        self.release([param])
        return owned.to(torch.float32, copy=not is_own).mul_(factor)

    def clear(self, param: Param) -> None:
        self._fresh(param, self._arena.forms.weights.dtype).zero_()

    def release(self, params: Iterable[Param]) -> None:
        for param in params:
            held, self._held[param.slot] = self._held[param.slot], None
            if self._reuses and held is not None and param in self._needed:
                self._spares[param] = held
            self._own.discard(param)
            self._needed.discard(param)
        self._operands = None

    def move(self, place: torch.device) -> None:
        self._held = [None if held is None else held.to(place) for held in self._held]
        self._operands = None

    def holds(self, param: Param, tensor: Tensor) -> bool:
        spare = self._spares.get(param)
        return spare is not None and 0 <= tensor.data_ptr() - spare.data_ptr() < spare.nbytes

    def _owned(self, param: Param) -> Tensor:
        held = self._held[param.slot]
        assert held is not None
        return held.as_strided((param.size,), (1,))

    def _hold(self, param: Param, tensor: Tensor, own: bool) -> None:
        self._held[param.slot], self._operands = tensor, None
        (self._own.add if own else self._own.discard)(param)

    def _fresh(self, param: Param, dtype: torch.dtype) -> Tensor:
        """Memory that holds values of `dtype` exactly."""
        out = self._spares.pop(param, None)
        if out is None or out.dtype not in (dtype, torch.float32):
            out = torch.empty_strided(param.shape, param.strides, dtype=dtype, device=self._form.place)
        self._hold(param, out, own=True)
        return out

    def _widened(self, param: Param) -> Tensor:
        """The gradient so far, in memory that more can be added to."""
        held = self._held[param.slot]
        assert held is not None
        self._needed.add(param)
        self._has_added = True
        if param in self._own and held.dtype == self._form.dtype:
            return held
        out = self._fresh(param, self._form.dtype)
        self._write_rounded(param, out, held, add=False) if self._rounds else out.copy_(held)
        return out
