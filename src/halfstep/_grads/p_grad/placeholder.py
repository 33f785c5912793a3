"""The tensor that stands in `p.grad`. It has no memory: each use of it is passed to whoever holds the gradient."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from contextvars import ContextVar
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..._utils.private import (
    FOREACH_IN_CLIPS,
    hollow_tensor,
    is_dtensor,
    is_mutating,
    leaves,
    map_leaves,
    outside_compiler,
    running_backward,
    without_torch_function,
)

aten = torch.ops.aten
CALLED_FROM_PYTHON = ContextVar("called_from_python", default=False)  # as by a hook, and not by autograd itself


class Source:
    """What a placeholder stands for. This one refuses every use."""

    def __init__(self, refusal: str = "") -> None:
        self._refusal = refusal

    def is_readable(self) -> bool:
        return False

    def values(self, writes: bool, outlives: bool) -> AbstractContextManager[Tensor]:
        """For an operator that may write to them, or return a view that `outlives` the context."""
        self.refuse()

    def refuse(self) -> NoReturn:
        raise RuntimeError(self._refusal)

    def zero(self) -> None:
        pass

    def is_held(self) -> bool:
        """Whether a step has yet to use it."""
        return False

    def accumulate(self, gradient: Tensor) -> bool:
        """Autograd adds to it. False leaves that to `values`."""
        return False

    # The operators of torch's clipping functions. None or False leaves one to `values`.

    def norm(self, order: float) -> Tensor | None:
        return None

    def scale(self, factor: Tensor) -> bool:
        return False

    def clamp(self, low: float | None, high: float | None) -> bool:
        return False


class Detached(Source):
    """A gradient that the wrapper no longer holds. Without its values, it can only be begun again."""

    def __init__(self, refusal: str, like: Tensor, values: Tensor | None = None) -> None:
        super().__init__(refusal)
        self._like, self._device, self._values = torch.empty_like(like, device="meta"), like.device, values

    def is_readable(self) -> bool:
        return self._values is not None

    def values(self, writes: bool, outlives: bool) -> AbstractContextManager[Tensor]:
        return self.refuse() if self._values is None else nullcontext(self._values)

    def zero(self) -> None:
        self._values = torch.zeros_like(self._like, device=self._device)

    def accumulate(self, gradient: Tensor) -> bool:
        if self._values is None:
            self.zero()
        return False


class Placeholder(Tensor):
    # One source, shared with aliases such as `.data` makes. They cannot refer to each other: a cast may swap them.
    cell: list[Source]

    @staticmethod
    def __new__(cls, like: Tensor, source: Source | None = None, **changes: Any) -> "Placeholder":
        """Without a `source`, an alias of `like`."""
        with without_torch_function():
            options = {"dtype": like.dtype, "device": like.device} | changes
            self = hollow_tensor(cls, like.shape, strides=like.stride(), **options)
        self.cell = [source] if source else like.cell  # type: ignore[attr-defined]
        return self

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    @property
    def source(self) -> Source:
        return self.cell[0]

    @property
    def is_held(self) -> bool:
        return self.source.is_held()

    @classmethod
    @outside_compiler
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Only here can `p.grad.norm()`, which one rank may call alone, be told from the norm that a clip takes."""
        with without_torch_function():
            if (special := _SPECIAL.get(func)) and (result := special(*args, **(kwargs or {}))) is not NotImplemented:
                return result
            if any(map(is_dtensor, leaves(args))):  # which would be asked first, and know of no other tensors
                args = map_leaves(cls, Tensor.clone, args)
            token = CALLED_FROM_PYTHON.set(True)
            try:
                return func(*args, **(kwargs or {}))
            finally:
                CALLED_FROM_PYTHON.reset(token)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func in (aten.detach.default, aten.alias.default):
            return cls(args[0])
        if func is aten._to_copy.default and not args[0].source.is_readable():  # as casting a model does to gradients
            return cls(args[0], **{key: kwargs[key] for key in ("dtype", "device") if kwargs.get(key) is not None})
        if func is aten.zero_.default:
            args[0].source.zero()
            return args[0]
        if (
            func is aten.add_.Tensor
            and running_backward() >= 0
            and isinstance(args[0], cls)
            and args[0].source.accumulate(args[1])
        ):
            return args[0]
        if func is aten._foreach_zero_.default:
            for tensor in args[0]:
                tensor.zero_()
            return None
        with ExitStack() as stack:
            real_args, real_kwargs = map_leaves(
                cls,
                lambda one: stack.enter_context(one.source.values(is_mutating(func), func.is_view)),
                (args, kwargs or {}),
            )
            result = func(*real_args, **real_kwargs)
        return args[0] if args and result is real_args[0] else result

    def share_memory_(self) -> "Placeholder":
        """`Module.share_memory` calls this on gradients too, and torch would copy from a null pointer."""
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        if self.source.is_readable():
            return repr(self.clone())
        return f"<gradient of shape {tuple(self.shape)} held by halfstep: see Optimizer.full_grad>"


def _on_values(method: Callable[..., Any]) -> Callable[..., Any]:
    """For what never reaches the dispatcher."""

    def call(self: Placeholder, *args: Any, **kwargs: Any) -> Any:
        with self.source.values(writes=False, outlives=True) as values:
            return method(values, *args, **kwargs)

    return call


def _set_data(self: Any, values: Tensor) -> Any:
    if not isinstance(self, Placeholder):  # `other.data = p.grad`
        self.data = values.clone()
    elif isinstance(values, Placeholder) and values.source is self.source:
        return NotImplemented
    else:
        self.copy_(values)
    return None


def _norm(grad: Any = None, order: Any = 2, *others: Any, **options: Any) -> Any:
    is_whole = not (others or options) and isinstance(order, int | float) and order > 0 and running_backward() < 0
    norm = grad.source.norm(float(order)) if is_whole else None
    return NotImplemented if norm is None else norm


def _scale(grad: Any, factor: Any = None, **options: Any) -> Any:
    is_factor = isinstance(grad, Placeholder) and type(factor) is Tensor and not (factor.ndim or options)
    return grad if is_factor and grad.source.scale(factor) else NotImplemented


def _clamp(grad: Any, min: Any = None, max: Any = None) -> Any:
    are_numbers = all(isinstance(bound, int | float | None) for bound in (min, max)) and running_backward() < 0
    return grad if are_numbers and grad.source.clamp(min, max) else NotImplemented


def _for_each(func: Callable[..., Any]) -> Callable[..., Any]:
    """As `foreach=True` asks."""

    def one(grad: Tensor, argument: Any) -> Any:
        is_ours = isinstance(grad, Placeholder)
        return Placeholder.__torch_function__(func, (), (grad, argument)) if is_ours else func(grad, argument)

    def call(grads: Any, argument: Any = 2, *others: Any, **options: Any) -> Any:
        is_plain = not (others or options or isinstance(argument, list | tuple))
        return [one(grad, argument) for grad in grads] if is_plain else NotImplemented

    return call


_SPECIAL: dict[Any, Callable[..., Any]] = {
    torch.linalg.vector_norm: _norm,
    Tensor.mul_: _scale,
    Tensor.clamp_: _clamp,
    Tensor.clamp_min_: lambda grad, min: _clamp(grad, min=min),
    Tensor.clamp_max_: lambda grad, max: _clamp(grad, max=max),
    Tensor.data.__set__: _set_data,  # type: ignore[attr-defined]
    **{each: _for_each(one) for each, one in FOREACH_IN_CLIPS.items()},
    **{
        m: _on_values(m)
        for m in (Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__reduce_ex__, Tensor.__deepcopy__)
    },
}
