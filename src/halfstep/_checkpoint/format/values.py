"""Whatever is not a large tensor, as bytes that load without running code.

`torch.load(weights_only=True)` reads plain containers and tensors. A few more types are spelled in those.
"""

import io
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_TAG = "__halfstep__"
_ATOMS = (type(None), bool, int, float, complex, str, torch.dtype, torch.device, torch.Size)
_FACTORIES = {None: None, "int": int, "float": float, "list": list, "dict": dict, "set": set}
_REBUILD: dict[str, Callable[..., Any]] = {
    "bytes": lambda data: data.numpy().tobytes(),
    "ndarray": lambda dtype, shape, data: np.ndarray(shape, _flat_dtype(dtype), bytearray(data)),
    "numpy scalar": lambda array: array[()],
    "set": set,
    "frozenset": frozenset,
    "deque": deque,
    "range": range,
    "path": Path,
    "defaultdict": lambda factory, items: defaultdict(_FACTORIES[factory], items),
}


def dump(value: Any, where: str) -> bytes:
    """Raises TypeError, naming the place within `where`, for anything that `parse` would not give back."""
    buffer = io.BytesIO()
    torch.save(_spell(value, where), buffer)
    return buffer.getvalue()


def dump_checked(value: Any, where: str) -> bytes:
    """For the user's own values, where a surprise must show now and not when the run resumes."""
    try:
        data = dump(value, where)
        parse(data)
    except (RecursionError, ValueError) as error:
        raise TypeError(f"{where} could not be loaded again, so nothing was saved: {error}") from None
    return data


def parse(data: bytes) -> Any:
    try:
        return _rebuild(torch.load(io.BytesIO(data), map_location="cpu", weights_only=True))
    except Exception as error:  # torch's message advises loading without the restriction
        raise ValueError(f"it holds something other than plain values and tensors ({type(error).__name__})") from None


def is_storable(value: Any) -> bool:
    try:
        _spell(value, "")
    except TypeError:
        return False
    return True


def _spell(value: Any, where: str) -> Any:
    kind = type(value)
    if kind in _ATOMS:
        return value
    if kind in (Tensor, nn.Parameter):
        return value.detach().to("cpu", copy=True)  # a view would bring its whole storage
    if kind in (dict, OrderedDict, Counter):
        return kind({_spell(key, f"a key of {where}"): _spell(v, f"{where}[{key!r}]") for key, v in value.items()})
    if kind in (list, tuple):
        items = kind(_spell(item, f"{where}[{at}]") for at, item in enumerate(value))
        looks_tagged = kind is tuple and items and type(items[0]) is str and items[0] == _TAG
        return (_TAG, "tuple", list(items)) if looks_tagged else items
    return (_TAG, *(_spell(part, where) for part in _parts(value, where)))


def _parts(value: Any, where: str) -> tuple[Any, ...]:
    kind = type(value)
    if kind is bytes:
        return "bytes", torch.from_numpy(np.frombuffer(value, np.uint8).copy())
    if kind is np.ndarray and value.dtype.kind not in "OVT":
        return "ndarray", value.dtype.str, value.shape, value.tobytes()
    if isinstance(value, np.generic):
        return "numpy scalar", np.asarray(value)
    if kind in (set, frozenset):
        return kind.__name__, list(value)
    if kind is deque:
        return "deque", list(value), value.maxlen
    if kind is range:
        return "range", value.start, value.stop, value.step
    if isinstance(value, Path):
        return "path", str(value)
    if kind is defaultdict and value.default_factory in _FACTORIES.values():
        return "defaultdict", getattr(value.default_factory, "__name__", None), dict(value)
    raise TypeError(
        f"{where} is of type {kind.__qualname__}, which a checkpoint could not load without running code. Store "
        "numbers, strings, tensors, arrays and plain containers of them, such as an object's state_dict()."
    )


def _rebuild(value: Any) -> Any:
    kind = type(value)
    if kind in (dict, OrderedDict, Counter):
        return kind({_rebuild(key): _rebuild(item) for key, item in value.items()})
    if kind is tuple and value and type(value[0]) is str and value[0] == _TAG:
        return (tuple if value[1] == "tuple" else _REBUILD[value[1]])(*map(_rebuild, value[2:]))
    return kind(map(_rebuild, value)) if kind in (list, tuple) else value


def _flat_dtype(name: str) -> np.dtype:
    if (dtype := np.dtype(name)).hasobject:  # the bytes would be taken for pointers
        raise TypeError(name)
    return dtype
