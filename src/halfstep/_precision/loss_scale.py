"""The loss scale: its settings and its state. `_kernels/decision.py` moves it, on the device."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import torch

from .._kernels.decision import Given, Scaler
from .._pickled import pickled_as
from .._utils.tensors import is_number
from .._utils.uploads import upload

# With a bound lifted, the scale and its inverse must still be ordinary fp32 numbers.
_SMALLEST, _LARGEST = 2.0**-100, 2.0**100


@pickled_as("LossScale")
@dataclass(frozen=True)
class LossScale:
    """Settings of a dynamic loss scale.

    Every overflow skips its step. The scale shrinks by `backoff_factor` after `backoff_after` overflows
    in a row, and grows by `growth_factor` after `growth_interval` clean steps in a row. When it would
    have to shrink and already stands at `min_scale`, every rank raises. `None` lifts a bound.
    """

    init_scale: float = 2.0**16
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    growth_interval: int = 2000
    backoff_after: int = 1
    min_scale: float | None = 2.0**-14
    max_scale: float | None = 2.0**24

    def __post_init__(self) -> None:
        def require(name: str, holds: bool, what: str) -> None:
            if not holds:
                raise ValueError(f"LossScale's {name} must be {what}, not {getattr(self, name)!r}.")

        for name in ("init_scale", "growth_factor", "backoff_factor", "min_scale", "max_scale"):
            value = getattr(self, name)
            lifted = value is None and name in ("min_scale", "max_scale")
            require(name, lifted or (is_number(value) and 0 < value < math.inf), "a positive, finite number")
        for name in ("growth_interval", "backoff_after"):
            value = getattr(self, name)
            require(name, is_number(value) and value > 0 and isinstance(value, Integral), "a positive integer")
        require("growth_factor", self.growth_factor >= 1, "at least 1")
        require("backoff_factor", self.backoff_factor < 1, "below 1")
        low, high = _bounds_of(self)
        require("init_scale", low <= self.init_scale <= high, f"between min_scale={low} and max_scale={high}")


def _bounds_of(rule: LossScale) -> tuple[float, float]:
    return rule.min_scale or _SMALLEST, rule.max_scale or _LARGEST


class ScaleState:
    def __init__(self, setting: LossScale | float | None, precision: torch.dtype, device: torch.device) -> None:
        self.is_on, self._fp16 = setting is not None, precision == torch.float16
        self.dynamic = setting if isinstance(setting, LossScale) else None
        initial = setting.init_scale if isinstance(setting, LossScale) else setting or 1.0
        self.numbers = upload([initial, 0, 0, 1], device)  # the step's kernel moves them in place
        self.value, self.reference = self.numbers[Scaler.SCALE], self.numbers[Scaler.REFERENCE]

    def rule(self) -> tuple[float, ...]:
        """For the kernel, from `Given.DYNAMIC` on."""
        if (rule := self.dynamic) is None:
            return (0,) * (Given.LIMITS - Given.DYNAMIC)
        factors, counts = (rule.growth_factor, rule.backoff_factor), (rule.growth_interval, rule.backoff_after)
        return 1, *factors, *counts, rule.min_scale or 0, *_bounds_of(rule)

    def describe(self) -> dict[str, Any]:
        numbers = zip(("scale", "clean_steps", "overflows", "reference"), self.numbers.tolist())
        return {"dynamic": self.dynamic is not None, **dict(numbers)}

    def restore(self, run: Mapping[str, Any]) -> None:
        """A static scale is a setting and stays. A dynamic one continues from a dynamic one, within its own bounds."""
        if (rule := self.dynamic) and run["dynamic"]:
            scale = min(max(run["scale"], rule.min_scale or 0), rule.max_scale or run["scale"])
            self.numbers[: Scaler.REFERENCE] = upload([scale, run["clean_steps"], run["overflows"]], self.value.device)
        if self._fp16:
            self.reference.fill_(run["reference"])
