"""The accumulation window: everything from the first backward to the step that consumes it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._plan.arena import Bucket, Param
from .._store.store import Store
from .._torch.collectives import Ranks
from .._torch.ownership import holders_of_fresh_gradients
from .._torch.private import (
    after_this_backward,
    after_whole_backward,
    graphs_reuse_memory,
    holders,
    is_marked_backward,
    marking_backward,
    running_backward,
    under_compiled_autograd,
)
from .agreement import Corrupted, Facts, Flag, Local, Script
from .capture import Capture, Placeholders, plain_gradient
from .inbox import Inbox
from .losses import Losses, refuse_mixtures
from .outbox import Outbox
from .reduction import Reduction
from .schedule import Schedule
from .shards import USED_AS_A_SHARD, ShardReduction

_NO_GRADIENT = (None,)


class Window:
    def __init__(self, store: Store) -> None:
        self._params, self._counters, self._require_unparked = store.plan.params, store.counters, store.require_unparked
        self._teams, self._device = store.teams, store.plan.device
        self._reduction = Reduction(store)
        self._rounds, self.agreement = self._reduction.rounds, self._reduction.agreement
        self._schedule = Schedule(store.plan, self._reduction)
        self.shards = ShardReduction(store, self._reduction.ledger)
        self._placeholders = Placeholders(self._params)
        self.losses = Losses(self._counters)
        self.capture = Capture(self._params, self._device)
        self._inside = False  # within `backward` below
        self._last_backward = -1
        self._fresh = holders_of_fresh_gradients()
        self._inboxes = {a: Inbox(a, self._reduction, self._schedule, self.losses) for a in store.plan.arenas}
        self._writes = 0  # of gradients, ever
        self._open()

    def _open(self) -> None:
        self._admitted: int | None = None  # the plain backward that has been through `_admit`
        self._inside_scaled = False  # within a plain backward of a loss from `scale`
        self._scale_called = False
        self.settled = False  # ranks have agreed on the gradient, and nothing has come since
        self.clip_factor: Tensor | None = None
        self._unfinished: set[int] = set()  # plain backwards that have given gradients

    def has_gradients(self) -> bool:
        self.review()
        return bool(self.losses.values or self._placeholders.visible())

    def forward_order(self) -> list[Bucket]:
        return [outbox.bucket for outbox in reversed(self._rounds.outboxes)]

    def watch(self) -> None:
        self.capture.attach(self._hook_for)
        self._placeholders.renew()

    def abandon(self) -> None:
        self._teams.abandon(*self._reduction.abandoned(), self._device)

    def release(self) -> None:
        self.capture.detach()
        self._placeholders.hide(self._placeholders.visible())

    # CUDA graphs

    @property
    def synced(self) -> bool:
        return self._schedule.synced

    @property
    def rounds_begun(self) -> int:
        return self._rounds.begun

    def move_to_this_stream(self) -> None:
        self.capture.move_to_this_stream()
        self.watch()

    @contextmanager
    def captured(self, script: Script) -> Iterator[None]:
        self.agreement.script, order = script, list(self._rounds.outboxes)
        try:
            yield
        finally:
            with suppress(RuntimeError):  # after an error too, a capture ends well only if every stream has come back
                self._rounds.drain()
            self.agreement.script = None
            self._rounds.forget(order)
            self.close()

    def refuse_foreign_graph(self) -> None:
        if self._device.type == "cuda" and self.agreement.script is None and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "A model that halfstep trains cannot be trained in another CUDA graph than its wrapper's own. Put "
                "forward, backward and step in a function, and call opt.graphed(function) in its place."
            )

    # What the user calls

    def prepare(self) -> None:
        """Before a run of backward calls, on ranks that may see neither a loss nor a gradient in it."""
        self._require_unparked()
        self.refuse_foreign_graph()
        self.review()
        self._refuse_after_clip()
        self.settled = False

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
        _refuse_compiled_autograd()
        self._inside, writes = True, self._writes
        try:
            with self.no_sync(sync), marking_backward():
                self._schedule.enter_own_backward()
                yield
                self._deliver_all()
                self._take_strays()
                if self._writes == writes and all(param.tensor.grad is None for param in self._params):
                    # So that model.zero_grad() is seen, and drops this loss's weight.
                    self._placeholders.show(self._params[:1])
                self._schedule.leave_backward()
        except BaseException as error:
            self._empty_inboxes()
            if self._writes != writes or self._placeholders.changes()[1]:
                self.losses.flags.add(Flag.SPOILED)
            self._schedule.leave_failed_backward(interrupted=not isinstance(error, Exception))
            raise
        finally:
            self._inside, self.losses.gate = False, None

    @contextmanager
    def taking_assigned(self) -> Iterator[None]:
        """Within `backward`, around code that adds to `p.grad` itself: that counts as autograd's work."""
        self._placeholders.hide(hidden := self._placeholders.visible())
        try:
            yield
        finally:
            _, assigned = self._placeholders.changes()
            for param, _ in assigned:
                param.tensor.grad = self._placeholders.shown[param.index]
            self._placeholders.show(hidden)
        for param, grad in assigned:
            self._take_now(param, (grad,))

    def scale(self, loss: Tensor) -> Tensor:
        if not self._counters.scales:
            return loss
        self._scale_called = True
        scaled = loss.float() * self._counters.scale.float()
        if scaled.requires_grad:
            scaled.register_hook(self._on_scaled_backward)
        return scaled

    def discard(self) -> None:
        """Forget the whole window."""
        self._empty_inboxes()
        self.losses.forget()
        self.clip_factor, self._unfinished = None, set()
        self.agreement.clearings += 1
        shown = self._placeholders.shown
        self._drop([p for p in self._params if self._rounds.number or not (shown[p.index] is p.tensor.grad is None)])

    def clear_by(self, zero_grad: Callable[[], Any]) -> None:
        """Run the model's or a stock optimizer's `zero_grad`, which counts even if there is nothing to clear."""
        clearings = self.agreement.clearings
        # Other ranks may have sent gradients that this one never had. It must drop those too.
        with self._placeholders.probing(self._params if self._rounds.number else ()) as cleared:
            zero_grad()
        if cleared:
            self._drop(cleared)
        self.review()
        self.agreement.clearings = clearings + 1

    def review(self) -> None:
        """Follow what the user did to `p.grad`: clearing discards, and an assigned tensor replaces."""
        self._deliver_all()
        cleared, assigned = self._placeholders.changes()
        if any(self._placeholders.shown[param.index] is not None for param, _ in assigned):
            self.losses.note_replaced_gradient()
        if cleared and len(cleared) == len(self._placeholders.visible()) and not (assigned or self._inside):
            self.discard()
        elif cleared:
            self._drop(cleared)
        for param, grad in assigned:
            if not self._inside:
                self.losses.note_plain_backward(scaled=self._scale_called)
            self._store(param, grad, synced=False)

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
            self.review()
            if self._unfinished and running_backward() < 0:
                self.losses.flags.add(Flag.SPOILED)
            return mine._replace(flags=self.losses.flags)

        outcome = _outcome(describe)
        self._schedule.begun = False
        try:
            facts, joined = self._reduction.settle(call, *outcome)
            refuse_mixtures(facts)
        except Corrupted as corrupted:
            self.close()
            raise RuntimeError(str(corrupted)) from None
        self._placeholders.show(joined)  # used here or not, so that every rank sees them being cleared
        self.settled = True
        return facts

    def close(self) -> None:
        self._empty_inboxes()
        self._reduction.reset()
        self._placeholders.hide_all()
        self.losses.forget()
        self._schedule.begun = False
        self._open()

    # What autograd calls

    def is_bystander(self) -> bool:
        return not self._inside and is_marked_backward()

    def destination(self, param: Param, dtype: torch.dtype) -> tuple[Tensor, bool] | None:
        """Where backward can put a product of this type, and whether it adds rather than overwrites."""
        self._admit(param)
        return self._claim(param).destination(param, self._schedule.sends, dtype)

    def take_product(self, param: Param, product: Tensor) -> None:
        """One that has no `destination`."""
        self._claim(param).take({param: product}, self._schedule.sends, may_keep=True)

    def take_unit(self, ranks: Ranks, terms: dict[Param, Tensor | None]) -> None:
        """At stage 3, this rank's gradients of a unit that backward has left. None stands for one that is unused."""
        if self.is_bystander():
            return
        if not (used := [param for param, term in terms.items() if term is not None]) and not self._inside:
            self.prepare()
        for param in used:
            self._admit(param)
            self._claim(param)
        self.settled = False
        terms |= self.losses.gated({param: term for param, term in terms.items() if term is not None})
        self.shards.send(ranks, terms, self._reduction.count_round(), self._schedule.synced)

    def _hook_for(self, param: Param) -> Callable[..., Any]:
        inbox, outbox = self._inboxes[param.arena], self._rounds.outbox_of[param.index]
        return partial(self._on_gradient, param.tensor, param.index, inbox, outbox)

    def _on_gradient(self, tensor: Tensor, index: int, inbox: Inbox, outbox: Outbox, grads: Any) -> tuple[None]:
        """Runs for every parameter, so it calls little. Only a gradient that nothing else can reach may wait."""
        placeholders = self._placeholders
        is_usual = tensor.grad is placeholders.shown[index] and not placeholders.zeroed[index] and tensor.requires_grad
        if not (is_usual and (self._inside or running_backward() == self._admitted)) or index in inbox.arrived:
            return self._take_now(self._params[index], grads)
        if inbox.outbox is not outbox:
            inbox.turn_to(outbox)
        if index in inbox.places and type(grads[0]) is Tensor and grads[0].layout is torch.strided:
            inbox.places[index].copy_(grads[0])
            inbox.placed.append(index)
            inbox.arrived[index] = None
        elif grads[0] is None or holders(grads) in self._fresh:
            inbox.arrived[index] = grads[0]
        else:
            return self._take_now(self._params[index], grads)
        if grads[0] is not None:
            self.settled, self._writes = False, self._writes + 1
            tensor.grad = placeholders.shown[index] = placeholders.own[index]
        if len(inbox.arrived) >= inbox.due:
            inbox.deliver()
        return _NO_GRADIENT

    def _take_now(self, param: Param, grads: tuple[Tensor | None, ...]) -> tuple[None]:
        if not self.is_bystander():
            may_keep = holders(grads) in self._fresh and not graphs_reuse_memory()
            self._admit(param)
            self._inboxes[param.arena].deliver()
            if grads[0] is not None and param.tensor.requires_grad:  # it may have been frozen since the forward
                self._store(param, grads[0], self._schedule.sends, may_keep)
            self._schedule.arrive([param.index])
        return _NO_GRADIENT

    def _deliver_all(self) -> None:
        for inbox in self._inboxes.values():
            inbox.deliver()
            inbox.empty()

    def _empty_inboxes(self) -> None:
        for inbox in self._inboxes.values():
            inbox.empty()

    def _end_plain_backward(self, backward: int) -> None:
        self._deliver_all()
        self._unfinished.discard(backward)

    def _take_strays(self) -> None:
        """A cast that was undone unseen has left autograd with new accumulators, which wrote to `p.grad`."""
        if strays := self._placeholders.changes()[1]:
            self.capture.attach(self._hook_for)
            self.review()
            for param, _ in strays:
                self._schedule.arrive([param.index])

    def _on_scaled_backward(self, _: Tensor) -> None:
        if self._inside:
            raise RuntimeError("opt.backward scales the loss itself. Pass it the loss, not opt.scale(loss).")
        self._inside_scaled = True
        # Queued twice, so that it follows the callback in which FSDP2 leaves its last units.
        after_this_backward(partial(after_this_backward, partial(setattr, self, "_inside_scaled", False)))

    def _admit(self, param: Param) -> None:
        if self._placeholders.has_changed(param):
            self.review()
        if self._inside:
            return
        # A plain backward is first seen here, and must not begin its round before what was cleared is dropped.
        if running_backward() != self._last_backward:
            _refuse_compiled_autograd()
            self._require_unparked()
            self._last_backward = running_backward()
            self.review()
            self._refuse_after_clip()
            self._unfinished.add(self._last_backward)
            after_whole_backward(partial(self._end_plain_backward, self._last_backward))
        self.losses.note_plain_backward(scaled=self._inside_scaled)
        self._schedule.meet_plain_backward()
        self._admitted = self._last_backward

    def _refuse_after_clip(self) -> None:
        if self.clip_factor is not None:
            raise RuntimeError(
                "backward was called after clip_grad_norm in the same step. Clip after the last backward, "
                "or call step() or zero_grad() first."
            )

    def _drop(self, params: list[Param]) -> None:
        self.settled, self._admitted = False, None
        self._reduction.discard(params)
        self._placeholders.hide(params)
        self._schedule.begun &= self._rounds.number > 0  # a round that was set aside may have gone too

    def _claim(self, param: Param) -> Outbox:
        if param.index in (inbox := self._inboxes[param.arena]).arrived:
            inbox.deliver()
        inbox.places.pop(param.index, None)
        self._reduction.reopen()
        self.settled, self._writes = False, self._writes + 1
        self._placeholders.show([param])
        return self._rounds.outbox_of[param.index]

    def _store(self, param: Param, grad: Tensor, synced: bool, may_keep: bool = False) -> None:
        if param.shard:
            raise RuntimeError(USED_AS_A_SHARD.format(param.name))
        values = self.losses.gated({param: plain_gradient(grad, param)})
        self._claim(param).take(values, synced, may_keep)


def _outcome(check: Callable[[], Local]) -> tuple[Exception | None, Local]:
    try:
        return None, check()
    except Exception as error:
        return error, Local()


def _refuse_compiled_autograd() -> None:
    if under_compiled_autograd():
        raise RuntimeError(
            "halfstep takes gradients in hooks that compiled_autograd would skip. Leave "
            "torch._dynamo.config.compiled_autograd off: torch.compile(model) still compiles the backward."
        )
