"""Applies a step's decision: each optimizer's rule to what this rank owns, then the gather."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch

from .._plan.arena import Bucket, Parcel
from .._store.store import Store
from .._torch.collectives import waiting_for
from .._torch.private import phase
from .fused import FusedRule
from .rule import Evaluate, Orders, Rule, Writers
from .stock import StockRule


class Gather:
    """Sends new weights to the ranks that did not compute them."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.pending: dict[Bucket, list[Any]] = {}
        self.on_arrival: Callable[[Bucket], None] = lambda bucket: None

    def send(self, bucket: Bucket, parcel: Parcel) -> None:
        store, family = self._store, bucket.arena.family
        if family.sharded:
            flat, may_outlive = store.masters[bucket.arena].weights.of(bucket), store.plan.settings.overlap_gather
            bounds = [bound - bucket.start for bound in parcel.bounds]
            with phase("halfstep.send_weights"):
                works = store.teams[family.exchange].start_gather(flat, bounds, may_outlive)
            self.pending.setdefault(bucket, []).extend(works)

    def wait(self) -> None:
        for bucket in list(self.pending):
            self.wait_for(bucket)

    def wait_for(self, bucket: Bucket) -> None:
        with phase("halfstep.wait_for_weights"), waiting_for("the other ranks' new weights"):
            for work in self.pending.pop(bucket):
                work.wait()
        self.on_arrival(bucket)


class Updater:
    """Each of `after_writing` is called whenever the weights have changed, while they may still be travelling."""

    def __init__(self, store: Store, gather: Gather, after_writing: Sequence[Callable[[], None]]) -> None:
        self._counters, self._gather, self._after_writing = store.counters, gather, after_writing
        self._arenas, optimizers = store.plan.arenas, store.plan.optimizers
        self.rules: list[Rule] = []
        self.search: Callable[[Evaluate], None] | None = None  # in place of `update`
        for position, optimizer in enumerate(optimizers.stock):
            arenas = [arena for arena in self._arenas if arena.family.optimizer == position]
            if optimizers.is_fused(position):
                self.rules.append(FusedRule(store, optimizer, arenas))
                continue
            self.rules.append(rule := StockRule(store, optimizer, arenas, optimizers.scopes[position]))
            if optimizers.by_closure:
                self.search = partial(rule.search, publish=self.publish)

    def update(self, orders: Orders, buckets: Sequence[Bucket]) -> None:
        """`buckets` come in the order in which the next forward is likely to need them."""
        buckets = [bucket for bucket in buckets if any(orders[bucket.arena].used[bucket.slots])]
        with phase("halfstep.update"):
            try:
                writers = {arena: write for rule in self.rules for arena, write in rule.prepare(orders).items()}
            except torch.OutOfMemoryError:  # the other ranks may have had room, and now wait for this one's weights
                self.publish(self._as_they_are(), buckets)
                raise
            self._counters.steps += 1
            self.publish(writers, buckets)

    def publish(self, writers: Writers, buckets: Iterable[Bucket] | None = None) -> None:
        """Each parcel leaves as soon as it is written, and travels while the next is."""
        self._gather.wait()
        for bucket in (bucket for arena in writers for bucket in arena.buckets) if buckets is None else buckets:
            for parcel in bucket.parcels if bucket.arena in writers else ():
                writers[bucket.arena](parcel.updated)
                self._gather.send(bucket, parcel)
        for follow in self._after_writing:
            follow()

    def publish_all(self) -> None:
        """After each rank has written the masters that it owns."""
        self.publish(self._as_they_are())
        self._gather.wait()

    def _as_they_are(self) -> Writers:
        return {arena: lambda segments: None for arena in self._arenas}
