"""Construction: make a plan, allocate, take the model over, and wire the parts."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from ._entry import Entry, Groups
from ._gradients.window import Window
from ._graphs.graphs import Graphs
from ._hooks.autocast import install_autocast
from ._hooks.edits import Edits
from ._hooks.filling import Unfilled
from ._hooks.foreign_graphs import refuse_foreign_graphs
from ._hooks.gathering import Gathering
from ._hooks.guard import Guard
from ._hooks.homes import Homes, widen_statistics
from ._hooks.linear import FusedLinears
from ._hooks.overlap import Overlap
from ._hooks.preparing import prepare
from ._hooks.undo import Undo, strip_patches
from ._hooks.ungrouped import Ungrouped
from ._plan.plan import Plan
from ._plan.room import failing_cleanly, taking_over
from ._plan.survey import extend_plan
from ._step import Step
from ._store.first_launches import load_kernels
from ._store.leftover import Leftover, claiming
from ._store.own_format import widen_inner_state
from ._store.store import Store
from ._torch.collectives import Scatter, Teams
from ._torch.leaving import finish_before_exit
from ._torch.tensors import HALVES
from ._torch.uploads import after_replay
from ._update.updater import Gather, Updater


def build(arguments: dict[str, Any]) -> "Parts":
    teams = Teams()
    try:
        with claiming(arguments["optimizer"]) as leftovers:
            plan, were_meta = prepare(arguments, teams)
            with failing_cleanly(plan) if were_meta is None else taking_over():
                return Parts(plan, teams, were_meta or set(), leftovers=leftovers)
    except Exception:
        teams.close()
        raise


class Parts:
    """Only the public class sees them all. None refers to it, so dropping it releases the model."""

    store: Store
    window: Window

    def __init__(
        self,
        plan: Plan,
        teams: Teams,
        were_meta: set[str],
        earlier: "Parts | None" = None,
        leftovers: Sequence[Leftover] = (),
    ) -> None:
        """They may take the place of `earlier` ones, which stay whole if there is no room for the new store."""
        sharings = {role.sharing for role in plan.topology.roles.values()}
        wanted = {ranks for s in sharings for ranks in (s.exchange, s.summed, s.seeded, s.stage)}
        wanted |= {plan.topology.replicas} | {param.shard.ranks for param in plan.params if param.shard}
        teams.open(wanted, plan.all_to_all, plan.device)
        self.plan, self.store, self.undo = (
            plan,
            Store(plan, teams, earlier.store if earlier else None, leftovers),
            Undo(),
        )
        load_kernels(self.store)
        _connect(plan, teams)
        if earlier:
            earlier.window.close()
            earlier.undo.run(lasting_too=True)
        try:
            self._wire(were_meta)
        except BaseException:
            self.undo.run(lasting_too=True)
            raise
        widen_statistics(plan.model)
        self.entry.buffers.take_as_compared()
        for position, optimizer in enumerate(plan.optimizers.stock):
            if plan.optimizers.sees_own_parameters(position):
                widen_inner_state(optimizer)

    def _wire(self, were_meta: set[str]) -> None:
        plan, teams = self.plan, self.store.teams
        self.window, self.gather = Window(self.store), Gather(self.store)
        if plan.nccl:
            finish_before_exit(plan.device, self.gather.wait)
        self.window.intake.watch()
        self.undo.push(self.window.intake.release)
        for module in plan.model.distinct_modules():
            strip_patches(module)
        self.linears = FusedLinears(self.store, self.window, self.undo)
        install_autocast(plan, self.undo)
        ungrouped = Ungrouped(self.store, self.window.losses, self.undo)
        self.gathering = Gathering(self.store, self.window, ungrouped.withhold, self.undo)
        wait = partial(_call_each, self.gather.wait, self.gathering.reshard)
        self.homes = Homes(self.store, wait, self.window.intake.watch, self.undo)
        self.edits = Edits(self.store, self.homes, wait, self.undo)
        self.unfilled = Unfilled(plan, teams.host, were_meta, self.undo)
        self.gathering.checks += [self.homes.require, self.unfilled.require]
        self.overlap = Overlap(plan, self.gather, self.undo)
        own = [arena for arena in plan.arenas if plan.optimizers.sees_own_parameters(arena.family.optimizer)]
        # Such an optimizer was shown fp32 values, and a change of type gives a parameter a new accumulator.
        is_narrow = any(arena.forms.weights.dtype in HALVES for arena in own)
        self.after_own_code: Callable[[], None] = self.window.intake.watch if is_narrow else lambda: None
        mark_written = partial(after_replay, self.edits.mark_written)
        self.updater = Updater(self.store, self.gather, [mark_written, self.overlap.end_step, self.after_own_code])
        self.guard = guard = Guard(plan, self.undo)
        self.entry = Entry(self.store, self.window, self.homes, self.edits, guard)
        self.step = Step(self.store, self.window, self.updater, self.entry, guard)
        self.undo.set(self.gathering, "is_watched", partial(_is_watched, self.entry, self.step))
        self.graphs = Graphs(self.store, self.window, self.gather, self.edits, self.entry, self.step)
        self.undo.set(self.entry, "on_parking", self.graphs.clear)
        self.undo.push(self.graphs.clear)
        refuse_foreign_graphs(plan, self.window, self.undo)
        self._schedules: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
        self.modes: dict[str, Callable[[], None]] = {}
        for optimizer, rule in zip(plan.optimizers.stock, self.updater.rules):
            for mode in rule.modes:
                self.undo.set(optimizer, mode, partial(self.step.switch_mode, mode, [rule]))
                self.modes[mode] = partial(self.step.switch_mode, mode, self.updater.rules)

    def attach(self, schedule: Any, weight_fn: Any) -> None:
        from ._hooks import pipelining  # slow to import

        pipelining.attach(schedule, weight_fn, self.store, self.window, self.linears.count > 0, self.undo)
        self._schedules[schedule] = weight_fn

    def with_unfrozen(self) -> "Parts | None":
        if not (self.guard.follows_thawing and self.guard.thawed() and self.entry.is_between_steps()):
            return None
        self.entry.meet("the first call after unfreezing", self.entry.to_read)
        return self._extended()

    def with_group(self, group: dict[str, Any], wrappers_groups: Groups) -> "Parts":
        entry, stock = self.entry, self.plan.optimizers.stock[-1]
        count = len(stock.param_groups)
        checks = [partial(check, "add_param_group") for check in (entry.outside_step, entry.between_steps)]
        try:
            entry.meet("add_param_group", *checks, entry.to_read, partial(stock.add_param_group, group))
            parts = self._extended()
        except Exception:
            del stock.param_groups[count:]
            raise
        if wrappers_groups is not stock.param_groups:
            wrappers_groups.extend(stock.param_groups[count:])
        return parts

    def _extended(self) -> "Parts":
        """For parameters that have come to be trained. They get arenas of their own, so no older state moves."""
        plan = extend_plan(self.plan, self.store.teams)
        shown = bytes(self.window.holdings.placeholders.states)
        parts = Parts(plan, self.store.teams, self.unfilled.names, self)
        parts.window.holdings.placeholders.restore(shown.ljust(len(plan.params), b"\0"))
        parts.edits.edited = self.edits.edited
        parts.step.reports.take_over(self.step.reports)
        for schedule, weight_fn in self._schedules.items():
            parts.attach(schedule, weight_fn)
        return parts

    def let_go(self) -> None:
        """The wrapper was dropped."""
        self.window.abandon()
        self.undo.run(lasting_too=False)
        self.store.leave(keep_state="sharded", with_masters=True)


def _is_watched(entry: Entry, step: Step) -> bool:
    """A model that differs between ranks mostly does so from the start, and a closure's error must reach them all."""
    return step.count < 2 or entry.in_closure


def _call_each(*functions: Callable[[], None]) -> None:
    for function in functions:
        function()


def _connect(plan: Plan, teams: Teams) -> None:
    """NCCL connects on first use, blocking the host until every rank is there: never inside a hook.

    It chooses an algorithm by the size and connects each on its own, so this sends each size that a backward will.
    """
    new = plan.arenas[len(plan.earlier) :]
    scatters = dict.fromkeys(
        Scatter(teams[family.exchange], tuple(at - parcel.bounds[0] for at in parcel.bounds), family.wire_dtype)
        for arena, family in ((arena, arena.family) for arena in new if plan.nccl and arena.travels)
        for bucket in arena.buckets
        for parcel in bucket.parcels
    )
    for scatter in scatters:
        scatter.send_zeros(plan.device)
