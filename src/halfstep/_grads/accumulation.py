"""One step's accumulation, from its first backward until the ranks agree on the gradient. The way into this folder."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import compress

import torch
from torch import Tensor

from .._distributed.collectives import Ranks
from .._distributed.message import Column, Corrupted, Flag, Local, Message, Messenger, Row, Script
from .._fsdp.reduction import ShardReduction
from .._plan.flat_buffer import Bucket, Param
from .._store.store import Store
from .._utils.private import marking_backward, running_backward
from .._utils.tape import after_replay
from .grad_buffer import GradBuffer
from .hooks import GradHooks, refuse_compiled_autograd
from .losses import Losses, refuse_mixtures
from .p_grad.param_grads import ParamGrads
from .p_grad.placeholders import HELD
from .reducer import Reducer

_COUNTS_DIFFER = (
    "Ranks have run different numbers of backward passes at zero_stage=2, or only some have discarded gradients that "
    "were already sent, so this step's gradients are dropped. A rank that cannot run a backward calls opt.skip() in "
    "its place, and then step() like the others. To discard a batch on all ranks, call zero_grad() after the same "
    "backward."
)
_UNITS_DIFFER = (
    "At zero_stage=3 every rank must run the same modules, and they have not, so what they computed is wrong and any "
    "gradients are dropped. Run with TORCH_DISTRIBUTED_DEBUG=DETAIL to see where they part. If some ranks failed while "
    "a unit was gathered or reduced, start the job again from its last checkpoint. Ranks also part "
    "if a weight is edited differently: make the same edit on every rank."
)


class Accumulation:
    def __init__(self, store: Store) -> None:
        self._params, self._scale = store.plan.params, store.counters.loss_scale
        self._process_groups, self._device = store.process_groups, store.plan.device
        self._buffer = buffer = GradBuffer(store)
        self._reducer = reducer = Reducer(store, buffer)
        self.messenger = Messenger(store.plan, store.process_groups.host)
        self.shards = ShardReduction(store, buffer)
        self.losses = Losses(self._scale)
        self.param_grads = ParamGrads(store, buffer, reducer, self.losses)
        self.hooks = GradHooks(store, self.param_grads, buffer, reducer, self.losses)
        self._all_know_of_skip = False
        self.units_run: Callable[[], int] = lambda: 0  # at stage 3, a checksum of those since they were last compared
        self.on_units_compared: Callable[[], None] = lambda: None

    def has_gradients(self) -> bool:
        self.param_grads.review()
        return bool(self.losses.values or HELD in self.param_grads.placeholders.states)

    def forward_order(self) -> list[Bucket]:
        return [state.bucket for state in reversed(self._reducer.order)]

    def abandon(self) -> None:
        self.hooks.is_abandoned = True
        self._process_groups.abandon(
            (self.messenger.count, self._reducer.rounds), self._reducer.unposted(), self._device
        )

    def close(self) -> None:
        self.param_grads.close()

    # CUDA graphs

    @property
    def synced(self) -> bool:
        return self._reducer.synced

    @property
    def rounds_begun(self) -> int:
        return self._reducer.rounds_ever

    @property
    def idle_gradients(self) -> bytes:
        """Once a script zeroes gradients in place, which of them exist decides what a step updates."""
        return bytes(self.param_grads.placeholders.states) if self.param_grads.placeholders.has_seen_zeros else b""

    @contextmanager
    def captured(self, script: Script) -> Iterator[None]:
        self.messenger.script, order = script, list(self._reducer.order)
        states = bytes(self.param_grads.placeholders.states)
        try:
            yield
            after_replay(partial(self.param_grads.placeholders.restore, bytes(self.param_grads.placeholders.states)))
        finally:
            with suppress(RuntimeError):  # after an error too, a capture ends well only if every stream has come back
                self._reducer.drain()
            self.messenger.script = None
            self._reducer.forget_capture(order)
            self.close()
            self.param_grads.placeholders.changes()
            self.param_grads.placeholders.restore(states)

    def refuse_foreign_graph(self) -> None:
        if self._device.type == "cuda" and self.messenger.script is None and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "A model that halfstep trains cannot be trained in another CUDA graph than its wrapper's own. Put "
                "forward, backward and step in a function, and call opt.graphed(function) in its place."
            )

    # Backward

    def prepare(self) -> None:
        """Before a run of backward calls, on ranks that may see neither a loss nor a gradient in it."""
        self.refuse_foreign_graph()
        self.param_grads.expect_more()
        self.param_grads.settled = False

    @contextmanager
    def no_sync(self, sync: bool = False) -> Iterator[None]:
        outer = self._reducer.synced
        self._reducer.synced = outer and sync
        try:
            yield
        finally:
            self._reducer.synced = outer

    @contextmanager
    def backward(self, sync: bool) -> Iterator[None]:
        """Around a backward of losses from `losses.weigh`. Other wrappers' parameters receive nothing from it."""
        refuse_compiled_autograd()
        param_grads = self.param_grads
        param_grads.inside, writes = True, param_grads.writes
        try:
            with self.no_sync(sync), marking_backward():
                self._reducer.begin_backward(is_plain=False)
                yield
                param_grads.is_local = not self._reducer.synced
                param_grads.end_backward()
                self.hooks.take_strays()
                param_grads.mark()
                self._reducer.end_backward()
        except BaseException as error:
            param_grads.empty_batchers()
            # A peer's lack of memory may have ended the step already, and with it what this backward gave.
            if (
                param_grads.writes != writes and HELD in param_grads.placeholders.states
            ) or param_grads.placeholders.changes()[1]:
                self.losses.flags.add(Flag.SPOILED)
            if self._reducer.rounds:
                param_grads.mark()
            with suppress(RuntimeError):  # the first error says more
                self._reducer.end_failed_backward(interrupted=not isinstance(error, Exception))
            raise
        finally:
            param_grads.inside, self.losses.gate = False, None

    def scale(self, loss: Tensor) -> Tensor:
        if not isinstance(loss, Tensor):
            raise TypeError(f"scale takes the loss as a tensor, not {type(loss).__name__}.")
        if not self._scale.is_on:
            return loss
        self.param_grads.scale_called = True
        scaled = loss.float() * self._scale.value.float()
        if scaled.requires_grad:
            scaled.register_hook(self.hooks.on_scaled_backward)
        return scaled

    def take_unit(self, ranks: Ranks, terms: dict[Param, Tensor | None]) -> None:
        """At stage 3, this rank's gradients of a unit that backward has left. None stands for one that is unused."""
        if self.hooks.is_bystander():
            return
        if not (used := [param for param, term in terms.items() if term is not None]) and not self.param_grads.inside:
            self.prepare()
        for param in used:
            self.hooks.claim(param)
        self.param_grads.settled = False
        terms |= self.losses.gated({param: term for param, term in terms.items() if term is not None})
        self._reducer.count_round()
        self.shards.send(ranks, terms, self._reducer.synced)

    def skip(self, for_all_backwards: bool = False) -> None:
        self._all_know_of_skip &= self._buffer.is_void
        self.param_grads.empty_batchers()
        self._reducer.skip(for_all_backwards)
        self._drop_all()
        if self._process_groups.host.size > 1 and not self._all_know_of_skip:
            # The others may wait in torch's clip, which this rank enters only if it shows gradients.
            self.param_grads.placeholders.show(param for param in self._params if param.tensor.requires_grad)

    def _drop_all(self) -> None:
        self.param_grads.forget()
        self._buffer.reset(is_void=True)

    # With the other ranks

    def agree(self, call: str, check: Callable[[], Local]) -> Message:
        """Afterwards no round is in flight. An error from any rank's `check` is raised on all."""
        self.refuse_foreign_graph()
        if self.messenger.script is not None:
            raise RuntimeError(f"it calls {call.partition('(')[0]}. Do that between the calls")

        def describe() -> Local:
            mine = check()
            may_send = self._process_groups.host.size > 1 and HELD in self.param_grads.placeholders.states
            if (self._reducer.rounds or may_send) and running_backward() < 0:
                self.param_grads.review()
            return mine

        rounds, message = self._reducer.rounds, self._exchange(call, *_outcome(describe))
        if self._reducer.rounds > rounds:
            self.param_grads.mark()
        return message

    def drain(self) -> None:
        """Finish this rank's own rounds."""
        self._reducer.drain()

    def settle(self, call: str, check: Callable[[], Local]) -> Message:
        """As `agree`, and finish the reduction. In a step that some rank has skipped there is no gradient."""

        def describe() -> Local:
            mine = check()
            if self.has_gradients() or call == "step":
                self.param_grads.count_zeros()
                self._reducer.begin_owed_round()
            if self.param_grads.unfinished and running_backward() < 0:
                self.losses.flags.add(Flag.SPOILED)
            return mine._replace(flags={*mine.flags, *self.losses.flags, *[Flag.ASKING] * (call != "step")})

        if self._buffer.is_void and self._all_know_of_skip and call != "step":
            message = self.messenger.blank()[1]
        else:
            message = self._exchange(call, *_outcome(describe))
        if self._buffer.is_void:
            self._drop_all()
            message.rows[Row.USED], message.flags[: Flag.RESIZED] = 0, 0
            message.flags[Flag.SKIPPED] = 1
            message.rows[Row.EDITED] *= call == "step"  # a rank that has skipped compares them only there
            return message
        with self._dropping_if_corrupted():
            used = self._reducer.finish(message)
            refuse_mixtures(message)
        if used is not None:  # here or not, so that every rank sees them being cleared
            self.param_grads.placeholders.show(compress(self._params, used.tolist()))
            self.param_grads.drop_needless_mark()
        self.param_grads.settled = True
        return message

    def _exchange(self, call: str, error: Exception | None, mine: Local) -> Message:
        """The one message. A rank that has skipped may leave out a clip, and then repeats the call that met it."""
        buffer, reducer, messenger = self._buffer, self._reducer, self.messenger
        if error and messenger.script is not None:
            raise error
        flags = {*mine.flags, *[Flag.FAILED] * (error is not None), *[Flag.SKIPPED] * buffer.is_void}
        rows = {Row.USED: buffer.used, Row.LATE: buffer.late(), Row.ARRIVAL: buffer.arrival}
        wait = messenger.start(
            call, mine._replace(flags=flags), rows, reducer.counts() | {Column.UNITS: self.units_run()}
        )
        reducer.send_rest()  # peers that have not begun this round learn of it from the message
        message = wait()
        self._all_know_of_skip = is_skipped = bool(message.flags[Flag.SKIPPED])
        if is_skipped and not buffer.is_void:
            self.shards.drain()  # or its chunks would land on gradients that are gone
            reducer.void()
        if not (reducer.catch_up(message) or is_skipped):  # first, for a script may go on after another error
            with self._dropping_if_corrupted():
                if message.used.any():
                    raise Corrupted(_COUNTS_DIFFER)
            reducer.reset()  # all ranks have given the batch up
        if not (is_skipped and message.flags[Flag.ASKING]) or message.flags[Flag.FAILED]:
            try:
                messenger.check(message, call, error)
            except torch.OutOfMemoryError:  # on the way into a step, which it ends
                self.close() if is_skipped else None
                raise
        elif Flag.ASKING not in flags:
            return self._exchange(call, error, mine)
        self.on_units_compared()
        with self._dropping_if_corrupted():
            if message.differs_in(Column.UNITS):
                raise Corrupted(_UNITS_DIFFER)
        return message

    @contextmanager
    def _dropping_if_corrupted(self) -> Iterator[None]:
        try:
            yield
        except Corrupted as corrupted:
            self.param_grads.forget()
            self.close()
            raise RuntimeError(str(corrupted)) from None


def _outcome(check: Callable[[], Local]) -> tuple[Exception | None, Local]:
    try:
        return None, check()
    except Exception as error:
        return error, Local()
