"""The user's writes to the weights: `load_state_dict` reaches the masters, and ranks must edit alike."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._plan.flat_buffer import Param
from .._plan.topology import list_ranks
from .._store.store import Store
from .._utils.patches import Undo
from .._utils.private import edit_count, is_dtensor, local_part, without_torch_function
from .._utils.tensors import fingerprint
from .param_views import ParamViews


class Edits:
    """`wait` returns once no weight is travelling."""

    def __init__(self, store: Store, param_views: ParamViews, wait: Callable[[], None], undo: Undo) -> None:
        self._store, self._params, self._param_views, self._wait = store, store.plan.params, param_views, wait
        self._tensors = [param.tensor for param in self._params]
        self._distributed = [tensor for tensor in self._tensors if is_dtensor(tensor)]
        self._edit_counts = self._count_edits()
        self.edited: set[Param] = set()  # and not yet compared between the ranks
        link = undo.link(self)
        for module in store.plan.model.distinct_modules():
            if any(self._trained_in(module)):
                undo.push(module.register_load_state_dict_pre_hook(partial(link.call, "before_load")).remove)

    def follow(self) -> None:
        """Find what was edited, and refuse a weight that has left for good."""
        self._store.require_unparked()
        self._param_views.require()
        self.notice()

    def notice(self) -> None:
        self._wait()
        self.edited |= self._param_views.returned
        self._param_views.returned.clear()
        if (counts := self._count_edits()) != self._edit_counts:
            self.edited.update(
                param for param, now, then in zip(self._params, counts, self._edit_counts) if now != then
            )
            self._edit_counts = counts

    def refuse_in_graph(self) -> None:
        """A replay would repeat an edit unseen."""
        self.notice()
        if self.edited:
            raise RuntimeError(f"it edits {min(param.name for param in self.edited)!r}. Do that between the calls")

    def compare(self, params: list[Param]) -> None:
        """Raise unless all copies of these, which some rank has edited, are equal. Every rank calls this."""
        host, masters = self._store.process_groups.host, self._store.masters
        copied = [param for param in params if len(param.role.sharing.copies) > 1]
        prints = [fingerprint(masters[param.flat].weights.part(param)) for param in copied]
        mine = dict(zip(map(_key, copied), torch.stack(prints).tolist() if prints else ()))
        holders: dict[Any, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        for rank, theirs in enumerate(host.gather_objects(mine)):
            for key, value in theirs.items():
                holders[key][value].append(rank)
        for (name, _), versions in holders.items():
            if len(versions) > 1:
                raise RuntimeError(
                    f"{name!r} was edited differently on {' and on '.join(map(list_ranks, versions.values()))}. Make "
                    "the same edit on every rank, or undo it, and then call this again. Edits that are a rank's own "
                    "belong inside opt.temporary_weights()."
                )
        self.edited = set()

    def mark_written(self) -> None:
        """After halfstep wrote the weights: autograd must refuse a graph that saved the old ones."""
        torch.autograd.graph.increment_version(self._tensors + [local_part(t) for t in self._distributed])
        self._edit_counts, self.edited = self._count_edits(), set()
        torch.clear_autocast_cache()  # the user's own autocast may span the step
        for masters in self._store.masters.values():
            masters.replaced.clear()

    @contextmanager
    def overlooking(self) -> Iterator[None]:
        """Around edits that the caller undoes exactly."""
        self.follow()
        before = set(self.edited)
        with ExitStack() as loads:
            for masters in self._store.masters.values():
                loads.enter_context(masters.undoing_loads())
            try:
                yield
            finally:
                self._param_views.has_left = True
                self.follow()
                self.edited = before

    def before_load(self, module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any, *_: Any) -> None:
        """Take the masters from a state dict's values, and leave the weights there for torch to copy."""
        for name, param in self._trained_in(module):
            if not isinstance(value := state.get(prefix + name), Tensor):
                continue
            if metadata.get("assign_to_params_buffers"):
                raise RuntimeError(
                    f"load_state_dict(assign=True) would replace {param.name!r}, which halfstep trains. "
                    "Leave assign out, or load before wrapping. Torch remembers assign in the state dict that it was "
                    "given, so to load that one again, pass dict(state_dict)."
                )
            self._store.require_unparked()
            at_home = local_part(param.tensor).data_ptr() == self._store.view(param).data_ptr()
            if not at_home and param in self._param_views.bring_back():
                continue  # it will be seen as an edit when it comes back
            if value.shape == param.tensor.shape and is_dtensor(value) == is_dtensor(param.tensor):
                self._wait()
                if is_dtensor(value):
                    value = value.redistribute(placements=param.tensor.placements)  # type: ignore[attr-defined]
                self._store.masters[param.flat].load(param, local_part(value))
                state[prefix + name] = param.tensor.detach()  # torch passes hooks its own copy of the dict

    def _trained_in(self, module: nn.Module) -> Iterator[tuple[str, Param]]:
        for name, tensor in module.named_parameters(recurse=False, remove_duplicate=False):
            if param := self._store.plan.trained.get(id(tensor)):
                yield name, param

    def _count_edits(self) -> list[int]:
        with without_torch_function():
            return list(map(_edits if self._distributed else edit_count, self._tensors))


def _edits(tensor: Tensor) -> int:
    local = local_part(tensor)
    return edit_count(tensor) + (local is not tensor and edit_count(local))


def _key(param: Param) -> tuple[str, int]:
    """The same on all ranks that hold the same elements."""
    return param.role.name, param.role.sharing.copies[0]
