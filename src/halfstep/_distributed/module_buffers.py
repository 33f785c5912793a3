"""Persistent buffers follow the first rank, once a step, as under DDP."""

from collections import defaultdict
from typing import Any

from torch import Tensor

from .._plan.layout import fill_buckets
from .._store.store import Store
from .._utils.private import buffer_tables, local_part, phase
from .collectives import Ranks, waiting_for

_MOST_AT_ONCE = 2**28  # bytes, which are copied to travel together


class Buffers:
    """They are looked up at each step, as modules replace theirs and add new ones."""

    def __init__(self, store: Store) -> None:
        self._plan, self._process_groups, plan = store.plan, store.process_groups, store.plan
        modules = {module: name for name, module in reversed(list(plan.model.modules()))}
        is_on = plan.settings.broadcast_buffers and len(plan.hosts) > 1
        self._tables = [(name, *buffer_tables(module)) for module, name in modules.items() if is_on]
        self._found: dict[Ranks, dict[str, Tensor]] = {}
        self._compared: Any = None

    def take_as_compared(self) -> None:
        """As construction has done."""
        self.look()
        self._compared = self._sizes()

    @property
    def nbytes(self) -> int:
        return sum(tensor.numel() * tensor.itemsize for found in self._found.values() for tensor in found.values())

    def look(self) -> bool:
        """Returns whether they have changed in size since the ranks last compared them."""
        found: dict[Ranks, dict[str, Tensor]] = defaultdict(dict)
        seen, topology = set[int](), self._plan.topology
        for prefix, table, unsaved in self._tables:
            for key, tensor in table.items():
                if tensor is not None and key not in unsaved and id(tensor) not in seen:
                    seen.add(id(tensor))
                    role = topology.roles.get(name := f"{prefix}.{key}" if prefix else key)
                    if len(ranks := role.sharing.seeded if role else topology.replicas) > 1:
                        found[ranks][name] = local_part(tensor)
        self._found = {ranks: dict(sorted(found[ranks].items())) for ranks in sorted(found)}
        return self._sizes() != self._compared

    def broadcast(self, resized_somewhere: bool) -> None:
        if resized_somewhere:
            self._compare()
        for ranks, found in self._found.items():
            tensors = list(found.values())
            with phase("halfstep.buffers"), waiting_for("the first rank's buffers"):
                for batch in fill_buckets([tensor.numel() * tensor.itemsize for tensor in tensors], _MOST_AT_ONCE):
                    self._process_groups[ranks].copy_from_first(
                        [tensors[member] for member in batch], self._plan.device
                    )

    def _sizes(self) -> dict[Ranks, dict[str, Any]]:
        return {ranks: {n: (tuple(t.shape), t.dtype) for n, t in found.items()} for ranks, found in self._found.items()}

    def _compare(self) -> None:
        everyone = self._process_groups.host.gather_objects(self._sizes())
        for rank, sizes in enumerate(everyone):
            for ranks, mine in sizes.items():
                for other, theirs in ((other, everyone[other].get(ranks, {})) for other in ranks):
                    if name := next((name for name in mine if mine[name] != theirs.get(name)), None):
                        raise RuntimeError(
                            f"The buffer {name!r} is {mine[name]} on rank {rank} and {theirs.get(name, 'absent')} on "
                            f"rank {other}, so it cannot follow the first rank's. If ranks are meant to differ in it, "
                            "register it with persistent=False, or wrap with broadcast_buffers=False."
                        )
        self._compared = everyone[self._plan.rank]
