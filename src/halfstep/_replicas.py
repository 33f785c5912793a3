"""`check_replicas`: whether the ranks' copies of weights and state are still equal."""

from collections import defaultdict
from typing import Any

from torch import Tensor

from ._engine import Engine
from ._plan.flat_buffer import Param, runs
from ._plan.topology import list_ranks
from ._store.buffer import Owned
from ._utils.private import local_part
from ._utils.tensors import checksum


def check_replicas(engine: Engine) -> None:
    engine.checks.agree("check_replicas", engine.checks.to_read)
    store, plan = engine.store, engine.plan
    mine: dict[tuple[str, str, int, int], Any] = {}  # (name, what, first copy, owner's position)
    for name, role in plan.topology.roles.items():
        if plan.tensors[name].is_parameter:
            mine[role.name, "", role.sharing.copies[0], 0] = checksum(local_part(plan.tensors[name].tensor))
    for param in filter(_copies_share_a_layout, plan.trained.values()):
        average = {"average": store.ema(param)} if store.emas else {}
        owner = param.flat.position if param.flat.family.sharded else 0
        for key, value in (store.state(param).read(param) | {"master": store.master(param)} | average).items():
            pieces = map(value.read, runs(param.segments)) if isinstance(value, Owned) else [value]
            sums = tuple(checksum(piece) for piece in pieces if isinstance(piece, Tensor))
            mine[param.role.name, f" (its {key})", param.role.sharing.copies[0], owner] = sums
    holders: dict[Any, dict[Any, list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank, theirs in enumerate(store.process_groups.host.gather_objects(mine)):
        for key, value in theirs.items():
            holders[key][value].append(rank)
    differing: dict[str, str] = {}
    for (name, what, *_), versions in holders.items():
        if len(versions) > 1:
            differing.setdefault(name, f"{name}{what}: " + " against ".join(map(list_ranks, versions.values())))
    if differing:
        lines = list(differing.values())
        more = [f"and {len(lines) - 20} more"] if len(lines) > 20 else []
        raise RuntimeError(
            "Copies that should be equal differ. Edit weights alike on every rank, and mark a weight whose "
            "gradient must be summed along 'tp' as Partial() in `placements`.\n  " + "\n  ".join(lines[:20] + more)
        )


def _copies_share_a_layout(param: Param) -> bool:
    """Not so for sharded copies along tp, which lie among parts of other sizes."""
    sharing = param.role.sharing
    return not sharing.sharded or len(sharing.copies) == len(sharing.exchange) * len(sharing.summed)
