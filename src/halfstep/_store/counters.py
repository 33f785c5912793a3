"""The few numbers that belong to the whole run: its steps, seed, loss scale and EMA decay, and any torn write."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from .._kernels.interface import Draw
from .._optim.ema import Decay
from .._plan.plan import Plan
from .._precision.loss_scale import ScaleState
from .._utils.tape import before_replay, changing_number


class Counters:
    def __init__(self, plan: Plan) -> None:
        self.seed, self.steps = plan.seed, 0
        self.loaded_alone = False  # a stock state dict, without communication, since the last step
        self.torn: str | None = None  # what was changing weights and state, and did not finish
        self.skip_norm_above = plan.settings.skip_norm_above
        self.loss_scale = ScaleState(plan.settings.loss_scale, plan.settings.precision, plan.device)
        self.ema_decay = Decay(plan.settings.ema_decay)

    def draw(self, *occasion: int) -> Draw:
        """What this step's stochastic rounding draws on: the update's, or that of another occasion."""

        def now() -> int:
            draw = (self.seed * 0x9E3779B1 % (2**31 - 1) + self.steps) % 2**31
            return hash((draw, *occasion)) % 2**31 if occasion else draw

        return changing_number(now)

    def count_step(self) -> None:
        before_replay(lambda: setattr(self, "steps", self.steps + 1))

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
        return {"steps": self.steps, "seed": self.seed, **self.loss_scale.describe(), **self.ema_decay.describe()}

    def restore(self, run: Mapping[str, Any]) -> None:
        self.steps, self.seed = run["steps"], run["seed"]
        self.loss_scale.restore(run)
        self.ema_decay.restore(run)
