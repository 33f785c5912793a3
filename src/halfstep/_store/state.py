"""An arena's optimizer state: in flat buffers for a fused rule, or in the stock optimizer's own dict."""

import inspect
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from .._kernels.interface import Operand
from .._plan.arena import Arena, Form, Param
from .._plan.optimizers import fused_state_keys
from .._torch.boxes import Box, Boxed
from .._torch.tensors import HALVES, copied, is_dense
from .buffer import Buffer, Owned, fill

# In torch.optim these are one number for a parameter, even for a parameter that is itself one number.
_SCALAR_KEYS = ("step", "mu_product", "eta", "mu")


class State(Protocol):
    """Values are under the stock optimizer's keys."""

    by_element: bool  # False if the rule needs whole tensors
    step_dtype: torch.dtype | None  # that the stock optimizer counts in, if `read` gives another

    def read(self, param: Param) -> dict[str, Any]:
        """As the stock optimizer would have it, with whatever has a value for each element as `Owned`."""

    def write(self, param: Param, state: Mapping[str, Any]) -> None:
        """Replace it. What has a value for each element is a `Boxed`, or a tensor of the parameter's local shape."""

    def expected(self, options: dict[str, Any]) -> dict[str, torch.dtype]:
        """The element-wise state that a group with these options will create."""


class FlatState:
    by_element = True
    step_dtype: torch.dtype | None = torch.float32

    def __init__(self, arena: Arena, form: Form, optimizer: torch.optim.Optimizer) -> None:
        self._arena, self._form, self._optimizer = arena, form, optimizer
        self.groups = list({id(param.options): param.options for param in arena.params}.values())
        self.counts = torch.zeros(len(arena.params), dtype=torch.float64, device=arena.forms.weights.place)
        self._buffers: dict[str, Buffer] = {}
        self.operands()

    def footprint(self) -> dict[str, int]:
        return {"optimizer state": sum(buffer.flat.nbytes for buffer in self._buffers.values())}

    def operands(self) -> list[Operand]:
        """What the groups need now: their options may have changed."""
        keys = max((fused_state_keys(self._optimizer, options) for options in self.groups), key=len)
        return [self._buffer(key).operand for key in keys]

    def read(self, param: Param) -> dict[str, Any]:
        keys, step = self.expected(param.options), float(self.counts[param.slot])
        if not (keys and step):
            return {}
        state = {key: Owned.of(param, self._buffer(key).parts[param.slot]) for key in keys}
        return state if "momentum_buffer" in state else {"step": torch.tensor(step, dtype=torch.float64), **state}

    def write(self, param: Param, state: Mapping[str, Any]) -> None:
        state = {key: value for key, value in _as_sources(param, state).items() if value is not None}
        for key, value in state.items():
            if isinstance(value, Boxed):
                fill(param, param.segments, self._buffer(key).parts[param.slot], value)
        for key in self._buffers.keys() - state.keys():
            self._buffers[key].parts[param.slot].zero_()
        count = state.get("step", "momentum_buffer" in state)  # the stock SGD counts nothing
        self.counts[param.slot].copy_(torch.as_tensor(count).reshape(()))

    def expected(self, options: dict[str, Any]) -> dict[str, torch.dtype]:
        return dict.fromkeys(fused_state_keys(self._optimizer, options), torch.float32)

    def _buffer(self, key: str) -> Buffer:
        if key not in self._buffers:
            self._buffers[key] = Buffer.in_owned_space(self._arena, self._form)
            self._buffers[key].flat.zero_()
        return self._buffers[key]


class StockState:
    """It is kept under stand-ins: fp32 parameters for what this rank updates, which have memory only in a step."""

    step_dtype: torch.dtype | None = None

    def __init__(self, arena: Arena, optimizer: torch.optim.Optimizer, scope: str) -> None:
        self._optimizer, self._device, self.by_element = optimizer, arena.forms.weights.place, scope == "element"
        self.stand_ins = {
            param: nn.Parameter(torch.empty(0, dtype=torch.float32, device=self._device))
            for param in arena.params
            if param.segments
        }
        for param, stand_in in self.stand_ins.items():
            vars(stand_in).update(vars(param.tensor))  # some optimizers read marks that the user put on parameters

    def kept(self, param: Param) -> dict[str, Any]:
        """The optimizer's own dict."""
        return self._optimizer.state.get(self.stand_ins.get(param), {})  # type: ignore[arg-type]

    def read(self, param: Param) -> dict[str, Any]:
        state = dict(self.kept(param))
        for key, value in state.items():
            if self.by_element and is_elementwise(key, value, (param.owned_size,)):
                state[key] = Owned.of(param, value)
            elif not self.by_element and is_elementwise(key, value, param.shape) and is_dense(value):
                state[key] = Owned.of(param, param.flattened(value, value.dtype, self._device))
        return state

    def write(self, param: Param, state: Mapping[str, Any]) -> None:
        if param not in self.stand_ins:
            return
        self._optimizer.state.pop(self.stand_ins[param], None)  # the old state makes room for the new
        if state := _as_sources(param, state) if self.by_element else state:
            own = {key: self._own_copy(key, value, param) for key, value in state.items()}
            self._optimizer.state[self.stand_ins[param]] = own

    def expected(self, options: dict[str, Any]) -> dict[str, torch.dtype]:
        """Found by stepping a tiny optimizer like this one. If that fails, loading still notices what is missing."""
        with suppress(Exception), warnings.catch_warnings(action="ignore"), torch.random.fork_rng([]):
            weight = torch.ones(2, dtype=torch.float32, device=self._device, requires_grad=True)
            weight.grad = torch.ones_like(weight)
            group = copied({key: value for key, value in options.items() if key not in ("params", "param_names")})
            kind: Any = type(self._optimizer)
            accepted = inspect.signature(kind).parameters
            arguments = {key: value for key, value in self._optimizer.defaults.items() if key in accepted}
            tiny = kind([group | {"params": [weight]}], **arguments)
            getattr(tiny, "train", lambda: None)()
            tiny.step()
            return {key: value.dtype for key, value in tiny.state[weight].items() if is_elementwise(key, value, (2,))}
        return {}

    def _own_copy(self, key: str, value: Any, param: Param) -> Any:
        """The value at full precision, and on the device where torch.optim would keep it."""
        if isinstance(value, list | tuple):
            return type(value)(self._own_copy(key, item, param) for item in value)
        if not isinstance(value, Tensor | Boxed):
            return value
        dtype = torch.float32 if value.dtype in HALVES else value.dtype
        if isinstance(value, Tensor):
            return value.detach().to(step_device(param) if key == "step" else self._device, dtype, copy=True)
        owned = fill(param, param.segments, torch.empty(param.owned_size, dtype=dtype, device=self._device), value)
        return owned if self.by_element else param.shaped(owned)


def is_elementwise(key: str, value: Any, shape: tuple[int, ...]) -> bool:
    return isinstance(value, Tensor) and tuple(value.shape) == shape and (bool(shape) or key not in _SCALAR_KEYS)


def step_device(param: Param) -> torch.device:
    """Where torch.optim keeps a parameter's count of steps."""
    on_device = param.options.get("capturable") or param.options.get("fused")
    return param.arena.forms.weights.place if on_device else torch.device("cpu")


def _as_sources(param: Param, state: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: Boxed(param.role.shape, value.dtype, [Box(param.role.offset, value.detach().to_dense())])
        if is_elementwise(key, value, param.shape)
        else value
        for key, value in state.items()
    }
