"""Lets fp32 inputs meet 16-bit weights under the CPU's autocast wherever they may under CUDA's.

torch keeps one kernel for the whole process, so these pass on, untouched, every call that torch would accept.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from .._utils.private import leaves, map_leaves, past_cpu_autocast, running_backward
from .._utils.tensors import HALVES

# Operators that CUDA's autocast knows and the CPU's does not. Norms already take 16-bit inputs with fp32 weights.
_NORMS = ("layer_norm", "group_norm", "rms_norm")
_ONE_DTYPE = ("addmv", "bilinear", "cross", "dot", "linalg_multi_dot", "mv", "scatter_add", "tensordot")
_in_forward = ContextVar("in_forward", default=False)


@contextmanager
def promoting() -> Iterator[None]:
    token = _in_forward.set(True)
    try:
        yield
    finally:
        _in_forward.reset(token)


@cache
def promote_on_the_cpu() -> torch.library.Library:
    """The library is returned so that the cache keeps it alive: copies of a model need it after `unwrap` too."""
    library = torch.library.Library("aten", "IMPL")
    refusals = dict.fromkeys(_NORMS, _norm_refuses) | dict.fromkeys(_ONE_DTYPE, _are_mixed)
    for name, refuses in (refusals | {"index_put": _index_put_refuses}).items():
        kernel = partial(_run, getattr(torch.ops.aten, name).default, refuses)
        library.impl(name, kernel, "AutocastCPU", with_keyset=True)
    return library


def _run(operator: Any, refuses: Callable[..., bool], keys: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    # Compiled code cannot set a flag, so there halfstep's autocast is known by having no cache. Checkpointing
    # repeats in backward only what the forward has let through.
    is_ours = _in_forward.get() or not torch.is_autocast_cache_enabled() or running_backward() >= 0
    if not (is_ours and refuses(*args)):
        return past_cpu_autocast(operator, keys, *args, **kwargs)
    args = map_leaves(Tensor, lambda tensor: tensor.float() if tensor.dtype in HALVES else tensor, args)
    torch.set_autocast_enabled("cpu", False)
    try:
        return operator(*args, **kwargs)
    finally:
        torch.set_autocast_enabled("cpu", True)


def _are_mixed(*args: Any) -> bool:
    dtypes = {leaf.dtype for leaf in leaves(args) if isinstance(leaf, Tensor)}
    return torch.float32 in dtypes and not dtypes.isdisjoint(HALVES)


def _norm_refuses(*args: Any) -> bool:
    return args[0].dtype == torch.float32 and _are_mixed(*args)


def _index_put_refuses(*args: Any) -> bool:
    """One value under one mask is a fill, which takes any type."""
    target, indices, values, *accumulate = args
    are_masks = [index.dtype in (torch.bool, torch.uint8) for index in indices if index is not None]
    return _are_mixed(target, values) and not (are_masks == [True] and values.numel() == 1 and not any(accumulate))
