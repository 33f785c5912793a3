"""What a replay would freeze: the Python values, shapes and addresses that a call can be seen to depend on."""

import dataclasses
import dis
import inspect
import pickle
import random
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import cache, cached_property, partial
from itertools import chain, zip_longest
from numbers import Number
from operator import is_, methodcaller
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._utils.private import local_part, tensor_hooks

PLAIN = (Number, str, bytes, type(None), Enum, np.bool_, torch.dtype, torch.device)
_MOST_ITEMS = 256  # of a longer container only the length is watched
_WITHIN_A_MODULE = ("_modules", "_parameters", "_buffers")
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)

Members = Iterable[tuple[Any, Any]]


@dataclasses.dataclass(frozen=True)
class Snapshot:
    rows: tuple[tuple[str, tuple[tuple[Any, Any], ...]], ...] = ()  # for each object its path, and its members

    @cached_property
    def _hash(self) -> int:
        return hash(self.rows)

    def __hash__(self) -> int:
        return self._hash


Situation = tuple[Snapshot, Snapshot]  # of the model, and of all else


class Watcher:
    """A model has thousands of attributes. It is gone through again only if one of them is another object by now."""

    def __init__(self, model: Any) -> None:
        self._model, self._names = model, set[str]()
        self._go_through_model()

    def look(self, fn: Callable[..., Any], others: Mapping[str, Any], optimizers: Iterable[Any]) -> Situation:
        """The `optimizers` are the step's own, whose options a replay does follow."""
        values = self._values_now()
        same_objects = len(values) == len(self._values) and all(map(is_, values, self._values))
        if not (same_objects and self._states_now() == self._states):
            self._go_through_model()
        home = getattr(inspect.unwrap(_function_in(fn)), "__globals__", None) or vars(inspect.getmodule(type(fn)))
        own_code = {f"function {at}": one for at, one in enumerate(self._walk.functions) if one.__globals__ is home}
        while True:  # which attributes count follows from the functions that are found
            count = len(self._names)
            walk = _Walk(home, self._names, [self._walk.seen, set(map(id, optimizers))])
            rest = walk.through([*others.items(), ("the function's code", fn), *own_code.items()])
            if len(self._names) == count:
                return self._frozen, rest

    def _go_through_model(self) -> None:
        self._walk = _Walk(None, set(), [])
        self._frozen = self._walk.through([("model", self._model)])
        self._walk.seen.difference_update(map(id, self._walk.functions))  # each call goes through those
        self._values, self._states = self._values_now(), self._states_now()

    def _states_now(self) -> list[Any]:
        return [*map(_place_of, self._walk.tensors), *map(_state_of, self._walk.generators)]

    def _values_now(self) -> list[Any]:
        dicts = chain.from_iterable(map(methodcaller("values"), filter(None, self._walk.dicts)))
        return [*dicts, *chain.from_iterable(self._walk.sequences)]


class _Walk:
    """Through modules, containers and records. Given a file's globals, also through the code that it defines."""

    def __init__(self, home: dict[str, Any] | None, names: set[str], passed: list[set[int]]) -> None:
        self._home, self._names, self._passed = home, names, passed
        self._queue: deque[tuple[str, Members]] = deque()
        self.seen: set[int] = set()
        self.dicts: list[Any] = []
        self.sequences: list[Any] = []
        self.tensors: list[Tensor] = []
        self.generators: list[Any] = []
        self.functions: dict[FunctionType, None] = {}

    def through(self, members: Members) -> Snapshot:
        rows = []
        self._queue.append(("", members))
        while self._queue:
            path, members = self._queue.popleft()
            rows.append((path, tuple([(name, self._note(path, name, value)) for name, value in members])))
        return Snapshot(tuple(rows))

    def _note(self, path: str, name: Any, value: Any) -> Any:
        """What stands for a value. Its members are queued."""
        if isinstance(value, PLAIN):
            return value
        if isinstance(value, Tensor):
            self.tensors.append(value)
            return _place_of(value)
        if isinstance(value, (*_GENERATORS, Iterator)):
            self.generators.append(value)
            return _state_of(value)
        if id(value) not in self.seen and not any(id(value) in ids for ids in self._passed):
            self.seen.add(id(value))
            self._enter(path if name in _WITHIN_A_MODULE else f"{path}{name}.", value, is_variable=not path)
        if isinstance(value, list | tuple | deque | dict):
            return len(value)
        function = _function_in(value)
        if isinstance(function, FunctionType):
            return function.__code__
        return function.__qualname__ if isinstance(function, type | BuiltinFunctionType) else type(function)

    def _enter(self, path: str, value: Any, is_variable: bool) -> None:
        if isinstance(value, list | tuple | deque | dict):
            (self.dicts if isinstance(value, dict) else self.sequences).append(value)
            if 0 < len(value) <= _MOST_ITEMS or (value and isinstance(value, dict) and _holds_modules(value)):
                self._queue.append((path, value.items() if isinstance(value, dict) else enumerate(value)))
        elif isinstance(value, nn.Module | SimpleNamespace | Namespace) or _is_dataclass_instance(value):
            self.dicts.append(members := getattr(value, "__dict__", {}))
            self._queue.append((path, members.items()))
            if isinstance(value, nn.Module):
                self._note("", "forward", inspect.unwrap(type(value).forward))
        elif self._home is None:
            if isinstance(value, FunctionType):
                self.functions[value] = None
        elif isinstance(value, FunctionType):
            self._queue.append(("", self._variables(value)))
        elif isinstance(value, partial):
            self._queue.append(("", [("function", value.func), ("args", value.args), *value.keywords.items()]))
        elif isinstance(value, MethodType):
            self._queue.append(("", [("self", value.__self__), ("method", value.__func__)]))
        elif isinstance(value, torch.optim.Optimizer):
            self._queue.append((path, [("param_groups", value.param_groups)]))
        elif not isinstance(value, ModuleType) and (is_variable or self._is_defined_here(value)):
            self._queue.append((path, self._named_attributes(value)))

    def _variables(self, function: FunctionType) -> Iterator[tuple[str, Any]]:
        if function.__globals__ is self._home:
            variables, attributes = _names_in(function.__code__)
            self._names.update(attributes, ["__call__"])
            yield from ((name, function.__globals__.get(name)) for name in variables)
            yield "defaults", function.__defaults__
            for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
                with suppress(ValueError):  # it has no value yet
                    yield name, cell.cell_contents
        elif hasattr(function, "__wrapped__"):
            yield "function", function.__wrapped__

    def _named_attributes(self, value: Any) -> Members:
        """Only those that the code names: a trainer's count of steps changes, and the function may never read it."""
        kind = value if isinstance(value, type) else type(value)
        owners = [*(cls for cls in kind.__mro__[::-1] if self._is_defined_here(cls)), value]
        found = {name: item for owner in owners for name, item in getattr(owner, "__dict__", {}).items()}
        return [(name, item) for name, item in found.items() if name in self._names]

    def _is_defined_here(self, value: Any) -> bool:
        return getattr(value, "__module__", None) == (self._home or {}).get("__name__", "")


def first_difference(old: Situation, new: Situation) -> str | None:
    rows = (chain.from_iterable(part.rows for part in situation) for situation in (old, new))
    for (path, before), (_, after) in zip_longest(*rows, fillvalue=("", ())):
        if differing := set(before) ^ set(after):
            return f"{path}{min(str(name) for name, _ in differing)}"
    return None


def host_generators() -> dict[str, Any]:
    """A number that is drawn on the host would be the same at every replay."""
    generators = {"torch's generator for the CPU": torch.default_generator, "the random module": random}
    return {name: _state_of(one) for name, one in (generators | {"numpy.random": np.random}).items()}


def _state_of(generator: Any) -> Any:
    if isinstance(generator, Iterator):
        return object()  # it may have moved on, and nothing tells
    if isinstance(generator, torch.Generator):
        return generator.device.type == "cpu" and generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.Generator):
        return repr(generator.bit_generator.state)
    return generator.getstate() if hasattr(generator, "getstate") else pickle.dumps(generator.get_state())


def _place_of(tensor: Tensor) -> tuple[Any, ...]:
    local = local_part(tensor)
    if type(local).__torch_dispatch__ is not Tensor.__torch_dispatch__ or local.layout is not torch.strided:
        return (id(tensor),)
    value = local.item() if local.is_cpu and local.numel() == 1 else None  # kernels take that by value
    return local.data_ptr(), local.shape, local.stride(), local.dtype, tensor.requires_grad, tensor_hooks(tensor), value


def _is_dataclass_instance(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def _holds_modules(members: dict[Any, Any]) -> bool:
    return isinstance(next(iter(members.values())), nn.Module | nn.Parameter)


def _function_in(fn: Any) -> Any:
    return _function_in(fn.func) if isinstance(fn, partial) else fn.__func__ if isinstance(fn, MethodType) else fn


@cache
def _names_in(code: CodeType) -> tuple[tuple[str, ...], frozenset[str]]:
    """Its global variables, and all its names. `opt.step()` does not read a variable called `step`."""
    inner = [_names_in(const) for const in code.co_consts if isinstance(const, CodeType)]
    own = [op.argval for op in dis.get_instructions(code) if op.opname in ("LOAD_GLOBAL", "STORE_GLOBAL")]
    variables = dict.fromkeys(chain(own, *(names for names, _ in inner)))
    return tuple(variables), frozenset(code.co_names).union(*(names for _, names in inner))
