"""The few numbers that belong to the whole run: the count of steps, the seed, and the loss scale."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .._plan.plan import Plan
from .._plan.settings import LossScale, bounds_of
from .._torch.tensors import upload

# Under fp16, weights this far below their reference have flushed the gradient towards zero.
_UNDERFLOW = 2.0**-12


class Counters:
    """Tensors are replaced, never written, so a report may keep them."""

    def __init__(self, plan: Plan) -> None:
        self.seed, self.steps = plan.seed, 0
        self.loaded_alone = False  # a stock state dict, without communication, since the last step
        self.torn: str | None = None  # what was changing weights and state, and did not finish
        setting, self._fp16 = plan.settings.loss_scale, plan.settings.precision == torch.float16
        self.scales = setting is not None
        self.dynamic = setting if isinstance(setting, LossScale) else None
        initial = setting.init_scale if isinstance(setting, LossScale) else setting or 1.0
        # Under fp16 a weight is divided by `reference`, a power of two near a rank's last total.
        self.scale, self.clean_steps, self.overflows, self.reference = upload([initial, 0, 0, 1], plan.device)

    @property
    def draw(self) -> int:
        """What this step's stochastic rounding draws on."""
        return (self.seed * 0x9E3779B1 % (2**31 - 1) + self.steps) % 2**31

    @contextmanager
    def changing(self, what: str) -> Iterator[None]:
        """Around writes to weights and state that are right only once all are done."""
        self.torn = what
        yield
        self.torn = None

    def require_whole(self) -> None:
        if self.torn:
            raise RuntimeError(
                f"An error or a signal stopped {self.torn} halfway, so some weights and state are new and some are "
                "old. Call opt.load(path) on every rank, to go on from a checkpoint."
            )

    def describe(self) -> dict[str, Any]:
        numbers = torch.stack([self.scale, self.clean_steps, self.overflows, self.reference]).tolist()
        return {
            "steps": self.steps,
            "seed": self.seed,
            "dynamic": self.dynamic is not None,
            **dict(zip(("scale", "clean_steps", "overflows", "reference"), numbers)),
        }

    def restore(self, run: Mapping[str, Any]) -> None:
        """A static scale is a setting and stays. A dynamic one continues from a dynamic one, within its own bounds."""
        self.steps, self.seed = run["steps"], run["seed"]
        if (rule := self.dynamic) and run["dynamic"]:
            scale = min(max(run["scale"], rule.min_scale or 0), rule.max_scale or run["scale"])
            counts = run["clean_steps"], run["overflows"]
            self.scale, self.clean_steps, self.overflows = upload([scale, *counts], self.scale.device)
        if self._fp16:
            (self.reference,) = upload([run["reference"]], self.scale.device)

    def follow_weights(self, weight_per_rank: Tensor) -> Tensor:
        """Move the reference. Returns whether the step has enough weight to count."""
        counts = weight_per_rank > 0
        if not self._fp16:
            return counts
        underflowed = weight_per_rank < self.reference * _UNDERFLOW
        self.reference = torch.where(counts, weight_per_rank.log2().round().exp2(), self.reference)
        return counts & ~underflowed

    def advance(self, overflow: Tensor, counts: Tensor) -> Tensor:
        """Move the scale after a step, if that step `counts`. Returns whether it is stuck at its minimum."""
        rule = self.dynamic
        if rule is None:
            return torch.zeros_like(overflow)
        overflows = torch.where(counts, (self.overflows + 1) * overflow, self.overflows)
        clean_steps = torch.where(counts, (self.clean_steps + 1) * ~overflow, self.clean_steps)
        shrink, grow = counts & (overflows >= rule.backoff_after), counts & (clean_steps >= rule.growth_interval)
        stuck = shrink & (self.scale <= (rule.min_scale or 0))
        scale = torch.where(shrink, self.scale * rule.backoff_factor, self.scale)
        scale = torch.where(grow, scale * rule.growth_factor, scale)
        self.scale = scale.clamp(*bounds_of(rule))
        self.overflows, self.clean_steps = overflows * ~shrink, clean_steps * ~grow
        return stuck
