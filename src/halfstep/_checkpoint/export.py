"""`export`: the weights, or the optimizer's state, as whole tensors on the CPU."""

from collections import ChainMap
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._distributed.together import put_together, together
from .._plan.settings import DTYPE_NAMES, one_of
from .._store.store import Store
from .._utils.tensors import copied, overflowed
from .contents import Held, given_model, model_contents, state_dict_items
from .groups import describe_groups
from .pieces import given_optimizer
from .stateful import frame, put


class Export(NamedTuple):
    dtype: torch.dtype  # of parameters; buffers keep theirs
    trainable_only: bool
    rank0_only: bool  # other ranks get an empty dict
    clean_names: bool
    optimizer_state: bool
    ema: bool

    def check(self) -> None:
        if not (isinstance(self.dtype, torch.dtype) and self.dtype.is_floating_point):
            raise TypeError(f"export's dtype must be a floating-point torch dtype, not {self.dtype!r}.")
        for flag in ("trainable_only", "rank0_only", "clean_names", "optimizer_state", "ema"):
            one_of(flag, getattr(self, flag), (True, False))
        for name, default in {
            "dtype": torch.float32,
            "trainable_only": False,
            "clean_names": True,
            "ema": False,
        }.items():
            if self.optimizer_state and getattr(self, name) != default:
                raise ValueError(f"export's {name} is for the model's weights. Leave it out with optimizer_state=True.")


@torch.no_grad()
def export_weights(store: Store, options: Export, keeps: bool) -> dict[str, Any]:
    plan, host, dtype = store.plan, store.process_groups.host, options.dtype
    contents: dict[str, Held] = {}

    def is_cast(held: Held) -> bool:
        return held.kind == "trained" or (held.kind == "frozen" and plan.precision.is_plain(held.item))

    def look() -> tuple[Any, ...]:
        """The name of what each key holds, the values that have none, and whether each name held here is cast."""
        contents.update(model_contents(plan))
        names = {id(held.item): name for name, held in contents.items()}
        keys = {
            key: (names.get(id(value)), value)
            for key, value in state_dict_items(plan, options.clean_names)
            if not options.trainable_only or id(value) in plan.trained
        }
        loose = {key: copied(value, "cpu") for key, (name, value) in keys.items() if name is None}
        for key, value in loose.items():
            if isinstance(value, Tensor) and value.dtype in DTYPE_NAMES and not key.endswith("_extra_state"):
                loose[key] = value.to(dtype)
        return {key: name for key, (name, _) in keys.items()}, loose, {n: is_cast(held) for n, held in contents.items()}

    names_by_rank, loose_by_rank, casts_by_rank = zip(*together(host, look))
    names = {key: name for theirs in names_by_rank for key, name in theirs.items()}
    casts, exported, wholes = ChainMap(*casts_by_rank), set(names.values()), {}
    wanted = {name: held for name, held in contents.items() if name in exported}
    for (_, name), whole, assembled in put_together(
        host, lambda: given_model(store, wanted, casts_by_rank, options.ema)
    ):
        cast = whole.to(dtype) if assembled and casts[name] and whole.dtype in DTYPE_NAMES else whole
        if overflowed(whole, cast):
            raise ValueError(f"{name!r} has values too large for {dtype}. Export a wider dtype.")
        if keeps:
            wholes[name] = cast
    loose = ChainMap(*loose_by_rank)
    return {key: wholes[name] if name else loose[key] for key, name in names.items()} if keeps else {}


@torch.no_grad()
def export_state(store: Store, keeps: bool) -> dict[str, Any]:
    """What `save` would write of the trained parameters, in the form of `state_dict`."""
    plan, host = store.plan, store.process_groups.host
    groups_by_rank = together(host, lambda: copied(describe_groups(plan), "cpu"))
    given = put_together(host, lambda: given_optimizer(store, groups_by_rank))
    wholes = {key: (whole, assembled) for key, whole, assembled in given if keeps}
    if not keeps:
        return {}
    groups = [group for key, (group, _) in wholes.items() if key[:2] == ("optimizer", "param_groups")]
    result = frame(wholes["run",][0], groups, plan.topology.trained, plan.topology.trained)
    for key, (whole, assembled) in wholes.items():
        if key[0] != "run" and key[:2] != ("optimizer", "param_groups"):
            put(result, key, whole, assembled)
    return result
