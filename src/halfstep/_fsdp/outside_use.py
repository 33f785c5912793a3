"""What the wrapper does when a shard is used outside its unit's call: ranks agree, and gradients are reduced."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from .._distributed.message import Column, Local
from .._grads.accumulation import Accumulation
from .._grads.accumulators import plain_gradient
from .._plan.plan import Plan
from .._utils.patches import Undo
from .._utils.private import before_setting_data, is_dtensor, like_parameter
from .._utils.tensors import checksum
from . import fsdp2
from .shard_tensor import NAME, ShardTensor, adopt, as_dtensors, own_part, refuse_as_data, release

if TYPE_CHECKING:
    from .unit_hooks import UnitHooks


class OutsideUse:
    def __init__(
        self, hooks: "UnitHooks", units: Sequence[fsdp2.Unit], plan: Plan, accumulation: Accumulation, undo: Undo
    ) -> None:
        self._hooks, self._plan, self._accumulation = hooks, plan, accumulation
        self._weights = {id(weight.shard): (unit, weight) for unit in units for weight in unit.weights}
        self._used: list[Tensor] = []  # by the running call, which autograd may have linked to their accumulators
        self._has_edited = False
        self._link = undo.link(self)
        if units:
            before_setting_data(refuse_as_data)
        kind = type("DTensor", (ShardTensor,), {"link": self._link, "__slots__": ()})
        self._unit_of: dict[str, fsdp2.Unit] = {}  # by the name of a weight, which its aliases have too
        for unit, weight in self._weights.values():
            self._unit_of[name := plan.name_of(weight.shard)] = unit
            undo.push(partial(release, adopt(weight.shard, kind, name)))

    def before_use(self, tensors: Sequence[Tensor], edits: bool) -> None:
        self._hooks.keep_edits({self._unit_of[name] for t in tensors if (name := getattr(t, NAME)) in self._unit_of})
        self._has_edited |= edits
        self._used += [tensor for tensor in tensors if id(tensor) in self._weights and tensor.requires_grad]

    def after_use(self) -> None:
        """Above autograd, which has now counted an edit."""
        if self._has_edited:
            self._has_edited = False
            self._hooks.after_edit()
        while self._used:
            shard = self._used.pop()
            if shard.requires_grad and not torch.is_inference_mode_enabled():
                with as_dtensors([shard]):
                    node: Any = get_gradient_edge(shard).node  # it lives, with its hook, as long as a graph has it
                if not node.metadata.get("halfstep"):
                    node.metadata["halfstep"] = node.register_prehook(partial(self._on_gradient, shard))

    def before_gathering(self, name: str, has_backward: bool) -> None:
        self._hooks.before_gathering(f"a use of {name!r} outside its unit", has_backward)

    def note_numbers(self, name: str, operator: str, numbers: Sequence[float]) -> None:
        """Each rank applies them to its own part. An average makes too many such calls for each to have a message."""
        self._hooks.roll_call.note(f"{operator}{numbers} on {name!r}, which needs the same numbers on every rank")

    def require_same(self, name: str, values: Sequence[Tensor]) -> None:
        """Each rank takes its own part of the values."""
        number = zlib.crc32(repr([checksum(value) for value in values]).encode())
        call = f"an edit of {name!r} (at zero_stage=3 every rank must make it)"
        if self._accumulation.agree(call, lambda: Local(number=number)).differs_in(Column.NUMBER):
            raise RuntimeError(
                f"At zero_stage=3 each rank holds a part of {name!r}, and of a copy of it, so all must write the same "
                "values there. For a copy that is each rank's own, start from opt.full_param(p)."
            )

    @contextmanager
    def replacing(self, tensor: Tensor) -> Iterator[None]:
        """Around `tensor.data = ...`."""
        unit, dtype = self._weights.get(id(tensor), [None])[0], tensor.dtype
        if unit:
            unit.reshard()
        yield
        if unit and tensor.dtype != dtype:
            unit.forget_gathered()

    def forms_of(self, tensor: Any) -> list[Any]:
        """A weight's uses lie in the graph under two leaves: its shard, and the gathered weight."""
        shard = tensor if id(tensor) in self._weights else self._hooks.shard_of(tensor)
        _, weight = self._weights.get(id(shard), (None, None))
        is_used = weight is not None and weight.gathered is not None and weight.gathered.requires_grad
        return [shard, weight.gathered] if weight and is_used else [tensor]

    def differentiate(self, func: Any, args: Any, kwargs: Any) -> Any:
        """`autograd.grad` gives this rank's own gradient of the whole weight, as it does at the other stages."""
        if func is torch.autograd.backward:
            return func(*args, **kwargs | {"inputs": self._hooks.as_gathered(kwargs["inputs"])})
        outputs, inputs = args
        forms = [self.forms_of(tensor) for tensor in inputs]
        lenient = kwargs | {"allow_unused": True, "materialize_grads": False}
        found, grads = iter(func(outputs, [form for each in forms for form in each], **lenient)), []
        for position, (tensor, each) in enumerate(zip(inputs, forms)):
            terms = [grad for grad in [next(found) for _ in each] if grad is not None]
            if not terms and kwargs["materialize_grads"]:
                terms = [tensor.new_zeros(tensor.shape)]
            if not terms and not kwargs["allow_unused"]:
                raise RuntimeError(f"Input {position} of autograd.grad is not in the graph. Pass allow_unused=True.")
            grad = sum(terms[1:], terms[0]) if terms else None
            grads.append(grad.to(tensor.dtype) if grad is not None and len(each) > 1 else grad)
        return tuple(grads)

    def _on_gradient(self, shard: Tensor, grads: tuple[Any, ...]) -> tuple[None] | None:
        """A DTensor comes by `to_local()` or `full_tensor()`, which sum in their own way. `p.grad` refuses it."""
        if self._link.target is None or grads[0] is None or is_dtensor(grads[0]):
            return None
        if (param := self._plan.trained.get(id(shard))) is None:
            self._hooks.withhold(shard)
        elif param.shard and shard.requires_grad:
            like, grad = param.shard.gathered, grads[0].detach()
            grad = like_parameter(like, own_part(like, grad)) if is_dtensor(like) else grad
            term = plain_gradient(grad, replace(param, tensor=like))
            self._hooks.reduce(self._weights[id(shard)][0], {param: term}, f"{param.name!r} outside its unit")
        return (None,)
