"""`load_weights`: every rank checks every name and shape, and the values that it holds, before it changes any."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .._distributed.together import together
from .._optim.kept import regions_of
from .._plan.model import Model
from .._plan.plan import Plan
from .._store.store import Store
from .._utils.private import local_part
from .._utils.regions import Regions, Shape, ShardRegion, slabs
from .._utils.signals import holding_signals
from .._utils.tensors import is_dense
from . import background
from .adapters import Adapters
from .contents import EXTRA_STATE, Held, model_contents
from .format.pretrained import ADAPTER_FILE, Saved, read_headers, rows_of
from .incoming import set_weights
from .naming import by_own_names, computed
from .save import read_path

Contents = dict[str, Held]
Found = dict[str, list[Saved]]  # what the files have under each of the names of one of the `Contents`


@torch.inference_mode(False)
@torch.no_grad()
def load_weights(store: Store, path: Any, finish: Callable[[], None]) -> None:
    """Each rank writes the weights that it updates: `finish` sends them to the others."""
    items: list[tuple[Held, Regions]] = []

    def look() -> set[str]:
        background.finish()
        folder, model = read_path(path), store.plan.model
        saved = read_headers(folder)
        if any(vars(module).get("merged_adapters") for module in model.distinct_modules()):
            raise ValueError("The model's adapter is merged into its weights. Call model.unmerge_adapter() first.")
        contents = _contents(store.plan)
        if file := next((one.file for one in saved.values() if one.file.name == ADAPTER_FILE), None):
            found, made = _match_adapter(model, contents, file, saved), dict[str, Tensor]()
        else:
            found, made = _match(model, contents, folder, saved)
        for name, some in found.items():
            _check(name, contents[name], some, folder)
        for name, (first, *_) in found.items():  # last, as it is slow
            _check_values(store, name, contents[name], first)
            items.append((contents[name], first))
        for name, values in made.items():
            whole = ShardRegion((0,) * values.ndim, values)
            items.append((contents[name], Regions(tuple(values.shape), values.dtype, [whole])))
        return _unused(saved, found)

    def apply() -> None:
        for held, saved in items:
            set_weights(store, held, saved)

    if unused := sorted(set.intersection(*together(store.process_groups.host, look))):
        warnings.warn(f"The model has no place for {_some(unused)} in {path}, so it is loaded without.", stacklevel=5)
    with holding_signals(), store.counters.changing("load_weights"):
        together(store.process_groups.host, apply)
        finish()


def _contents(plan: Plan) -> Contents:
    """The state dict's tensors, and the unsaved buffers in which an adapter keeps a copy of one."""
    contents = {name: held for name, held in model_contents(plan).items() if held.kind != EXTRA_STATE}
    names, adapters = {name for held in contents.values() for name in held.names}, Adapters(plan.model)
    for name, named in plan.model.tensors(()).items():
        if named.kind == "unsaved buffer" and (copy := adapters.copied_from(name)) and copy[0] in names:
            contents[name] = Held("buffer", named.tensor, named.names, named.tensor.shape, (0,) * named.tensor.ndim)
    return contents


def _match(model: Model, contents: Contents, path: Path, saved: dict[str, Saved]) -> tuple[Found, dict[str, Tensor]]:
    """What the files hold of the model, and what it computes instead. A base's files leave the adapters alone."""
    names = {alias: name for name, held in contents.items() for alias in held.names}
    found, adapters = _found(contents, by_own_names(model, list(names), saved)), Adapters(model)
    missing, left, made = list[str](), dict[str, Tensor](), dict[str, Tensor]()
    for name, held in contents.items():
        if name in found:
            continue
        if copy := next(filter(None, map(adapters.copied_from, held.names)), None):
            original, rows = copy
            if some := found.get(names[original]):  # or else the original is missing
                found[name] = some if rows is None else [rows_of(some[0], rows)]
        elif any(map(adapters.owns, held.names)):
            left[name] = held.item
        elif (values := computed(model, held.names[0])) is not None:
            made[name] = values
        else:
            missing.append(name)
    adapters.require_any_base(path, left)
    if missing:
        others = sorted(_unused(saved, found))
        raise ValueError(
            f"{path} lacks {_some(missing)}{f', and has {_some(others)} instead' if others else ''}. Build the model "
            "as it was saved. For one with a new head, use from_pretrained, in the host's memory, and wrap that."
        )
    return found, made


def _match_adapter(model: Model, contents: Contents, file: Path, saved: dict[str, Saved]) -> Found:
    """It holds the active adapter's parameters, and may hold some of the base, such as resized embeddings."""
    keys, own = Adapters(model).keys_in(file.parent, [name for held in contents.values() for name in held.names])
    found = _found(contents, {name: saved[key] for name, key in keys.items() if key in saved})
    missing = [n for n, held in contents.items() if n not in found and held.kind != "buffer" and own >= {*held.names}]
    if (others := sorted(_unused(saved, found))) or missing:
        problem = f"lacks {_some(missing)}" if missing else f"has {_some(others)}, which the model lacks"
        raise ValueError(
            f"{file} {problem}. Build the adapter as it was saved, or wrap what PeftModel.from_pretrained gives."
        )
    return found


def _found(contents: Contents, by_name: dict[str, Saved]) -> Found:
    found = {n: [by_name[a] for a in dict.fromkeys([*held.names, n]) if a in by_name] for n, held in contents.items()}
    return {name: some for name, some in found.items() if some}


def _unused(saved: dict[str, Saved], found: Found) -> set[str]:
    return saved.keys() - {key for some in found.values() for one in some for key in one.keys}


def _check(name: str, held: Held, found: list[Saved], path: Path) -> None:
    local = local_part(held.item)
    if type(local) not in (Tensor, nn.Parameter) or not is_dense(local):
        raise ValueError(f"{name!r} is sparse or quantised, and cannot be read in parts. Load it before wrapping.")
    for saved in found:
        if saved.shape != held.shape:
            raise ValueError(
                f"{saved} has shape {saved.shape}, but the model's {name!r} has {held.shape}. Build the model as it "
                "was saved, from the folder's own config."
            )
        # Floats of 8 bits or fewer come with scales, whose names and meanings differ from one tool to the next.
        lacks_scale = saved.is_short_float and local.itemsize > 1
        if lacks_scale or (held.kind != "buffer" and saved.is_float != local.is_floating_point()):
            raise ValueError(
                f"{saved} is quantised to {saved.code}, and {name!r} is {local.dtype}. Use unquantised weights."
            )
    for other in found[1:]:
        pairs = zip(_read(found[0], held.offset, local.shape), _read(other, held.offset, local.shape))
        if not all(torch.allclose(one.double(), two.double(), rtol=0, atol=0, equal_nan=True) for one, two in pairs):
            raise ValueError(
                f"The model ties {found[0].key!r} to {other.key!r}, but they differ in {path}. Build it untied, "
                "as with tie_word_embeddings=False."
            )


def _check_values(store: Store, name: str, held: Held, saved: Saved) -> None:
    """Those that this rank will read. An infinity that the file itself holds, as a mask does, is kept."""
    local, param = local_part(held.item), store.plan.trained.get(id(held.item))
    if not (saved.is_float and local.is_floating_point()):
        return
    largest = torch.finfo(local.dtype).max
    for extent in regions_of(param) if param else [(held.offset, tuple(local.shape))]:
        for values in _read(saved, *extent):
            if all(abs(float(end)) <= largest for end in values.aminmax()):
                continue
            if held.kind != "buffer" and values.isnan().any():
                raise ValueError(
                    f"{saved} holds a NaN. Use weights from before the run diverged, or download it again."
                )
            if len(lost := values[values.isfinite() & ~values.to(local.dtype).to(values.dtype).isfinite()]):
                raise ValueError(
                    f"{saved} holds {float(lost[0]):g}, which is too large for {name!r} in {local.dtype}. Build the "
                    "model in the type that it was saved in, and keep that: with precision='bf16', or with keep_fp32."
                )


def _read(saved: Saved, offset: Shape, size: Sequence[int]) -> Iterator[Tensor]:
    """A slab at a time, on the host."""
    dtype = torch.float64 if saved.code == "F64" else torch.float32
    for at, like in slabs(ShardRegion(offset, torch.empty(size, device="meta"))):
        saved.read_into(part := ShardRegion(at, torch.empty(like.shape, dtype=dtype, device="cpu")))
        yield part.values


def _some(names: list[str]) -> str:
    return ", ".join(map(repr, names[:5])) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
