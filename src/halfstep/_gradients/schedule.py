"""When a backward begins a round, and when it ends one."""

from contextlib import suppress
from functools import partial

from .._plan.plan import Plan
from .._torch.private import however_backward_ends
from .reduction import Reduction


class Schedule:
    """At ZeRO stages 0 and 1 one round overlaps the first synced backward. At stage 2 every backward has its own."""

    def __init__(self, plan: Plan, reduction: Reduction) -> None:
        self._reduction, self._rounds = reduction, reduction.rounds
        self._alone, self._every_backward = len(plan.hosts) == 1, plan.optimizers.stage == 2
        self._alone |= plan.gathers  # the little that FSDP2 does not hold goes in the step's tail round
        self._overlaps, self._independent = plan.topology.overlaps_backward, plan.topology.independent
        self.synced = True  # False within no_sync
        self.begun = False  # the one overlapped round
        self._serial = 0  # of the last round that was begun

    @property
    def sends(self) -> bool:
        return self.synced or self._every_backward

    def enter_own_backward(self) -> None:
        self.leave_backward()  # a failed one may have left its round open
        if self._every_backward or (self.synced and not self.begun):
            self._begin()

    def leave_backward(self) -> None:
        self._reduction.follow_meeting(to_its_end=True)
        if self._every_backward:
            self._rounds.end()

    def leave_failed_backward(self, interrupted: bool = False) -> None:
        """The other ranks' backward cannot end without this one's answer, and its round."""
        with suppress(RuntimeError):  # the first error says more
            self._reduction.follow_meeting(to_its_end=True)
            if self._independent and self._rounds.running and not interrupted:
                self._rounds.end() if self._every_backward else self._rounds.seal_all()
                self._rounds.pump(may_wait=False)

    def meet_plain_backward(self) -> None:
        wanted = self._overlaps if self._every_backward else self.synced and not self.begun
        if wanted and self._begin():
            however_backward_ends(partial(self._end_plain_backward, self._serial))

    def arrive(self, indices: list[int]) -> None:
        """At stages 0 and 1 this never waits for a peer."""
        self._reduction.follow_meeting(to_its_end=False)
        if not self._alone and self.sends and self._rounds.arrive(indices) and self._overlaps:
            self._rounds.pump(may_wait=self._every_backward)

    def _end_plain_backward(self, serial: int, finished: bool) -> None:
        if finished:
            self.leave_backward()
        elif serial == self._serial:
            self.leave_failed_backward()

    def _begin(self) -> bool:
        if self._alone or self._rounds.running:
            return False
        self.begun, self._serial = True, self._serial + 1
        self._reduction.begin_round(meets_first=self._every_backward)
        return True
