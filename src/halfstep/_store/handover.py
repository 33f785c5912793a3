"""State that outlives its store: leaving it with the stock optimizers, and taking it up in the next wrapper."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._optim.kept import EMA, MASTER, NOTHING, Kept, completed, regions_of, share_of
from .._optim.leftover import LEFTOVERS, Leftover, LeftState
from .._plan.flat_buffer import Param
from .store import Store


def leave(store: Store, keep_state: bool | str, with_masters: bool = False) -> None:
    """With the stock optimizers, for a later wrapper. `keep_state` is `unwrap`'s: True has given them the state."""
    plan, with_state = store.plan, keep_state == "sharded"
    for position, optimizer in enumerate(plan.optimizers.stock):
        params = [param for param in plan.params if param.flat.family.optimizer == position]
        readers = {param: _reader(store, param, with_state, with_masters) for param in params}
        for param in params:
            if param.flat in store.stock_states:
                store.state(param).write(param, {})
        frozen = {p: kept for p, kept in store.kept.items() if plan.optimizers.places.get(id(p), (0,))[0] == position}
        if not keep_state:
            readers, frozen = {}, {}
            store.counters.ema_decay.forget()
        LEFTOVERS[optimizer] = leftover = Leftover(store.counters, plan.rank, readers, frozen)
        if with_state:
            is_split = any(param.shape != param.role.shape for param in params)
            in_shards = len(plan.hosts) > 1 and (plan.optimizers.stage > 0 or is_split)
            optimizer.state = LeftState(optimizer, leftover, in_shards)  # type: ignore[assignment]


def _reader(store: Store, param: Param, with_state: bool, with_masters: bool) -> Callable[[], dict[Any, Any]]:
    """It refers to the buffers, and not to the stock optimizer."""
    extras: dict[Any, Any] = {MASTER: store.master(param)} if with_masters and param.flat.specs.masters else {}
    if (average := store.emas.get(param.flat)) and average.started:
        extras[EMA] = average.read(param)
    if flat := with_state and store.flat_states.get(param.flat):
        return lambda: flat.read(param) | extras
    return (extras | (store.state(param).read(param) if with_state else {})).copy


@torch.no_grad()
def take_up(store: Store, leftovers: Sequence[Leftover]) -> None:
    """What is kept goes to the buffers of parameters that are now trained, or stays kept. Collective."""
    plan, roles = store.plan, store.plan.topology.roles
    for leftover in leftovers:
        store.counters.restore(leftover.counters.describe())
        store.counters.torn = store.counters.torn or leftover.counters.torn
        store.kept |= leftover.kept
    kept, store.kept = store.kept_by_name(), {}
    params = {param.role.name: param for flat in plan.flats[len(plan.earlier) :] for param in flat.params}
    frozen = {roles[name].name: name for name in plan.frozen}
    wanted = {name: regions_of(param) for name, param in params.items()}
    wanted |= {name: [share_of(plan, own)] for name, own in frozen.items()}
    for name, one in completed(store.process_groups.host, kept, wanted):
        if not one.fits(plan.topology.tensors[name][1]):  # it has been resized
            continue
        if name in params:
            store.set_state(param := params[name], one.values, clears=False)
            # Another parameter's average may have started this one's, before its master was refined.
            if EMA not in one.values and (average := store.emas.get(param.flat)) and average.started:
                average.write(param, store.master(param).in_regions(param.segments).copied())
        else:
            store.kept[plan.frozen[frozen[name]]] = Kept.of_frozen(plan, frozen[name], one.values)
    for name, tensor in plan.frozen.items():
        states = plan.optimizers.stock[plan.optimizers.places.get(id(tensor), (0,))[0]].state
        if tensor in states and (state := states.pop(tensor)):
            beside = store.kept.get(tensor, NOTHING).without_state().values
            store.kept[tensor] = Kept.of_frozen(plan, name, state | beside)
