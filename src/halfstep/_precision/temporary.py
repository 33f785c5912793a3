"""`temporary_weights`: keep the weights, let anything happen to them, and put them back."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._fsdp.units import sharded_units
from .._plan.plan import Plan
from .._utils.patches import Link
from .._utils.private import local_part, point_at
from .._utils.tensors import unexpanded


@contextmanager
def keeping_weights(plan: Plan) -> Iterator[None]:
    """Frozen weights, which may be most of the model, are kept on the host."""
    with ExitStack() as stack:
        torch.clear_autocast_cache()
        stack.callback(torch.clear_autocast_cache)
        keeper = _BufferKeeper(stack)
        kept = set()
        for module in plan.model.distinct_modules():
            for name, tensor in module.named_parameters(recurse=False, remove_duplicate=False):
                stack.callback(_put_in_module, module, name, tensor)
                if id(tensor) not in kept:
                    kept.add(id(tensor))
                    _keep(stack, tensor, plan.device if id(tensor) in plan.trained else "cpu")
            for name, buffer in module.named_buffers(recurse=False):
                stack.callback(_undo_cast, module, name, buffer)
            if next(module.buffers(recurse=False), None) is not None:
                stack.callback(module.register_load_state_dict_pre_hook(partial(Link(keeper).call, "keep")).remove)
        for unit in sharded_units(plan.model):
            stack.callback(unit.reshard)  # first, or edits to its gathered weights would follow the old values
        yield


class _BufferKeeper:
    """A buffer that is loaded belongs with the weights that it came with. What a forward does to one stays."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack

    def keep(self, module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        for name, buffer in module.named_buffers(recurse=False):
            if prefix + name in state:
                self._stack.callback(_put_in_module, module, name, buffer)
                _keep(self._stack, buffer, "cpu")


def _keep(stack: ExitStack, tensor: Tensor, place: torch.device | str) -> None:
    memory = local_part(tensor).detach()
    stack.callback(_put_back, tensor, memory, memory.to(place, copy=True))


def _put_back(tensor: Tensor, memory: Tensor, values: Tensor) -> None:
    with torch.inference_mode(memory.is_inference()), torch.no_grad():
        if type(memory) is Tensor and memory.layout == torch.strided:
            memory[unexpanded(memory)].copy_(values[unexpanded(memory)])
        else:
            memory.copy_(values)
        point_at(tensor, memory)


def _put_in_module(module: nn.Module, name: str, tensor: Tensor) -> None:
    if getattr(module, name, None) is not tensor:
        setattr(module, name, tensor)


def _undo_cast(module: nn.Module, name: str, buffer: Tensor) -> None:
    now = getattr(module, name, None)
    if isinstance(now, Tensor) and (now.dtype, now.device) != (buffer.dtype, buffer.device):
        setattr(module, name, buffer)
