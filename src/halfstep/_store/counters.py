"""The few numbers that belong to the whole run: the count of steps, the seed, and the loss scale."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._plan.loss_scale import LossScale, bounds_of
from .._plan.plan import Plan
from .._torch.device import upload

# Under fp16, weights this far below their reference have flushed the gradient towards zero.
_UNDERFLOW = 2.0**-12


class Counters:
    def __init__(self, plan: Plan) -> None:
        self.scaler = Scaler(plan.settings.loss_scale, plan.settings.precision == torch.float16, plan.device)
        self.seed, self.steps = plan.seed, 0
        self.loaded_alone = False  # a stock state dict, without communication, since the last step

    @property
    def draw(self) -> int:
        """What this step's stochastic rounding draws on."""
        return (self.seed * 0x9E3779B1 % (2**31 - 1) + self.steps) % 2**31

    def describe(self) -> dict[str, Any]:
        scaler = self.scaler
        numbers = torch.stack([scaler.scale, scaler.clean_steps, scaler.overflows, scaler.reference]).tolist()
        return {
            "steps": self.steps,
            "seed": self.seed,
            "dynamic": scaler.dynamic is not None,
            **dict(zip(("scale", "clean_steps", "overflows", "reference"), numbers)),
        }

    def restore(self, run: Mapping[str, Any]) -> None:
        """A static scale is a setting and stays. A dynamic one continues from a dynamic one, within its own bounds."""
        self.steps, self.seed = run["steps"], run["seed"]
        scaler, device = self.scaler, self.scaler.scale.device
        if (rule := scaler.dynamic) and run["dynamic"]:
            scale = min(max(run["scale"], rule.min_scale or 0), rule.max_scale or run["scale"])
            counts = run["clean_steps"], run["overflows"]
            scaler.scale, scaler.clean_steps, scaler.overflows = upload([scale, *counts], device)
        if scaler.fp16:
            (scaler.reference,) = upload([run["reference"]], device)


class Scaler:
    """What losses are multiplied by. Its tensors are replaced, never written, so a report may keep them."""

    def __init__(self, setting: LossScale | float | None, fp16: bool, device: torch.device) -> None:
        self.active = setting is not None
        self.dynamic = setting if isinstance(setting, LossScale) else None
        self.fp16 = fp16
        initial = setting.init_scale if isinstance(setting, LossScale) else setting or 1.0
        # Under fp16 a weight is divided by `reference`, a power of two near a rank's last total.
        self.scale, self.clean_steps, self.overflows, self.reference = upload([initial, 0, 0, 1], device)

    def underflowed(self, weight_per_rank: Tensor) -> Tensor:
        if not self.fp16:
            return torch.zeros_like(weight_per_rank, dtype=torch.bool)
        return weight_per_rank < self.reference * _UNDERFLOW

    def follow_weights(self, weight_per_rank: Tensor) -> None:
        if self.fp16:
            nearest = weight_per_rank.log2().round().exp2()
            self.reference = torch.where(weight_per_rank > 0, nearest, self.reference)

    def advance(self, overflow: Tensor, counts: Tensor) -> Tensor:
        """Move the scale after a step, if that step `counts`. Returns whether it is stuck at its minimum."""
        rule = self.dynamic
        if rule is None:
            return torch.zeros_like(overflow)
        overflows = torch.where(counts, (self.overflows + 1) * overflow, self.overflows)
        clean_steps = torch.where(counts, (self.clean_steps + 1) * ~overflow, self.clean_steps)
        shrink, grow = overflows >= rule.backoff_after, clean_steps >= rule.growth_interval
        stuck = shrink & (self.scale <= (rule.min_scale or 0))
        scale = torch.where(shrink, self.scale * rule.backoff_factor, self.scale)
        scale = torch.where(grow, scale * rule.growth_factor, scale)
        self.scale = scale.clamp(*bounds_of(rule))
        self.overflows, self.clean_steps = overflows * ~shrink, clean_steps * ~grow
        return stuck
