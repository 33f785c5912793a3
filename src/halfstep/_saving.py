"""The members that move state in and out: what each checks with the other ranks, before `_checkpoint` does its work."""

import copy
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from os import PathLike
from typing import Any, Literal

from torch.optim import Optimizer

from ._assembly import Parts
from ._checkpoint import plain, stateful, weights
from ._checkpoint.load import load as load_checkpoint
from ._checkpoint.save import save as save_checkpoint
from ._entry import Groups
from ._hooks.sharding import unshard
from ._torch.private import run_state_dict_hooks

Path = str | PathLike[str]


def save(parts: Parts, groups: Groups, path: Path, extra: Any, trainable_only: bool, wait: bool) -> Future[None] | None:
    entry = parts.entry
    entry.meet("save", partial(entry.between_steps, "save"), partial(entry.to_reduce, groups), checks_copies=True)
    return save_checkpoint(parts.store, path, extra, trainable_only, wait)


def load(parts: Parts, groups: Groups, path: Path) -> Any:
    entry = parts.entry
    entry.meet("load", partial(entry.outside_temporary, "load"), partial(entry.to_reduce, groups))

    def finish() -> None:
        parts.window.close()  # any gradients belong to the old weights
        parts.window.holdings.placeholders.hide(parts.plan.params)
        parts.updater.publish_all()

    extra = load_checkpoint(parts.store, path, finish)
    parts.unfilled.review()
    return extra


def load_weights(parts: Parts, groups: Groups, path: Path) -> None:
    entry = parts.entry
    entry.meet("load_weights", partial(entry.between_steps, "load_weights"), partial(entry.to_reduce, groups))
    weights.load_weights(parts.store, path, parts.updater.publish_all)
    parts.unfilled.review()


def state_dict(parts: Parts, wrapper: Optimizer) -> dict[str, Any]:
    run_state_dict_hooks(wrapper, "state_dict_pre")
    parts.entry.outside_average()
    parts.entry.to_read()
    return run_state_dict_hooks(wrapper, "state_dict_post", stateful.state_dict(parts.store))


def load_state_dict(parts: Parts, wrapper: Optimizer, state: dict[str, Any]) -> None:
    given = run_state_dict_hooks(wrapper, "load_state_dict_pre", copy.copy(state))
    parts.entry.outside_temporary("load_state_dict")
    parts.entry.to_reduce(wrapper.param_groups)
    if not (isinstance(given, Mapping) and "halfstep" in given):
        stateful.load_stock_state_dict(parts.store, given)
    elif parts.store.counters.scales and parts.window.has_gradients():
        raise RuntimeError("load_state_dict would change the loss scale under gradients. Call zero_grad() first.")
    else:
        stateful.load_state_dict(parts.store, given)
        parts.edits.mark_written()
    parts.after_own_code()
    run_state_dict_hooks(wrapper, "load_state_dict_post")


def export(parts: Parts, wrapper: Optimizer, options: plain.Export) -> dict[str, Any]:
    run_hooks = partial(run_state_dict_hooks, wrapper, "state_dict_pre")
    parts.entry.meet(repr(options).replace("Export", "export"), partial(parts.entry.to_export, options, run_hooks))
    keeps = parts.plan.rank == 0 or not options.rank0_only
    if not options.optimizer_state:
        return plain.export_weights(parts.store, options, keeps)
    whole = plain.export_state(parts.store, keeps)
    return whole and run_state_dict_hooks(wrapper, "state_dict_post", whole)


def unwrap(
    parts: Parts, let_go: Callable[[], None], keep_state: bool | Literal["sharded"], widen_frozen: bool, on_cpu: bool
) -> tuple[Any, Any]:
    check = partial(parts.entry.to_unwrap, keep_state, widen_frozen, on_cpu)
    parts.entry.meet(f"unwrap(keep_state={keep_state}, widen_frozen={widen_frozen}, on_cpu={on_cpu})", check)
    taken = plain.Plain(parts.store, keep_state, on_cpu)  # running out of memory here loses nothing
    parts.store.teams.close()
    let_go()
    parts.undo.run(lasting_too=True)
    taken.hand_over(widen_frozen)
    unshard(parts.plan, on_cpu)
    return parts.plan.model.given, parts.plan.optimizers.given
