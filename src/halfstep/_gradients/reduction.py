"""How ranks that went different ways arrive at one gradient, and when a backward begins or ends a round.

A rank that begins a round announces it, without waiting. A rank that needs the gradient exchanges facts, and sends
a round for each announcement that it meets, until it meets none. What is still unsent then goes in a tail round.
"""

from collections.abc import Iterable

import numpy as np

from .._plan.arena import Param
from .._plan.plan import Plan
from .._store.store import Store
from .._torch.private import after_whole_backward, phase
from .agreement import Agreement, Facts, Flag, Row, Rules
from .ledger import NEVER, Ledger
from .outbox import Outbox
from .rounds import Rounds


class Reduction:
    def __init__(self, store: Store) -> None:
        self._params, self._sums = store.plan.params, store.sums
        self.ledger = Ledger([param.arena.travels for param in self._params])
        self.rounds = Rounds(store, self.ledger)
        self.agreement = Agreement(store.plan, store.teams.host, self.ledger)
        self._dropped: set[Param] = set()  # whose share of past rounds the owners must still forget
        self._completed_after = 0  # the round after which `_complete` last ran
        self._copies_summed = False

    def begin_round(self) -> None:
        self.agreement.announce()
        self._begin(self.rounds.outboxes)

    def discard(self, params: list[Param]) -> None:
        """Forget these on this rank, never waiting for a peer. What has left is forgotten by its owners."""
        self.ledger.discard([param.index for param in params], self.rounds.number)
        if self.rounds.number:
            self._dropped.update(params)
            self.rounds.seal_all()  # or later gradients would join a round that is void

    def reopen(self) -> None:
        """Prepare for more gradient after copies were summed."""
        if self._copies_summed:
            self._copies_summed = False
            for sums in self._sums.values():
                sums.keep_one_copy()

    def catch_up(self, call: str, error: Exception | None, flags: set[Flag], rules: Rules) -> Facts:
        """Finish every round that any rank began. Only then may anything else use the wrapper's groups."""
        self.rounds.end()
        flags = flags | {Flag.FAILED} if error else flags
        while (facts := self.agreement.exchange(call, flags, rules)).flags[Flag.ANNOUNCES]:
            self._begin(self.rounds.outboxes)
            self.rounds.end()
        self.rounds.drain()
        self.agreement.check(facts, call, error)
        return facts

    def settle(self, call: str, error: Exception | None, flags: set[Flag], rules: Rules) -> tuple[Facts, list[Param]]:
        """Leave the whole gradient, and its squares, with its owners. Also returns what has just joined it."""
        facts = self.catch_up(call, error, flags, rules)
        if any_dropped := facts.rows[Row.LAST_DROP].any():
            self._erase(self._chosen(self.agreement.void(facts, self.rounds.number)))
            self.ledger.forget_drops()
        if (facts.rows[Row.ARRIVAL] < NEVER).any():
            self.rounds.reorder(facts.rows[Row.ARRIVAL])
        if facts.rows[Row.UNSENT].any():
            self._begin(self.rounds.holding(facts.rows[Row.UNSENT]))
            self.rounds.drain()
        if not (facts.used.any() and (any_dropped or self._completed_after != self.rounds.number)):
            return facts, []
        self._complete(used := facts.used[self.agreement.job_indices])
        return facts, self._chosen(used)

    def reset(self) -> None:
        self.rounds.reset()
        self.ledger.reset()
        self._dropped, self._completed_after, self._copies_summed = set(), 0, False

    def _chosen(self, flags: np.ndarray) -> list[Param]:
        return [param for param, flag in zip(self._params, flags.tolist()) if flag]

    def _begin(self, outboxes: Iterable[Outbox]) -> None:
        self.reopen()
        if self._dropped:
            self.rounds.drain()
            self._erase(self._dropped)
        self.rounds.begin(outboxes)

    def _erase(self, params: Iterable[Param]) -> None:
        chosen = set(params)
        for outbox in self.rounds.outboxes:
            if outbox.bucket.arena.travels and (here := [param for param in outbox.bucket.params if param in chosen]):
                outbox.erase(here)
        self._dropped = set()

    def _complete(self, used: np.ndarray) -> None:
        """After the last round: share sums that every rank needs, add up copies, and take the squares."""
        self.reopen()
        self._completed_after = self.rounds.number
        for index in self.ledger.settle(used, self.rounds.number):
            self._sums[self._params[index].arena].clear(self._params[index])
        with phase("halfstep.share_gradients"):
            for work in [work for sums in self._sums.values() for work in sums.start_sharing()]:
                work.wait()
            for sums in self._sums.values():
                sums.add_copies()
            self._copies_summed = True
        with phase("halfstep.norm"):
            for outbox in self.rounds.outboxes:
                if not outbox.measured or len(outbox.bucket.arena.family.summed) > 1:
                    outbox.sums.measure(outbox.bucket)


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
