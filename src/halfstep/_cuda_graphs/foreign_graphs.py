"""A wrapped model's backward cannot run in the user's own CUDA graph. This says so before CUDA fails on it."""

from collections.abc import Callable
from typing import Any

import torch

from .._grads.accumulation import Accumulation
from .._pickled import pickled_as
from .._plan.plan import Plan
from .._utils.patches import Link, Undo


def refuse_foreign_graphs(plan: Plan, accumulation: Accumulation, undo: Undo) -> None:
    for _, root in plan.model.roots if plan.device.type == "cuda" else ():
        undo.patch(root, "forward", _forward, undo.link(accumulation))


@pickled_as("refuse_foreign_graph")
def _forward(run: Callable[..., Any], link: Link[Accumulation], /, *args: Any, **kwargs: Any) -> Any:
    if torch.is_grad_enabled():
        link.call("refuse_foreign_graph")
    return run(*args, **kwargs)
