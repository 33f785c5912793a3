"""The settings of a dynamic loss scale."""

import math
from dataclasses import dataclass
from numbers import Integral, Real

# With a bound lifted, the scale and its inverse must still be ordinary fp32 numbers.
_SMALLEST, _LARGEST = 2.0**-100, 2.0**100


def is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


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
        low, high = bounds_of(self)
        require("init_scale", low <= self.init_scale <= high, f"between min_scale={low} and max_scale={high}")


def bounds_of(rule: LossScale) -> tuple[float, float]:
    return rule.min_scale or _SMALLEST, rule.max_scale or _LARGEST
