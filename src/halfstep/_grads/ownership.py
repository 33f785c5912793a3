"""Whether a gradient that a hook was given may be kept: only if nothing else can reach its memory."""

from functools import cache

import torch
from torch.autograd.graph import get_gradient_edge

from .._utils.private import holders


@cache
def holders_of_fresh_gradients() -> set[object]:
    """What `holders(grads)` gives in a pre-hook, if nothing but autograd refers to that gradient.

    It is measured, as it differs between versions of torch and of Python. Call this outside any backward.
    """
    seen: set[object] = set()
    with torch.inference_mode(False), torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
        leaf = torch.ones(2, 2, device="cpu", requires_grad=True)
        node = get_gradient_edge(leaf).node
        node.register_prehook(lambda grads: seen.add(holders(grads)))
        (leaf * 2).sum().backward()
        (leaf.t() * 2).sum().backward()  # a view, as a linear layer's is
    return seen - {None}
