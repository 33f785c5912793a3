"""`estimate`: the bytes that `Optimizer` would take, from a plan that is never carried out."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ._optimizer import Optimizer
from ._plan.footprint import Estimate, with_advice
from ._plan.settings import one_of
from ._plan.validate import imagine_plan


def estimate(
    model: nn.Module | Sequence[nn.Module], *, ranks: int = 1, accumulating: bool = False, **options: Any
) -> Estimate:
    """Bytes on a rank by kind, for AdamW on a GPU, without allocating or communicating.

    >>> layer = torch.nn.Linear(1024, 1024, bias=False, device="meta", dtype=torch.bfloat16)
    >>> print(estimate(layer, moments="packed").total // 2**20)
    8

    Args:
        model: a module or a list of them, which may be on the meta device. What requires a gradient is trained.
        ranks: how many data-parallel ranks there are.
        accumulating: whether a step has several micro-batches.
        options: keywords of `Optimizer`. `precision` is "bf16" unless it is given.

    The result prints as a table. `.total` is the bytes on the device, and `.host` those in pinned host memory.
    """
    if type(ranks) is not int or ranks < 1:
        raise ValueError(f"ranks must be a whole number from 1, not {ranks!r}.")
    one_of("accumulating", accumulating, (True, False))
    for name in ("mesh", "placements", "tied"):
        if options.get(name) is not None:
            raise ValueError(
                f"estimate cannot follow {name} without the other ranks. Leave it out, and pass one rank's part of "
                "the model with the number of data-parallel ranks."
            )
    call = inspect.signature(Optimizer).bind(model, None, **{"precision": "bf16"} | options)
    call.apply_defaults()
    return with_advice(imagine_plan(call.arguments, ranks, torch.device("cuda", 0)), accumulating)
