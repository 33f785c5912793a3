"""Looking at a run from outside the step: whole gradients, masters and state, and the gradients' norms."""

from typing import Any

from torch import Tensor

from ._checkpoint.unwrap import whole_state
from ._checks import Groups
from ._engine import Engine
from ._report import norms_by_name


def full_grad(engine: Engine, tensor: Tensor, groups: Groups) -> Tensor | None:
    plan, store, step = engine.plan, engine.store, engine.step
    tensor = engine.unit_hooks.shard_of(tensor)
    param, name = plan.trained.get(id(tensor)), plan.name_of(tensor)
    # Pipeline stages ask about different parameters, so only their first question may involve the whole job.
    if plan.topology.same_names or not engine.accumulation.param_grads.settled:
        step.reduce(f"full_grad({plan.shared_name(name)})", groups)
    if param is None or step.reduced is None or not step.reduced.used[param.role.index]:
        return None
    return store.whole(store.grad_storage[param.flat].read(param)).mul_(step.reduced.unscale.float())


def full_param(engine: Engine, tensor: Tensor) -> Tensor:
    tensor = engine.unit_hooks.shard_of(tensor)
    param, store = engine.checks.ask_about("full_param", tensor), engine.store
    return store.whole_frozen(store.plan.name_of(tensor)) if param is None else store.whole(store.master(param))


def full_state(engine: Engine, tensor: Tensor) -> dict[str, Any]:
    param = engine.checks.ask_about("full_state", engine.unit_hooks.shard_of(tensor))
    return {} if param is None else whole_state(engine.store, param)


def grad_norms(engine: Engine, groups: Groups) -> dict[str, float]:
    reduced, last = engine.step.reduce("grad_norms", groups), engine.step.reports.last
    if last is not None and not reduced.used.any():
        return last._norms()
    squares = reduced.totals.squares.cpu().numpy()
    return norms_by_name(engine.plan.topology.trained, reduced.used, squares, float(reduced.unscale))
