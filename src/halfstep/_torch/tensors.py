"""Small operations on any tensor, whatever its layout."""

import zlib
from typing import Any

import torch
from torch import Tensor

HALVES = (torch.bfloat16, torch.float16)


def as_bytes(tensor: Tensor) -> Tensor:
    """The elements in row-major order: the tensor's own memory, if it is contiguous."""
    return tensor.detach().to_dense().contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def checksum(tensor: Tensor) -> int:
    return zlib.crc32(as_bytes(tensor).cpu().numpy().data)


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_quantized


def unexpanded(tensor: Tensor) -> tuple[slice, ...]:
    """An index that takes each element of an expanded tensor once, so that it can be written."""
    return tuple(slice(0, 1) if stride == 0 else slice(None) for stride in tensor.stride())


def overflowed(values: Tensor, cast: Tensor) -> bool:
    return cast.dtype != values.dtype and bool((cast.float().isinf() & values.isfinite().cpu()).any())


def copied(value: Any, device: torch.device | str | None = None) -> Any:
    """Nested lists, tuples and dicts, with copies of their tensors."""
    if isinstance(value, Tensor):
        return value.detach().to(device or value.device, copy=True)
    if type(value) in (list, tuple):
        return type(value)(copied(item, device) for item in value)
    return {key: copied(item, device) for key, item in value.items()} if type(value) is dict else value


def leaves(value: Any) -> list[Any]:
    """The items of nested lists, tuples and dicts."""
    if not isinstance(value, list | tuple | dict):
        return [value]
    return [leaf for item in (value.values() if isinstance(value, dict) else value) for leaf in leaves(item)]


def bytes_in(value: Any) -> int:
    return sum(leaf.numel() * leaf.element_size() for leaf in leaves(value) if isinstance(leaf, Tensor))
