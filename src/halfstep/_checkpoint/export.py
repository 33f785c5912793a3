"""`export`: the model's plain state dict, from the masters, on the CPU."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._plan.settings import DTYPE_NAMES, one_of
from .._store.store import Store
from .._torch.boxes import Boxed
from .._torch.collectives import together
from .._torch.tensors import copied, overflowed
from .contents import Held, first_holders, given_part, gives, model_contents, state_dict_items


class Export(NamedTuple):
    dtype: torch.dtype  # of parameters; buffers keep theirs
    trainable_only: bool
    rank0_only: bool  # other ranks get an empty dict
    clean_names: bool


@torch.no_grad()
def export(store: Store, options: Export) -> dict[str, Any]:
    plan, host, dtype = store.plan, store.teams.host, options.dtype
    contents: dict[str, Held] = {}
    parts: dict[str, Boxed] = {}

    def look() -> tuple[Any, ...]:
        """The name of what each key holds, the values that have none, and all names that this rank holds."""
        if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise TypeError(f"export's dtype must be a floating-point torch dtype, not {dtype!r}.")
        for flag in ("trainable_only", "rank0_only", "clean_names"):
            one_of(flag, getattr(options, flag), (True, False))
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
        return {key: name for key, (name, _) in keys.items()}, loose, list(contents)

    def offer() -> dict[str, Any]:
        """For each name that this rank gives some of: a tensor that boxes cannot describe, or what to assemble."""
        holders, offers = first_holders([held for _, _, held in replies]), {}
        for name in contents.keys() & names.values():
            if gives(plan.rank, held := contents[name], holders[name]):
                if isinstance(part := given_part(store, held), Boxed):
                    cast = held.kind != "buffer" and part.dtype in DTYPE_NAMES
                    parts[name], part = part, (Boxed(part.shape, part.dtype, []), dtype if cast else part.dtype)
                offers[name] = part.cpu() if isinstance(part, Tensor) else part
        return offers

    replies = together(host, look)
    names = {key: name for keys, _, _ in replies for key, name in keys.items()}
    offers = {name: found for theirs in together(host, offer) for name, found in theirs.items()}
    keeps, wholes = plan.rank == 0 or not options.rank0_only, {}
    for name in dict.fromkeys(filter(None, names.values())):
        if isinstance(whole := offers[name], tuple):
            nothing, kind = whole
            exact = host.assemble(parts.get(name) or nothing, nothing.whole("cpu"))
            if overflowed(exact, whole := exact.to(kind)):
                raise ValueError(f"{name!r} has values too large for {dtype}. Export a wider dtype.")
        if keeps:
            wholes[name] = whole
    loose = {key: value for _, values, _ in reversed(replies) for key, value in values.items()}
    return {key: wholes[name] if name else loose[key] for key, name in names.items()} if keeps else {}
