"""What autograd calls: the hook on each parameter, and the ways in for fused linear layers and for stage 3."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._plan.arena import Param
from .._store.store import Store
from .._torch.ownership import holders_of_fresh_gradients
from .._torch.private import (
    after_this_backward,
    after_whole_backward,
    graphs_reuse_memory,
    holders,
    however_backward_ends,
    is_marked_backward,
    running_backward,
    under_compiled_autograd,
)
from .buffer import BucketState, GradBuffer
from .capture import Capture
from .holdings import Holdings
from .inbox import Inbox
from .losses import Losses
from .placeholders import HELD
from .reducer import Reducer

_NO_GRADIENT = (None,)


class Intake:
    def __init__(self, store: Store, holdings: Holdings, buffer: GradBuffer, reducer: Reducer, losses: Losses) -> None:
        self._params, self._holdings, self._placeholders = store.plan.params, holdings, holdings.placeholders
        self._buffer, self._reducer, self._losses = buffer, reducer, losses
        self.capture = Capture(self._params, store.plan.device)
        self._last_backward = -1
        self.is_abandoned = False  # the wrapper was dropped
        self._fresh = holders_of_fresh_gradients()

    def watch(self) -> None:
        self.capture.attach(self._hook_for)
        self._placeholders.renew()

    def release(self) -> None:
        self.capture.detach()
        self._placeholders.release(leaves_them=self.is_abandoned)

    def move_to_this_stream(self) -> None:
        self.capture.move_to_this_stream()
        self.watch()

    def is_bystander(self) -> bool:
        """Whether the running backward is another wrapper's."""
        return not self._holdings.inside and is_marked_backward()

    def claim(self, param: Param) -> None:
        """For a gradient that does not come through the parameter's hook."""
        self._admit(param)
        self._holdings.claim(param)

    def destination(self, param: Param, dtype: torch.dtype) -> tuple[Tensor, bool] | None:
        """Where backward can put a product of this type, and whether it adds rather than overwrites."""
        self.claim(param)
        return self._buffer.destination(param, self._reducer.sends, dtype)

    def take_product(self, param: Param, product: Tensor) -> None:
        """One that has no `destination`."""
        self._holdings.put(param, product, self._reducer.sends, may_keep=True)

    @contextmanager
    def taking_assigned(self) -> Iterator[None]:
        """Within the wrapper's `backward`, around code that adds to `p.grad` itself: that counts as autograd's work."""
        states = bytes(self._placeholders.states)
        self._placeholders.hide(self._params)
        try:
            yield
        finally:
            _, assigned = self._placeholders.changes()
            for param, _ in assigned:
                param.tensor.grad = None
            self._placeholders.restore(states)
        for param, grad in assigned:
            self._take_now(param, (grad,))

    def take_strays(self) -> None:
        """A cast that was undone unseen has left autograd with new accumulators, which wrote to `p.grad`."""
        if strays := self._placeholders.changes()[1]:
            self.capture.attach(self._hook_for)
            self._holdings.review()
            for param, _ in strays:
                self._reducer.arrive([param.index])

    def on_scaled_backward(self, _: Tensor) -> None:
        holdings = self._holdings
        if holdings.inside:
            raise RuntimeError("opt.backward scales the loss itself. Pass it the loss, not opt.scale(loss).")
        holdings.inside_scaled = True
        # Queued twice, so that it follows the callback in which FSDP2 leaves its last units.
        after_this_backward(partial(after_this_backward, partial(setattr, holdings, "inside_scaled", False)))

    def _hook_for(self, param: Param) -> Callable[..., Any]:
        inbox, bucket = self._holdings.inboxes[param.arena], self._buffer.bucket_of[param.index]
        return partial(self._on_gradient, param.tensor, param.index, inbox, bucket)

    def _on_gradient(self, tensor: Tensor, index: int, inbox: Inbox, bucket: BucketState, grads: Any) -> tuple[None]:
        """Runs for every parameter, so it calls little. Only a gradient that nothing else can reach may wait."""
        holdings, placeholders = self._holdings, self._placeholders
        is_usual = tensor.grad is placeholders.shown[index] and not placeholders.touched[index] and tensor.requires_grad
        if not (is_usual and (holdings.inside or running_backward() == holdings.admitted)) or index in inbox.arrived:
            return self._take_now(self._params[index], grads)
        if inbox.bucket is not bucket:
            inbox.turn_to(bucket)
        if index in inbox.places and type(grads[0]) is Tensor and grads[0].layout is torch.strided:
            inbox.places[index].copy_(grads[0])
            inbox.placed.append(index)
            inbox.arrived[index] = None
        elif grads[0] is None or holders(grads) in self._fresh:
            inbox.arrived[index] = grads[0]
        else:
            return self._take_now(self._params[index], grads)
        if grads[0] is not None:
            holdings.settled, holdings.writes = False, holdings.writes + 1
            tensor.grad = placeholders.shown[index] = placeholders.own[index]
            placeholders.states[index] = HELD
        if len(inbox.arrived) >= inbox.due:
            inbox.deliver()
        return _NO_GRADIENT

    def _take_now(self, param: Param, grads: tuple[Tensor | None, ...]) -> tuple[None]:
        if not self.is_bystander():
            may_keep = holders(grads) in self._fresh and not graphs_reuse_memory()
            self._admit(param)
            self._holdings.inboxes[param.arena].deliver()
            if grads[0] is not None and param.tensor.requires_grad:  # it may have been frozen since the forward
                self._holdings.add(param, grads[0], self._reducer.sends, may_keep)
            self._reducer.arrive([param.index])
        return _NO_GRADIENT

    def _admit(self, param: Param) -> None:
        holdings = self._holdings
        if self._placeholders.has_changed(param):
            holdings.review()
        if holdings.inside:
            return
        # A plain backward is first seen here, and must not begin its round before what was cleared is dropped.
        if running_backward() != self._last_backward:
            refuse_compiled_autograd()
            holdings.expect_more()
            self._last_backward = running_backward()
            holdings.unfinished.add(self._last_backward)
            after_whole_backward(partial(self._end_plain_backward, self._last_backward))
            if self._reducer.begin_backward(is_plain=True):
                however_backward_ends(partial(self._end_round, self._reducer.rounds_ever))
        self._losses.note_plain_backward(scaled=holdings.inside_scaled)
        holdings.admitted = self._last_backward

    def _end_plain_backward(self, backward: int) -> None:
        self._holdings.end_backward()
        self._holdings.unfinished.discard(backward)

    def _end_round(self, number: int, finished: bool) -> None:
        if finished:
            self._reducer.end_backward()
        elif number == self._reducer.rounds_ever:
            with suppress(RuntimeError):  # the first error says more
                self._reducer.end_failed_backward(interrupted=False)


def refuse_compiled_autograd() -> None:
    if under_compiled_autograd():
        raise RuntimeError(
            "halfstep takes gradients in hooks that compiled_autograd would skip. Leave "
            "torch._dynamo.config.compiled_autograd off: torch.compile(model) still compiles the backward."
        )
