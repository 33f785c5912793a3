"""The ways in which a unit's results leave it. Backward may come back by any of them, and must find the weights.

FSDP2 knows one: tensors in the returned containers. Results also leave in other objects, in the arguments, as
attributes of the unit's modules, and through the user's forward hooks.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Reversible
from functools import partial
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from .._utils.patches import Undo
from .._utils.private import is_dtensor, is_view, leaves, map_leaves, nodes_since
from . import fsdp2

_OF_EVERY_MODULE = len(vars(nn.Module()))  # attributes, which come first
_OPAQUE = (nn.Module, type, ModuleType, FunctionType, MethodType, partial)
_ATOMS = {type(None), bool, int, float, str, torch.dtype, torch.device, partial, FunctionType}
_NEWEST = 64  # items of a container, which may be a whole vocabulary


class Results:
    def __init__(self, unit: fsdp2.Unit, is_root: bool, undo: Undo) -> None:
        self._unit, self._is_root, self._undo, self._link = unit, is_root, undo, undo.link(self)
        # A root stays gathered, so it need not know what leaves the units within it.
        modules = list(_outside_units(unit.module) if is_root else unit.module.modules())
        self._attributes, self._untapped = [vars(module) for module in modules], modules[1:]
        self._first_node = 0  # of the running forward
        self._copies: list[_Copy] = []  # among its arguments
        unit.watch_inputs(undo.patch, self._on_inputs)
        unit.filter_output(undo.patch, self._on_output)

    def begin(self) -> None:
        self._first_node = fsdp2.next_node()
        for module in list(filter(fsdp2.has_forward_hooks, self._untapped)):
            self._untapped.remove(module)
            self._undo.push(module.register_forward_hook(partial(self._link.call, "on_hooked_part")).remove)

    def on_hooked_part(self, _: nn.Module, inputs: Any, output: Any) -> None:
        if self._unit.is_in_forward and torch.is_grad_enabled():
            self._expect(_tensors((inputs, output)))

    def _on_inputs(self, given: Any, passed: Any) -> None:
        self._copies = list(_copies(given, passed))

    def _on_output(self, inputs: Any, output: Any) -> Any:
        """While the unit is still gathered."""
        copies, self._copies = self._copies, []
        written = [value for copy in copies for value in copy.write_back()]
        if not torch.is_grad_enabled():
            self._spare_aliases(_tensors([output]))
            return output
        kept = [value for own in self._attributes for value in islice(own.values(), _OF_EVERY_MODULE, None)]
        objects = [value for value in (output, *(inputs or ())) if type(value) is not Tensor] + written
        if unseen := _tensors(kept, depth=2) + (objects and _tensors(objects)):
            self._expect(unseen)
        is_usual = type(output) is Tensor and output.grad_fn and not (unseen or is_view(output) or nodes_since(output))
        if self._is_root or is_usual:
            return output
        self._spare_aliases([*unseen, output] if type(output) is Tensor else unseen)
        return _safe_to_hook(output)

    def _spare_aliases(self, tensors: list[Tensor]) -> None:
        """A result that is a view of a weight would be freed with it."""
        plain = [t for t in tensors if type(t) is Tensor and t.layout is torch.strided]
        if addresses := {t.untyped_storage().data_ptr() for t in plain if t.grad_fn is None or is_view(t)}:
            for weight in self._unit.weights:
                if weight.memory in addresses and not is_dtensor(weight.gathered):
                    weight.renew_memory()

    def _expect(self, tensors: Iterable[Tensor]) -> None:
        for node in {node for tensor in tensors for node in fsdp2.nodes_of(tensor, since=self._first_node)}:
            node.register_prehook(self._unit.begin_backward)


class _Copy:
    """FSDP2 copies the lists, dicts and dataclasses among the arguments, and what a forward put there would be lost."""

    def __init__(self, given: Any, passed: Any) -> None:
        self._given, self._passed, self._before = given, passed, _items(passed)

    def write_back(self) -> list[Any]:
        """Returns what the forward wrote."""
        given, before, now = self._given, self._before, _items(self._passed)
        written = {key: value for key, value in now.items() if key not in before or before[key] is not value}
        for key in [key for key in reversed(before) if key not in now]:
            del given[key]
        for key, value in written.items():
            if isinstance(given, list) and key not in before:
                given.append(value)
            else:
                given[key] = value
        return list(written.values())


def _items(container: Any) -> dict[Any, Any]:
    return dict(enumerate(container) if isinstance(container, list) else container)


def _copies(given: Any, passed: Any) -> Iterator[_Copy]:
    if isinstance(given, list | dict):
        yield _Copy(given, passed)
    for one, other in zip(_contents(given), _contents(passed)):
        if one is not other and not isinstance(one, Tensor):
            has_fields = not isinstance(one, list | dict | tuple) and hasattr(one, "__dict__")
            yield from _copies(vars(one), vars(other)) if has_fields else _copies(one, other)


def _safe_to_hook(output: Any) -> Any:
    """FSDP2 hooks the output. An in-place operation on a view would drop that hook, and a weight would keep it."""
    found = [output] if isinstance(output, Tensor) else [t for t in leaves(output) if isinstance(t, Tensor)]
    found = [t for t in found if t.requires_grad and not is_dtensor(t)]
    copied = [t for t in found if is_view(t) or isinstance(t, nn.Parameter)]
    # Backward runs the newest nodes first, so a penalty that is newer than the output would find no weights.
    made = [t for t in found if t.grad_fn is not None]
    if made and not copied and nodes_since(last := min(made, key=nodes_since)):
        copied = [last]
    copies = {id(t): t.clone() for t in copied}
    return map_leaves(Tensor, lambda t: copies.get(id(t), t), output) if copies else output


def _outside_units(module: nn.Module) -> Iterator[nn.Module]:
    yield module
    for child in module.children():
        yield from () if fsdp2.is_sharded(child) else _outside_units(child)


def _tensors(values: Iterable[Any], depth: int = 4) -> list[Tensor]:
    """Those among the values, and in their items and attributes."""
    found = []
    for value in [value for value in values if type(value) not in _ATOMS]:
        if isinstance(value, Tensor):
            found.append(value)
        elif depth and not isinstance(value, _OPAQUE):
            items = list(islice(reversed(_contents(value)), _NEWEST))
            found += [] if _ATOMS.issuperset(map(type, items)) else _tensors(items, depth - 1)
    return found


def _contents(value: Any) -> Reversible[Any]:
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, list | tuple | deque):
        return value
    if slots := getattr(type(value), "__slots__", None):
        return [getattr(value, slot, None) for slot in slots]
    return getattr(value, "__dict__", {}).values()
