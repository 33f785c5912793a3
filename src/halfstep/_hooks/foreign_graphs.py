"""A wrapped model's backward cannot run in the user's own CUDA graph. This says so before CUDA fails on it."""

from collections.abc import Callable
from typing import Any

import torch

from .._gradients.window import Window
from .._pickled import pickled_as
from .._plan.plan import Plan
from .undo import Link, Undo


def refuse_foreign_graphs(plan: Plan, window: Window, undo: Undo) -> None:
    for _, root in plan.model.roots if plan.device.type == "cuda" else ():
        undo.patch(root, "forward", _forward, undo.link(window))


@pickled_as("refuse_foreign_graph")
def _forward(run: Callable[..., Any], link: Link[Window], /, *args: Any, **kwargs: Any) -> Any:
    if torch.is_grad_enabled():
        link.call("refuse_foreign_graph")
    return run(*args, **kwargs)
