"""`estimate` and `choose`: the bytes that `Optimizer` would take, from plans that are never carried out."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from ._fitting.budget import Budget, plan_for
from ._fitting.peak import at_the_peak
from ._fitting.trace import trace
from ._plan.footprint import Estimate, with_advice
from ._plan.settings import one_of
from ._utils.tensors import is_number


def estimate(
    model: nn.Module | Sequence[nn.Module],
    step: Callable[[Any], Tensor] | None = None,
    *,
    ranks: int = 1,
    accumulating: bool = False,
    optimizer: str = "adamw",
    **options: Any,
) -> Estimate:
    """Bytes on a rank by kind, on a GPU, without allocating or communicating.

    >>> import torch
    >>> layer = torch.nn.Linear(1024, 1024, bias=False, device="meta", dtype=torch.bfloat16)
    >>> print(estimate(layer, moments="packed").total // 2**20)
    8

    Args:
        model: a module or a list of them, which may be on the meta device. What requires a gradient is trained.
        step: is given a copy of the model that has no memory, runs one micro-batch's forward, and returns its loss.
            The result is then the peak of a step, with activations. The model's outputs count as kept.
        ranks: how many data-parallel ranks there are.
        accumulating: whether a step has several micro-batches.
        optimizer: "adamw", or "muon" for what `muon_with_adamw` gives.
        options: keywords of `Optimizer`. `precision` is "bf16" unless it is given.

    The result prints as a table. `.total` is the bytes on the device, and `.host` those in pinned host memory.
    """
    _check(step, ranks, accumulating)
    for name in ("mesh", "placements", "tied"):
        if options.get(name) is not None:
            raise ValueError(
                f"estimate cannot follow {name} without the other ranks. Leave it out, and pass one rank's part of "
                "the model with the number of data-parallel ranks."
            )
    plan = plan_for(model, ranks, options, one_of("optimizer", optimizer, ("adamw", "muon")) == "muon")
    lasting = with_advice(plan, accumulating)
    return lasting if step is None else at_the_peak(plan, lasting, trace(plan, step), accumulating)


def choose(
    model: nn.Module | Sequence[nn.Module],
    *,
    memory: float,
    host_memory: float | None = None,
    ranks: int = 1,
    step: Callable[[Any], Tensor] | None = None,
    accumulating: bool = False,
) -> dict[str, Any]:
    """Keywords for `Optimizer`, beside `precision="bf16"`, with which AdamW fits: the most exact, and then the fastest.

    Args:
        memory: the bytes of each card, of which an allowance is left for CUDA.
        host_memory: the bytes of each host, which has up to 8 of the ranks. None sets no limit.

    The other arguments are those of `estimate`. Without `step`, no room is left for activations. If nothing fits, a
    ValueError gives the nearest settings.
    """
    _check(step, ranks, accumulating)
    for name, size in (("memory", memory), ("host_memory", math.inf if host_memory is None else host_memory)):
        if not (is_number(size) and size >= 0):
            raise ValueError(f"{name} must be a number of bytes, such as 24 * 2**30, not {size!r}.")
    budget = Budget(model, memory, host_memory, ranks, step, accumulating)
    if (need := budget.choose()) is None:
        raise ValueError(budget.refusal())
    return need.options


def _check(step: Any, ranks: int, accumulating: bool) -> None:
    if not (step is None or callable(step)):
        raise TypeError(f"step must be a function that takes the model and returns its loss, not {step!r}.")
    if type(ranks) is not int or ranks < 1:
        raise ValueError(f"ranks must be a whole number from 1, not {ranks!r}.")
    one_of("accumulating", accumulating, (True, False))
