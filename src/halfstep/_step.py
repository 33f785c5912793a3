"""One step, top to bottom: first all that the host decides, then all that the device does."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ._checkpoint.state_check import StateCheck
from ._checks import Checks, Groups
from ._distributed.message import Flag
from ._grads.accumulation import Accumulation
from ._grads.clipping import Clipping
from ._grads.norms import Norms, Reduced
from ._grads.p_grad.access import Access
from ._kernels.decision import Outcome
from ._optim.guard import Guard
from ._optim.rule import Order, Rule
from ._optim.updater import Updater
from ._report import Reports, StepReport
from ._store.store import Store
from ._utils.private import phase
from ._utils.signals import holding_signals
from ._utils.tape import Tape, after_replay


class Step:
    def __init__(
        self, store: Store, accumulation: Accumulation, updater: Updater, checks: Checks, guard: Guard
    ) -> None:
        self._plan, self._counters, self._norms = store.plan, store.counters, Norms(store)
        self._accumulation, self._updater, self._checks, self._guard = accumulation, updater, checks, guard
        self._state_check = StateCheck(store)
        self._host, self._values = store.process_groups.host, accumulation.param_grads.values
        self._clipping = Clipping(store, self._norms, self._values)
        reduce = partial(self.reduce, groups=store.plan.optimizers.groups)
        accumulation.param_grads.placeholders.access = Access(store, accumulation.param_grads, self._clipping, reduce)
        self.count = 0  # of steps, taken or skipped
        self.begun = 0  # ... and of those that all ranks have begun, which one of them may fail to finish
        self.reports = Reports(store.plan.device)
        self.reduced: Reduced | None = None  # the last one

    def take(self, closure: Callable[[], Any] | None, groups: Groups) -> Any:
        self.require(closure)
        self._accumulation.refuse_foreign_graph()
        self.reports.deliver()
        self._checks.stepping = True
        try:
            with self._guard.users_hooks():
                return (self._search if self._updater.search else self._descend)(closure, groups)
        finally:
            self._checks.stepping = False

    def _descend(self, closure: Callable[[], Any] | None, groups: Groups) -> Any:
        with torch.enable_grad(), self._checks.before_step(for_all_backwards=True):
            loss = None if closure is None else self._checks.run_closure(closure)
        with holding_signals(), torch.no_grad():
            # The host's part ends within this call. With a fused rule it then reads nothing back from the device.
            reduced = self._total("step", groups)
            with self._counters.changing("a step"):
                order, report = self._decide(reduced)
                try:
                    if reduced.used.any():
                        with self._guard.lifted():
                            self._updater.update(order, reduced.uploaded, self._accumulation.forward_order())
                except torch.OutOfMemoryError:  # the other ranks may have had room, and go on to the check
                    self._check_state(reduced, report)
                    raise
                finally:
                    self._accumulation.close()
            if Tape.current():
                self.reports.last = report
                after_replay(partial(self._finish_replay, report, reduced))
            else:
                self._finish(report)
            self._check_state(reduced, report)
        return loss

    def _total(self, call: str, groups: Groups) -> Reduced:
        with phase("halfstep.reduce"):
            message, commits = self._checks.settle(call, groups), call == "step"
            if commits:
                self.begun += 1
                self._checks.buffers.broadcast(message.flags[Flag.RESIZED])
            options = {rule: rule.options for rule in self._updater.rules if commits}
            self.reduced = self._norms.total(self._accumulation.losses, message, commits, options)
        return self.reduced

    def _decide(self, reduced: Reduced) -> tuple[Order, StepReport]:
        with phase("halfstep.decide"):
            self._norms.decide(reduced, self._values.shared_clip, clips := self._values.clips_by_index())
            order = Order(reduced.totals, reduced.clips, reduced.uploaded["clips"], clips)
            return order, StepReport(self._plan.topology.trained, reduced)

    def _check_state(self, reduced: Reduced, report: StepReport) -> None:
        self._state_check.after_step(
            reduced.used, lambda: report.skipped or any(self._host.gather_objects(self._counters.torn))
        )

    def _finish(self, report: StepReport) -> None:
        self._counters.loaded_alone = False
        self._counters.ema_decay.note_outcome(lambda: report.skipped)
        self.reports.post(report)
        self.count += 1
        if not (report._used.any() or report._is_requested):
            warnings.warn(
                "step() found no gradient on any rank, and changed nothing. Call backward first.", stacklevel=6
            )

    def _finish_replay(self, captured: StepReport, reduced: Reduced) -> None:
        captured._replayed = StepReport(self._plan.topology.trained, reduced)
        self._finish(captured._replayed)

    # Parts of a step that the user may ask for

    def require(self, closure: Callable[[], Any] | None) -> None:
        if self._updater.search and closure is None:
            name = type(self._plan.optimizers.stock[0]).__name__
            raise TypeError(f"{name} re-evaluates the loss: call step(closure), with a closure that runs backward.")

    @torch.no_grad()
    def reduce(self, call: str, groups: Groups) -> Reduced:
        self._norms.decide(reduced := self._total(call, groups), None, self._values.clips_by_index())
        return reduced

    def clip(self, max_norm: float, norm_type: float | str, groups: Groups) -> Tensor:
        return self._clipping.clip(max_norm, norm_type, partial(self.reduce, groups=groups))

    def switch_mode(self, mode: str, rules: Sequence[Rule]) -> None:
        self._checks.outside_temporary(mode)
        self._checks.to_read()
        with holding_signals(), self._counters.changing(f"{mode}()"):
            for rule in (rule for rule in rules if mode in rule.modes):
                self._updater.publish(rule.modes[mode]())

    def _search(self, closure: Any, groups: Groups) -> Any:
        """LBFGS and its like: every evaluation is reduced and clipped, and one overflow undoes the step."""
        results, reports = [], []

        @contextmanager
        def evaluate() -> Iterator[tuple[Tensor, Order]]:
            with torch.enable_grad():
                results.append(self._checks.run_closure(closure))
            self._accumulation.losses.take_from_closure(results[-1])
            reduced = self._total("step", groups)
            order, report = self._decide(reduced)
            reports.append(report)
            with closing(self._accumulation):
                if report.skipped or not reduced.has_loss:
                    raise _Skipped
                yield reduced.totals.outcome[Outcome.LOSS].float(), order

        assert self._updater.search is not None
        self._checks.agree(
            "step(closure)", partial(self._checks.outside_temporary, "step"), self._checks.to_read, checks_copies=True
        )
        with holding_signals(), torch.no_grad(), suppress(_Skipped), self._guard.lifted():
            self._updater.start_emas()
            self._updater.search(evaluate)
            assert self.reduced is not None
            self._updater.move_emas(self.reduced.totals.outcome[Outcome.EMA_REST])
        self._finish(reports[-1] if reports[-1].skipped else reports[0])
        return results[0]


class _Skipped(Exception):
    pass
