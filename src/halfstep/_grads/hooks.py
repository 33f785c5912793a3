"""What autograd calls: the hook on each parameter, and the ways in for fused linear layers and for stage 3."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._plan.flat_buffer import Param
from .._store.store import Store
from .._utils.private import (
    after_this_backward,
    after_whole_backward,
    graphs_reuse_memory,
    holders,
    however_backward_ends,
    is_marked_backward,
    running_backward,
    under_compiled_autograd,
)
from .accumulators import Accumulators
from .batcher import Batcher
from .grad_buffer import BucketState, GradBuffer
from .losses import Losses
from .ownership import holders_of_fresh_gradients
from .p_grad.param_grads import ParamGrads
from .p_grad.placeholders import HELD
from .reducer import Reducer

_NO_GRADIENT = (None,)


class GradHooks:
    def __init__(
        self, store: Store, param_grads: ParamGrads, buffer: GradBuffer, reducer: Reducer, losses: Losses
    ) -> None:
        self._params, self._param_grads, self._placeholders = store.plan.params, param_grads, param_grads.placeholders
        self._buffer, self._reducer, self._losses = buffer, reducer, losses
        self.accumulators = Accumulators(self._params, store.plan.device)
        self._last_backward = -1
        self.is_abandoned = False  # the wrapper was dropped
        self._fresh = holders_of_fresh_gradients()

    def watch(self) -> None:
        self.accumulators.attach(self._hook_for)
        self._placeholders.renew()

    def release(self) -> None:
        self.accumulators.detach()
        self._placeholders.release(leaves_them=self.is_abandoned)

    def move_to_this_stream(self) -> None:
        self.accumulators.move_to_this_stream()
        self.watch()

    def is_bystander(self) -> bool:
        """Whether the running backward is another wrapper's."""
        return not self._param_grads.inside and is_marked_backward()

    def claim(self, param: Param) -> None:
        """For a gradient that does not come through the parameter's hook."""
        self._admit(param)
        self._param_grads.claim(param)

    def destination(self, param: Param, dtype: torch.dtype) -> tuple[Tensor, bool] | None:
        """Where backward can put a product of this type, and whether it adds rather than overwrites."""
        self.claim(param)
        return self._buffer.destination(param, self._reducer.sends, dtype)

    def take_product(self, param: Param, product: Tensor) -> None:
        """One that has no `destination`."""
        self._param_grads.put(param, product, self._reducer.sends, may_keep=True)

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
            self.accumulators.attach(self._hook_for)
            self._param_grads.review()
            for param, _ in strays:
                self._reducer.arrive([param.index])

    def on_scaled_backward(self, _: Tensor) -> None:
        param_grads = self._param_grads
        if param_grads.inside:
            raise RuntimeError("opt.backward scales the loss itself. Pass it the loss, not opt.scale(loss).")
        param_grads.inside_scaled = True
        # Queued twice, so that it follows the callback in which FSDP2 leaves its last units.
        after_this_backward(partial(after_this_backward, partial(setattr, param_grads, "inside_scaled", False)))

    def _hook_for(self, param: Param) -> Callable[..., Any]:
        batcher, bucket = self._param_grads.batchers[param.flat], self._buffer.bucket_of[param.index]
        return partial(self._on_gradient, param.tensor, param.index, batcher, bucket)

    def _on_gradient(
        self, tensor: Tensor, index: int, batcher: Batcher, bucket: BucketState, grads: Any
    ) -> tuple[None]:
        """Runs for every parameter, so it calls little. Only a gradient that nothing else can reach may wait."""
        param_grads, placeholders = self._param_grads, self._placeholders
        is_usual = tensor.grad is placeholders.shown[index] and not placeholders.touched[index] and tensor.requires_grad
        if (
            not (is_usual and (param_grads.inside or running_backward() == param_grads.admitted))
            or index in batcher.arrived
        ):
            return self._take_now(self._params[index], grads)
        if batcher.bucket is not bucket:
            batcher.turn_to(bucket)
        if index in batcher.places and type(grads[0]) is Tensor and grads[0].layout is torch.strided:
            batcher.places[index].copy_(grads[0])
            batcher.placed.append(index)
            batcher.arrived[index] = None
        elif grads[0] is None or holders(grads) in self._fresh:
            batcher.arrived[index] = grads[0]
        else:
            return self._take_now(self._params[index], grads)
        if grads[0] is not None:
            param_grads.settled, param_grads.writes = False, param_grads.writes + 1
            tensor.grad = placeholders.shown[index] = placeholders.own[index]
            placeholders.states[index] = HELD
        if len(batcher.arrived) >= batcher.due:
            batcher.deliver()
        return _NO_GRADIENT

    def _take_now(self, param: Param, grads: tuple[Tensor | None, ...]) -> tuple[None]:
        if not self.is_bystander():
            may_keep = holders(grads) in self._fresh and not graphs_reuse_memory()
            self._admit(param)
            self._param_grads.batchers[param.flat].deliver()
            if grads[0] is not None and param.tensor.requires_grad:  # it may have been frozen since the forward
                self._param_grads.add(param, grads[0], self._reducer.sends, may_keep)
            self._reducer.arrive([param.index])
        return _NO_GRADIENT

    def _admit(self, param: Param) -> None:
        param_grads = self._param_grads
        if self._placeholders.has_changed(param):
            param_grads.review(before_backward=True)
        if param_grads.inside:
            return
        # A plain backward is first seen here, and must not begin its round before what was cleared is dropped.
        if running_backward() != self._last_backward:
            refuse_compiled_autograd()
            param_grads.expect_more()
            self._last_backward = running_backward()
            param_grads.unfinished.add(self._last_backward)
            after_whole_backward(partial(self._end_plain_backward, self._last_backward))
            if self._reducer.begin_backward(is_plain=True):
                however_backward_ends(partial(self._end_round, self._reducer.rounds_ever))
        self._losses.note_plain_backward(scaled=param_grads.inside_scaled)
        param_grads.admitted = self._last_backward

    def _end_plain_backward(self, backward: int) -> None:
        self._param_grads.end_backward()
        self._param_grads.unfinished.discard(backward)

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
