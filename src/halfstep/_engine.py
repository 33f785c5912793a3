"""Construction: make a plan, allocate, take the model over, and wire the parts."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from ._checks import Checks, Groups
from ._cuda_graphs.foreign_graphs import refuse_foreign_graphs
from ._cuda_graphs.graphs import Graphs
from ._distributed.process_groups import ProcessGroups, Scatter
from ._distributed.shutdown import finish_before_exit
from ._fsdp.meta_init import Unfilled
from ._fsdp.preparing import prepare
from ._fsdp.reduction import rehearse
from ._fsdp.unit_hooks import UnitHooks
from ._grads.accumulation import Accumulation
from ._grads.linear import FusedLinears
from ._grads.ungrouped import Ungrouped
from ._optim.gather import Gather
from ._optim.guard import Guard
from ._optim.leftover import Leftover, claiming
from ._optim.overlap import Overlap
from ._optim.own_format import widen_inner_state
from ._optim.updater import Updater
from ._plan.plan import Plan
from ._plan.room import failing_cleanly, taking_over
from ._plan.validate import extend_plan
from ._precision.autocast import install_autocast
from ._precision.edits import Edits
from ._precision.param_views import ParamViews, widen_statistics
from ._step import Step
from ._store.first_launches import load_kernels
from ._store.handover import leave, take_up
from ._store.store import Store
from ._utils.patches import Undo, strip_patches
from ._utils.tape import after_replay
from ._utils.tensors import HALVES


def build(arguments: dict[str, Any]) -> "Engine":
    process_groups = ProcessGroups()
    try:
        with claiming(arguments["optimizer"]) as leftovers:
            plan, were_meta = prepare(arguments, process_groups)
            with failing_cleanly(plan) if were_meta is None else taking_over():
                return Engine(plan, process_groups, were_meta or set(), leftovers=leftovers)
    except Exception:
        process_groups.close()
        raise


class Engine:
    """Only the public class sees them all. None refers to it, so dropping it releases the model."""

    store: Store
    accumulation: Accumulation

    def __init__(
        self,
        plan: Plan,
        process_groups: ProcessGroups,
        were_meta: set[str],
        earlier: "Engine | None" = None,
        leftovers: Sequence[Leftover] = (),
    ) -> None:
        """They may take the place of `earlier` ones, which stay whole if there is no room for the new store."""
        sharings = {role.sharing for role in plan.topology.roles.values()}
        wanted = {ranks for s in sharings for ranks in (s.exchange, s.summed, s.seeded, s.stage)}
        wanted |= {plan.topology.replicas} | {param.shard.ranks for param in plan.params if param.shard}
        process_groups.open(wanted, plan.all_to_all, plan.device)
        self.plan, self.undo = plan, Undo()
        self.store = Store(plan, process_groups, earlier.store if earlier else None)
        take_up(self.store, leftovers)
        load_kernels(self.store)
        _connect(plan, process_groups)
        rehearse(self.store)
        if earlier:
            earlier.accumulation.close()
            earlier.undo.run(lasting_too=True)
        try:
            self._wire(were_meta)
        except BaseException:
            self.undo.run(lasting_too=True)
            raise
        widen_statistics(plan.model)
        self.checks.buffers.take_as_compared()
        for position, optimizer in enumerate(plan.optimizers.stock):
            if plan.optimizers.sees_own_parameters(position):
                widen_inner_state(optimizer)

    def _wire(self, were_meta: set[str]) -> None:
        plan, process_groups = self.plan, self.store.process_groups
        self.accumulation, self.gather = Accumulation(self.store), Gather(self.store)
        if plan.nccl:
            finish_before_exit(plan.device, self.gather.wait)
        self.accumulation.hooks.watch()
        self.undo.push(self.accumulation.hooks.release)
        for module in plan.model.distinct_modules():
            strip_patches(module)
        self.linears = FusedLinears(self.store, self.accumulation, self.undo)
        install_autocast(plan, self.undo)
        ungrouped = Ungrouped(self.store, self.accumulation.losses, self.undo)
        self.unit_hooks = UnitHooks(self.store, self.accumulation, ungrouped.withhold, self.undo)
        wait = partial(_call_each, self.gather.wait, self.unit_hooks.reshard)
        self.param_views = ParamViews(self.store, wait, self.accumulation.hooks.watch, self.undo)
        self.edits = Edits(self.store, self.param_views, wait, self.undo)
        self.unfilled = Unfilled(plan, process_groups.host, were_meta, self.undo)
        self.unit_hooks.checks += [self.param_views.require, self.unfilled.require]
        self.overlap = Overlap(plan, self.gather, self.undo)
        own = [flat for flat in plan.flats if plan.optimizers.sees_own_parameters(flat.family.optimizer)]
        # Such an optimizer was shown fp32 values, and a change of type gives a parameter a new accumulator.
        is_narrow = any(flat.specs.weights.dtype in HALVES for flat in own)
        self.after_own_code: Callable[[], None] = self.accumulation.hooks.watch if is_narrow else lambda: None
        mark_written = partial(after_replay, self.edits.mark_written)
        self.updater = Updater(self.store, self.gather, [mark_written, self.overlap.end_step, self.after_own_code])
        self.guard = guard = Guard(plan, self.undo)
        self.checks = Checks(self.store, self.accumulation, self.param_views, self.edits, guard)
        self.step = Step(self.store, self.accumulation, self.updater, self.checks, guard)
        self.undo.set(self.unit_hooks.roll_call, "steps_begun", partial(getattr, self.step, "begun"))
        self.undo.set(self.unit_hooks.roll_call, "in_closure", partial(getattr, self.checks, "in_closure"))
        self.graphs = Graphs(self.store, self.accumulation, self.gather, self.edits, self.checks, self.step)
        self.undo.push(self.graphs.clear)
        refuse_foreign_graphs(plan, self.accumulation, self.undo)
        self._schedules: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
        self.modes: dict[str, Callable[[], None]] = {}
        for optimizer, rule in zip(plan.optimizers.stock, self.updater.rules):
            for mode in rule.modes:
                self.undo.set(optimizer, mode, partial(self.step.switch_mode, mode, [rule]))
                self.modes[mode] = partial(self.step.switch_mode, mode, self.updater.rules)

    def attach(self, schedule: Any, weight_fn: Any) -> None:
        from ._distributed import pipelining  # slow to import

        pipelining.attach(schedule, weight_fn, self.store, self.accumulation, self.linears.count > 0, self.undo)
        self._schedules[schedule] = weight_fn

    def with_unfrozen(self) -> "Engine | None":
        if not (self.guard.frozen.is_followed and self.guard.frozen.thawed() and self.checks.is_between_steps()):
            return None
        self.checks.agree("the first call after unfreezing", self.checks.to_read)
        return self._extended()

    def with_group(self, group: dict[str, Any], wrappers_groups: Groups) -> "Engine":
        checks, stock = self.checks, self.plan.optimizers.stock[-1]
        count = len(stock.param_groups)
        conditions = [partial(check, "add_param_group") for check in (checks.outside_step, checks.between_steps)]
        try:
            checks.agree("add_param_group", *conditions, checks.to_read, partial(stock.add_param_group, group))
            engine = self._extended()
        except Exception:
            del stock.param_groups[count:]
            raise
        if wrappers_groups is not stock.param_groups:
            wrappers_groups.extend(stock.param_groups[count:])
        return engine

    def _extended(self) -> "Engine":
        """For parameters that have come to be trained. They get flat buffers of their own, so no older state moves."""
        plan = extend_plan(self.plan, self.store.process_groups)
        shown = bytes(self.accumulation.param_grads.placeholders.states)
        engine = Engine(plan, self.store.process_groups, self.unfilled.names, self)
        engine.accumulation.param_grads.placeholders.restore(shown.ljust(len(plan.params), b"\0"))
        engine.edits.edited = self.edits.edited
        engine.step.reports.take_over(self.step.reports)
        for schedule, weight_fn in self._schedules.items():
            engine.attach(schedule, weight_fn)
        return engine

    def let_go(self) -> None:
        """The wrapper was dropped."""
        self.accumulation.abandon()
        self.undo.run(lasting_too=False)
        leave(self.store, keep_state="sharded", with_masters=True)


def _call_each(*functions: Callable[[], None]) -> None:
    for function in functions:
        function()


def _connect(plan: Plan, process_groups: ProcessGroups) -> None:
    """NCCL connects on first use, blocking the host until every rank is there: never inside a hook.

    It chooses an algorithm by the size and connects each on its own, so this sends each size that a backward will.
    """
    new = plan.flats[len(plan.earlier) :]
    scatters = dict.fromkeys(
        Scatter(process_groups[family.exchange], tuple(at - chunk.bounds[0] for at in chunk.bounds), family.wire_dtype)
        for flat, family in ((flat, flat.family) for flat in new if plan.nccl and flat.travels)
        for bucket in flat.buckets
        for chunk in bucket.chunks
    )
    for scatter in scatters:
        scatter.send_zeros(plan.device)
