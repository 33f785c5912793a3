"""Whether a gradient that a hook was given may be kept, by the rule with which autograd itself keeps or copies one."""

import sys
from functools import cache

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from .private import graphs_reuse_memory, use_count


def is_only_holder(grads: tuple[Tensor | None, ...]) -> bool:
    """Whether nothing but autograd refers to the one gradient in a pre-hook's argument, or will overwrite it."""
    return type(grads[0]) is Tensor and _holders(grads) == holders_of_a_fresh_gradient() and not graphs_reuse_memory()


def _holders(grads: tuple[Tensor | None, ...]) -> tuple[int, int]:
    """In Python and in C++."""
    return sys.getrefcount(grads[0]), use_count(grads[0])


@cache
def holders_of_a_fresh_gradient() -> tuple[int, int]:
    """Measured, as it differs between versions of torch and of Python. Call it once outside any backward."""
    seen = []
    with torch.inference_mode(False), torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
        leaf = torch.ones(2, device="cpu", requires_grad=True)
        node = get_gradient_edge(leaf).node
        node.register_prehook(lambda grads: seen.append(_holders(grads)))
        (leaf * 2).sum().backward()
    return seen[0]
