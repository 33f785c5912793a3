"""`unwrap`: the masters go back to the model, and the whole state to the stock optimizer."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .._distributed.together import together
from .._optim.kept import completed
from .._optim.leftover import LEFTOVERS
from .._optim.state import is_elementwise, step_device
from .._plan.flat_buffer import Param
from .._store.buffer import Owned
from .._store.handover import leave
from .._store.store import Store
from .._utils.private import like_parameter, local_part, point_at
from .._utils.regions import Regions
from .._utils.tensors import HALVES, copied
from . import background
from .pieces import WEIGHTS, piece_of, state_of


class Plain:
    """Constructing it is collective, and changes nothing."""

    @torch.no_grad()
    def __init__(self, store: Store, keep_state: bool | str, on_cpu: bool) -> None:
        self._place = torch.device("cpu") if on_cpu else store.plan.device
        self._store, params = store, store.plan.trained.values()
        own = {param: state_of(store, param) if keep_state is True else {} for param in params}

        def tell() -> dict[tuple[str, int], Any]:
            """The owner of a parameter's first element tells the others what state it has."""
            background.finish()
            return {
                _key(param): _described(own[param])
                for param in params
                if (param.flat.family.sharded or param.shard) and param.segments and param.segments[0].first == 0
            }

        told = {key: state for reply in together(store.process_groups.host, tell) for key, state in reply.items()}
        self._weights = {param: store.local(piece_of(store, param, WEIGHTS).value).to(self._place) for param in params}
        self._states = {
            param: _stock_state(store, param, own[param], told.get(_key(param), own[param]), self._local, self._place)
            for param in params
        }
        self._keep_state = keep_state
        self._frozen_states = dict(self._whole_frozen_states()) if keep_state is True else {}

    def _local(self, owned: Owned) -> Tensor:
        return like_parameter(owned.param.tensor, self._store.local(owned).to(self._place))

    def _whole_frozen_states(self) -> Iterator[tuple[Tensor, dict[str, Any]]]:
        plan, roles = self._store.plan, self._store.plan.topology.roles
        frozen = {
            roles[n].name: (p, roles[n].offset) for n, p in plan.frozen.items() if id(p) in plan.optimizers.places
        }
        wanted = {name: [(offset, tuple(local_part(p).shape))] for name, (p, offset) in frozen.items()}
        for name, kept in completed(self._store.process_groups.host, self._store.kept_by_name(), wanted):
            tensor, offset = frozen[name]
            options = plan.optimizers.group_at(plan.optimizers.places[id(tensor)])
            yield tensor, kept.as_stock_state(tensor, offset, options, self._place)

    @torch.no_grad()
    def hand_over(self, widen_frozen: bool) -> None:
        """Once the wrapper's hooks are gone."""
        store, plan = self._store, self._store.plan
        store.kept = {p: kept.without_state() if p in self._frozen_states else kept for p, kept in store.kept.items()}
        for tensor, state in self._frozen_states.items():
            if state:
                plan.optimizers.stock[plan.optimizers.places[id(tensor)][0]].state[tensor] = state
        leave(store, self._keep_state)
        for optimizer in plan.optimizers.stock:
            LEFTOVERS[optimizer].kept  # noqa: B018  (which frees the device's memory)
        for param in plan.params:
            weights, state = self._as_it_is_now(param)
            point_at(param.tensor, weights)
            if state:
                plan.optimizers.stock[param.flat.family.optimizer].state[param.tensor] = state
        for named in plan.model.tensors(plan.trained).values():  # parameters may have been added or replaced
            tensor, given = named.tensor, plan.precision.given_dtypes.get(id(named.tensor), named.tensor.dtype)
            if named.kind == "frozen" and plan.precision.is_plain(tensor) and {tensor.dtype, given} & set(HALVES):
                dtype = given if given in HALVES and not widen_frozen else torch.float32
                point_at(tensor, local_part(tensor).detach().to(dtype))
        for module in plan.model.distinct_modules():
            if isinstance(module, torch.nn.RNNBase):
                module.flatten_parameters()  # or cuDNN would pack them at every call

    def _as_it_is_now(self, param: Param) -> tuple[Tensor, dict[str, Any]]:
        """The masters and state of a parameter that may have been cast, moved or resized."""
        now, home = local_part(param.tensor).detach(), self._store.view(param)
        masters, state = self._weights.pop(param), self._states.pop(param)
        if (now.dtype, now.device, now.shape) == (home.dtype, home.device, home.shape):
            return masters, state
        wide = now.to(torch.promote_types(now.dtype, torch.float32))
        if now.shape != home.shape:
            return wide, {}

        def follow(key: str, value: Any) -> Any:
            return value.to(wide.device, wide.dtype) if is_elementwise(key, value, param.tensor.shape) else value

        unedited = now == home.to(now.device, now.dtype)
        return torch.where(unedited, masters.to(wide), wide), {key: follow(key, value) for key, value in state.items()}


def whole_state(store: Store, param: Param) -> dict[str, Any]:
    """Collective among the ranks that hold some of the parameter in this pipeline stage."""
    own = state_of(store, param)
    told = store.process_groups[param.role.sharing.stage].gather_objects(_described(own))
    owned = {key: value for key, value in own.items() if isinstance(value, Owned)}  # the rest is to be a copy
    return _stock_state(store, param, owned, next(filter(None, told), {}), store.whole, store.plan.device)


def _stock_state(
    store: Store,
    param: Param,
    own: dict[str, Any],
    told: dict[str, Any],
    assemble: Callable[[Owned], Tensor],
    place: torch.device,
) -> dict[str, Any]:
    """The state that an owner has `told` of, from every rank's `own`, as a stock optimizer keeps it."""
    state, device = {}, store.plan.device
    for key, value in told.items():
        if isinstance(value, Owned | Regions):
            state[key] = assemble(own.get(key) or Owned.of(param, torch.empty(0, dtype=value.dtype)))
        elif key == "step" and isinstance(value, Tensor):
            state[key] = value.to(step_device(param.options, device), store.state(param).step_dtype or value.dtype)
        else:
            state[key] = own[key] if key in own and place == device else copied(value, place)
    return state


def _described(state: dict[str, Any]) -> dict[str, Any]:
    """For other ranks: the shape and type of what has a value for each element, and all else itself."""
    return {
        key: Regions(value.param.role.shape, value.dtype, []) if isinstance(value, Owned) else copied(value, "cpu")
        for key, value in state.items()
    }


def _key(param: Param) -> tuple[str, int]:
    return param.role.name, (param.shard.ranks if param.shard else param.flat.family.exchange)[0]
