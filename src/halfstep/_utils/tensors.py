"""Small operations on any tensor."""

import zlib
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from .private import cpu_capabilities, leaves, map_leaves

HALVES = (torch.bfloat16, torch.float16)
_HASHED_AT_ONCE, _ODD = 2**20, 0x2545F4914F6CDD1D


def as_bytes(tensor: Tensor) -> Tensor:
    """The elements in row-major order: the tensor's own memory, if it is contiguous."""
    return tensor.detach().to_dense().contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def checksum(tensor: Tensor) -> int:
    return zlib.crc32(as_bytes(tensor).cpu().numpy().data)


def fingerprint(tensor: Tensor) -> Tensor:
    """A checksum of a flat tensor of floats that stays on its device."""
    total = tensor.new_zeros((), dtype=torch.int64)
    for part in _bits(tensor).split(_HASHED_AT_ONCE):
        mixed = (part + (torch.arange(len(part), device=part.device) << 32)) * _ODD
        total = total * _ODD + ((mixed ^ (mixed >> 29)) * _ODD).sum()
    return total


def same_bits(one: Tensor, other: Tensor) -> bool:
    return _bits(one).equal(_bits(other))


def _bits(floats: Tensor) -> Tensor:
    return floats.view(torch.int32 if floats.itemsize == 4 else torch.int16)


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_quantized


def unexpanded(tensor: Tensor) -> tuple[slice, ...]:
    """An index that takes each element of an expanded tensor once, so that it can be written."""
    return tuple(slice(0, 1) if stride == 0 else slice(None) for stride in tensor.stride())


def overflowed(values: Tensor, cast: Tensor) -> bool:
    return cast.dtype != values.dtype and bool((cast.float().isinf() & values.isfinite().cpu()).any())


def copied(value: Any, device: torch.device | str | None = None) -> Any:
    """Nested containers, with copies of their tensors."""
    return map_leaves(Tensor, lambda tensor: tensor.detach().to(device or tensor.device, copy=True), value)


def bytes_in(value: Any) -> int:
    return sum(leaf.numel() * leaf.element_size() for leaf in leaves(value) if isinstance(leaf, Tensor))


def has_instructions_for(dtype: torch.dtype) -> bool:
    """Whether this processor multiplies matrices of `dtype` itself, rather than by slow emulation."""
    names = {
        torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"),
        torch.float16: ("avx512_fp16", "amx_fp16", "fp16_arith"),
    }
    capabilities = cpu_capabilities()
    return dtype not in names or any(capabilities.get(name) for name in names[dtype])


def is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)
