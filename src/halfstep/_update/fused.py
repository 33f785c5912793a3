"""AdamW, Adam and SGD in one pass over memory. Step counts and the decision to skip stay on the device."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._kernels.interface import Action, Adam, Operand, Segments, Sgd, Weights
from .._plan.arena import Arena
from .._store.store import Store
from .._torch.tensors import upload
from .rule import Orders, Writers


class FusedRule:
    def __init__(self, store: Store, optimizer: torch.optim.Optimizer, arenas: Sequence[Arena]) -> None:
        self.description = f"{type(optimizer).__name__}, fused"
        self.modes: Mapping[str, Callable[[], Writers]] = {}
        self._store, self._formula = store, _SGD if isinstance(optimizer, torch.optim.SGD) else _ADAM
        self._group_of = {}
        for arena in arenas:
            rows = {id(options): row for row, options in enumerate(store.flat_states[arena].groups)}
            self._group_of[arena] = upload([rows[id(p.options)] for p in arena.params], store.plan.device, torch.int64)

    def prepare(self, orders: Orders) -> Writers:
        store, writers = self._store, Writers()
        for arena, group_of in self._group_of.items():
            state, order = store.flat_states[arena], orders[arena]
            options = _table([self._formula.read(group) for group in state.groups], store.plan.device)
            active = upload(order.used, store.plan.device) * ~order.skip
            columns = self._formula.coefficients(state.counts, active, order.factors, *options[group_of].unbind(1))
            coefficients = torch.stack([columns[column] for column in sorted(columns)], dim=1).float()
            weights = store.masters[arena].to_update(store.counters.draw, active != 0)
            arguments = coefficients, state.operands(), store.counters.draw if arena.packs_moments else None
            writers[arena] = partial(self._write, weights, store.sums[arena].operands(), arguments)
        return writers

    def _write(self, weights: Weights, grads: Sequence[Operand], arguments: Any, segments: Segments) -> None:
        for grad in grads:  # one for each type that gradients came in
            self._store.kernels.update(self._formula.action, segments, weights, grad, *arguments)


def _table(rows: Sequence[Sequence[Any]], device: torch.device) -> Tensor:
    """The groups' options. Those that are on the device stay there."""
    on_device = {
        (row, column): value
        for row, values in enumerate(rows)
        for column, value in enumerate(values)
        if isinstance(value, Tensor) and not value.is_cpu
    }
    numbers = [[0.0 if (r, c) in on_device else float(v) for c, v in enumerate(row)] for r, row in enumerate(rows)]
    table = upload(numbers, device)
    for place, value in on_device.items():
        table[place].copy_(value.detach().reshape(()))
    return table


class _Formula(NamedTuple):
    action: Action
    read: Callable[[dict[str, Any]], Sequence[Any]]  # a group's options
    coefficients: Callable[..., dict[Any, Tensor]]  # from those, by slot. It also counts the step


def _adam(counts: Tensor, active: Tensor, factors: Tensor, *options: Tensor) -> dict[Adam, Tensor]:
    beta1, beta2, lr, eps, decay, decoupled, amsgrad, maximize = options
    counts += active
    return {
        Adam.ACTIVE: active,
        Adam.FACTOR: factors * (1 - 2 * maximize),
        Adam.L2: decay * (1 - decoupled),
        Adam.DECAY: 1 - lr * decay * decoupled,
        Adam.REST1: 1 - beta1,
        Adam.BETA2: beta2,
        Adam.REST2: 1 - beta2,
        Adam.STEP_SIZE: lr / (1 - beta1**counts),
        Adam.ROOT_BIAS2: (1 - beta2**counts).sqrt(),
        Adam.EPS: eps,
        Adam.AMSGRAD: amsgrad,
    }


def _sgd(counts: Tensor, active: Tensor, factors: Tensor, *options: Tensor) -> dict[Sgd, Tensor]:
    lr, momentum, dampening, decay, nesterov, maximize = options
    first = (counts == 0).double()
    counts += active * (momentum != 0)
    return {
        Sgd.ACTIVE: active,
        Sgd.FACTOR: factors * (1 - 2 * maximize),
        Sgd.L2: decay,
        Sgd.LR: lr,
        Sgd.MOMENTUM: momentum,
        Sgd.UNDAMPED: 1 - dampening,
        Sgd.FIRST: first,
        Sgd.NESTEROV: nesterov,
    }


_ADAM_OPTIONS = ("lr", "eps", "weight_decay", "decoupled_weight_decay", "amsgrad", "maximize")
_SGD_OPTIONS = ("lr", "momentum", "dampening", "weight_decay", "nesterov", "maximize")
_ADAM = _Formula(Action.ADAM, lambda group: [*group["betas"], *(group[key] for key in _ADAM_OPTIONS)], _adam)
_SGD = _Formula(Action.SGD, lambda group: [group[key] for key in _SGD_OPTIONS], _sgd)
