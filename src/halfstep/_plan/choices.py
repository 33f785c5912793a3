"""The settings that save memory, in the order in which to try them. All advice about memory comes from here."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, product
from operator import or_
from typing import Any

import torch

from .moments import can_pack
from .plan import Plan

Options = dict[str, Any]

# Each gives up some precision, on top of those before it. Only the last gives up exact masters.
LOSSY = [("storage", "master"), ("moments", "packed"), ("grad_dtype", torch.bfloat16), ("storage", "stochastic")]
# Each is slower than the one before, and changes no result.
OFFLOADS: list[Options] = [{}, {"offload": True}, {"offload_gradients": True}]


def choices(plan: Plan, stages: Sequence[Options] = ({},), outputs: Sequence[Options] = ({},)) -> Iterator[Options]:
    """Changes to the plan's settings: the most exact first, and among those the fastest."""
    weights = [named.tensor for named in plan.tensors.values() if named.is_parameter]
    is_open: dict[Any, bool] = {
        "master": plan.settings.storage == "auto" and any(weight.dtype == torch.float32 for weight in weights),
        "packed": can_pack(plan.optimizers),
        "stochastic": plan.settings.storage in ("auto", "master") and plan.settings.precision == torch.bfloat16,
    }
    steps = [{k: v} for k, v in LOSSY if is_open.get(v, True) and getattr(plan.settings, k) != v]
    for lossy, offload, stage, output in product(accumulate(steps, or_, initial=Options()), OFFLOADS, stages, outputs):
        zero_stage = stage.get("zero_stage") or plan.optimizers.stage
        if "offload_gradients" not in offload or not plan.settings.why_not_offload_gradients(zero_stage):
            yield lossy | offload | stage | output


def spelled(options: Options, between: str = ", ") -> str:
    return between.join(f"{name}={value!r}" for name, value in options.items())
