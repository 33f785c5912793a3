"""AdamW, Adam and SGD in one pass over memory. Step counts and the decision to skip stay on the device."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._kernels.decision import Outcome, Slots
from .._kernels.interface import Adam, Draw, Operand, Segments, Weights
from .._plan.flat_buffer import FlatBuffer
from .._plan.optimizers import FUSED
from .._store.store import Store
from .._utils.uploads import upload
from .rule import Order, Writers


class Launch(NamedTuple):
    """The update kernel's arguments for a flat buffer."""

    weights: Weights
    grads: Sequence[Operand]  # one for each type that gradients came in
    table: Tensor
    state: Sequence[Operand]
    draw: Draw | None


class FusedRule:
    def __init__(self, store: Store, optimizer: torch.optim.Optimizer, flats: Sequence[FlatBuffer]) -> None:
        self.description = f"{type(optimizer).__name__}, fused"
        self.modes: Mapping[str, Callable[[], Writers]] = {}
        self._store, self._groups, device = store, list(optimizer.param_groups), store.plan.device
        self._rule = FUSED[type(optimizer)]
        columns = self._rule.columns
        rows = {id(group): row for row, group in enumerate(self._groups)}
        self._rows = {a: upload([rows[id(param.options)] for param in a.params], device, torch.int64) for a in flats}
        self._tables = {a: torch.zeros(len(a.params), len(columns), dtype=torch.float32, device=device) for a in flats}

    def options(self) -> np.ndarray:
        return np.array([[0.0 if _is_on_device(value) else float(value) for value in row] for row in self._options()])

    def prepare(self, order: Order, options: Tensor) -> Writers:
        return {flat: partial(self._write, launch) for flat, launch in self._launches(order, options).items()}

    def _launches(self, order: Order, options: Tensor) -> dict[FlatBuffer, Launch]:
        store, launches, draw = self._store, {}, self._store.counters.draw()
        for row, values in enumerate(self._options()):
            for column, value in enumerate(values):
                if _is_on_device(value):
                    options[row, column].copy_(value.detach().reshape(()))
        for flat, table in self._tables.items():
            state, weights = store.flat_states[flat], store.masters[flat].operands(draw)
            if average := store.emas.get(flat):
                weights = average.beside(weights, order.totals.outcome[Outcome.EMA_REST])
            grads = store.grad_storage[flat].operands()
            launches[flat] = Launch(weights, grads, table, state.operands(), draw if flat.packs_moments else None)
            clips = order.device_clips[flat.indices]
            slots = Slots(table, state.counts, clips, self._rows[flat], options)
            store.kernels.coefficients(order.totals, slots)
            if order.own_factors is not None:
                table[:, Adam.FACTOR].mul_(order.own_factors[flat.indices])  # SGD's is in the same column
        return launches

    def _options(self) -> list[list[Any]]:
        return [self._rule.options(group) for group in self._groups]

    def _write(self, launch: Launch, segments: Segments) -> None:
        weights, grads, table, state, draw = launch
        for grad in grads:
            self._store.kernels.update(self._rule.action, segments, weights, grad, table, state, draw)


def _is_on_device(option: Any) -> bool:
    return isinstance(option, Tensor) and not option.is_cpu
