"""Which saved tensor is which of the model's, as from_pretrained and PEFT would have it."""

import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from .._fsdp.fsdp2 import in_own_classes
from .._plan.model import Model
from .format.pretrained import Saved, joined


class Naming:
    def __init__(self, model: Model, names: Sequence[str], saved: Mapping[str, Saved]) -> None:
        modules = dict(model.modules())
        self._adapters = tuple(f"{name}.{key}." for name, module in modules.items() for key in _adapter_names(module))
        self._found = dict(saved)
        # A file may be of a Hugging Face model within this one, as of the base within a PeftModel.
        for prefix, module in _outermost_pretrained(modules).items():
            own = {name: _without_peft(name.removeprefix(prefix)) for name in names if name.startswith(prefix)}
            converted = _converted(module, set(own.values()), saved)
            for name, key in own.items():
                if key in converted and not (name != key and name in saved):
                    self._found[name] = converted[key]

    def find(self, name: str) -> Saved | None:
        return self._found.get(name)

    def is_adapter(self, name: str) -> bool:
        """Its base's file does not hold it."""
        return name.startswith(self._adapters) and ".modules_to_save." not in name


def _adapter_names(module: nn.Module) -> tuple[str, ...]:
    """Of the submodules and buffers that PEFT adds to a layer."""
    is_peft = hasattr(type(module), "adapter_layer_names")
    return (*module.adapter_layer_names, *module.other_param_names) if is_peft else ()  # type: ignore[misc]


def _without_peft(name: str) -> str:
    parts = name.split(".")
    if "modules_to_save" in parts:  # a copy of the base's module, under an adapter's name
        del parts[(at := parts.index("modules_to_save")) : at + 2]
    return ".".join(part for part in parts if part not in ("base_layer", "original_module"))


def _outermost_pretrained(modules: Mapping[str, nn.Module]) -> dict[str, nn.Module]:
    """By the prefix of their tensors' names."""
    library, found = sys.modules.get("transformers.modeling_utils"), dict[str, nn.Module]()
    for name, module in modules.items() if library else ():
        if isinstance(module, library.PreTrainedModel) and not name.startswith(tuple(found)):  # type: ignore[union-attr]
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
