"""What ranks tell each other on the host: one small array of facts, combined by a MAX all-reduce."""

import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import torch

from .._plan.arena import Param
from .._plan.plan import Plan
from .._torch.collectives import Team, raise_together, waiting_for
from .._torch.private import phase
from .ledger import NEVER, Ledger

TORCHS_CLIP = "torch's "  # how the names of those calls begin


class Flag(IntEnum):
    """Facts about a rank's step."""

    ANNOUNCES = 0
    FAILED = 1
    WEIGHTED = 2
    UNWEIGHTED = 3
    PLAIN = 4  # a backward whose loss halfstep did not see
    UNSCALED = 5
    REPLACED = 6  # a scaled or weighted gradient, by assigning to p.grad
    SPOILED = 7  # by a backward that failed halfway
    RESIZED = 8  # its buffers are no longer those that the ranks last compared
    CALL = 9  # a checksum of what the rank was asked to do
    CLEARINGS = 10  # how often zero_grad was called in this step
    MINUS_CALL = 11
    MINUS_CLEARINGS = 12  # from ranks that are in a backward


class Row(IntEnum):
    """Facts about each parameter in the job. A minimum travels negated."""

    USED = 0
    UNSENT = 1
    ARRIVAL = 2
    LAST_DROP = 3
    RULE = 4  # a checksum of its group's options
    EDITED = 5  # its weights may have been
    MINUS_FIRST_DROP = 6
    MINUS_FIRST_SENT = 7
    MINUS_RULE = 8


class Local(NamedTuple):
    """What a rank knows, besides where its gradients are."""

    flags: Collection[Flag] = ()
    rules: Mapping[int, int] = {}  # by id of a parameter group, a number that its other holders must have too
    edited: Collection[Param] = ()
    number: int = 0  # for all the others to see


class Facts(NamedTuple):
    flags: np.ndarray
    rows: np.ndarray
    numbers: np.ndarray  # by rank

    @property
    def used(self) -> np.ndarray:
        return self.rows[Row.USED] > 0

    @property
    def in_step(self) -> bool:
        """Whether no rank is in a backward whose batch another has given up, as far as `zero_grad` calls show."""
        return self.flags[Flag.CLEARINGS] <= -self.flags[Flag.MINUS_CLEARINGS]


# For each exchange of one call of a graphed function, what this rank said and what all agreed on.
Script = list[tuple[object, Facts]]


class Corrupted(RuntimeError):
    """The step's gradient cannot be repaired."""


class Agreement:
    def __init__(self, plan: Plan, host: Team, ledger: Ledger) -> None:
        self._names, self._host, self._ledger = plan.topology.trained, host, ledger
        groups = {id(group): number for number, group in enumerate(plan.optimizers.groups)}
        self._groups, self._group_of = list(groups), np.array([groups[id(p.options)] for p in plan.params], dtype=int)
        self.job_indices = np.array([param.role.index for param in plan.params], dtype=np.int64)
        self._unawaited: list[Any] = []
        self.calls = 0  # collectives so far
        self.clearings = 0
        self._recorded: Script | None = None
        self.script: Script | None = None  # while a graph is captured

    @contextmanager
    def recording(self, script: Script) -> Iterator[None]:
        """A capture follows this script and tells the other ranks nothing, so it may fail on one rank alone."""
        self._recorded = script
        try:
            yield
        finally:
            self._recorded = None

    def announce(self, in_backward: bool = True) -> tuple[Any, Facts]:
        """Tell the others that a round begins. The facts hold once the collective has completed."""
        values, facts = self._blank()
        facts.flags[Flag.ANNOUNCES] = 1
        if in_backward:
            facts.flags[Flag.MINUS_CLEARINGS] = -self.clearings
        return self._start(values), facts

    def answer(self, gives_up: bool = False) -> tuple[Any, np.ndarray]:
        """After an announcement for a `Meeting`. Once the collective has completed: whether anyone has left."""
        gave_up = np.array([gives_up], dtype=np.int32)
        return self._start(gave_up), gave_up

    def confirm(self) -> bool:
        """Whether all who made the last announcement are still waiting."""
        _, gave_up = self.answer()
        self.wait()
        return not gave_up[0]

    def exchange(self, call: str, failed: bool, mine: Local) -> Facts:
        said = call, set(mine.flags), self._ledger.used.tobytes(), self._ledger.unsent.tobytes()
        if self.script is not None:
            if not self.script or self.script[0][0] != said:
                raise RuntimeError("it did not use the same parameters as in the call before")
            return self.script.pop(0)[1]
        with phase("halfstep.agree"):
            values, facts = self._blank()
            call_sum = zlib.crc32(call.encode()) % NEVER
            facts.flags[list(mine.flags)] = 1
            facts.flags[[Flag.FAILED, Flag.CALL, Flag.MINUS_CALL]] = failed, call_sum, -call_sum
            facts.rows[Row.EDITED, [param.role.index for param in mine.edited]] = 1
            facts.numbers[self._host.position] = mine.number
            self._describe(facts.rows, mine.rules)
            if self._host.size > 1:
                self._start(values)
                self.wait(f"the other ranks to call {call.partition('(')[0]}")
        if self._recorded is not None and not facts.flags[Flag.ANNOUNCES]:
            self._recorded.append((said, facts._replace(rows=facts.rows.copy())))
            self._recorded[-1][1].rows[Row.EDITED] = 0  # each replay looks for edits first
        return facts

    def _start(self, values: np.ndarray) -> Any:
        self.calls += 1
        self._unawaited.append(self._host.start_max(torch.from_numpy(values)))
        return self._unawaited[-1]

    def wait(self, what: str = "the other ranks' backward") -> None:
        with waiting_for(what):
            while self._unawaited:
                self._unawaited.pop(0).wait()

    def check(self, facts: Facts, call: str, error: Exception | None) -> None:
        """Raise on every rank if one has an error, is in another call, or would update differently."""
        if facts.flags[Flag.FAILED]:
            raise_together(self._host, error)
        if facts.flags[Flag.CALL] != -facts.flags[Flag.MINUS_CALL]:
            calls = self._host.gather_objects(call)
            other = next(rank for rank, one in enumerate(calls) if one != calls[0])
            advice = (
                "torch leaves out a p.grad that is None, so ranks that took other branches, or ran no batch, cannot "
                "clip with it. Wrap with max_grad_norm, or call opt.clip_grad_norm(max_norm) on every rank."
                if any(one.startswith(TORCHS_CLIP) for one in calls)
                else "Call the optimizer's collective members on every rank, in the same order and with the same "
                "arguments."
            )
            raise RuntimeError(f"Rank 0 is in {calls[0]} while rank {other} is in {calls[other]}. {advice}")
        if (differing := facts.rows[Row.RULE] > np.negative(facts.rows[Row.MINUS_RULE])).any():
            raise RuntimeError(
                f"Ranks would update {self._names[differing.argmax()]!r} differently: its group's options, "
                "skip_norm_above or ema_decay differ, they clipped other gradients, or only some loaded a state dict. "
                "Edit param_groups, clip, step schedulers and call load_state_dict alike on every rank. A scheduler "
                "that takes a metric needs one that all share, such as opt.last_step.loss."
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
                "on every rank or, with zero_stage 0 or 1, pass sync=False to a backward that a rank may discard."
            )
        return void[self.job_indices]

    def _blank(self) -> tuple[np.ndarray, Facts]:
        """The array that travels, and views of it."""
        ranks = self._host.size
        values = np.zeros(len(Flag) + len(Row) * len(self._names) + ranks, dtype=np.int32)
        facts = Facts(values[: len(Flag)], values[len(Flag) : -ranks].reshape(len(Row), -1), values[-ranks:])
        facts.flags[Flag.MINUS_CALL :] = facts.rows[Row.MINUS_FIRST_DROP :] = -NEVER
        facts.flags[Flag.CLEARINGS] = self.clearings
        return values, facts

    def _describe(self, rows: np.ndarray, rules: Mapping[int, int]) -> None:
        held, ledger = self.job_indices, self._ledger
        rows[Row.USED, held], rows[Row.UNSENT, held] = ledger.used, ledger.unsent
        rows[Row.ARRIVAL, held], rows[Row.MINUS_FIRST_SENT, held] = ledger.arrival, -ledger.first_sent_in
        rows[Row.LAST_DROP, held], rows[Row.MINUS_FIRST_DROP, held] = ledger.dropped_in, -ledger.dropped_in
        if rules:
            rows[Row.RULE, held] = np.array([rules.get(group, 0) % NEVER for group in self._groups])[self._group_of]
            rows[Row.MINUS_RULE, held] = -rows[Row.RULE, held]
