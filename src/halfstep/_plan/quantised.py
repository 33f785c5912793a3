"""Optimizers whose quantised state is known, before any step, not to survive a checkpoint."""

import math
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .._utils.private import local_part
from .._utils.tensors import leaves
from .plan import Plan

_TORCHAO_CLASSES = {rule + code for rule in ("Adam", "AdamW") for code in ("8bit", "4bit", "Fp8")}
_TORCHAO_LEAST_SIZE = 4096  # smaller tensors get plain state


def refuse_quantised_state(plan: Plan) -> None:
    for param in plan.params:
        optimizer = plan.optimizers.stock[param.flat.family.optimizer]
        if type(optimizer).__module__.startswith("torch.optim."):
            continue
        refuse_subclasses(optimizer, param.name, optimizer.state.get(param.tensor, {}))
        if param.size >= _TORCHAO_LEAST_SIZE and _is_quantised_by_torchao(optimizer):
            raise _in_a_subclass(optimizer, param.name)
        if param.owned_size < math.prod(param.role.shape) and _is_quantised_by_bitsandbytes(
            optimizer, param.owned_size
        ):
            raise not_by_element(optimizer, param.name, "absmax1")


def refuse_subclasses(optimizer: Optimizer, name: str, state: dict[str, Any]) -> None:
    """Those that compute their own operations have no plain elements to save."""
    for leaf in map(local_part, leaves(state)):
        if isinstance(leaf, Tensor) and type(leaf).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise _in_a_subclass(optimizer, name)


def not_by_element(optimizer: Optimizer, name: str, key: str) -> ValueError:
    return ValueError(
        f"{type(optimizer).__name__}'s state {key!r} for {name!r} is neither one value for each element nor the same "
        "on the ranks that share the parameter, so a checkpoint could not resume it. Pass update_scope='parameter' "
        "or, for a weight that the mesh splits, use an element-wise optimizer such as torch.optim.AdamW."
    )


def _in_a_subclass(optimizer: Optimizer, name: str) -> TypeError:
    return TypeError(
        f"{type(optimizer).__name__} keeps its state for {name!r} in a tensor subclass, which a checkpoint cannot "
        "hold. Use an optimizer whose state is plain tensors: torch.optim.AdamW or, for 8-bit state, bitsandbytes' "
        "AdamW8bit with update_scope='parameter'."
    )


def _is_quantised_by_torchao(optimizer: Optimizer) -> bool:
    return any(k.__module__.startswith("torchao.") and k.__name__ in _TORCHAO_CLASSES for k in type(optimizer).__mro__)


def _is_quantised_by_bitsandbytes(optimizer: Optimizer, size: int) -> bool:
    if not any(kind.__module__.startswith("bitsandbytes.") for kind in type(optimizer).__mro__):
        return False
    settings = getattr(optimizer, "args", None)
    return getattr(settings, "optim_bits", 32) == 8 and size >= max(1, getattr(settings, "min_8bit_size", 0))
