"""A shard that acts as the whole weight, for code that meets it outside its unit's call.

A plain DTensor refuses plain operands, ignores `p.data = x`, and loses an edit to a row that it had to gather. Here,
element-wise work stays on the shards. Anything else runs on a gathered copy, and what it edits is written back.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor
from torch.utils.weak import WeakIdKeyDictionary

from .._distributed.collectives import waiting_for
from .._utils.patches import Link
from .._utils.private import (
    leaves,
    local_part,
    map_leaves,
    point_at,
    running_backward,
    without_torch_function,
    written_by,
)
from . import fsdp2

NAME = "halfstep_weight"  # an attribute: of the weight that a tensor is, or was computed from
_COPIES = {"detach", "alias", "clone", "_to_copy", "_pin_memory", "is_pinned", "is_same_size"}
_ELEMENTWISE = {"copy_", "fill_", "zero_", "empty_like", "zeros_like", "ones_like", "full_like"}
_REDUCTIONS = {"_foreach_norm", "_foreach_max", "_foreach_powsum"}
_GRAD: Any = Tensor.grad
_NEED_MEMORY = {Tensor.numpy, Tensor.tolist, Tensor.__array__}
_VIEWS: Any = WeakIdKeyDictionary()  # by a view, its `_Origin`


class _Origin(NamedTuple):
    base: Any  # the tensor that a view shows a part of
    take: Callable[[Tensor], Tensor] = lambda whole: whole  # that part, from the whole
    indices: tuple[float, ...] = ()  # the numbers that chose it


class Owner(Protocol):
    def before_use(self, tensors: Sequence[Tensor], edits: bool) -> None: ...
    def after_use(self) -> None: ...
    def before_gathering(self, name: str, has_backward: bool) -> None: ...
    def note_numbers(self, name: str, operator: str, numbers: Sequence[float]) -> None: ...
    def require_same(self, name: str, values: Sequence[Tensor]) -> None: ...
    def replacing(self, tensor: Tensor) -> Any: ...
    def differentiate(self, func: Any, args: Any, kwargs: Any) -> Any: ...


class ShardTensor(DTensor):
    __slots__ = ()
    link: ClassVar[Link[Owner]]  # each wrapper has a subclass

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        owner = cls.link.target
        with without_torch_function():
            if func.__name__ in ("__get__", "__set__") or owner is None:
                return func(*args, **kwargs or {})
            if func in (torch.autograd.grad, torch.autograd.backward):
                return owner.differentiate(func, args, kwargs)
            if func in _NEED_MEMORY:
                raise _refusal(args[0], f"{func.__name__}()", "Take opt.full_param(p) on every rank.")
            result = func(*args, **kwargs or {})
            owner.after_use()
            return result

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with without_torch_function():
            # Inference mode sends operators such as `linear` and `reshape` here as they are.
            if (result := func.decompose(*args, **kwargs or {})) is not NotImplemented:
                return result
            if func.__name__.startswith("_foreach") and len(args[0]) > 1:
                return _one_at_a_time(func, args, kwargs or {})
            call = _Call(cls, func, args, kwargs or {})
            with fsdp2.making_normal_tensors() if func.is_view and not args[0].is_inference() else torch.no_grad():
                return call.run()

    @property
    def data(self) -> Tensor:
        """Unlike torch's it shares the version counter, by which a gathered copy is found to be stale."""
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if value.shape != self.shape:
            raise _refusal(self, "a change of shape", "Resize it before wrapping, or after opt.unwrap().")
        owner = self.link.target
        if not (isinstance(value, DTensor) and value.placements == self.placements):
            if isinstance(value, DTensor):
                value = _whole(value.detach())
            if owner:
                owner.require_same(getattr(self, NAME), [value])
            value = own_part(self, value.detach()).clone()
        with owner.replacing(self) if owner else nullcontext(), as_dtensors([self]):
            point_at(self, local_part(value).detach())
        _VIEWS.pop(self, None)

    @property
    def grad(self) -> Tensor | None:
        """Each step reads and sets it, so it takes a shorter way than `__torch_function__`."""
        with without_torch_function():
            return _GRAD.__get__(self)

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        with without_torch_function():
            _GRAD.__set__(self, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        with as_dtensors([self]):
            return self.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        return nn.Parameter(copy, self.requires_grad) if isinstance(self, nn.Parameter) else copy

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.ndim == 0 else super().__format__(spec)


class _Call:
    """One operator, below autograd."""

    def __init__(self, kind: type[ShardTensor], func: Any, args: Any, kwargs: Any) -> None:
        self._kind, self._func, self._args, self._kwargs = kind, func, args, kwargs
        tensors = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        self._ours = [tensor for tensor in tensors if isinstance(tensor, ShardTensor)]
        self._others = [tensor for tensor in tensors if not isinstance(tensor, ShardTensor)]
        self._name, self._operator = getattr(self._ours[0], NAME, ""), func.overloadpacket.__name__
        self._has_backward = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        self._edited = [t for t in written_by(func, args, kwargs) if isinstance(t, ShardTensor)]

    def run(self) -> Any:
        if (owner := self._kind.link.target) is None:
            return self._as_dtensors()
        owner.before_use(() if self._operator == "detach" else self._ours, bool(self._edited))
        if self._operator.startswith("new_"):
            return self._func(local_part(self._args[0]), *self._args[1:], **self._kwargs)
        if torch.Tag.inplace_view in self._func.tags:
            raise _refusal(self._ours[0], f"{self._operator}()", "Do that before wrapping, or after opt.unwrap().")
        # Their schemas do not say that they write their first argument. A broadcast writes what is already there.
        is_collective = self._func.namespace == "c10d" and self._operator != "broadcast_"
        if is_collective and any(isinstance(leaf, ShardTensor) for leaf in leaves(self._args[0])):
            advice = "The ranks already share one weight. For a copy that is each rank's own, take opt.full_param(p)."
            raise _refusal(self._ours[0], f"the collective {self._operator.strip('_')}", advice)
        distributed = [other for other in self._others if isinstance(other, DTensor)]
        if any(other.device_mesh != self._ours[0].device_mesh for other in distributed):
            raise _refusal(self._ours[0], "a DTensor of another mesh", "Call its unit, or choose other shard_units.")
        numbers = self._numbers()
        if self._edited:
            indices = [index for tensor in self._ours for index in _origin(tensor).indices]
            owner.note_numbers(self._name, self._operator, indices + numbers)
        if self._edited and self._others and not distributed:
            owner.require_same(self._name, self._others)
        if not any(tensor in _VIEWS for tensor in self._ours):
            if self._operator in _COPIES:
                return self._as_dtensors()
            cuts = {(tensor.shape, tensor.placements) for tensor in (*self._ours, *distributed)}
            # A result that depends on a plain tensor, or on a gradient, is this rank's own, and cannot be a shard.
            is_shared = len(self._others) == len(distributed) and running_backward() < 0
            if self._is_elementwise() and len(cuts) == 1 and (self._edited or is_shared):
                if numbers and not self._edited:
                    owner.note_numbers(self._name, self._operator, numbers)
                return self._on_shards() if self._edited else self._as_dtensors()
        if distributed:
            return self._as_dtensors()
        owner.before_gathering(self._name, self._has_backward)
        return self._on_wholes()

    def _numbers(self) -> list[float]:
        return [leaf for leaf in leaves((self._args, self._kwargs)) if isinstance(leaf, int | float)]

    def _is_elementwise(self) -> bool:
        operator, tags = self._operator, self._func.tags
        if operator.startswith("_foreach"):
            return operator not in _REDUCTIONS
        return operator in _ELEMENTWISE or (torch.Tag.pointwise in tags and torch.Tag.data_dependent_output not in tags)

    def _on_shards(self) -> Any:
        edited = self._edited[0]

        def part(tensor: Tensor) -> Tensor:
            is_whole = tensor.ndim and not isinstance(tensor, DTensor)
            return own_part(edited, tensor.detach().expand(edited.shape)) if is_whole else local_part(tensor)

        args, kwargs = map_leaves(Tensor, part, (self._args, self._kwargs))
        return None if self._func(*args, **kwargs) is None else edited

    def _as_dtensors(self) -> Any:
        with as_dtensors(self._ours):
            result = self._func(*self._args, **self._kwargs)
        for made in leaves(result):
            if type(made) is DTensor and not any(made is other for other in self._others):
                adopt(made, self._kind, self._name)
        return result

    def _on_wholes(self) -> Any:
        bases = {id(base): base for base, *_ in map(_origin, self._ours)}
        wholes = {key: _gathered(base) for key, base in bases.items()}
        values = {id(t): take(wholes[id(base)]) for t in self._ours for base, take, _ in [_origin(t)]}
        args, kwargs = map_leaves(ShardTensor, lambda tensor: values[id(tensor)], (self._args, self._kwargs))
        result = self._func(*args, **kwargs)
        for base, *_ in map(_origin, self._edited):
            local_part(base).copy_(own_part(base, wholes[id(base)]))
        if self._func.is_view and running_backward() < 0:
            if isinstance(result, Tensor):
                return self._view(result, 0)
            return [self._view(part, position) for position, part in enumerate(result)]
        edited = {id(values[id(tensor)]): tensor for tensor in self._edited}
        return map_leaves(Tensor, lambda tensor: edited.get(id(tensor), tensor), result)

    def _view(self, values: Tensor, position: int) -> Tensor:
        """It is taken from its base again at each use, so that it shows later steps, and its edits reach the base."""
        (base, take, indices), func, rest, kwargs = _origin(self._args[0]), self._func, self._args[1:], self._kwargs
        mesh = base.device_mesh
        view = DTensor.from_local(values, mesh, [Replicate()] * mesh.ndim, shape=values.shape, stride=values.stride())
        indices += (*self._numbers(), position)
        _VIEWS[view] = _Origin(base, lambda whole: leaves(func(take(whole), *rest, **kwargs))[position], indices)
        return adopt(view, self._kind, self._name)


def _one_at_a_time(func: Any, args: Any, kwargs: Any) -> Any:
    """An operator on lists, which may mix shards and whole tensors, and would not fit if all were gathered."""
    parts = [[[arg[at]] if isinstance(arg, list | tuple) else arg for arg in args] for at in range(len(args[0]))]
    results = [func(*part, **kwargs) for part in parts]
    return None if results[0] is None else [result[0] for result in results]


def adopt(tensor: Tensor, kind: type[ShardTensor], name: str) -> Tensor:
    tensor.__class__ = kind
    setattr(tensor, NAME, name)
    return tensor


def refuse_as_data(old: Tensor, new: Tensor) -> None:
    """A plain tensor would be left with a shard's shape and no memory."""
    if isinstance(new, ShardTensor) and not isinstance(old, DTensor):
        raise _refusal(new, "becoming a plain tensor's .data", "Write other.data.copy_(p.data) on every rank.")


def release(tensor: Tensor) -> None:
    tensor.__class__ = DTensor
    vars(tensor).pop(NAME, None)


def own_part(like: Any, whole: Tensor) -> Tensor:
    """What this rank would hold of `whole`, if it were cut as `like` is."""
    return local_part(distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None))


def _origin(tensor: Any) -> _Origin:
    return _VIEWS.get(tensor) or _Origin(tensor)


def _whole(tensor: Any) -> Tensor:
    return tensor.clone() if tensor in _VIEWS else _gathered(tensor)


def _gathered(tensor: Any) -> Tensor:
    local, mesh = local_part(tensor).detach(), tensor.device_mesh
    part = DTensor.from_local(local, mesh, tensor.placements, shape=tensor.shape, stride=tensor.stride())
    with waiting_for("the other ranks' shards of a weight that is used outside its unit"):
        return part.full_tensor().to(local.device).contiguous()


@contextmanager
def as_dtensors(tensors: Sequence[Tensor]) -> Iterator[None]:
    kinds = [type(tensor) for tensor in tensors]
    try:
        for tensor in tensors:
            tensor.__class__ = DTensor
        yield
    finally:
        for tensor, kind in zip(tensors, kinds):
            tensor.__class__ = kind


def _refusal(tensor: Tensor, what: str, advice: str) -> RuntimeError:
    name = getattr(tensor, NAME, "")
    return RuntimeError(
        f"At zero_stage=3 {name!r} is a shard outside its unit's call, and cannot take {what}. {advice}"
    )
