"""The accumulation window: everything from the first backward to the step that consumes it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import torch
from torch import Tensor

from .._plan.arena import Bucket, Param
from .._store.store import Store
from .._torch.collectives import Ranks
from .._torch.private import marking_backward, running_backward
from .._torch.uploads import after_replay
from .agreement import Corrupted, Facts, Flag, Local, Script
from .holdings import Holdings
from .intake import Intake, refuse_compiled_autograd
from .losses import Losses, refuse_mixtures
from .placeholders import HELD
from .reduction import Reduction
from .schedule import Schedule
from .shards import ShardReduction


class Window:
    def __init__(self, store: Store) -> None:
        self._params, self._counters = store.plan.params, store.counters
        self._teams, self._device = store.teams, store.plan.device
        self._reduction = Reduction(store)
        self._rounds, self.agreement = self._reduction.rounds, self._reduction.agreement
        self._schedule = Schedule(store.plan, self._reduction)
        self.shards = ShardReduction(store, self._reduction.ledger)
        self.losses = Losses(self._counters)
        self.holdings = Holdings(store, self._reduction, self._schedule, self.losses)
        self.intake = Intake(store, self.holdings, self._rounds, self._schedule, self.losses)

    def has_gradients(self) -> bool:
        self.holdings.review()
        return bool(self.losses.values or HELD in self.holdings.placeholders.states)

    def forward_order(self) -> list[Bucket]:
        return [outbox.bucket for outbox in reversed(self._rounds.outboxes)]

    def abandon(self) -> None:
        self.intake.is_abandoned = True
        self._teams.abandon(*self._reduction.abandoned(), self._device)

    def close(self) -> None:
        self.holdings.close()

    # CUDA graphs

    @property
    def synced(self) -> bool:
        return self._schedule.synced

    @property
    def rounds_begun(self) -> int:
        return self._rounds.begun

    @property
    def idle_gradients(self) -> bytes:
        """Once a script zeroes gradients in place, which of them exist decides what a step updates."""
        return bytes(self.holdings.placeholders.states) if self.holdings.placeholders.has_seen_zeros else b""

    @contextmanager
    def captured(self, script: Script) -> Iterator[None]:
        self.agreement.script, order = script, list(self._rounds.outboxes)
        states = bytes(self.holdings.placeholders.states)
        try:
            yield
            after_replay(partial(self.holdings.placeholders.restore, bytes(self.holdings.placeholders.states)))
        finally:
            with suppress(RuntimeError):  # after an error too, a capture ends well only if every stream has come back
                self._rounds.drain()
            self.agreement.script = None
            self._rounds.forget(order)
            self.close()
            self.holdings.placeholders.changes()
            self.holdings.placeholders.restore(states)

    def refuse_foreign_graph(self) -> None:
        if self._device.type == "cuda" and self.agreement.script is None and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "A model that halfstep trains cannot be trained in another CUDA graph than its wrapper's own. Put "
                "forward, backward and step in a function, and call opt.graphed(function) in its place."
            )

    # Backward

    def prepare(self) -> None:
        """Before a run of backward calls, on ranks that may see neither a loss nor a gradient in it."""
        self.refuse_foreign_graph()
        self.holdings.expect_more()
        self.holdings.settled = False

    @contextmanager
    def no_sync(self, sync: bool = False) -> Iterator[None]:
        outer = self._schedule.synced
        self._schedule.synced = outer and sync
        try:
            yield
        finally:
            self._schedule.synced = outer

    @contextmanager
    def backward(self, sync: bool) -> Iterator[None]:
        """Around a backward of losses from `losses.weigh`. Other wrappers' parameters receive nothing from it."""
        refuse_compiled_autograd()
        holdings = self.holdings
        holdings.inside, writes = True, holdings.writes
        try:
            with self.no_sync(sync), marking_backward():
                self._schedule.enter_own_backward()
                yield
                holdings.is_local = not self._schedule.synced
                holdings.end_backward()
                self.intake.take_strays()
                if HELD not in holdings.placeholders.states:
                    # So that model.zero_grad() is seen, and drops this loss's weight.
                    holdings.placeholders.show(self._params[:1])
                self._schedule.leave_backward()
        except BaseException as error:
            holdings.empty_inboxes()
            if holdings.writes != writes or holdings.placeholders.changes()[1]:
                self.losses.flags.add(Flag.SPOILED)
            self._schedule.leave_failed_backward(interrupted=not isinstance(error, Exception))
            raise
        finally:
            holdings.inside, self.losses.gate = False, None

    def scale(self, loss: Tensor) -> Tensor:
        if not self._counters.scales:
            return loss
        self.holdings.scale_called = True
        scaled = loss.float() * self._counters.scale.float()
        if scaled.requires_grad:
            scaled.register_hook(self.intake.on_scaled_backward)
        return scaled

    def take_unit(self, ranks: Ranks, terms: dict[Param, Tensor | None]) -> None:
        """At stage 3, this rank's gradients of a unit that backward has left. None stands for one that is unused."""
        if self.intake.is_bystander():
            return
        if not (used := [param for param, term in terms.items() if term is not None]) and not self.holdings.inside:
            self.prepare()
        for param in used:
            self.intake.claim(param)
        self.holdings.settled = False
        terms |= self.losses.gated({param: term for param, term in terms.items() if term is not None})
        self.shards.send(ranks, terms, self._reduction.count_round(), self._schedule.synced)

    # With the other ranks

    def catch_up(self, call: str, check: Callable[[], Local]) -> Facts:
        """Meet the other ranks, with no round in flight. An error from any rank's `check` is raised on all."""
        self.refuse_foreign_graph()
        if self.agreement.script is not None:
            raise RuntimeError(f"it calls {call.partition('(')[0]}. Do that between the calls")
        return self._reduction.catch_up(call, *_outcome(check))

    def drain(self) -> None:
        """Finish this rank's own rounds."""
        self._reduction.follow_meeting(to_its_end=True)
        self._rounds.drain()

    def settle(self, call: str, check: Callable[[], Local]) -> Facts:
        """As `catch_up`, and finish the reduction."""

        def describe() -> Local:
            mine = check()
            if self.has_gradients() or call == "step":
                self.holdings.count_zeros()
            if self.holdings.unfinished and running_backward() < 0:
                self.losses.flags.add(Flag.SPOILED)
            return mine._replace(flags={*mine.flags, *self.losses.flags})

        outcome = _outcome(describe)
        self._schedule.begun = False
        try:
            facts, joined = self._reduction.settle(call, *outcome)
            refuse_mixtures(facts)
        except Corrupted as corrupted:
            self.close()
            raise RuntimeError(str(corrupted)) from None
        self.holdings.placeholders.show(joined)  # used here or not, so that every rank sees them being cleared
        self.holdings.settled = True
        return facts


def _outcome(check: Callable[[], Local]) -> tuple[Exception | None, Local]:
    try:
        return None, check()
    except Exception as error:
        return error, Local()
