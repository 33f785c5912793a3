"""The gradients of a flat buffer without peers. One that arrives once stays in the tensor that autograd made."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._distributed.process_groups import ProcessGroups
from ..._kernels.interface import Kernels, Operand
from ..._plan.flat_buffer import Bucket, FlatBuffer, Param
from ..._store.counters import Counters
from .interface import GradStorage, operands_by_type


class LocalGradStorage(GradStorage):
    """Autograd's tensors are only ever read: two parameters' gradients may be views of one."""

    def __init__(self, flat: FlatBuffer, kernels: Kernels, process_groups: ProcessGroups, counters: Counters) -> None:
        super().__init__(flat, kernels, process_groups, counters)
        self._held: list[Tensor | None] = [None] * len(flat.params)  # by slot, laid out as the parameter is
        self._own: set[Param] = set()  # whose tensor was allocated here
        self._operands: list[Operand] | None = None
        self._measured = False  # `squares` are those of what is held
        # On a CPU new memory costs a page fault every 4 KiB, so what every step needs is kept for the next.
        self._reuses = self._spec.place.type == "cpu"
        self._spares: dict[Param, Tensor] = {}
        self._needed: set[Param] = set()  # in this step
        self._given: set[Param] = set()  # to the user, in this step
        self._has_added = False

    @property
    def measured(self) -> bool:
        """The user may have written to what they were given."""
        return self._measured and not self._given

    def measure(self, bucket: Bucket | None = None) -> None:
        super().measure(bucket)
        self._measured = True

    def has_accumulator(self) -> bool:
        return self._has_added

    def memory(self, params: Iterable[Param]) -> tuple[Tensor, ...]:
        return tuple(held for param in params if (held := self._held[param.slot]) is not None)

    def operands(self) -> Sequence[Operand]:
        if self._operands is None:
            self._operands = operands_by_type(self._held)
        return self._operands

    def accumulate(self, params: list[Param], values: list[Tensor], adds: list[bool], may_keep: bool) -> None:
        copied, added = {}, {}
        for param, value, add in zip(params, values, adds):
            if add:
                added[param] = value
            elif self._rounds and value.dtype == torch.float32:
                self._sum_into(param, self._fresh({param: self._spec.dtype})[0], value, add=False)
            elif may_keep and param not in self._spares and value.stride() == param.strides:
                self._held[param.slot], self._writes[param] = value, 0
                self._own.discard(param)
            else:
                copied[param], self._writes[param] = value, 0
        outs = self._fresh({param: value.dtype for param, value in copied.items()})
        self.write(outs, list(copied.values()), [False] * len(copied))
        if not self._rounds:
            return self.write(self._widened(list(added)), list(added.values()), [True] * len(added))
        for param, out in zip(added, self._widened(list(added))):
            self._sum_into(param, out, added[param], add=True)

    def destination(self, param: Param, add: bool, dtype: torch.dtype) -> Tensor | None:
        if self._rounds and (add or dtype == torch.float32):
            return None
        if add:
            return self._widened([param])[0]
        self._writes[param] = 0
        (out,) = self._fresh({param: dtype})
        if out.dtype == dtype:
            self._needed.add(param)
        return out

    def lend(self, param: Param, factor: float) -> Tensor:
        owned, is_own = self.owned(param), param in self._own and param not in self._given
        self.release([param])
        return owned.to(torch.float32, copy=not is_own).mul_(factor)

    def editable(self, param: Param) -> Tensor:
        """The user may keep it, so its memory is not used again."""
        if param not in self._own:
            kept = param.shaped(self.owned(param))
            self._fresh({param: kept.dtype})[0].copy_(kept)
        self._given.add(param)
        self._note_change()
        return self.owned(param)

    def clear(self, param: Param) -> None:
        self._fresh({param: self._flat.specs.weights.dtype})[0].zero_()
        self._writes[param] = 0

    def release(self, params: Iterable[Param]) -> None:
        for param in params:
            held, self._held[param.slot] = self._held[param.slot], None
            if self._reuses and held is not None and param in self._needed and param not in self._given:
                self._spares[param] = held
            self._own.discard(param)
            self._needed.discard(param)
            self._given.discard(param)
        self._note_change()

    def move(self, place: torch.device) -> None:
        self._held = [None if held is None else held.to(place) for held in self._held]
        self._note_change()

    def holds(self, param: Param, tensor: Tensor) -> bool:
        spare = self._spares.get(param)
        return spare is not None and 0 <= tensor.data_ptr() - spare.data_ptr() < spare.nbytes

    def owned(self, param: Param) -> Tensor:
        held = self._held[param.slot]
        assert held is not None
        return held.as_strided((param.size,), (1,))

    def _note_change(self) -> None:
        self._operands, self._measured = None, False

    def _fresh(self, dtypes: Mapping[Param, torch.dtype]) -> list[Tensor]:
        """For each of these, memory that holds values of its type exactly."""
        self._note_change()
        outs = []
        for param, dtype in dtypes.items():
            out = self._spares.pop(param, None)
            if out is None or out.dtype not in (dtype, torch.float32):
                out = torch.empty_strided(param.shape, param.strides, dtype=dtype, device=self._spec.place)
            self._held[param.slot] = out
            self._own.add(param)
            outs.append(out)
        return outs

    def _widened(self, params: list[Param]) -> list[Tensor]:
        """The gradients so far, in memory that more can be added to."""
        held: list[Any] = self._held
        self._needed.update(params)
        self._has_added |= bool(params)
        narrow = {p: held[p.slot] for p in params if p not in self._own or held[p.slot].dtype != self._spec.dtype}
        outs = self._fresh(dict.fromkeys(narrow, self._spec.dtype))
        if self._rounds:
            for param, out in zip(narrow, outs):
                self._sum_into(param, out, narrow[param], add=False)
        else:
            self.write(outs, list(narrow.values()), [False] * len(narrow))
        return [held[param.slot] for param in params]
