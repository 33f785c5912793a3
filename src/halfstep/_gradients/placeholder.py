"""What `p.grad` is between backward and step."""

from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._plan.arena import Param
from .._torch.private import NO_TORCH_FUNCTION, hollow_tensor

_aten = torch.ops.aten


class Placeholder(Tensor):
    """Stands for a gradient that halfstep holds. It has no values; zeroing it discards the gradient."""

    __torch_function__ = NO_TORCH_FUNCTION
    zeroed: list[bool]  # shared with the aliases that `.data` and `.detach()` make

    @staticmethod
    def __new__(cls, like: Tensor) -> "Placeholder":
        self = hollow_tensor(cls, like.shape, strides=like.stride(), dtype=like.dtype, device=like.device)
        self.zeroed = like.zeroed if isinstance(like, Placeholder) else [False]
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func in (_aten.detach.default, _aten.alias.default):
            return cls(args[0])
        if func is _aten.zero_.default:
            args[0].zeroed[0] = True
            return args[0]
        if func is _aten._foreach_zero_.default:
            for tensor in args[0]:
                tensor.zero_()
            return None
        _refuse()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<gradient of shape {tuple(self.shape)} held by halfstep: see Optimizer.full_grad>"


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError(
        "p.grad is a placeholder: halfstep holds this gradient, scaled and spread over the ranks. Read it "
        "with opt.full_grad(p) or opt.grad_norms(), and clip with opt.clip_grad_norm(max_norm). "
        "A pipeline schedule needs opt.attach(schedule)."
    )


for _name in ("numpy", "tolist", "__reduce_ex__"):  # these never reach the dispatcher
    setattr(Placeholder, _name, _refuse)


class Placeholders:
    """Shows a placeholder in `p.grad` while a gradient is held, and sees what the user does to it."""

    def __init__(self, params: Sequence[Param]) -> None:
        self._params = params
        self._all = [Placeholder(param.tensor) for param in params]
        self.shown: list[Placeholder | None] = [None] * len(params)  # what p.grad is unless the user changed it

    def visible(self) -> list[Param]:
        return [param for param, shown in zip(self._params, self.shown) if shown is not None]

    def show(self, param: Param) -> None:
        if self.shown[param.index] is None:
            param.tensor.grad = self.shown[param.index] = self._all[param.index]

    def hide(self, params: Iterable[Param]) -> None:
        for param in params:
            param.tensor.grad = self.shown[param.index] = None
            self._all[param.index].zeroed[0] = False

    def has_changed(self, param: Param) -> bool:
        return param.tensor.grad is not self.shown[param.index] or self._all[param.index].zeroed[0]

    def changes(self) -> tuple[list[Param], list[tuple[Param, Tensor]]]:
        """The placeholders that were cleared or replaced, and the tensors that were assigned to `p.grad`."""
        changed = [
            (param, shown, grad)
            for param, shown, own in zip(self._params, self.shown, self._all)
            if (grad := param.tensor.grad) is not shown or own.zeroed[0]
        ]
        assigned = [(param, grad) for param, shown, grad in changed if grad is not None and grad is not shown]
        return [param for param, shown, _ in changed if shown is not None], assigned
