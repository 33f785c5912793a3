"""The few numbers that belong to the whole run: the count of steps, the seed, and the loss scale."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from .._kernels.decision import Scaler
from .._kernels.interface import Draw
from .._plan.plan import Plan
from .._plan.settings import LossScale, read_decay
from .._utils.uploads import before_replay, changing_number, upload


class Counters:
    def __init__(self, plan: Plan) -> None:
        self.seed, self.steps = plan.seed, 0
        self.loaded_alone = False  # a stock state dict, without communication, since the last step
        self.torn: str | None = None  # what was changing weights and state, and did not finish
        setting, self._fp16 = plan.settings.loss_scale, plan.settings.precision == torch.float16
        self.scales = setting is not None
        self.dynamic = setting if isinstance(setting, LossScale) else None
        initial = setting.init_scale if isinstance(setting, LossScale) else setting or 1.0
        self.skip_norm_above, self._decay = plan.settings.skip_norm_above, plan.settings.ema_decay
        # For the average, the steps that were not skipped. The device has yet to say so of the last.
        self._taken, self._undecided = 0, deque[Callable[[], bool]]()
        self._rest = -1, 0.0
        self.scaler = upload([initial, 0, 0, 1], plan.device)  # the step's kernel moves it in place
        self.scale, self.reference = self.scaler[Scaler.SCALE], self.scaler[Scaler.REFERENCE]

    def draw(self, *occasion: int) -> Draw:
        """What this step's stochastic rounding draws on: the update's, or that of another occasion."""

        def now() -> int:
            draw = (self.seed * 0x9E3779B1 % (2**31 - 1) + self.steps) % 2**31
            return hash((draw, *occasion)) % 2**31 if occasion else draw

        return changing_number(now)

    def count_step(self) -> None:
        before_replay(lambda: setattr(self, "steps", self.steps + 1))

    def note_outcome(self, skipped: Callable[[], bool]) -> None:
        if self._decay is not None:
            self._count_taken(but_last=1)
            self._undecided.append(skipped)

    def ema_rest(self) -> float:
        """1 - ema_decay, for this step. A function is asked once for each count."""
        if not callable(self._decay):
            return 0.0 if self._decay is None else 1 - self._decay
        if (taken := self._count_taken()) != self._rest[0]:
            self._rest = taken, 1 - read_decay(f"ema_decay({taken})", self._decay(taken))
        return self._rest[1]

    def forget_ema(self) -> None:
        self._taken, self._undecided = 0, deque()

    def _count_taken(self, but_last: int = 0) -> int:
        while len(self._undecided) > but_last:
            self._taken += not self._undecided.popleft()()
        return self._taken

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
        return {
            "steps": self.steps,
            "seed": self.seed,
            "dynamic": self.dynamic is not None,
            **dict(zip(("scale", "clean_steps", "overflows", "reference"), self.scaler.tolist())),
            **({} if self._decay is None else {"averaged": self._count_taken()}),
        }

    def restore(self, run: Mapping[str, Any]) -> None:
        """A static scale is a setting and stays. A dynamic one continues from a dynamic one, within its own bounds."""
        self.steps, self.seed = run["steps"], run["seed"]
        self._taken, self._undecided = run.get("averaged", 0), deque()
        if (rule := self.dynamic) and run["dynamic"]:
            scale = min(max(run["scale"], rule.min_scale or 0), rule.max_scale or run["scale"])
            self.scaler[: Scaler.REFERENCE] = upload([scale, run["clean_steps"], run["overflows"]], self.scale.device)
        if self._fp16:
            self.reference.fill_(run["reference"])
