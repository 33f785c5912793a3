"""The members that move state in and out: what each checks with the other ranks, before `_checkpoint` does its work."""

import copy
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from os import PathLike
from typing import Any, Literal

from torch.optim import Optimizer

from ._checkpoint import stateful
from ._checkpoint.export import Export, export_state, export_weights
from ._checkpoint.load import load as load_checkpoint
from ._checkpoint.load_weights import load_weights as load_pretrained
from ._checkpoint.save import save as save_checkpoint
from ._checkpoint.unwrap import Plain
from ._checks import Groups
from ._engine import Engine
from ._fsdp.sharding import unshard
from ._utils.private import run_state_dict_hooks

Path = str | PathLike[str]


def save(
    engine: Engine, groups: Groups, path: Path, extra: Any, trainable_only: bool, wait: bool
) -> Future[None] | None:
    checks = engine.checks
    checks.agree("save", partial(checks.between_steps, "save"), partial(checks.to_reduce, groups), checks_copies=True)
    return save_checkpoint(engine.store, path, extra, trainable_only, wait)


def load(engine: Engine, groups: Groups, path: Path) -> Any:
    checks = engine.checks
    checks.agree("load", partial(checks.outside_temporary, "load"), partial(checks.to_reduce, groups))

    def finish() -> None:
        engine.accumulation.close()  # any gradients belong to the old weights
        engine.accumulation.param_grads.placeholders.hide(engine.plan.params)
        engine.updater.publish_all()

    extra = load_checkpoint(engine.store, path, finish)
    engine.unfilled.review()
    return extra


def load_weights(engine: Engine, groups: Groups, path: Path) -> None:
    checks = engine.checks
    checks.agree("load_weights", partial(checks.between_steps, "load_weights"), partial(checks.to_reduce, groups))
    load_pretrained(engine.store, path, engine.updater.publish_all)
    engine.unfilled.review()


def state_dict(engine: Engine, wrapper: Optimizer) -> dict[str, Any]:
    run_state_dict_hooks(wrapper, "state_dict_pre")
    engine.checks.outside_ema()
    engine.checks.to_read()
    return run_state_dict_hooks(wrapper, "state_dict_post", stateful.state_dict(engine.store))


def load_state_dict(engine: Engine, wrapper: Optimizer, state: dict[str, Any]) -> None:
    given = run_state_dict_hooks(wrapper, "load_state_dict_pre", copy.copy(state))
    engine.checks.outside_temporary("load_state_dict")
    engine.checks.to_reduce(wrapper.param_groups)
    if not (isinstance(given, Mapping) and "halfstep" in given):
        stateful.load_stock_state_dict(engine.store, given)
    elif engine.store.counters.loss_scale.is_on and engine.accumulation.has_gradients():
        raise RuntimeError("load_state_dict would change the loss scale under gradients. Call zero_grad() first.")
    elif stateful.load_state_dict(engine.store, given):
        engine.edits.mark_written()
    engine.after_own_code()
    run_state_dict_hooks(wrapper, "load_state_dict_post")


def export(engine: Engine, wrapper: Optimizer, options: Export) -> dict[str, Any]:
    run_hooks = partial(run_state_dict_hooks, wrapper, "state_dict_pre")
    engine.checks.agree(repr(options).replace("Export", "export"), partial(engine.checks.to_export, options, run_hooks))
    keeps = engine.plan.rank == 0 or not options.rank0_only
    if not options.optimizer_state:
        return export_weights(engine.store, options, keeps)
    whole = export_state(engine.store, keeps)
    return whole and run_state_dict_hooks(wrapper, "state_dict_post", whole)


def unwrap(
    engine: Engine, let_go: Callable[[], None], keep_state: bool | Literal["sharded"], widen_frozen: bool, on_cpu: bool
) -> tuple[Any, Any]:
    check = partial(engine.checks.to_unwrap, keep_state, widen_frozen, on_cpu)
    engine.checks.agree(f"unwrap(keep_state={keep_state}, widen_frozen={widen_frozen}, on_cpu={on_cpu})", check)
    taken = Plain(engine.store, keep_state, on_cpu)  # running out of memory here loses nothing
    engine.store.process_groups.close()
    let_go()
    engine.undo.run(lasting_too=True)
    taken.hand_over(widen_frozen)
    unshard(engine.plan, on_cpu)
    return engine.plan.model.given, engine.plan.optimizers.given
