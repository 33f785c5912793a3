"""Which saved tensor is which of the model's, and what stands in for one that is not saved, as in from_pretrained."""

import re
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._fsdp.fsdp2 import in_own_classes
from .._plan.model import Model
from .adapters import base_name
from .format.pretrained import Saved, joined


def by_own_names(model: Model, names: Sequence[str], saved: Mapping[str, Saved]) -> dict[str, Saved]:
    """A file may be of a Hugging Face model within this one, as of the base within a PeftModel."""
    found = dict(saved)
    for prefix, module in _outermost_pretrained(dict(model.modules())).items():
        own = {name: base_name(name.removeprefix(prefix)) for name in names if name.startswith(prefix)}
        converted = _converted(module, set(own.values()), saved)
        for name, key in own.items():
            if key in converted and not (name != key and name in saved):
                found[name] = converted[key]
    return found


def computed(model: Model, name: str) -> Tensor | None:
    """What a Hugging Face model expects no file to hold, as Marian's positions, unless it would be drawn at random."""
    modules, (path, _, key) = dict(model.modules()), name.rpartition(".")
    owners: list[Any] = [m for at, m in modules.items() if _is_pretrained(m) and name.startswith(f"{at}.".lstrip("."))]
    patterns = (pattern for owner in owners for pattern in owner._keys_to_ignore_on_load_missing or ())
    if not any(re.search(pattern, base_name(name)) for pattern in patterns):
        return None
    initialiser, shape = _Initialiser(owners[-1], modules[path]), getattr(modules[path], key).shape
    tensors = [
        *initialiser.named_parameters(remove_duplicate=False),
        *initialiser.named_buffers(remove_duplicate=False),
    ]
    untouched = {at: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta") for at, tensor in tensors}
    first, second = (torch.full(shape, torch.nan, dtype=torch.float32, device="cpu") for _ in range(2))
    with torch.random.fork_rng([]), in_own_classes(owners[-1]):
        for values in (first, second):
            torch.func.functional_call(initialiser, untouched | {f"module.{key}": values}, tie_weights=False)
    return first if first.equal(second) else None


class _Initialiser(nn.Module):
    """As a module, so that `functional_call` can lend it other tensors."""

    def __init__(self, owner: Any, module: nn.Module) -> None:
        super().__init__()
        self.module, self.forward = module, lambda: owner._init_weights(module)


def _is_pretrained(module: nn.Module) -> bool:
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(module, library.PreTrainedModel)


def _outermost_pretrained(modules: Mapping[str, nn.Module]) -> dict[str, nn.Module]:
    """By the prefix of their tensors' names."""
    found: dict[str, nn.Module] = {}
    for name, module in modules.items():
        if _is_pretrained(module) and not name.startswith(tuple(found)):
            found[f"{name}.".lstrip(".")] = module
    return found


def _converted(model: Any, names: set[str], saved: Mapping[str, Saved]) -> dict[str, Saved]:
    """By the model's own names. Transformers knows what it has renamed, and which experts' weights it has joined."""
    try:
        from transformers import conversion_mapping, core_model_loading
    except ImportError:  # before version 5
        bare = {key.removeprefix(f"{model.base_model_prefix}."): tensor for key, tensor in saved.items()}
        return bare | {f"{model.base_model_prefix}.{key}": tensor for key, tensor in bare.items()} | dict(saved)
    with in_own_classes(model):
        transforms: list[Any] = conversion_mapping.get_model_conversion_mapping(model)
    converters = [one for one in transforms if isinstance(one, core_model_loading.WeightConverter)]
    renamings = [one for one in transforms if isinstance(one, core_model_loading.WeightRenaming)]
    known: Any = dict.fromkeys(names, True)
    sources: dict[str, dict[str | None, list[Saved]]] = defaultdict(lambda: defaultdict(list))
    for key in sorted(saved, key=core_model_loading.dot_natural_key):
        name, pattern = core_model_loading.rename_source_key(key, renamings, converters, model.base_model_prefix, known)
        if name not in names and key in names:
            name, pattern = key, None
        if name in names:
            sources[name][pattern].append(saved[key])
    by_pattern: dict[Any, Any] = {pattern: one for one in converters for pattern in one.source_patterns}
    return {
        name: parts[None][0] if None in parts else _join(name, by_pattern[next(iter(parts))], parts)
        for name, parts in sources.items()
    }


def _join(name: str, converter: Any, parts: Mapping[str | None, list[Saved]]) -> Saved:
    lists = [parts[pattern] for pattern in converter.source_patterns if pattern in parts]
    for operation in converter.operations:
        if (kind := type(operation).__name__) == "MergeModulelist":
            lists = [[joined(some, operation.dim, stacks=True)] for some in lists]
        elif kind == "Concatenate":
            lists = [[joined([part for some in lists for part in some], operation.dim, stacks=False)]]
        else:
            raise ValueError(
                f"Transformers makes {name!r} from the saved {lists[0][0].key!r} by a {kind}, which halfstep cannot do "
                "in parts. Load the model with from_pretrained, in the host's memory, and wrap that."
            )
    return lists[0][0]
