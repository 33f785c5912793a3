"""All of a wrapper's memory, and whole tensors put together from it."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .. import _kernels
from .._plan.arena import Arena, Param
from .._plan.layout import fill_buckets
from .._plan.plan import Plan
from .._torch.boxes import Box, Boxed
from .._torch.collectives import Ranks, Teams
from .._torch.private import local_part, point_at
from .._torch.tensors import bytes_in, copied
from .buffer import Owned, Pool
from .counters import Counters
from .masters import Masters
from .state import FlatState, State, StockState
from .sums import Sums

_KINDS = ("weights", "frozen weights", "masters", "optimizer state", "gradients", "accumulator", "wire buffers")


class Store:
    """Constructing it moves the model's weights, and the optimizers' state, into its buffers."""

    def __init__(self, plan: Plan, teams: Teams) -> None:
        self.plan, self.teams, self.kernels = plan, teams, _kernels.select(plan.device)
        self.counters, self.pool = Counters(plan), Pool(plan)
        self.masters = {arena: Masters(arena, self.kernels) for arena in plan.arenas}
        self.sums = {arena: Sums(arena, self.kernels, teams) for arena in plan.arenas}
        self.flat_states: dict[Arena, FlatState] = {}
        self.stock_states: dict[Arena, StockState] = {}
        with torch.no_grad():
            self._copy_from_first_ranks()
            self._take_weights()
            for arena in plan.arenas:
                self._take_state(arena)
                if unsettled := self.masters[arena].unsettled:
                    unsettled.note_written()

    def view(self, param: Param) -> Tensor:
        return self.masters[param.arena].views[param.slot]

    def master(self, param: Param) -> Owned:
        return self.masters[param.arena].read(param)

    def state(self, param: Param) -> State:
        return self.flat_states.get(param.arena) or self.stock_states[param.arena]

    def forget_state(self, arena: Arena) -> bool:
        """Take the stand-ins out of the stock optimizer. Returns whether training had left anything to lose."""
        optimizer = self.plan.optimizers.stock[arena.family.optimizer]
        stand_ins = self.stock_states[arena].stand_ins.values() if arena in self.stock_states else ()
        had_state = any([optimizer.state.pop(stand_in, None) for stand_in in stand_ins])
        in_buffers = arena in self.flat_states and any(self.flat_states[arena].footprint().values())
        return had_state or ((in_buffers or arena.forms.masters is not None) and self.counters.steps > 0)

    def loose_state(self) -> dict[str, dict[Any, Any]]:
        """By class, what optimizers keep in `state` under keys that are not parameters."""
        return {
            type(optimizer).__name__: loose
            for optimizer in self.plan.optimizers.stock
            if (loose := {key: value for key, value in optimizer.state.items() if not isinstance(key, Tensor)})
        }

    def set_loose_state(self, saved: Mapping[str, Mapping[Any, Any]]) -> None:
        for optimizer in self.plan.optimizers.stock:
            state: dict[Any, Any] = optimizer.state
            old = {key: state.pop(key) for key in list(state) if not isinstance(key, Tensor)}
            for key, value in saved.get(type(optimizer).__name__, {}).items():
                is_number = isinstance(value, Tensor) and not value.ndim  # on the host, it works with any device
                state[key] = copied(value, getattr(old.get(key), "device", None if is_number else self.plan.device))

    def whole(self, owned: Owned) -> Tensor:
        """The whole tensor. Collective among the ranks that hold some of it in this pipeline stage."""
        sharing = owned.param.role.sharing
        given = owned.boxed(owned.param.reduced if sharing.leads else [])
        return self.teams[sharing.stage].assemble(given, given.whole(self.plan.device))

    def whole_frozen(self, name: str) -> Tensor:
        role, local = self.plan.topology.roles[name], local_part(self.plan.frozen[name]).detach()
        gives = role.sharing.leads and role.sharing.exchange[0] == self.plan.rank
        wide = local if local.is_complex() else local.float()
        given = Boxed(role.shape, wide.dtype, [Box(role.offset, wide)] if gives else [])
        return self.teams[role.sharing.stage].assemble(given, given.whole(self.plan.device))

    def local(self, owned: Owned) -> Tensor:
        """This rank's part of the tensor, in memory of its own. Collective among those that share its update."""
        param, family = owned.param, owned.param.arena.family
        zeros = Box(param.role.offset, param.shaped(self.view(param).new_zeros(param.size, dtype=owned.dtype)))
        team = self.teams[family.exchange if family.sharded else (self.plan.rank,)]
        return team.assemble(owned.boxed(param.segments), zeros)

    def footprint(self) -> Counter[str]:
        """Bytes by kind."""
        total = Counter(dict.fromkeys(_KINDS, 0))
        total["frozen weights"] = bytes_in([local_part(tensor) for tensor in self.plan.frozen.values()])
        total["optimizer state"] = bytes_in(
            [list(optimizer.state.values()) for optimizer in self.plan.optimizers.stock]
        )
        total["wire buffers"] = self.pool.nbytes
        for holders in (self.masters, self.sums, self.flat_states):
            for holder in holders.values():
                total.update(holder.footprint())
        return total

    def _copy_from_first_ranks(self) -> None:
        plan = self.plan
        seeded: dict[Ranks, list[Tensor]] = defaultdict(list)
        for name, role in plan.topology.roles.items():
            named = plan.tensors[name]
            state = plan.optimizers.state_of(named.tensor) if named.kind == "trained" else {}
            seeded[role.sharing.seeded] += [local_part(tensor).detach() for tensor in (named.tensor, *state.values())]
        for ranks, tensors in sorted(seeded.items()):
            for batch in fill_buckets([bytes_in(tensor) for tensor in tensors], 2**24):
                self.teams[ranks].copy_from_first([tensors[member] for member in batch], plan.device)

    def _take_weights(self) -> None:
        """One tensor at a time, so that no second copy of the model is made."""
        for param in self.plan.params:
            param.tensor.grad = None
            self.masters[param.arena].assign(param, local_part(param.tensor))
            point_at(param.tensor, self.view(param))
        for tensor in self.plan.frozen.values():
            tensor.grad = None
            if (dtype := self.plan.precision.dtype_of(tensor)) != tensor.dtype:
                point_at(tensor, local_part(tensor).detach().to(dtype))

    def _take_state(self, arena: Arena) -> None:
        optimizers, position = self.plan.optimizers, arena.family.optimizer
        optimizer = optimizers.stock[position]
        if arena.forms.state:
            self.flat_states[arena] = FlatState(arena, arena.forms.state, optimizer)
        else:
            self.stock_states[arena] = StockState(arena, optimizer, optimizers.scopes[position])
        for param in arena.params:
            if state := optimizer.state.pop(param.tensor, None):
                self.state(param).write(param, {key: local_part(value) for key, value in state.items()})
