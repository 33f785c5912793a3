"""`load_weights`: every rank checks every name and shape, and only then reads what it holds."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .._distributed.collectives import together
from .._store.store import Store
from .._utils.private import local_part
from .._utils.regions import ShardRegion, slabs
from .._utils.signals import holding_signals
from .._utils.tensors import is_dense
from . import background
from .contents import EXTRA_STATE, Held, model_contents
from .format.pretrained import Saved, read_headers
from .incoming import set_weights
from .naming import Naming
from .save import read_path


@torch.inference_mode(False)
@torch.no_grad()
def load_weights(store: Store, path: Any, finish: Callable[[], None]) -> None:
    """Each rank writes the weights that it updates: `finish` sends them to the others."""
    items: list[tuple[Held, Saved]] = []

    def look() -> set[str]:
        background.finish()
        saved = read_headers(read_path(path))
        return saved.keys() - _match(store, read_path(path), saved, items)

    def apply() -> None:
        for held, saved in items:
            set_weights(store, held, saved)

    if unused := sorted(set.intersection(*together(store.process_groups.host, look))):
        warnings.warn(f"The model has no place for {_some(unused)} in {path}, so it is loaded without.", stacklevel=5)
    with holding_signals(), store.counters.changing("load_weights"):
        together(store.process_groups.host, apply)
        finish()


def _match(store: Store, path: Path, saved: dict[str, Saved], items: list[tuple[Held, Saved]]) -> set[str]:
    """Fills `items`, and returns the keys that were found a place."""
    contents = {name: held for name, held in model_contents(store.plan).items() if held.kind != EXTRA_STATE}
    naming = Naming(store.plan.model, [name for held in contents.values() for name in held.names], saved)
    missing, used = list[str](), set[str]()
    for name, held in contents.items():
        if not (found := list(filter(None, map(naming.find, dict.fromkeys([*held.names, name]))))):
            missing += [name] * (not naming.is_adapter(name))
            continue
        for one in found:
            _check(name, held, one, saved)
        if differing := next((other for other in found[1:] if _differ(held, found[0], other)), None):
            raise ValueError(
                f"The model ties {found[0].key!r} to {differing.key!r}, but they differ in {path}. Build it untied, "
                "as with tie_word_embeddings=False."
            )
        used.update(key for one in found for key in one.keys)
        items.append((held, found[0]))
    if missing:
        others = sorted(saved.keys() - used)
        raise ValueError(
            f"{path} lacks {_some(missing)}{f', and has {_some(others)} instead' if others else ''}. Build the model "
            "as it was saved. For one with a new head, use from_pretrained, in the host's memory, and wrap that."
        )
    return used


def _check(name: str, held: Held, saved: Saved, everything: dict[str, Saved]) -> None:
    local, where = local_part(held.item), f"{saved.key!r} in {saved.file}"
    if type(local) not in (torch.Tensor, nn.Parameter) or not is_dense(local):
        raise ValueError(f"{name!r} is sparse or quantised, and cannot be read in parts. Load it before wrapping.")
    if saved.shape != held.shape:
        raise ValueError(
            f"{where} has shape {saved.shape}, but the model's {name!r} has {held.shape}. Build the model as it was "
            "saved, from the folder's own config."
        )
    is_scaled = saved.code.startswith(("F8", "F6", "F4")) and local.itemsize > 1
    is_scaled = is_scaled and any(key.startswith(f"{saved.key}_scale") for key in everything)
    if is_scaled or (held.kind != "buffer" and saved.is_float != local.is_floating_point()):
        raise ValueError(
            f"{where} is quantised to {saved.code}, and {name!r} is {local.dtype}. Use unquantised weights."
        )


def _differ(held: Held, one: Saved, other: Saved) -> bool:
    for offset, like in slabs(ShardRegion(held.offset, local_part(held.item).detach())):
        first, second = (
            ShardRegion(offset, torch.empty(like.shape, dtype=torch.float32, device="cpu")) for _ in range(2)
        )
        one.read_into(first)
        other.read_into(second)
        if not torch.allclose(first.values, second.values, rtol=0, atol=0, equal_nan=True):
            return True
    return False


def _some(names: list[str]) -> str:
    return ", ".join(map(repr, names[:5])) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
