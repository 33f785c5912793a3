"""From the arguments to the final plan, by way of a draft if the model must first be sharded or given memory."""

import gc
from typing import Any

from .._plan.plan import Plan
from .._plan.room import taking_over
from .._plan.survey import make_plan
from .._torch.collectives import Teams, together
from . import filling
from .sharding import Cuts, shard


def prepare(arguments: dict[str, Any], teams: Teams) -> tuple[Plan, set[str] | None]:
    """Also returns the names that were on the meta device, or None if there was no draft, and so no change.

    All that is refused is refused for the draft.
    """
    plan = make_plan(arguments, teams)
    if not any(teams.host.gather_objects(plan.is_draft)):
        return plan, None
    model, optimizers, device = plan.model, plan.optimizers, plan.device
    cuts, blanks = Cuts.of(plan), filling.blanks_of(plan)
    first = next((named.shard.ranks[0] for named in plan.tensors.values() if named.shard), plan.rank)
    del plan
    with taking_over():
        if cuts.members:
            gc.collect()  # the draft, whose cycles would keep every whole weight alive
            together(teams.host, lambda: shard(cuts, arguments["mesh"]))
        together(teams.host, lambda: filling.materialise(model, optimizers, blanks, device))
        if (init_weights := arguments["init_weights"]) is not None:
            states = teams.host.gather_objects(filling.random_states(device))[first]
            together(teams.host, lambda: filling.initialise(model, init_weights, blanks, states))
        plan = make_plan(arguments | {"shard_units": None, "init_weights": None}, teams, after_draft=True)
    plan.precision.given_dtypes.update({id(named.tensor): blanks[name].given for name, named in plan.tensors.items()})
    return plan, {name for name, blank in blanks.items() if blank.is_meta}
