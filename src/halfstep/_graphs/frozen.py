"""What a replay would freeze: the Python values, shapes and addresses that a call can be seen to depend on."""

import dataclasses
import dis
import random
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import cache, partial
from itertools import zip_longest
from numbers import Number
from types import CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._torch.private import local_part, tensor_hooks

PLAIN = (Number, str, bytes, type(None), Enum, np.bool_, torch.dtype, torch.device)
_MOST_ITEMS = 256  # of a longer container only the length is watched

Frozen = tuple[tuple[str, tuple[tuple[Any, Any], ...]], ...]  # for each object its path, and its members by name


class _Kind(Enum):
    PLAIN, TENSOR, CONTAINER, RECORD, CODE, OPAQUE = range(6)


@cache
def _kind_of(cls: Any) -> _Kind:
    if issubclass(cls, PLAIN):
        return _Kind.PLAIN
    if issubclass(cls, Tensor):
        return _Kind.TENSOR
    if issubclass(cls, list | tuple | deque | dict):
        return _Kind.CONTAINER
    if issubclass(cls, nn.Module | SimpleNamespace | Namespace) or dataclasses.is_dataclass(cls):
        return _Kind.RECORD
    return _Kind.CODE if issubclass(cls, FunctionType | MethodType | partial) else _Kind.OPAQUE


def watch(fn: Callable[..., Any], others: Mapping[str, Any]) -> Frozen:
    """Looks through modules, containers and records, from `others` and from the variables that `fn` names."""
    found, seen, home = [], set(), getattr(_function_in(fn), "__globals__", None)
    queue: deque[tuple[str, Iterable[tuple[Any, Any]]]] = deque([("", others.items()), ("", _variables(fn, home))])
    plain, tensor, container, record, code = _Kind.PLAIN, _Kind.TENSOR, _Kind.CONTAINER, _Kind.RECORD, _Kind.CODE
    kind_of: Callable[[type], _Kind] = _kind_of
    while queue:
        path, members = queue.popleft()
        row: list[tuple[Any, Any]] = []
        for name, value in members:
            if (kind := kind_of(type(value))) is container:
                if not (size := len(value)):
                    continue
                row.append((name, size))
                if size <= _MOST_ITEMS or name == "_modules":
                    inner = value.items() if isinstance(value, dict) else enumerate(value)
                    if id(value) not in seen:
                        seen.add(id(value))
                        queue.append((path if name in _WITHIN_A_MODULE else f"{path}{name}.", inner))
            elif kind is plain:
                row.append((name, value))
            elif kind is tensor:
                row.append((name, _place_of(value)))
            else:
                row.append((name, None))  # so that a new hook shows, by its key
                if (kind is record or (kind is code and not path)) and id(value) not in seen:
                    seen.add(id(value))
                    is_code = kind is code
                    queue.append(("", _variables(value, home)) if is_code else (f"{path}{name}.", _members(value)))
        found.append((path, tuple(row)))
    return tuple(found)


_WITHIN_A_MODULE = ("_modules", "_parameters", "_buffers")


def first_difference(old: Frozen, new: Frozen) -> str | None:
    for (path, before), (_, after) in zip_longest(old, new, fillvalue=("", ())):
        if differing := [*(item for item in after if item not in before), *(i for i in before if i not in after)]:
            return f"{path}{differing[0][0]}"
    return None


def host_generators() -> dict[str, Any]:
    """A number that is drawn on the host would be the same at every replay."""
    state: Any = np.random.get_state()
    return {
        "torch's generator for the CPU": torch.get_rng_state().numpy().tobytes(),
        "the random module": random.getstate(),
        "numpy.random": (state[1].tobytes(), *state[2:]),
    }


def _place_of(tensor: Tensor) -> tuple[Any, ...]:
    local = local_part(tensor)
    if type(local).__torch_dispatch__ is not Tensor.__torch_dispatch__ or local.layout is not torch.strided:
        return (id(tensor),)
    value = local.item() if local.is_cpu and local.numel() == 1 else None  # kernels take that by value
    return local.data_ptr(), local.shape, local.dtype, tensor.requires_grad, tensor_hooks(tensor), value


def _members(value: Any) -> Iterable[tuple[str, Any]]:
    return getattr(value, "__dict__", {}).items()


def _function_in(fn: Any) -> Any:
    return _function_in(fn.func) if isinstance(fn, partial) else getattr(fn, "__func__", fn)


def _variables(fn: Any, home: Any) -> Iterator[tuple[str, Any]]:
    """Of a function that is defined beside the graphed one, and of whatever it is bound to."""
    if isinstance(fn, partial):
        yield from [("args", fn.args), *fn.keywords.items(), *_variables(fn.func, home)]
    elif isinstance(fn, MethodType):
        yield from [("self", vars(fn.__self__) if hasattr(fn.__self__, "__dict__") else None)]
        yield from _variables(fn.__func__, home)
    elif not isinstance(fn, FunctionType):
        yield from _members(fn)
    elif fn.__globals__ is home or hasattr(fn, "__wrapped__"):
        yield from ((name, fn.__globals__.get(name)) for name in _globals_named_in(fn.__code__))
        yield "defaults", fn.__defaults__
        for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or ()):
            with suppress(ValueError):  # it has no value yet
                yield name, cell.cell_contents


@cache
def _globals_named_in(code: CodeType) -> tuple[str, ...]:
    """Not `co_names`, which has attributes too: `opt.step()` does not read a variable called `step`."""
    own = [op.argval for op in dis.get_instructions(code) if op.opname in ("LOAD_GLOBAL", "STORE_GLOBAL")]
    inner = [name for const in code.co_consts if isinstance(const, CodeType) for name in _globals_named_in(const)]
    return tuple(dict.fromkeys(own + inner))
