"""While a unit is gathered, the model shows other parameters than its shards. This notices when either changes."""

from operator import attrgetter

from .._utils.private import edit_count, without_torch_function
from .fsdp2 import Unit

_requires_grad = attrgetter("requires_grad")


class Staleness:
    def __init__(self) -> None:
        self._gathered_from: dict[Unit, int] = {}  # the edit counts of its shards, when it was last gathered
        self._trainable: dict[Unit, list[bool]] = {}  # ... and which of them were trainable then

    def note_gathering(self, unit: Unit) -> None:
        with without_torch_function():
            self._gathered_from[unit] = sum(map(edit_count, shards := unit.shards))
            self._trainable[unit] = list(map(_requires_grad, shards))

    def note_own_edit(self, unit: Unit) -> None:
        """What was written to the shards came from the gathered weights."""
        self._gathered_from[unit] = _shard_edits(unit)

    def is_stale(self, unit: Unit) -> bool:
        return self._gathered_from.get(unit) not in (None, _shard_edits(unit))

    def follow_freezing(self, unit: Unit) -> None:
        """A gathered weight that is frozen or unfrozen passes that on to its shard."""
        before = self._trainable.get(unit) if unit.is_gathered else None
        if before and before != (trainable := list(map(_requires_grad, unit.gathered))):
            self._trainable[unit] = trainable
            for shard, then, now in zip(unit.shards, before, trainable):
                shard.requires_grad = shard.requires_grad if then == now else now

    def drop_if_stale(self, unit: Unit) -> None:
        """A forward that no backward followed has left it gathered, and its shards may have been edited since."""
        self.follow_freezing(unit)
        if unit.is_gathered and self.is_stale(unit):
            unit.reshard()


def _shard_edits(unit: Unit) -> int:
    with without_torch_function():
        return sum(map(edit_count, unit.shards))
