"""Keeps fp32 masters and the model's weights in agreement, whoever writes to the weights."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._plan.arena import Param
from .._store.store import Store
from .._torch.private import edit_count, is_dtensor, local_part, point_at
from .._torch.tensors import HALVES
from .undo import Undo


class Edits:
    """`wait` returns once no weight is travelling. `on_move` is called when parameters got other memory."""

    def __init__(self, store: Store, wait: Callable[[], None], on_move: Callable[[], None], undo: Undo) -> None:
        self._store, self._params, self._wait, self._on_move = store, store.plan.params, wait, on_move
        self._tensors = [param.tensor for param in self._params]
        self._distributed = [tensor for tensor in self._tensors if is_dtensor(tensor)]
        self._addresses = [store.view(param).data_ptr() for param in self._params]
        self._edit_counts = self._count_edits()
        self._loading: set[Param] = set()
        link = undo.link(self)
        for module in store.plan.model.distinct_modules():
            if any(self._trained_in(module)):
                undo.push(module.register_load_state_dict_pre_hook(partial(link.call, "before_load")).remove)
                undo.push(module.register_load_state_dict_post_hook(partial(link.call, "after_load")).remove)

    def follow(self, everything: bool = False) -> None:
        """Adopt edits to the weights. Those made through `.data` leave no trace, hence `everything`."""
        self._wait()
        addresses = list(map(Tensor.data_ptr, map(local_part, self._tensors) if self._distributed else self._tensors))
        if everything or addresses != self._addresses or self._count_edits() != self._edit_counts:
            for param in self._params:
                self.follow_one(param, everything)

    def follow_one(self, param: Param, edited: bool = False) -> None:
        self._wait()
        if self._has_moved(param):
            self._bring_back()
        if edited or _edits(param.tensor) != self._edit_counts[param.index]:
            self._store.masters[param.arena].adopt(param)
            self._edit_counts[param.index] = _edits(param.tensor)

    def mark_written(self) -> None:
        """After halfstep wrote the weights: autograd must refuse a graph that saved the old ones."""
        torch.autograd.graph.increment_version(self._tensors + [local_part(t) for t in self._distributed])
        self._edit_counts = self._count_edits()
        for masters in self._store.masters.values():
            masters.note_written()

    def before_load(self, module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any, *_: Any) -> None:
        """Take the masters from a state dict's values, and leave the weights there for torch to copy."""
        for name, param in self._trained_in(module):
            if not isinstance(value := state.get(prefix + name), Tensor):
                continue
            if metadata.get("assign_to_params_buffers"):
                raise RuntimeError(
                    f"load_state_dict(assign=True) would replace {param.name!r}, which halfstep trains. "
                    "Leave assign out, or load before wrapping."
                )
            if value.shape == param.tensor.shape and is_dtensor(value) == is_dtensor(param.tensor):
                self.follow_one(param)
                if is_dtensor(value):
                    value = value.redistribute(placements=param.tensor.placements)  # type: ignore[attr-defined]
                self._store.masters[param.arena].edit(param, local_part(value))
                state[prefix + name] = param.tensor.detach()  # torch passes hooks its own copy of the dict
                self._loading.add(param)

    def after_load(self, module: nn.Module, _keys: Any) -> None:
        for _, param in self._trained_in(module):
            if param in self._loading:  # torch's copy of the same weights is no edit
                self._loading.remove(param)
                self._edit_counts[param.index] = _edits(param.tensor)

    def _trained_in(self, module: nn.Module) -> Iterator[tuple[str, Param]]:
        for name, tensor in module.named_parameters(recurse=False, remove_duplicate=False):
            if param := self._store.plan.trained.get(id(tensor)):
                yield name, param

    def _count_edits(self) -> list[int]:
        return list(map(_edits if self._distributed else edit_count, self._tensors))

    def _has_moved(self, param: Param) -> bool:
        return param.size > 0 and local_part(param.tensor).data_ptr() != self._addresses[param.index]

    def _bring_back(self) -> None:
        """Something gave a parameter other memory, as `p.data = x` does. Copy it home."""
        for param in filter(self._has_moved, self._params):
            local, view = local_part(param.tensor), self._store.view(param)
            if (local.dtype, local.device, local.shape) != (view.dtype, view.device, param.shape):
                raise RuntimeError(
                    f"{param.name!r} changed after wrapping, to {local.dtype} of shape {tuple(local.shape)} on "
                    f"{local.device}. Cast, move and resize the model before wrapping, or after opt.unwrap()."
                )
            view.copy_(local.detach())
            point_at(param.tensor, view)
            self._store.masters[param.arena].adopt(param)
        self._on_move()


class FrozenEdits:
    """Frozen weights have no masters, so a running average kept in 16-bit ones loses its small changes."""

    def __init__(self, frozen: Mapping[str, Tensor]) -> None:
        self._frozen = {name: p for name, p in frozen.items() if p.dtype in HALVES and not p.is_inference()}
        self._counts: list[int] = []
        self._steps_in_a_row = 0

    def note_step(self) -> None:
        before, self._counts = self._counts, list(map(edit_count, self._frozen.values()))
        self._steps_in_a_row = self._steps_in_a_row + 1 if before and before != self._counts else 0
        if self._steps_in_a_row == 3:
            name = next(name for name, old, new in zip(self._frozen, before, self._counts) if old != new)
            self._frozen, self._counts = {}, []
            warnings.warn(
                f"{name!r} is frozen, so it is kept in 16 bits alone, yet it is edited at every step. Small changes, "
                "as of a running average, are rounded away. Name it in keep_fp32, or use storage='fp32'.",
                stacklevel=5,
            )


def _edits(tensor: Tensor) -> int:
    local = local_part(tensor)
    return edit_count(tensor) + (local is not tensor and edit_count(local))
