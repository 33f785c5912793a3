"""What a member of the public class checks before it does its work, and how it agrees with the other ranks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

import torch

from ._checkpoint.export import Export
from ._distributed.message import Column, Flag, Local, Message, Row
from ._distributed.module_buffers import Buffers
from ._fsdp.roll_call import HEARD_BY_ALL
from ._fsdp.sharding import check_unsharding
from ._grads.accumulation import Accumulation
from ._optim.guard import Guard
from ._plan.flat_buffer import Param
from ._plan.settings import group_limit, one_of
from ._precision.edits import Edits
from ._precision.param_views import ParamViews
from ._store.store import Store
from ._utils.private import running_backward
from ._utils.tape import Tape

Groups = list[dict[str, Any]]  # the wrapper's `param_groups`, which the user may have replaced


class Checks:
    def __init__(
        self, store: Store, accumulation: Accumulation, param_views: ParamViews, edits: Edits, guard: Guard
    ) -> None:
        self._plan, self._counters = store.plan, store.counters
        self._accumulation, self._edits, self._guard = accumulation, edits, guard
        self._store, self._param_views = store, param_views
        self.buffers = Buffers(store)
        self.stepping = False  # and perhaps in the step's closure or hooks
        self.in_closure = self.in_parked = False
        self.in_temporary = self.in_ema = 0  # how many contexts of `temporary_weights` and `ema_weights` are open

    # Checks on this rank

    def to_read(self) -> None:
        self._counters.require_whole()
        self._edits.follow()

    def to_reduce(self, groups: Groups) -> None:
        """Refuse changes that the plan cannot follow."""
        self._edits.follow()
        for group in self._plan.optimizers.groups:
            group_limit(group)
        self._guard.check(groups)

    def to_export(self, options: Export, run_hooks: Callable[[], Any]) -> None:
        options.check()
        if options.optimizer_state:
            self.outside_ema()
            run_hooks()
        self.to_read()
        if options.ema:
            self._store.require_ema()

    def to_unwrap(self, keep_state: bool | str, widen_frozen: bool, on_cpu: bool) -> None:
        one_of("keep_state", keep_state, (True, False, "sharded"))
        one_of("widen_frozen", widen_frozen, (True, False))
        one_of("on_cpu", on_cpu, (True, False))
        check_unsharding(self._plan, on_cpu)
        self.outside_closure("unwrap")
        self.between_steps("unwrap")
        self._param_views.bring_back()  # what cannot come is handed over as it is
        self._edits.notice()

    def outside_temporary(self, member: str) -> None:
        if self.in_temporary:
            raise RuntimeError(
                f"{member} was called inside temporary_weights(), whose weights are about to be undone. "
                "Call it after the with block: gradients that were made inside stay."
            )

    def outside_ema(self) -> None:
        if self.in_ema:
            raise RuntimeError(
                "Inside ema_weights() the optimizer's state would be saved with the average for its masters. "
                "Save it after the with block: it holds the average too."
            )

    def is_between_steps(self) -> bool:
        is_within = self.in_temporary or self.stepping or running_backward() >= 0
        return not (is_within or self._store.parked or self._accumulation.has_gradients())

    def between_steps(self, member: str) -> None:
        self.outside_temporary(member)
        self._store.require_unparked()
        self._counters.require_whole()
        if self._accumulation.has_gradients():
            raise RuntimeError(
                f"{member} was called between a backward and its step, and the gradients so far would be lost. "
                "Call it after step(), or discard them with zero_grad()."
            )

    def outside_step(self, member: str) -> None:
        if self.stepping:
            raise RuntimeError(f"{member} was called from within step(), as by its closure. Call it between steps.")

    def outside_closure(self, member: str) -> None:
        if self.in_closure:
            raise RuntimeError(f"{member} was called by the closure of step(). Call it after step().")

    def run_closure(self, closure: Callable[[], Any]) -> Any:
        self.in_closure = True
        try:
            return closure()
        finally:
            self.in_closure = False

    # With the other ranks. An error from any rank's checks is raised on all.

    def agree(self, call: str, *conditions: Callable[[], Any], checks_copies: bool = False) -> None:
        """Afterwards no round is in flight."""

        def describe() -> Local:
            for check in conditions:
                check()
            return Local(edited=self._edits.edited if checks_copies else ())

        self._compare_edits(self._accumulation.agree(call, describe))

    def ask_about(self, member: str, tensor: Any) -> Param | None:
        """Agree with the ranks that hold a parameter. Returns it, unless it is frozen."""
        plan = self._plan
        param, name = plan.trained.get(id(tensor)), plan.name_of(tensor)
        if plan.topology.same_names:
            self.agree(f"{member}({plan.shared_name(name)})", self.to_read)
        else:  # pipeline stages ask about different parameters, but a stage's ranks have all begun the same rounds
            self._accumulation.drain()
            self.to_read()
        return param

    def settle(self, call: str, groups: Groups) -> Message:
        """Finish the reduction too."""

        def describe() -> Local:
            self._counters.require_whole()
            self.to_reduce(groups)
            if Tape.current():
                self._edits.refuse_in_graph()
            if call != "step":
                return Local()
            self.outside_temporary("step")
            flags = [Flag.RESIZED] if self.buffers.look() else []
            return Local(flags, self._rules(), self._edits.edited)

        message = self._accumulation.settle(call, describe)
        self._compare_edits(message)
        return message

    def agree_on(self, number: Callable[[], int], otherwise: int, groups: Groups) -> tuple[int, ...]:
        """The checks of a step, for one that may be replayed. Returns each rank's `number`."""

        def describe() -> Local:
            self._counters.require_whole()
            if self.in_temporary:
                return Local(number=otherwise)
            self.to_reduce(groups)
            return Local(options=self._rules(), edited=self._edits.edited, number=number())

        self._compare_edits(message := self._accumulation.agree("graphed", describe))
        return tuple(message.columns[Column.NUMBER].tolist())

    @contextmanager
    def before_step(self, for_all_backwards: bool = False) -> Iterator[None]:
        """If this rank runs out of memory here, the others, which are on their way into the step, must hear of it."""
        try:
            yield
        except torch.OutOfMemoryError as error:

            def fail(error: Exception = error) -> NoReturn:
                raise error

            if self._plan.topology.independent and not hasattr(error, HEARD_BY_ALL):
                with suppress(RuntimeError):
                    self._accumulation.skip(for_all_backwards)
                    self._accumulation.agree("step", fail)
            raise

    def _rules(self) -> dict[int, int]:
        counters, rest = self._counters, self._counters.ema_decay.rest()  # which may refuse what ema_decay returns
        if len(self._plan.hosts) == 1:
            return {}
        # A state dict of ours brings its steps.
        clipped = frozenset(self._accumulation.param_grads.clipped)
        history = hash((counters.steps, counters.loaded_alone, rest, counters.skip_norm_above or 0, clipped))
        return {group: value + history for group, value in self._plan.optimizers.checksums().items()}

    def _compare_edits(self, message: Message) -> None:
        if (edited := message.rows[Row.EDITED]).any():
            self._edits.compare([param for param in self._plan.params if edited[param.role.index]])
