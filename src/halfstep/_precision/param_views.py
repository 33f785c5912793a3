"""A trained parameter's home is its place in the flat buffer. Casts, moves and `p.data = x` take it away from there."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._pickled import pickled_as
from .._plan.flat_buffer import Param
from .._plan.model import Model
from .._store.store import Store
from .._utils.patches import Link, Undo
from .._utils.private import (
    CASTS_MODULE,
    NormWithStatistics,
    is_dtensor,
    local_part,
    point_at,
    rehouse_aliases,
    without_torch_function,
)
from .._utils.tensors import HALVES


class ParamViews:
    """`wait` returns once no weight is travelling. `on_return` is called when parameters have come back."""

    def __init__(self, store: Store, wait: Callable[[], None], on_return: Callable[[], None], undo: Undo) -> None:
        self._store, self._params, self._wait, self._on_return = store, store.plan.params, wait, on_return
        self._tensors = [param.tensor for param in self._params]
        self._distributed = any(map(is_dtensor, self._tensors))
        self.take_note()
        self.returned: set[Param] = set()  # with values that may be new
        self.has_left = False  # some parameter may have been away since autograd's accumulators were hooked
        self._link, self._alarms = undo.link(self), Undo()
        undo.push(partial(self._alarms.run, lasting_too=True))
        self._address_of = dict(zip(map(id, self._tensors), self._addresses))
        roots = {id(root) for _, root in store.plan.model.roots}
        for module in store.plan.model.distinct_modules():
            if id(module) in roots:
                undo.patch(module, CASTS_MODULE, _after_cast, self._link)
            elif self._trained_in(module):
                undo.patch(module, CASTS_MODULE, _after_cast_of_layer, self._link)

    def take_note(self) -> None:
        """Of where the homes are now."""
        self._addresses = [self._store.view(param).data_ptr() for param in self._params]

    def bring_back(self) -> list[Param]:
        """Copy home what has other memory of the same kind. Returns the parameters that cannot come."""
        if self._store.parked:
            return []
        if (addresses := self._addresses_now()) == self._addresses and not self.has_left:
            return []
        self._wait()
        away = []
        for param, now, home in zip(self._params, addresses, self._addresses):
            local, view = local_part(param.tensor), self._store.view(param)
            if _describe(local) != _describe(view) or (now != home and not self._copy_home(param)):
                away.append(param)
        self.has_left = bool(away)
        if not away:
            self._alarms.run(lasting_too=True)
            widen_statistics(self._store.plan.model)
            self._on_return()
        return away

    def require(self) -> None:
        for param in self.bring_back():
            local, view = local_part(param.tensor), self._store.view(param)
            if _describe(local) == _describe(view):
                raise RuntimeError(
                    f"{param.name!r} was given other memory, while a tensor that you took from it, as by `old = "
                    "p.data`, still uses the old. Before torch 2.12 halfstep could go on only by overwriting that "
                    "tensor. Keep a clone instead, or use opt.temporary_weights()."
                )
            raise RuntimeError(
                f"{param.name!r} changed after wrapping, from {_describe(view)} to {_describe(local)}. Change it "
                "back, which loses only what a narrowing cast rounded. Otherwise cast, move and resize the model "
                "before wrapping, or after opt.unwrap()."
            )

    def after_cast(self) -> None:
        """A model that is away may be evaluated, but its next forward for training is refused."""
        self._alarms.run(lasting_too=True)
        if self.bring_back():
            self._set_alarms()

    def after_cast_of_layer(self, layer: nn.Module) -> None:
        """A cast gives a parameter a new accumulator, which must be hooked before a plain backward reaches it."""
        with without_torch_function():
            moved = any(local_part(p).data_ptr() != self._address_of[id(p)] for p in self._trained_in(layer))
        if moved:
            self.has_left = True
            self._alarms.run(lasting_too=True)
            self._set_alarms()

    def before_forward(self, _module: nn.Module, _inputs: Any) -> None:
        if torch.is_grad_enabled():
            self.require()

    @torch.inference_mode(False)
    def _copy_home(self, param: Param) -> bool:
        local, home = local_part(param.tensor).detach(), self._store.view(param)
        # After `old = p.data; p.data = new`, the user counts on `old` to keep its values.
        if not rehouse_aliases(home) and not home.equal(local):
            return False
        view = self._store.masters[param.flat].renew_view(param)  # the old one may have gone with its storage
        point_at(param.tensor, view.copy_(local))
        self.returned.add(param)
        return True

    def _set_alarms(self) -> None:
        for _, root in self._store.plan.model.roots:
            self._alarms.push(root.register_forward_pre_hook(partial(self._link.call, "before_forward")).remove)

    def _trained_in(self, module: nn.Module) -> list[Tensor]:
        return [p for p in module.parameters(recurse=False) if id(p) in self._address_of]

    def _addresses_now(self) -> list[int]:
        with without_torch_function():  # which would wait for weights that are travelling
            return list(map(Tensor.data_ptr, map(local_part, self._tensors) if self._distributed else self._tensors))


def widen_statistics(model: Model) -> None:
    """A norm's weights stay fp32, and torch takes those only beside fp32 statistics."""
    for module in model.distinct_modules():
        if isinstance(module, NormWithStatistics) and any(p.dtype == torch.float32 for p in module.parameters()):
            for buffer in (buffer for buffer in module.buffers() if buffer.dtype in HALVES):
                buffer.data = buffer.data.float()


def _describe(tensor: Tensor) -> str:
    return f"{tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}"


@pickled_as("after_cast")
def _after_cast(cast: Callable[..., Any], link: Link[ParamViews], /, *args: Any, **kwargs: Any) -> Any:
    module = cast(*args, **kwargs)
    link.call("after_cast")
    return module


@pickled_as("after_cast_of_layer")
def _after_cast_of_layer(cast: Callable[..., Any], link: Link[ParamViews], /, *args: Any, **kwargs: Any) -> Any:
    layer = cast(*args, **kwargs)
    link.call("after_cast_of_layer", layer)
    return layer
