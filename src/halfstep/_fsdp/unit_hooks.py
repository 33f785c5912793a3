"""Stage 3 while it trains: following FSDP2 through each pass, and taking a unit's gradients as backward leaves it."""

import re
from collections.abc import Callable, Container
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._distributed.collectives import waiting_for
from .._distributed.message import Flag
from .._grads.accumulation import Accumulation
from .._plan.flat_buffer import Param
from .._plan.model import clean_name
from .._store.store import Store
from .._utils.patches import Link, Undo
from .._utils.private import (
    CASTS_MODULE,
    however_backward_ends,
    is_dtensor,
    like_parameter,
    local_part,
    outside_compiler,
    running_backward,
    without_torch_function,
)
from . import fsdp2
from .gathered_edits import GatheredEdits
from .reduction import own_term
from .results import Results
from .roll_call import RollCall
from .save_pretrained import refuse_saving_shards
from .staleness import Staleness
from .units import sharded_units

_FREED = re.compile("storage of size 0|data is not allocated")
_waiting = partial(waiting_for, "the other ranks' shards of the weights")


class UnitHooks:
    def __init__(
        self, store: Store, accumulation: Accumulation, withhold: Callable[[Tensor], None], undo: Undo
    ) -> None:
        """`withhold` is called with a shard that got a gradient, and that halfstep does not train."""
        self.withhold = withhold
        self._plan, self._store, self._accumulation = store.plan, store, accumulation
        self._units, self._roots = sharded_units(store.plan.model), _outermost(store.plan.model.roots)
        self._names = {id(named.tensor): name for name, named in store.plan.tensors.items()}
        self._labels = {
            module: repr(clean_name(name)) if clean_name(name) else "the model"
            for prefix, root in store.plan.model.roots
            for name, module in root.named_modules(prefix=prefix)
            if fsdp2.is_sharded(module)
        }
        self._awaited: set[fsdp2.Unit] = set()  # their forward has run, and their backward may follow
        self._borrowed: dict[nn.Module, list[fsdp2.Unit]] = {}  # by a root, what only its running forward has gathered
        self._edits = {unit: GatheredEdits(unit, partial(self._note_edit, unit)) for unit in self._units}
        self._staleness = Staleness()
        self._backwards, self._in_backward = 0, False
        self.checks: list[Callable[[], None]] = []  # each refuses weights that cannot be gathered
        self.roll_call, self._in_root = RollCall(self._units, accumulation, undo), False
        if self._units:
            self._install(undo)
            refuse_saving_shards(store.plan.model.distinct_modules(), undo)

    def _install(self, undo: Undo) -> None:
        from .outside_use import OutsideUse  # DTensor is slow to import

        link = undo.link(self)
        for unit in self._units:
            unit.forget_gathered()
            unit.watch(
                undo.patch, _waiting, *(partial(call, unit) for call in (self._enter, self._reenter, self._leave))
            )
            on_gradient = partial(link.call, "on_roots_gradient", unit) if unit.module in self._roots else None
            unit.watch_memory(undo.patch, partial(self._edits[unit].watch, on_gradient), partial(self._free, unit))
            undo.push(partial(self._edits[unit].show_as, nn.Parameter))
        self._results = {unit: Results(unit, unit.module in self._roots, undo) for unit in self._units}
        for root in self._roots:
            fsdp2.start(root)
            undo.push(root.register_forward_pre_hook(partial(_hook, link, "before_forward"), prepend=True).remove)
            undo.push(root.register_forward_hook(partial(_hook, link, "after_forward")).remove)
        for _, root in self._plan.model.roots:
            for method in ("zero_grad", CASTS_MODULE):
                undo.patch(root, method, _on_shards, link)
        held_by_roots = {id(w.shard) for unit in self._units if unit.module in self._roots for w in unit.weights}
        for module in self._plan.model.distinct_modules():
            own = set(map(id, module.parameters(recurse=False)))
            if own & held_by_roots and module not in self._roots:
                undo.push(module.register_forward_pre_hook(partial(link.call, "before_part"), prepend=True).remove)
                undo.push(module.register_forward_hook(partial(link.call, "after_part")).remove)
            if own:
                undo.push(module.register_load_state_dict_pre_hook(partial(link.call, "before_load")).remove)
            if callable(getattr(type(module), "generate", None)):
                undo.patch(module, "generate", _then_reshard, link)
        self._unit_of = {
            module: unit
            for unit in self._units
            if unit.module in self._roots
            for shards in [{id(weight.shard) for weight in unit.weights}]
            for module in unit.module.modules()
            if shards.intersection(map(id, module.parameters(recurse=False)))
        }
        self._outside = OutsideUse(self, self._units, self._plan, self._accumulation, undo)
        undo.push(partial(self.keep_edits, self._units))

    def shard_of(self, tensor: Any) -> Any:
        """Between a forward and its backward, `model.parameters()` may give a gathered weight."""
        weights = (weight for unit in self._units if isinstance(tensor, Tensor) for weight in unit.weights)
        return next((weight.shard for weight in weights if weight.gathered is tensor), tensor)

    def as_gathered(self, inputs: Any) -> Any:
        """The `inputs` of a backward, with the weights that the forward used beside their shards."""
        if inputs is None or not self._units:
            return inputs
        listed = [inputs] if isinstance(inputs, Tensor) else inputs
        return [form for tensor in listed for form in self._outside.forms_of(tensor)]

    def reshard(self) -> None:
        """Before the shards are read or written. A backward that is still to come gathers again."""
        if not self._units or running_backward() >= 0:
            return
        self._recover()
        for unit in self._units:
            self._staleness.follow_freezing(unit)
            unit.reshard()
        with without_torch_function():
            for weight in (weight for unit in self._units for weight in unit.weights):
                if (gathered := weight.gathered) is not None:
                    self._notice_losses(weight, gathered)

    def explain(self, error: BaseException) -> None:
        """For one that ended a backward."""
        if self._units and isinstance(error, RuntimeError) and _FREED.search(str(error)):
            units = [self._labels[unit.module] for unit in self._units if unit in self._awaited]
            raise RuntimeError(
                f"The loss uses a tensor that left its unit (one of {', '.join(units[:8])}) other than as its output, "
                "so zero_stage=3 had not gathered the weights for this backward. Return that tensor from the unit's "
                "forward, as in a tuple or a dataclass, or leave that module out of shard_units."
            ) from error

    def _notice_losses(self, weight: fsdp2.Weight, gathered: Tensor) -> None:
        if gathered.grad is not None and id(weight.shard) in self._plan.trained:
            gathered.grad = None
            self._accumulation.losses.flags.add(Flag.SPOILED)
            raise RuntimeError(
                f"{self._names[id(weight.shard)]!r} got a gradient that did not pass through the output of its unit, "
                "so zero_stage=3 could not reduce it. Call zero_grad(), and use that weight within the unit's forward."
            )

    def _recover(self) -> None:
        self._in_root = False
        if self._in_backward:
            self._end_backward(self._backwards, finished=False)
        for root in self._roots:
            fsdp2.recover(root)

    def _note(self, what: str, has_backward: bool = False) -> None:
        """Before a unit's collectives. With neither a gradient nor a root around it, no other message need follow."""
        is_alone = not (self._in_root or has_backward or torch.is_grad_enabled()) and running_backward() < 0
        self.roll_call.compare(what) if is_alone else self.roll_call.note(what)

    # What the model's hooks call

    def before_forward(self, root: nn.Module, _: Any) -> None:
        if running_backward() < 0:
            self._recover()
        self._in_root = True
        self._prepare(f"the forward of {self._labels[root]}")
        for unit in self._units if running_backward() < 0 else ():
            self._staleness.drop_if_stale(unit)
        self._borrowed[root] = [unit for unit in self._units if unit.module is root and not unit.is_gathered]

    def after_forward(self, root: nn.Module, *_: Any) -> None:
        """FSDP2 keeps a root gathered for its backward. If there is to be none, the model shows its shards again."""
        for unit in () if torch.is_grad_enabled() else self._borrowed[root]:
            unit.reshard()
        self._in_root = False
        if self.roll_call.checksum and not torch.is_grad_enabled() and running_backward() < 0:
            self.roll_call.compare(f"the end of a forward of {self._labels[root]} without gradients")

    def before_part(self, module: nn.Module, _: Any) -> None:
        """`generate`, a trainer's step or a loss may call parts of a root, and never its own forward."""
        if (unit := self._unit_of[module]).is_idle:
            self._staleness.drop_if_stale(unit)
            if not unit.is_gathered:
                self._prepare(f"a forward within {self._labels[unit.module]}")
                self._refuse_replaced(unit)
                self._staleness.note_gathering(unit)
                unit.gather()
            if torch.is_grad_enabled():
                self._awaited.add(unit)

    def after_part(self, module: nn.Module, _: Any, output: Any) -> None:
        if (unit := self._unit_of[module]).is_idle:
            unit.expect_backward(output)

    def on_roots_gradient(self, unit: fsdp2.Unit, _: Tensor) -> None:
        """A root stays gathered after its forward, so a loss may use its weights and none of its outputs."""
        if unit.is_idle:
            unit.begin_backward()

    def before_load(self, module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        """Of a whole tensor in a state dict, each rank takes its shard."""
        self.reshard()
        for key, param in module.named_parameters(recurse=False, remove_duplicate=False):
            value, name = state.get(prefix + key), self._names.get(id(param))
            is_whole = isinstance(value, Tensor) and not is_dtensor(value) and value.shape == param.shape
            if name and is_whole and self._plan.tensors[name].shard:
                index = zip(self._plan.topology.roles[name].offset, local_part(param).shape)
                part = state[prefix + key].detach()[tuple(slice(start, start + size) for start, size in index)]
                state[prefix + key] = like_parameter(param, part.contiguous())

    def _free(self, unit: fsdp2.Unit) -> None:
        self._keep_edits(unit)
        self._edits[unit].let_go()

    def _keep_edits(self, unit: fsdp2.Unit) -> None:
        self._edits[unit].keep(self._staleness.is_stale)

    def _note_edit(self, unit: fsdp2.Unit, weight: fsdp2.Weight, number: int) -> None:
        self.roll_call.add(f"an edit of {(name := self._names[id(weight.shard)])} to {number}")
        if len(self._plan.topology.roles[name].sharing.copies) > 1:  # every step then refuses copies that differ
            torch.autograd.graph.increment_version(weight.shard)
            self._staleness.note_own_edit(unit)

    def _refuse_replaced(self, unit: fsdp2.Unit) -> None:
        for shard, *_ in unit.replaced():
            raise RuntimeError(
                f"{self._names.get(id(shard))!r} was replaced after wrapping, and zero_stage=3 would go on with the "
                "old weight. Put that back and assign its .data, or replace it before wrapping or after opt.unwrap()."
            )

    def _prepare(self, what: str) -> None:
        self._note(what)
        if self._store.weights_parked:
            self._store.require_unparked()
        for check in self.checks:
            check()

    # What a shard calls, when it is used outside its unit's call

    def keep_edits(self, units: Container[fsdp2.Unit]) -> None:
        for unit in self._units:
            if unit.is_gathered and unit in units:
                self._keep_edits(unit)

    def after_edit(self) -> None:
        for unit in self._units:
            if self._in_root or unit in self._awaited:  # otherwise the next forward makes the gathers wait
                unit.gather_after_this()
            if unit.is_gathered and unit.is_idle:
                self._staleness.drop_if_stale(unit)

    def before_gathering(self, what: str, has_backward: bool) -> None:
        self._note(what, has_backward)
        if self._store.weights_parked:
            self._store.require_unparked()

    def reduce(self, unit: fsdp2.Unit, terms: dict[Param, Tensor | None], of: str) -> None:
        self._begin_backward()
        self._note(f"the reduction of {len(terms)} gradients of {of}")
        if terms:
            self._accumulation.take_unit(unit.ranks, terms)

    # What FSDP2 calls

    def _enter(self, unit: fsdp2.Unit) -> None:
        if unit.module not in self._roots:
            self._note(f"the forward of {self._labels[unit.module]}")
        self._refuse_replaced(unit)
        if not unit.is_gathered:
            self._staleness.note_gathering(unit)
        if torch.is_grad_enabled():
            self._results[unit].begin()
            self._awaited.add(unit)

    def _reenter(self, unit: fsdp2.Unit) -> None:
        if not unit.is_in_backward:
            self._begin_backward()
            if torch.is_grad_enabled():
                raise RuntimeError(
                    "create_graph=True, as for a gradient penalty, needs weights that zero_stage=3 frees after this "
                    "backward. Wrap this model with zero_stage=2."
                )
            self._note(f"the backward of {self._labels[unit.module]}")

    def _leave(self, unit: fsdp2.Unit) -> None:
        """FSDP2 also says this of units that the backward never reached."""
        if unit.is_idle and unit not in self._awaited:
            return
        self._awaited.discard(unit)
        self._staleness.follow_freezing(unit)
        with without_torch_function():
            terms = self._take_gradients(unit)
        self.reduce(unit, terms, self._labels[unit.module])

    def _take_gradients(self, unit: fsdp2.Unit) -> dict[Param, Tensor | None]:
        terms = {}
        for weight in unit.weights:
            if (param := self._plan.trained.get(id(weight.shard))) and (gathered := weight.gathered) is not None:
                grad, gathered.grad = gathered.grad, None
                if param.tensor.requires_grad:  # it may have been frozen since the forward
                    terms[param] = None if grad is None else own_term(param, gathered, grad)
            elif weight.gathered is not None and weight.gathered.grad is not None:
                weight.gathered.grad = None
                self.withhold(weight.shard)
        return terms

    def _begin_backward(self) -> None:
        if not self._in_backward:
            self._in_backward = True
            however_backward_ends(partial(self._end_backward, self._backwards))

    def _end_backward(self, number: int, finished: bool) -> None:
        if not self._in_backward or number != self._backwards:
            return
        try:
            if not finished:
                for root in self._roots:
                    fsdp2.recover(root)
        finally:
            self._in_backward, self._backwards = False, number + 1
            self._accumulation.shards.drain()


def _outermost(roots: list[tuple[str, nn.Module]]) -> list[nn.Module]:
    def within(module: nn.Module) -> list[nn.Module]:
        return [module] if fsdp2.is_sharded(module) else [top for child in module.children() for top in within(child)]

    return list(dict.fromkeys(top for _, root in roots for top in within(root)))


@outside_compiler
def _hook(link: Link[UnitHooks], method: str, *args: Any) -> None:
    """Compiled code needs these too. FSDP2's own hooks break the graph at the same places."""
    if link.target is not None:
        getattr(link.target, method)(*args)


def _on_shards(method: Callable[..., Any], link: Link[UnitHooks], /, *args: Any, **kwargs: Any) -> Any:
    link.call("reshard")
    return method(*args, **kwargs)


def _then_reshard(method: Callable[..., Any], link: Link[UnitHooks], /, *args: Any, **kwargs: Any) -> Any:
    result = method(*args, **kwargs)
    link.call("reshard")
    return result
