"""How ranks that went different ways arrive at one gradient.

A rank that begins a round announces it. A rank that needs the gradient exchanges facts, and sends a round for each
announcement that it meets, until it meets none. What is still unsent then goes in a tail round.

Under plain data parallelism a round leaves only once its backward has met the other ranks'. One that does not come may
have run out of memory, and be waiting for this rank elsewhere. The round is then set aside, to be sent later or
discarded.
"""

from collections.abc import Iterable
from itertools import compress

import numpy as np
from torch import Tensor

from .._plan.arena import Param
from .._store.store import Store
from .._torch.collectives import Scatter, waiting_for
from .._torch.private import phase
from .agreement import Agreement, Facts, Flag, Local, Row
from .ledger import NEVER, Ledger
from .meeting import Meeting
from .outbox import Outbox
from .rounds import Rounds


class Reduction:
    def __init__(self, store: Store) -> None:
        self._params, self._sums, self._shared = store.plan.params, store.sums, store.shared_sums
        self.ledger = Ledger([param.arena.travels for param in self._params])
        self.rounds = Rounds(store, self.ledger)
        self.agreement = Agreement(store.plan, store.teams.host, self.ledger)
        self._dropped: set[Param] = set()  # whose share of past rounds the owners must still forget
        self._completed_after = 0  # the round after which `_complete` last ran
        self._copies_summed = self._edited = False
        # On other meshes ranks are tied by the model's own collectives, and cannot go on if one of them fails.
        self._meets = store.plan.topology.independent
        self._meeting: Meeting | None = None

    def begin_round(self, meets_first: bool) -> None:
        """Otherwise the meeting goes on beside the backward, which must call `follow_meeting` until it has ended."""
        if self.agreement.script is not None:
            return self._begin(self.rounds.outboxes)
        if not self._meets:
            self.agreement.announce()
            return self._begin(self.rounds.outboxes)
        met = True
        while self.rounds.backlog and (met := Meeting(self.agreement, in_backward=True).finish()):
            self._send_set_aside()
        self._begin(self.rounds.outboxes)
        if not met:
            return self.rounds.set_aside()
        self._meeting, self.rounds.on_hold = Meeting(self.agreement, in_backward=True), True
        self.follow_meeting(to_its_end=meets_first)

    def follow_meeting(self, to_its_end: bool) -> None:
        if self._meeting and (met := self._meeting.finish() if to_its_end else self._meeting.poll()) is not None:
            self._meeting, self.rounds.on_hold = None, False
            if not met:
                self.rounds.set_aside()
            self.rounds.pump(may_wait=False)

    def count_round(self) -> int:
        """One that this rank's peers send at the same point, by other means. Returns its number."""
        self._begin(())
        self.rounds.end()
        return self.rounds.number

    def discard(self, params: list[Param]) -> None:
        """Forget these on this rank, without its peers. What has left is forgotten by its owners."""
        self.follow_meeting(to_its_end=True)
        left = self.rounds.withdraw(set(params), everything=len(params) == len(self._params))
        self.ledger.discard([param.index for param in params], left)
        for param in params:
            self._sums[param.arena].release([param])
        if left:
            self._dropped.update(params)

    def editable(self, param: Param) -> Tensor:
        """What this rank owns of a gradient that is reduced. Its squares are then taken again."""
        self._edited, self.rounds.outbox_of[param.index].measured = True, False
        return self._sums[param.arena].editable(param)

    def abandoned(self) -> tuple[tuple[int, int], list[Scatter]]:
        """How far this rank has come, and what it owes the others if they have come as far."""
        return (self.agreement.calls, self.rounds.number - len(self.rounds.backlog)), self.rounds.unposted()

    def reopen(self) -> None:
        """Prepare for more gradient after copies were summed."""
        if self._copies_summed:
            self._copies_summed = False
            for sums in self._shared.values():
                sums.keep_one_copy()

    def catch_up(self, call: str, error: Exception | None, mine: Local) -> Facts:
        """Finish every round that any rank began. Only then may anything else use the wrapper's groups."""
        if error and self.agreement.script is not None:
            raise error
        self.follow_meeting(to_its_end=True)
        self.rounds.end()
        while self.rounds.backlog:
            if Meeting(self.agreement, in_backward=False).finish():
                self._send_set_aside()
        while (facts := self.agreement.exchange(call, error is not None, mine)).flags[Flag.ANNOUNCES]:
            if not self._meets or (self.agreement.confirm() and facts.in_step):
                self._begin(self.rounds.outboxes)
                self.rounds.end()
        self.rounds.drain()
        self.agreement.check(facts, call, error)
        return facts

    def settle(self, call: str, error: Exception | None, mine: Local) -> tuple[Facts, list[Param]]:
        """Leave the whole gradient, and its squares, with its owners. Also returns what has just joined it."""
        facts = self.catch_up(call, error, mine)
        if any_dropped := facts.rows[Row.LAST_DROP].any():
            self._erase(self._chosen(self.agreement.void(facts, self.rounds.number)))
            self.ledger.forget_drops()
        if (facts.rows[Row.ARRIVAL] < NEVER).any():
            self.rounds.reorder(facts.rows[Row.ARRIVAL])
        if facts.rows[Row.UNSENT].any():
            self._begin(self.rounds.holding(facts.rows[Row.UNSENT]))
            self.rounds.drain()
        if not (facts.used.any() and (any_dropped or self._completed_after != self.rounds.number)):
            if self._edited:
                self._measure()
            return facts, []
        self._complete(used := facts.used[self.agreement.job_indices])
        return facts, self._chosen(used)

    def reset(self) -> None:
        self.rounds.reset()
        self.ledger.reset()
        for arena, sums in self._sums.items():
            sums.release(arena.params)
        self.agreement.clearings, self._edited = 0, False
        self._dropped, self._completed_after, self._copies_summed = set(), 0, False

    def _chosen(self, flags: np.ndarray) -> list[Param]:
        return list(compress(self._params, flags.tolist()))

    def _begin(self, outboxes: Iterable[Outbox]) -> None:
        self._make_room()
        self.rounds.begin(outboxes)

    def _send_set_aside(self) -> None:
        self._make_room()
        self.rounds.send_set_aside()

    def _make_room(self) -> None:
        """Before more is summed."""
        self.reopen()
        if self._dropped:
            self.rounds.drain()
            self._erase(self._dropped)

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
        with phase("halfstep.share_gradients"), waiting_for("the other ranks' gradients"):
            for work in [work for sums in self._shared.values() for work in sums.start_sharing()]:
                work.wait()
            for sums in self._shared.values():
                sums.add_copies(self.rounds.number)
            self._copies_summed = True
        self._measure()

    def _measure(self) -> None:
        self._edited = False
        with phase("halfstep.norm"):  # of an arena without peers later, with the step's upload
            for arena, sums in self._shared.items():
                if not arena.travels:
                    sums.measure()
            for outbox in self.rounds.outboxes:
                if outbox.bucket.arena.travels and (not outbox.measured or len(outbox.bucket.arena.family.summed) > 1):
                    outbox.sums.measure(outbox.bucket)
