"""The gradients that this rank holds for the next step, kept in line with what the user does to `p.grad`."""

from torch import Tensor

from ..._fsdp.reduction import USED_AS_A_SHARD
from ..._plan.flat_buffer import Param
from ..._store.store import Store
from ..._utils.private import is_view
from ..accumulators import plain_gradient
from ..batcher import Batcher
from ..grad_buffer import GradBuffer
from ..losses import Losses
from ..reducer import Reducer
from .placeholders import CONSUMED, HELD, VIEWED, ZEROED, ZEROS, Placeholders
from .values import Values


class ParamGrads:
    def __init__(self, store: Store, buffer: GradBuffer, reducer: Reducer, losses: Losses) -> None:
        self._params, self._require_unparked = store.plan.params, store.require_unparked
        self._buffer, self._reducer, self._losses = buffer, reducer, losses
        self.placeholders = Placeholders(self._params)
        self.values, self._is_alone = Values(store, buffer, reducer, losses), len(store.plan.hosts) == 1
        self.batchers = {flat: Batcher(flat, buffer, reducer, losses) for flat in store.plan.flats}
        self.inside = False  # within the wrapper's own `backward`
        self.writes = 0  # of gradients, ever
        self._is_marked = False
        self._open()

    def _open(self) -> None:
        self.settled = False  # ranks have agreed on the gradient, and nothing has come since
        self.values.forget()
        self.clipped: set[int] = set()  # by torch's functions, as indices in the job
        self.is_local = False  # the last backward was not synced
        self.scale_called = self.has_shown_values = False
        self.inside_scaled = False  # within a plain backward of a loss from `scale`
        self.admitted: int | None = None  # the plain backward whose gradients need no further check
        self.unfinished: set[int] = set()  # plain backwards that have given gradients

    def close(self) -> None:
        self.empty_batchers()
        self._unmark()
        self._reducer.reset()
        self.placeholders.consume()
        self._losses.forget()
        self._open()

    # Adding

    def expect_more(self) -> None:
        """Before a backward's first gradient."""
        self._require_unparked()
        self.review(before_backward=True)
        if self.values.shared_clip is not None or (self.clipped and self.is_local and not self._is_alone):
            raise RuntimeError(
                "backward was called after clip_grad_norm in the same step. Clip after the last backward, "
                "or call step() or zero_grad() first."
            )
        self.values.apply_clips()
        self.is_local = not self._reducer.synced
        if HELD not in self.placeholders.states:
            self.placeholders.retire_kept()

    def end_backward(self) -> None:
        self.deliver_all()
        self.placeholders.hide(self.placeholders.having(CONSUMED))
        self.drop_needless_mark()

    def mark(self) -> None:
        """Show some placeholder, or `model.zero_grad()` could not be seen to discard a loss's weight, or a round."""
        if HELD not in self.placeholders.states and self._params:
            if self.placeholders.states[0] == ZEROS:  # a gradient already, which the step would count
                self._buffer.add_zeros(self._params[:1])
            else:
                self._is_marked = True
            self.placeholders.show(self._params[:1])

    def drop_needless_mark(self) -> None:
        if self._is_marked and self.placeholders.states.count(HELD) > 1:
            self._unmark()

    def _unmark(self) -> None:
        if self._is_marked and not self._buffer.used[0]:
            self.placeholders.hide(self._params[:1])
        self._is_marked = False

    def claim(self, param: Param) -> None:
        """Before a write to the parameter's gradient."""
        if param.index in (batcher := self.batchers[param.flat]).arrived:
            batcher.deliver()
        batcher.places.pop(param.index, None)
        self._reducer.reopen()
        self.settled, self.writes = False, self.writes + 1
        self.placeholders.show([param])

    def add(self, param: Param, grad: Tensor, synced: bool, may_keep: bool = False) -> None:
        if param.shard:
            raise RuntimeError(USED_AS_A_SHARD.format(param.name))
        self.put(param, self._losses.gated({param: plain_gradient(grad, param)})[param], synced, may_keep)

    def put(self, param: Param, values: Tensor, synced: bool, may_keep: bool) -> None:
        """`add`, for values that are ready to be stored."""
        self.claim(param)
        self._buffer.add({param: values}, synced, may_keep)

    def count_zeros(self) -> None:
        """A gradient that was zeroed, and that nothing has been added to, is still a gradient."""
        if zeros := self.placeholders.having(ZEROS):
            self._buffer.add_zeros(zeros)
            self.placeholders.show(zeros)

    def deliver_all(self) -> None:
        for batcher in self.batchers.values():
            batcher.deliver()
            batcher.empty()

    def empty_batchers(self) -> None:
        for batcher in self.batchers.values():
            batcher.empty()

    # Clearing and replacing

    def note_clip(self, param: Param) -> None:
        self.clipped.add(param.role.index)

    def write(self, param: Param, values: Tensor) -> None:
        """On one rank, what the user has made of the unscaled gradient."""
        self.settled, self.writes = False, self.writes + 1
        if self.values.is_stored(param):
            self.values.write(param, values)
        elif values.any():
            self.put(param, self.values.scaled(param, values), synced=False, may_keep=False)

    def review(self, before_backward: bool = False) -> None:
        """Follow what the user did to `p.grad`: clearing discards, and an assigned tensor replaces."""
        self.deliver_all()
        placeholders, zeroed = self.placeholders, {}
        while self.values.views:
            param, values = self.values.views.popitem()
            if placeholders.touched[param.index] == VIEWED:
                placeholders.touched[param.index] = 0
                self.write(param, values)
            elif placeholders.touched[param.index] == ZEROED and param.tensor.grad is placeholders.shown[param.index]:
                zeroed[param] = values
        cleared, assigned = placeholders.changes()
        if assigned:
            for param, grad in assigned if before_backward else ():
                _refuse_part_of_a_buffer(param, grad)
            cleared, assigned = self._take_unscaled(cleared, assigned)
        if any(placeholders.states[param.index] == HELD for param, _ in assigned):
            self._losses.note_replaced_gradient()
        if cleared and len(cleared) == placeholders.states.count(HELD) and not (assigned or self.inside):
            self.discard()
        elif cleared:
            self._drop(cleared)
        for param, grad in assigned:
            if not self.inside:
                self._losses.note_plain_backward(scaled=self.scale_called)
            self.add(param, grad, synced=False)
        for param, values in zeroed.items():  # and perhaps written to since
            self.write(param, values)

    def _take_unscaled(
        self, cleared: list[Param], assigned: list[tuple[Param, Tensor]]
    ) -> tuple[list[Param], list[tuple[Param, Tensor]]]:
        """On one rank, a tensor that was made from unscaled gradients is one too. Returns the other changes."""
        if not self._is_alone or self.inside or (self.scale_called and not self.has_shown_values):
            return cleared, assigned
        is_unscaled = {p: self.has_shown_values or self.values.is_stored(p) for p, _ in assigned}
        taken = {param: plain_gradient(grad.clone(), param) for param, grad in assigned if is_unscaled[param]}
        for param, grad in taken.items():
            self.values.apply_clip(param)
            self.placeholders.let_go([param], lambda kept: self.values.read(kept, editable=False).clone())
            self.placeholders.hide([param])
            if self.values.is_stored(param):
                self.write(param, grad)
                self.placeholders.show([param])
            else:
                self.put(param, self.values.scaled(param, grad), synced=False, may_keep=True)
        return [param for param in cleared if param not in taken], [pair for pair in assigned if pair[0] not in taken]

    def zero_grad(self, set_to_none: bool) -> None:
        if not set_to_none:
            self.placeholders.zero_all()
            self.placeholders.changes()
        self.discard()
        if set_to_none:
            self.placeholders.hide(self._params)

    def discard(self) -> None:
        """Forget all gradients of this step."""
        self.empty_batchers()
        self._drop(list(self._params) if self._reducer.rounds else self.placeholders.having(HELD), everything=True)
        self._losses.forget()
        self.values.forget()
        self.clipped, self.unfinished = set(), set()

    def forget(self) -> None:
        """As `discard`, for a step that no rank will take. This allocates nothing."""
        self._unmark()
        self.placeholders.hide([*self.placeholders.having(HELD), *self.placeholders.having(CONSUMED)])
        self._losses.forget()
        self._open()

    def _drop(self, params: list[Param], everything: bool = False) -> None:
        self.settled, self.admitted = False, None
        if params and params[0].index == 0:
            self._unmark()
        self.placeholders.let_go(params, self._copy_of)
        self._reducer.discard(params, everything)
        for held in (self.values.clips, self.values.views):
            for param in params if held else ():
                held.pop(param, None)

    def _copy_of(self, param: Param) -> Tensor | None:
        if not self._is_alone:
            return None
        return self.values.views[param] if param in self.values.views else self.values.read(param, editable=True)


def _refuse_part_of_a_buffer(param: Param, grad: Tensor) -> None:
    if is_view(grad) and grad.untyped_storage().nbytes() > grad.nbytes and not grad.any():
        raise RuntimeError(
            f"The gradient of {param.name!r} was pointed at a larger tensor, which backward will not fill: halfstep "
            "keeps gradients in flat buffers of its own. Call zero_grad(), and leave that assignment out. To get them "
            "all in one tensor, concatenate opt.full_grad(p) after backward."
        )
