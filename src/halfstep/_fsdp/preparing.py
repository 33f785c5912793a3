"""From the arguments to the final plan, by way of a draft if the model must first be sharded or given memory."""

import gc
from typing import Any

from .._distributed.process_groups import ProcessGroups
from .._distributed.together import together
from .._plan.plan import Plan
from .._plan.room import taking_over
from .._plan.validate import make_plan
from . import meta_init
from .sharding import Cuts, shard


def prepare(arguments: dict[str, Any], process_groups: ProcessGroups) -> tuple[Plan, set[str] | None]:
    """Also returns the names that were on the meta device, or None if there was no draft, and so no change.

    All that is refused is refused for the draft.
    """
    plan = make_plan(arguments, process_groups)
    if not any(process_groups.host.gather_objects(plan.is_draft)):
        return plan, None
    model, optimizers, device = plan.model, plan.optimizers, plan.device
    cuts, blanks = Cuts.of(plan), meta_init.blanks_of(plan)
    first = next((named.shard.ranks[0] for named in plan.tensors.values() if named.shard), plan.rank)
    del plan
    with taking_over():
        if cuts.members:
            gc.collect()  # the draft, whose cycles would keep every whole weight alive
            together(process_groups.host, lambda: shard(cuts, arguments["mesh"]))
        together(process_groups.host, lambda: meta_init.materialise(model, optimizers, blanks, device))
        if (init_weights := arguments["init_weights"]) is not None:
            states = process_groups.host.gather_objects(meta_init.random_states(device))[first]
            together(process_groups.host, lambda: meta_init.initialise(model, init_weights, blanks, states))
        plan = make_plan(arguments | {"shard_units": None, "init_weights": None}, process_groups, after_draft=True)
    plan.precision.given_dtypes.update({id(named.tensor): blanks[name].given for name, named in plan.tensors.items()})
    return plan, {name for name, blank in blanks.items() if blank.is_meta}
