"""The one message that the hosts exchange for a step or another collective call: an array, combined by MAX."""

import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from enum import IntEnum, auto
from typing import NamedTuple

import numpy as np
import torch

from .._plan.flat_buffer import Param
from .._plan.plan import Plan
from .._utils.private import phase
from .collectives import ProcessGroup, waiting_for
from .together import raise_together

NEVER = 2**30  # above every number in a message
TORCHS_CLIP = "torch's "  # how the names of those calls begin


class Flag(IntEnum):
    """What holds on some rank."""

    FAILED = 0
    SKIPPED = auto()
    ASKING = auto()  # about the gradient, in a call that a rank which has skipped leaves out
    WEIGHTED = auto()
    UNWEIGHTED = auto()
    PLAIN = auto()  # a backward whose loss halfstep did not see
    UNSCALED = auto()
    REPLACED = auto()  # a scaled or weighted gradient, by assigning to p.grad
    SPOILED = auto()  # by a backward that failed halfway
    RESIZED = auto()  # its buffers are no longer those that the ranks last compared


class Row(IntEnum):
    """For each parameter in the job. A minimum travels negated."""

    USED = 0
    LATE = auto()  # some of its gradient will not go in the rounds that have begun
    ARRIVAL = auto()  # its place in the order in which backward gave gradients
    EDITED = auto()
    OPTIONS = auto()  # a checksum of its group's
    MINUS_OPTIONS = auto()


class Column(IntEnum):
    """For each rank."""

    CALL = 0  # a checksum of what it was asked to do
    ROUNDS = auto()  # that it has begun in this step
    DISCARDS = auto()  # a checksum of what it has discarded after those, or 0
    UNITS = auto()  # a checksum of what stage 3 has gathered and reduced since the last message
    NUMBER = auto()  # the caller's own


class Local(NamedTuple):
    """What a rank knows, besides where its gradients are."""

    flags: Collection[Flag] = ()
    options: Mapping[int, int] = {}  # by id of a parameter group, a number that its other holders must have too
    edited: Collection[Param] = ()
    number: int = 0


class Message(NamedTuple):
    flags: np.ndarray
    rows: np.ndarray
    columns: np.ndarray

    @property
    def used(self) -> np.ndarray:
        return self.rows[Row.USED] > 0

    def differs_in(self, column: Column) -> bool:
        return bool((self.columns[column] != self.columns[column, 0]).any())


# For each message in one call of a graphed function, what this rank said and what all agreed on.
Script = list[tuple[object, Message]]


class Corrupted(RuntimeError):
    """The step's gradient cannot be used."""


class Messenger:
    def __init__(self, plan: Plan, host: ProcessGroup) -> None:
        self._names, self._host = plan.topology.trained, host
        groups = {id(group): number for number, group in enumerate(plan.optimizers.groups)}
        self._groups, self._group_of = list(groups), np.array([groups[id(p.options)] for p in plan.params], dtype=int)
        self._job_indices = plan.job_indices
        self.count = 0  # of messages so far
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

    def start(
        self, call: str, mine: Local, rows: Mapping[Row, np.ndarray], columns: Mapping[Column, int]
    ) -> Callable[[], Message]:
        """Send this rank's part. Returns the function that waits for the other ranks'."""
        said = call, set(mine.flags), rows[Row.USED].tobytes(), rows[Row.LATE].tobytes()
        if self.script is not None:
            if not self.script or self.script[0][0] != said:
                raise RuntimeError("it did not use the same parameters as in the call before")
            agreed = self.script.pop(0)[1]
            return lambda: agreed
        values, message = self._write(call, mine, rows, columns)
        work = self._host.start_max(torch.from_numpy(values)) if self._host.size > 1 else None
        self.count += 1

        def wait() -> Message:
            if work:
                with phase("halfstep.agree"), waiting_for(f"the other ranks to call {call.partition('(')[0]}"):
                    work.wait()
            if self._recorded is not None:
                self._recorded.append((said, message._replace(rows=message.rows.copy())))
                self._recorded[-1][1].rows[Row.EDITED] = 0  # each replay looks for edits first
            return message

        return wait

    def check(self, message: Message, call: str, error: Exception | None) -> None:
        """Raise on every rank if one has an error, is in another call, or would update differently."""
        if message.flags[Flag.FAILED]:
            raise_together(self._host, error)
        if message.differs_in(Column.CALL):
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
        differing = message.rows[Row.OPTIONS] > np.negative(message.rows[Row.MINUS_OPTIONS])
        if differing.any() and not message.flags[Flag.SKIPPED]:
            raise RuntimeError(
                f"Ranks would update {self._names[differing.argmax()]!r} differently: its group's options, "
                "skip_norm_above or ema_decay differ, they clipped other gradients, or only some loaded a state dict. "
                "Edit param_groups, clip, step schedulers and call load_state_dict alike on every rank. A scheduler "
                "that takes a metric needs one that all share, such as opt.last_step.loss."
            )

    def blank(self) -> tuple[np.ndarray, Message]:
        """The array that travels, and views of it."""
        ends = np.cumsum([len(Flag), len(Row) * len(self._names), len(Column) * self._host.size])
        values = np.zeros(ends[-1], dtype=np.int32)
        rows, columns = values[ends[0] : ends[1]].reshape(len(Row), -1), values[ends[1] :].reshape(len(Column), -1)
        rows[Row.MINUS_OPTIONS] = -NEVER
        return values, Message(values[: ends[0]], rows, columns)

    def _write(
        self, call: str, mine: Local, rows: Mapping[Row, np.ndarray], columns: Mapping[Column, int]
    ) -> tuple[np.ndarray, Message]:
        (values, message), held = self.blank(), self._job_indices
        message.flags[list(mine.flags)] = 1
        for row, entries in rows.items():
            message.rows[row, held] = entries
        message.rows[Row.EDITED, [param.role.index for param in mine.edited]] = 1
        if mine.options:
            options = np.array([mine.options.get(group, 0) % NEVER for group in self._groups])[self._group_of]
            message.rows[Row.OPTIONS, held], message.rows[Row.MINUS_OPTIONS, held] = options, -options
        for column, number in {Column.CALL: zlib.crc32(call.encode()), Column.NUMBER: mine.number, **columns}.items():
            message.columns[column, self._host.position] = number % NEVER
        return values, message
