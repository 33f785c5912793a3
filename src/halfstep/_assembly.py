"""The second half of construction, which cannot be refused: allocate, take the model over, and wire the parts."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch

from ._gradients.window import Window
from ._hooks.autocast import install_autocast
from ._hooks.edits import Edits
from ._hooks.guard import Guard
from ._hooks.linear import FusedLinears
from ._hooks.overlap import Overlap
from ._hooks.undo import Undo, strip_patches
from ._plan.plan import Plan
from ._step import Step
from ._store.store import Store
from ._torch.collectives import Teams
from ._update.gather import Gather
from ._update.rule import Rule
from ._update.updater import Updater


class Parts(NamedTuple):
    """Only the public class sees them all. None refers to it, so dropping it releases the model."""

    plan: Plan
    store: Store
    window: Window
    step: Step
    updater: Updater
    gather: Gather
    edits: Edits
    linears: FusedLinears
    overlap: Overlap
    modes: dict[str, Callable[[], None]]
    undo: Undo


def assemble(plan: Plan, teams: Teams) -> Parts:
    sharings = {role.sharing for role in plan.topology.roles.values()}
    teams.open({ranks for s in sharings for ranks in (s.exchange, s.summed, s.seeded, s.stage)}, plan.device)
    store, undo = Store(plan, teams), Undo()
    _connect(plan, teams)
    window, gather = Window(store), Gather(store)
    undo.push(lambda: teams.abandon() if window.idle else None)
    window.capture.attach()
    undo.push(window.release)
    for module in plan.model.distinct_modules():
        strip_patches(module)
    linears = FusedLinears(store, window, undo)
    install_autocast(plan, undo)
    edits, overlap = Edits(store, gather.wait, window.capture.attach, undo), Overlap(plan, gather, undo)

    def after_writing() -> None:
        edits.mark_written()
        overlap.end_step()

    def switch(mode: str, rules: Sequence[Rule]) -> None:
        edits.follow()
        for rule in rules:
            updater.publish(rule.modes[mode]())

    updater, modes = Updater(store, gather, after_writing), {}
    for optimizer, rule in zip(plan.optimizers.stock, updater.rules):
        for mode in rule.modes:
            undo.set(optimizer, mode, partial(switch, mode, [rule]))
            modes[mode] = partial(switch, mode, [rule for rule in updater.rules if mode in rule.modes])
    step = Step(store, window, updater, edits, Guard(plan, undo))
    return Parts(plan, store, window, step, updater, gather, edits, linears, overlap, dict(modes), undo)


def _connect(plan: Plan, teams: Teams) -> None:
    """NCCL connects on first use, blocking the host until every rank is there: never inside a hook."""
    for team in dict.fromkeys(teams[arena.family.exchange] for arena in plan.arenas if plan.nccl and arena.travels):
        for dtype in (torch.float32, torch.bfloat16):
            bounds = range(0, 64 * team.size + 1, 64)
            new = partial(torch.zeros, dtype=dtype, device=plan.device)
            team.start_scatter(new(bounds[-1]), bounds, new(team.scatter_rows(dtype, bounds), 64)).wait()
