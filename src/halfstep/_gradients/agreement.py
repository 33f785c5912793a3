"""What ranks tell each other on the host: one small array of facts, combined by a MAX all-reduce."""

import zlib
from collections.abc import Mapping
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import torch

from .._plan.plan import Plan
from .._torch.collectives import Team, raise_together
from .._torch.private import phase
from .ledger import NEVER, Ledger

Rules = Mapping[int, int]  # by id of a parameter group, a number that its other holders must have too


class Flag(IntEnum):
    """Facts about a rank's step."""

    ANNOUNCES = 0
    FAILED = 1
    WEIGHTED = 2
    UNWEIGHTED = 3
    PLAIN = 4  # a backward whose loss halfstep did not see
    UNSCALED = 5
    REPLACED = 6  # a scaled or weighted gradient, by assigning to p.grad
    CALL = 7  # a checksum of what the rank was asked to do
    MINUS_CALL = 8


class Row(IntEnum):
    """Facts about each parameter in the job. A minimum travels negated."""

    USED = 0
    UNSENT = 1
    ARRIVAL = 2
    LAST_DROP = 3
    RULE = 4  # a checksum of its group's options
    MINUS_FIRST_DROP = 5
    MINUS_FIRST_SENT = 6
    MINUS_RULE = 7


class Facts(NamedTuple):
    flags: np.ndarray
    rows: np.ndarray

    @property
    def used(self) -> np.ndarray:
        return self.rows[Row.USED] > 0


class Corrupted(RuntimeError):
    """The step's gradient cannot be repaired."""


class Agreement:
    def __init__(self, plan: Plan, host: Team, ledger: Ledger) -> None:
        self._names, self._params, self._host, self._ledger = plan.topology.trained, plan.params, host, ledger
        self.job_indices = np.array([param.role.index for param in plan.params], dtype=np.int64)
        self._announcements: list[Any] = []

    @property
    def idle(self) -> bool:
        return all(work.is_completed() for work in self._announcements)

    def announce(self) -> None:
        """Tell the others that a round begins, without waiting for them."""
        if self._host.size > 1:
            values, facts = self._blank()
            facts.flags[Flag.ANNOUNCES] = 1
            self._announcements.append(self._host.start_max(values))

    def exchange(self, call: str, flags: set[Flag], rules: Rules) -> Facts:
        with phase("halfstep.agree"):
            values, facts = self._blank()
            call_sum = zlib.crc32(call.encode()) % NEVER
            facts.flags[list(flags)], facts.flags[[Flag.CALL, Flag.MINUS_CALL]] = 1, (call_sum, -call_sum)
            self._describe(facts.rows, rules)
            self._host.max(values)
            while self._announcements:
                self._announcements.pop().wait()
            return facts

    def check(self, facts: Facts, call: str, error: Exception | None) -> None:
        """Raise on every rank if one has an error, is in another call, or would update differently."""
        if facts.flags[Flag.FAILED]:
            raise_together(self._host, error)
        if facts.flags[Flag.CALL] != -facts.flags[Flag.MINUS_CALL]:
            calls = self._host.gather_objects(call)
            other = next(rank for rank, one in enumerate(calls) if one != calls[0])
            raise RuntimeError(
                f"Rank 0 is in {calls[0]} while rank {other} is in {calls[other]}. Call the optimizer's collective "
                "members on every rank, in the same order and with the same arguments."
            )
        if (differing := facts.rows[Row.RULE] > np.negative(facts.rows[Row.MINUS_RULE])).any():
            raise RuntimeError(
                f"Ranks would update {self._names[differing.argmax()]!r} differently: its group's options differ, or "
                "only some loaded a state dict. Edit param_groups, step schedulers and call load_state_dict alike on "
                "every rank. A scheduler that takes a metric needs one that all share, such as opt.last_step.loss."
            )

    def void(self, facts: Facts, round_number: int) -> np.ndarray:
        """By index, what was discarded after it was sent. Raises if that is mixed with what was not."""
        last, first = facts.rows[Row.LAST_DROP], -facts.rows[Row.MINUS_FIRST_DROP]
        void = last == round_number
        mixed = (last >= -facts.rows[Row.MINUS_FIRST_SENT]) | (~void & (first != last))
        if mixed.any():
            raise Corrupted(
                f"The gradient of {self._names[mixed.argmax()]!r} was discarded on some ranks only, after it had "
                "been sent and summed, so this step's gradients are dropped. Call zero_grad() at the same point "
                "on every rank, or pass sync=False to a backward that a rank may discard."
            )
        return void[self.job_indices]

    def _blank(self) -> tuple[torch.Tensor, Facts]:
        """The array that travels, and views of it."""
        values = np.zeros(len(Flag) + len(Row) * len(self._names), dtype=np.int32)
        facts = Facts(values[: len(Flag)], values[len(Flag) :].reshape(len(Row), -1))
        facts.flags[Flag.MINUS_CALL] = facts.rows[Row.MINUS_FIRST_DROP :] = -NEVER
        return torch.from_numpy(values), facts

    def _describe(self, rows: np.ndarray, rules: Rules) -> None:
        held, ledger = self.job_indices, self._ledger
        rows[Row.USED, held], rows[Row.UNSENT, held] = ledger.used, ledger.unsent
        rows[Row.ARRIVAL, held], rows[Row.MINUS_FIRST_SENT, held] = ledger.arrival, -ledger.first_sent_in
        rows[Row.LAST_DROP, held], rows[Row.MINUS_FIRST_DROP, held] = ledger.dropped_in, -ledger.dropped_in
        if rules:
            rows[Row.RULE, held] = [rules.get(id(param.options), 0) % NEVER for param in self._params]
            rows[Row.MINUS_RULE, held] = -rows[Row.RULE, held]
