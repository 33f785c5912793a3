"""When a backward begins a round, and when it ends one."""

from .._plan.arena import Param
from .._plan.plan import Plan
from .._torch.private import after_whole_backward
from .reduction import Reduction


class Schedule:
    """At ZeRO stages 0 and 1 one round overlaps the first synced backward. At stage 2 every backward has its own."""

    def __init__(self, plan: Plan, reduction: Reduction) -> None:
        self._reduction, self._rounds = reduction, reduction.rounds
        self._alone, self._every_backward = len(plan.hosts) == 1, plan.optimizers.stage == 2
        self._overlaps = plan.topology.overlaps_backward
        self.synced = True  # False within no_sync
        self.begun = False  # the one overlapped round

    @property
    def sends(self) -> bool:
        return self.synced or self._every_backward

    def enter_own_backward(self) -> None:
        self.leave_own_backward()  # a failed one may have left its round open
        if self._every_backward or (self.synced and not self.begun):
            self._begin()

    def leave_own_backward(self) -> None:
        if self._every_backward:
            self._rounds.end()

    def meet_plain_backward(self) -> None:
        if not self._every_backward and self.synced and not self.begun:
            self._begin()
        elif self._every_backward and self._overlaps and self._begin():
            after_whole_backward(self._rounds.end)  # a peer's hooks may be waiting for this round

    def arrive(self, param: Param) -> None:
        """At stages 0 and 1 this never waits for a peer."""
        if not self._alone and self.sends and self._rounds.arrive(param) and self._overlaps:
            self._rounds.pump(may_wait=self._every_backward)

    def _begin(self) -> bool:
        if self._alone or self._rounds.running:
            return False
        self.begun = True
        self._reduction.begin_round()
        return True
