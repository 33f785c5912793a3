"""Whether a gradient that a hook was given may be kept: only if nothing else can reach its memory."""

from functools import cache
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge

from .private import graphs_reuse_memory, holders, is_plain_memory


def is_only_holder(grads: tuple[Any, ...]) -> bool:
    """Whether nothing but autograd refers to the one gradient in a pre-hook's argument, or will overwrite it."""
    return is_plain_memory(grads[0]) and holders(grads[0]) in holders_of_fresh_gradients() and not graphs_reuse_memory()


@cache
def holders_of_fresh_gradients() -> set[tuple[int, ...]]:
    """Measured, as it differs between versions of torch and of Python. Call it once outside any backward."""
    seen: set[tuple[int, ...]] = set()
    with torch.inference_mode(False), torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
        leaf = torch.ones(2, 2, device="cpu", requires_grad=True)
        node = get_gradient_edge(leaf).node
        node.register_prehook(lambda grads: seen.add(holders(grads[0])))
        (leaf * 2).sum().backward()
        (leaf.t() * 2).sum().backward()  # a view, as a linear layer's is
    return seen
