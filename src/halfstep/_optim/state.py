"""A flat buffer's optimizer state: in flat buffers for a fused rule, or in the stock optimizer's own dict."""

import inspect
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from .._kernels.interface import Operand, Segment
from .._plan.flat_buffer import BufferSpec, FlatBuffer, Param, runs
from .._plan.optimizers import FUSED
from .._store.buffer import Buffer, Owned, fill, fp32_run
from .._utils.pinned import pinned_zeros
from .._utils.regions import Regions, ShardRegion
from .._utils.tensors import HALVES, copied, is_dense

# In torch.optim these are one number for a parameter, even for a parameter that is itself one number.
_SCALAR_KEYS = ("step", "mu_product", "eta", "mu")


class State(Protocol):
    """Values are under the stock optimizer's keys."""

    by_element: bool  # False if the rule needs whole tensors
    step_dtype: torch.dtype | None  # that the stock optimizer counts in, if `read` gives another

    def read(self, param: Param) -> dict[str, Any]:
        """As the stock optimizer would have it, with whatever has a value for each element as `Owned`."""

    def write(self, param: Param, state: Mapping[str, Any]) -> None:
        """Replace it. What has a value for each element is a `Regions`, or a tensor of the parameter's local shape."""

    def expected(self, options: dict[str, Any]) -> dict[str, torch.dtype]:
        """The element-wise state that a group with these options will create."""

    def move(self, place: torch.device) -> None:
        """To the host and back."""


class FlatState:
    by_element = True
    step_dtype: torch.dtype | None = torch.float32

    def __init__(self, flat: FlatBuffer, spec: BufferSpec, optimizer: torch.optim.Optimizer) -> None:
        # It must not refer to the optimizer, which keeps this once the wrapper is dropped.
        self._flat, self._spec, self._rule = flat, spec, FUSED[type(optimizer)]
        self.groups = list({id(param.options): param.options for param in flat.params}.values())
        self.counts = torch.zeros(len(flat.params), dtype=torch.float64, device=flat.specs.weights.place)
        self._buffers: dict[str, Buffer] = {}  # packed words lie under the first of their keys
        self.operands()

    def operands(self) -> list[Operand]:
        """What the groups need now: their options may have changed."""
        keys = max(map(self._rule.keys, self.groups), key=len)
        return [self._buffer(key).operand for key in (keys[:1] if self._flat.packs_moments else keys)]

    def read(self, param: Param) -> dict[str, Any]:
        keys, step = self._rule.keys(param.options), float(self.counts[param.slot])
        if not (keys and step):
            return {}
        state = {key: Owned(param, torch.float32, partial(self._read_run, param, key)) for key in keys}
        return {"step": torch.tensor(step, dtype=torch.float64), **state} if self._rule.has_step else state

    def write(self, param: Param, state: Mapping[str, Any]) -> None:
        state = {key: value for key, value in _as_sources(param, state).items() if value is not None}
        rule, given = self._rule, [key for key, value in state.items() if isinstance(value, Regions)]
        for run in runs(param.segments):
            if not self._flat.packs_moments:
                for key in {*self._buffers, *given}:
                    self._buffer(key).put(param, run, fp32_run(param, run, state.get(key)))
            elif self._buffers or given:
                words = rule.pack([fp32_run(param, run, state.get(key)) for key in rule.packed_keys])
                self._buffer(rule.packed_keys[0]).put(param, run, words)
        count = state.get("step", not rule.has_step and bool(given))  # without one, only the first step differs
        self.counts[param.slot].copy_(torch.as_tensor(count).reshape(()))

    def move(self, place: torch.device) -> None:
        for buffer in self._buffers.values():
            buffer.move(place)

    def expected(self, options: dict[str, Any]) -> dict[str, torch.dtype]:
        return dict.fromkeys(self._rule.keys(options), torch.float32)

    def _read_run(self, param: Param, key: str, run: Segment) -> Tensor:
        if not self._flat.packs_moments:
            return self._buffer(key).get(param, run)
        keys = self._rule.packed_keys
        return self._rule.unpack(self._buffer(keys[0]).get(param, run))[keys.index(key)]

    def _buffer(self, key: str) -> Buffer:
        if key not in self._buffers:
            self._buffers[key] = Buffer.whole(self._flat, self._spec)
            self._buffers[key].flat.zero_()
        return self._buffers[key]


class StockState:
    """It is kept under main parameters: fp32 parameters for what this rank updates, which have memory only in a step.

    If the optimizer sees its `own` parameters, each stands in for itself, and holds its master during the step.
    """

    step_dtype: torch.dtype | None = None

    def __init__(
        self, flat: FlatBuffer, optimizer: torch.optim.Optimizer, scope: str, offloads: bool, own: bool
    ) -> None:
        self._offloads = offloads
        self._away: dict[tuple[Param, str], Tensor] = {}  # host memory for state that belongs on the device
        self._optimizer, self._device, self.by_element = optimizer, flat.specs.weights.place, scope == "element"
        self.main_params = {
            param: param.tensor if own else nn.Parameter(torch.empty(0, dtype=torch.float32, device=self._device))
            for param in flat.params
            if param.segments
        }
        for param, main_param in self.main_params.items():
            vars(main_param).update(vars(param.tensor))  # some optimizers read marks that the user put on parameters

    def kept(self, param: Param) -> dict[str, Any]:
        """The optimizer's own dict."""
        return self._optimizer.state.get(self.main_params.get(param), {})  # type: ignore[arg-type]

    def read(self, param: Param) -> dict[str, Any]:
        state = dict(self.kept(param))
        for key, value in state.items():
            if self.by_element and is_elementwise(key, value, (param.owned_size,)):
                state[key] = Owned.of(param, value)
            elif not self.by_element and is_elementwise(key, value, param.shape) and is_dense(value):
                state[key] = Owned.of(param, param.flattened(value, value.dtype, value.device))
            elif isinstance(value, Tensor) and self._away.get((param, key)) is value:
                state[key] = value.to(self._device)
        return state

    def write(self, param: Param, state: Mapping[str, Any]) -> None:
        if param not in self.main_params:
            return
        self._optimizer.state.pop(self.main_params[param], None)  # the old state makes room for the new
        if state := _as_sources(param, state) if self.by_element else state:
            own = {key: self._own_copy(key, value, param) for key, value in state.items()}
            self._optimizer.state[self.main_params[param]] = own
            self.put_away([param])

    def move(self, place: torch.device) -> None:
        if not self._offloads:
            self.fetch(self.main_params) if place == self._device else self._send_away(self.main_params, pins=False)

    def put_away(self, params: Iterable[Param]) -> None:
        """With `offload`, after a step. The copies wait for the device, so the host may then read them."""
        if self._offloads:
            self._send_away(params, pins=True)

    def fetch(self, params: Iterable[Param]) -> None:
        for param in params if self._away else ():
            state = self.kept(param)
            for key, value in state.items():
                if self._away.get((param, key)) is value:
                    state[key] = self._away[param, key].to(self._device)
                    if not self._offloads:
                        del self._away[param, key]

    def _send_away(self, params: Iterable[Param], pins: bool) -> None:
        for param in params:
            state = self.kept(param)
            for key, value in state.items():
                if type(value) is Tensor and value.is_cuda and value.ndim and is_dense(value):
                    away = self._away.get((param, key))
                    if away is None or (away.shape, away.dtype) != (value.shape, value.dtype):
                        away = torch.empty_like(value, device="cpu")
                        if pins:
                            away = pinned_zeros(away.numel(), away.dtype, self._device).as_strided(
                                away.shape, away.stride()
                            )
                    state[key] = self._away[param, key] = away.copy_(value)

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
        if not isinstance(value, Tensor | Regions):
            return value
        dtype = torch.float32 if value.dtype in HALVES else value.dtype
        if isinstance(value, Tensor):
            place = step_device(param.options, self._device) if key == "step" else self._device
            return value.detach().to(place, dtype, copy=True)
        owned = fill(param, param.segments, torch.empty(param.owned_size, dtype=dtype, device=self._device), value)
        return owned if self.by_element else param.shaped(owned)


def is_elementwise(key: str, value: Any, shape: tuple[int, ...]) -> bool:
    return isinstance(value, Tensor) and tuple(value.shape) == shape and (bool(shape) or key not in _SCALAR_KEYS)


def step_device(options: Mapping[str, Any], device: torch.device) -> torch.device:
    """Where torch.optim keeps a parameter's count of steps."""
    return device if options.get("capturable") or options.get("fused") else torch.device("cpu")


def _as_sources(param: Param, state: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: Regions(param.role.shape, value.dtype, [ShardRegion(param.role.offset, value.detach().to_dense())])
        if is_elementwise(key, value, param.shape)
        else value
        for key, value in state.items()
    }
