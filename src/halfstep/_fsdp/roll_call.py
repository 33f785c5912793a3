"""Stage 3's check that all ranks run the same units.

Ranks that gather different units would hang, or mix up weights of equal size. A checksum of the units joins the next
message between the hosts, so a mix-up is never used. While the run is watched, each unit has a message of its own,
which names the place where ranks part before any of them hangs.
"""

import os
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter

import torch

from .._distributed.message import Local
from .._grads.accumulation import Accumulation
from .._utils.patches import Undo
from . import fsdp2

HEARD_BY_ALL = "heard_by_all_ranks"  # an attribute of an error
_WATCHED_STEPS = 2  # a model that differs between ranks mostly does so from the start
_gathers = attrgetter("gathers")


class RollCall:
    def __init__(self, units: Sequence[fsdp2.Unit], accumulation: Accumulation, undo: Undo) -> None:
        self._units, self._accumulation = units, accumulation
        self._is_debugged = os.environ.get("TORCH_DISTRIBUTED_DEBUG", "").upper() == "DETAIL"
        self.checksum = 0  # of what has not been compared yet
        self.steps_begun: Callable[[], int] = lambda: 0
        self.in_closure: Callable[[], bool] = lambda: False  # whose error must reach all ranks
        if units:
            undo.set(accumulation, "units_run", self._units_run)
            undo.set(accumulation, "on_units_compared", partial(setattr, self, "checksum", 0))

    def note(self, what: str) -> None:
        """Of something that every rank must do."""
        if self._is_debugged or self.steps_begun() < _WATCHED_STEPS or self.in_closure():
            self.compare(what)
        else:
            self.add(what)

    def add(self, what: str) -> None:
        self.checksum = zlib.crc32(what.encode(), self.checksum)

    def compare(self, what: str) -> None:
        try:
            self._accumulation.agree(f"{what} (at zero_stage=3 every rank must run the same modules)", Local)
        except torch.OutOfMemoryError as error:  # another rank's, on its way into a step
            setattr(error, HEARD_BY_ALL, True)
            raise

    def _units_run(self) -> int:
        """Under NCCL, ranks run past a collective that one of them failed to begin. So it covers their counts too."""
        return hash((self.checksum, sum(map(_gathers, self._units)), self._accumulation.shards.progress))
