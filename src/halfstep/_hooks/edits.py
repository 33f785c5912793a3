"""Sees who writes to the weights, and has all ranks agree on what that did. `Unsettled` keeps the outcome."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._plan.arena import Param
from .._plan.topology import list_ranks
from .._store.store import Store
from .._store.unsettled import Difference
from .._torch.private import edit_count, is_dtensor, local_part
from .._torch.tensors import HALVES
from .homes import Homes
from .undo import Undo

_HABIT = 3  # steps in a row with the same kind of edit


class Edits:
    """`wait` returns once no weight is travelling."""

    def __init__(self, store: Store, homes: Homes, wait: Callable[[], None], undo: Undo) -> None:
        self._store, self._params, self._homes, self._wait = store, store.plan.params, homes, wait
        self._tensors = [param.tensor for param in self._params]
        self._distributed = [tensor for tensor in self._tensors if is_dtensor(tensor)]
        self._edit_counts = self._count_edits()
        self.suspects: set[Param] = set()  # written to since the last update, and not known to be as they were
        self._load_undone = False
        self._rewrites: Counter[Param] | None = Counter()  # None once the warning has been given
        self._frozen = _FrozenEdits(store.plan.frozen)
        link = undo.link(self)
        for module in store.plan.model.distinct_modules():
            if any(self._trained_in(module)):
                undo.push(module.register_load_state_dict_pre_hook(partial(link.call, "before_load")).remove)

    def follow(self) -> None:
        """Find the suspects, and refuse a weight that has left for good."""
        self._store.require_unparked()
        self._homes.require()
        self.notice()

    def notice(self) -> None:
        self._wait()
        self.suspects |= self._homes.returned
        self._homes.returned.clear()
        if (counts := self._count_edits()) != self._edit_counts:
            self.suspects.update(
                param for param, now, then in zip(self._params, counts, self._edit_counts) if now != then
            )
            self._edit_counts = counts

    def refuse_in_graph(self) -> None:
        """A replay would repeat an edit unseen."""
        self.notice()
        if self.suspects:
            raise RuntimeError(f"it edits {min(param.name for param in self.suspects)!r}. Do that between the calls")

    def take_over(self, earlier: "Edits") -> None:
        self.suspects, self._load_undone, self._rewrites = earlier.suspects, earlier._load_undone, earlier._rewrites

    def suspect_all(self) -> None:
        """An edit through `.data` moves no counter."""
        self.suspects.update(self._params)

    def judge_alone(self, params: Iterable[Param]) -> None:
        self._note({param: self._compare(param) for param in params if param in self.suspects})

    def judge(self, params: list[Param], checks_copies: bool) -> None:
        """Compare these, which some rank suspects, with what the last update left. Every rank calls this."""
        host = self._store.teams.host
        checks = checks_copies and host.size > 1
        mine = {
            _key(param): (self._compare(param), self._store.masters[param.arena].checksum(param) if checks else 0)
            for param in params
        }
        differences: dict[Any, list[Difference]] = defaultdict(list)
        holders: dict[Any, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        for rank, (theirs, load_undone) in enumerate(host.gather_objects((mine, self._load_undone))):
            self._load_undone |= load_undone  # a rank that saw it alone has since dropped the evidence
            for key, (difference, checksum) in theirs.items():
                differences[key[0]].append(difference)
                holders[key][checksum].append(rank)
        self._note({param: Difference(*map(any, zip(*differences[param.role.name]))) for param in params})
        for (name, _), versions in holders.items():
            if len(versions) > 1:
                self.suspects.update(params)
                raise RuntimeError(
                    f"{name!r} was edited differently on {' and on '.join(map(list_ranks, versions.values()))}. Make "
                    "the same edit on every rank, or undo it, and then call this again. Edits that are a rank's own "
                    "belong inside opt.temporary_weights()."
                )

    def settle(self) -> None:
        """An update is about to use the masters, so what has been judged becomes final."""
        held = [masters.unsettled for masters in self._store.masters.values() if masters.unsettled]
        rewritten = [param for unsettled in held for param in unsettled.settle()] if self.suspects else []
        self.suspects, self._load_undone = set(), False
        if self._rewrites is not None:
            self._rewrites = Counter({param: self._rewrites[param] + 1 for param in rewritten})
            if habits := sorted(param.name for param, steps in self._rewrites.items() if steps == _HABIT):
                self._rewrites = None
                warnings.warn(
                    f"Much of {habits[0]!r} is edited step after step, and each edited element's master is rounded to "
                    "16 bits, which loses small updates. If the edits are meant to cancel, as in SAM or in merging "
                    "LoRA, make them inside opt.temporary_weights(). If they are meant to stay, use storage='fp32'.",
                    stacklevel=2,
                )

    def note_step(self) -> None:
        self._frozen.note_step()

    def mark_written(self) -> None:
        """After halfstep wrote the weights: autograd must refuse a graph that saved the old ones."""
        torch.autograd.graph.increment_version(self._tensors + [local_part(t) for t in self._distributed])
        self._edit_counts, self.suspects = self._count_edits(), set()
        for masters in self._store.masters.values():
            if masters.unsettled:
                masters.unsettled.note_written()

    @contextmanager
    def overlooking(self) -> Iterator[None]:
        """Around edits that the caller undoes exactly."""
        self.follow()
        held = [masters.unsettled for masters in self._store.masters.values() if masters.unsettled]
        before, snapshots = (set(self.suspects), self._load_undone), [unsettled.snapshot() for unsettled in held]
        try:
            with self._frozen.overlooking():
                yield
        finally:
            self._homes.has_left = True
            self.follow()
            self.suspects, self._load_undone = before
            for unsettled, snapshot in zip(held, snapshots):
                unsettled.restore(snapshot)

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
            if not at_home and param in self._homes.bring_back():
                continue  # it will be seen as an edit when it comes back
            if value.shape == param.tensor.shape and is_dtensor(value) == is_dtensor(param.tensor):
                self._wait()
                if is_dtensor(value):
                    value = value.redistribute(placements=param.tensor.placements)  # type: ignore[attr-defined]
                self._store.masters[param.arena].load(param, local_part(value))
                self._load_undone = False
                state[prefix + name] = param.tensor.detach()  # torch passes hooks its own copy of the dict

    def _compare(self, param: Param) -> Difference:
        unsettled = self._store.masters[param.arena].unsettled
        return unsettled.compare(param) if unsettled else Difference(False, False)

    def _note(self, differences: Mapping[Param, Difference]) -> None:
        # A load may leave some weights as they were and still bring other masters. They go with the rest of it.
        self._load_undone |= any(from_load and not from_update for from_update, from_load in differences.values())
        for param, difference in differences.items():
            unsettled = self._store.masters[param.arena].unsettled
            if unsettled and unsettled.note(param, difference, self._load_undone):
                self.suspects.add(param)
            elif self._store.teams.host.size == 1:  # others must still compare their copies, at the step
                self.suspects.discard(param)

    def _trained_in(self, module: nn.Module) -> Iterator[tuple[str, Param]]:
        for name, tensor in module.named_parameters(recurse=False, remove_duplicate=False):
            if param := self._store.plan.trained.get(id(tensor)):
                yield name, param

    def _count_edits(self) -> list[int]:
        return list(map(_edits if self._distributed else edit_count, self._tensors))


class _FrozenEdits:
    """Frozen weights have no masters, so a running average kept in 16-bit ones loses its small changes."""

    def __init__(self, frozen: Mapping[str, Tensor]) -> None:
        self._frozen = {name: p for name, p in frozen.items() if p.dtype in HALVES and not p.is_inference()}
        self._counts = self._count()
        self._steps_in_a_row = 0

    def note_step(self) -> None:
        before, self._counts = self._counts, self._count()
        self._steps_in_a_row = self._steps_in_a_row + 1 if before != self._counts else 0
        if self._steps_in_a_row == _HABIT:
            name = next(name for name, old, new in zip(self._frozen, before, self._counts) if old != new)
            self._frozen, self._counts = {}, []
            warnings.warn(
                f"{name!r} is frozen, so it is kept in 16 bits alone, yet it is edited at every step. Small changes, "
                "as of a running average, are rounded away. Name it in keep_fp32, or use storage='fp32'. Edits that "
                "are meant to cancel belong inside opt.temporary_weights().",
                stacklevel=3,
            )

    @contextmanager
    def overlooking(self) -> Iterator[None]:
        before = self._count()
        try:
            yield
        finally:
            self._counts = [seen + now - then for seen, now, then in zip(self._counts, self._count(), before)]

    def _count(self) -> list[int]:
        return list(map(edit_count, self._frozen.values()))


def _edits(tensor: Tensor) -> int:
    local = local_part(tensor)
    return edit_count(tensor) + (local is not tensor and edit_count(local))


def _key(param: Param) -> tuple[str, int]:
    """The same on all ranks that hold the same elements."""
    return param.role.name, param.role.sharing.copies[0]
