"""The one setter of weights and state. Every way in goes through it, so a load is whole or not at all."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._kernels.reference import weight_of
from .._optim.kept import MASTER, NOTHING, Extent, Kept, regions_of, share_of
from .._optim.own_format import check_own_state_dicts, load_own_state_dicts
from .._plan.flat_buffer import Param
from .._store.store import Store
from .._utils.private import local_part
from .._utils.regions import Regions, Shape, ShardRegion, slabs
from .._utils.tensors import HALVES, copied, is_dense, unexpanded
from .contents import Held
from .format.reader import Stored
from .groups import set_options

KEEPS_WEIGHTS = "keeps_weights"  # in the run of a `state_dict()`: as in plain PyTorch, the model loads its own weights


class Incoming:
    """Adding checks, and changes nothing. Only `write` does."""

    def __init__(self, store: Store, source: str, run: Mapping[str, Any] | None, alone: bool) -> None:
        """With a `run` it replaces everything. `alone`: the ranks will not send each other their weights."""
        self._store, self._source, self._run, self._alone = store, source, run or {}, alone
        check_own_state_dicts(store.plan, self._run.get("own_state", {}))
        self._weights: dict[Tensor, tuple[Held, Any]] = {}
        self._states: dict[Param, Mapping[Any, Any]] = {param: {} for param in store.plan.params if run}
        self._kept = {} if run else dict(store.kept)

    def add_weights(self, held: Held, saved: Any, others: ShardRegion | None = None) -> None:
        """Where `saved` has only the masters that this rank updates, `others` has all its weights."""
        local, param = local_part(held.item), self._store.plan.trained.get(id(held.item))
        if not isinstance(saved, Regions | Tensor) or isinstance(saved, Regions) != is_dense(local):
            raise self.another_model(f"its {held.names[0]!r} is another kind of tensor")
        self._require(held, saved, regions_of(param) if param else [])
        if self._alone or not param:
            weights = Regions(held.shape, saved.dtype, [others]) if others else saved
            self._require(held, weights, [(held.offset, tuple(local.shape))])
        if not param and saved.dtype.is_floating_point != local.dtype.is_floating_point:
            raise self.another_model(f"its {held.names[0]!r} is {saved.dtype}, not {local.dtype}")
        if others and isinstance(saved, Regions):
            saved = replace(saved, regions=[others, *saved.regions])  # later regions are read over earlier ones
        self._weights[held.item] = held, saved

    def add_state(self, held: Held, state: Mapping[Any, Any], was_trained: bool = False) -> None:
        """After its weights. A frozen parameter keeps the state, and their masters, for when it is trained again."""
        plan, name = self._store.plan, held.names[0]
        param = plan.trained.get(id(held.item))
        if not (param or name in plan.frozen):  # a buffer, or a parameter that joined the model after wrapping
            return
        for value in state.values():
            if isinstance(value, Regions):
                self._require(held, value, regions_of(param) if param else [share_of(plan, name)])
        if param:
            self._states[param] = state if param.segments else {}
            return
        _, saved = self._weights.get(held.item, (held, None))
        masters = {MASTER: saved} if (state or was_trained) and _are_masters(saved, held.item) else {}
        if values := {**self._kept.pop(held.item, NOTHING).without_state().values, **state, **masters}:
            self._kept[held.item] = Kept.of_frozen(plan, name, values)

    def write(self, options: Sequence[Mapping[str, Any]], loose: Mapping[str, Mapping[Any, Any]]) -> None:
        """`options` are for each group, and `loose` is as `describe_run` gives it."""
        store, optimizers = self._store, self._store.plan.optimizers
        store.kept = self._kept
        set_options(store.plan, options)
        _set_loose_state(store, loose)
        if self._run:
            store.counters.restore(self._run)
            for average in store.emas.values():
                average.started = False  # unless one comes, it starts at the next step
        for held, saved in self._weights.values():
            if not self._run.get(KEEPS_WEIGHTS):
                set_weights(store, held, saved, self._alone, MASTER in self._kept.get(held.item, NOTHING).values)
            elif param := store.plan.trained.get(id(held.item)):
                store.masters[param.flat].offer(param, _local_masters(store, held, param, saved))
        for param, state in self._states.items():  # after the masters, which an average may start from
            store.set_state(param, state, clears=True)
        for position, own in self._run.get("own_state", {}).items():  # last, as it replaces the optimizer's `state`
            if position < len(optimizers.stock) and optimizers.sees_own_parameters(position):
                load_own_state_dicts(store.plan, position, own["dicts"])

    def another_model(self, why: str) -> ValueError:
        return ValueError(f"{self._source} is of another model: {why}. Build the model as it was saved.")

    def _require(self, held: Held, saved: Regions | Tensor, extents: list[Extent]) -> None:
        if tuple(saved.shape) != held.shape:
            raise self.another_model(f"its {held.names[0]!r} has shape {tuple(saved.shape)}, not {held.shape}")
        for extent in extents:
            if isinstance(saved, Stored):
                saved.open(*extent)
            elif isinstance(saved, Regions) and not saved.covers(*extent):
                raise another_layout(held.names[0])


def set_weights(store: Store, held: Held, saved: Any, alone: bool = False, had_masters: bool = False) -> None:
    """Of a trained parameter, unless `alone`, only those that this rank updates. It must then send them."""
    param, local = store.plan.trained.get(id(held.item)), local_part(held.item)
    if param and alone:
        store.masters[param.flat].assign(param, _local_masters(store, held, param, saved))
    elif param:
        store.masters[param.flat].write(param, saved)
    else:
        with torch.inference_mode(local.is_inference()), torch.no_grad():
            _set_tensor(local, held.offset, saved, had_masters and _are_masters(saved, local))


def _local_masters(store: Store, held: Held, param: Param, saved: Regions) -> Tensor:
    saved.read_into(part := ShardRegion(held.offset, torch.empty_like(store.view(param), dtype=torch.float32)))
    return part.values


def _set_tensor(local: Tensor, offset: Shape, saved: Regions | Tensor, from_masters: bool) -> None:
    if isinstance(saved, Tensor):
        local.copy_(saved)
        return
    if from_masters:
        for at, part in slabs(ShardRegion(offset, local.detach())):  # rounded as in training
            saved.read_into(ShardRegion(at, master := torch.empty_like(part, dtype=torch.float32)))
            part.copy_(weight_of(master, local.dtype))
    else:
        saved.read_into(ShardRegion(offset, local.detach()[unexpanded(local)]))
    if not local.is_inference():
        torch.autograd.graph.increment_version(local)


def _are_masters(saved: Any, weight: Tensor) -> bool:
    return isinstance(saved, Regions) and saved.dtype == torch.float32 and weight.dtype in HALVES


def _set_loose_state(store: Store, saved: Mapping[str, Mapping[Any, Any]]) -> None:
    for optimizer in store.plan.optimizers.stock:
        state: dict[Any, Any] = optimizer.state
        old = {key: state.pop(key) for key in list(state) if not isinstance(key, Tensor)}
        for key, value in saved.get(type(optimizer).__name__, {}).items():
            is_number = isinstance(value, Tensor) and not value.ndim  # on the host, it works with any device
            state[key] = copied(value, getattr(old.get(key), "device", None if is_number else store.plan.device))


def another_layout(name: str) -> ValueError:
    return ValueError(
        f"The state dict lacks this rank's part of {name!r}: it comes from another rank or layout. Move state with "
        "opt.save and opt.load, or through torch.distributed.checkpoint."
    )
