"""Sending new weights to the ranks that did not compute them."""

from collections.abc import Callable
from typing import Any

from .._plan.arena import Bucket, Parcel
from .._store.store import Store
from .._torch.private import phase


class Gather:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.pending: dict[Bucket, list[Any]] = {}
        self.on_arrival: Callable[[Bucket], None] = lambda bucket: None

    def send(self, bucket: Bucket, parcel: Parcel) -> None:
        store, family = self._store, bucket.arena.family
        if family.sharded:
            flat, may_outlive = store.masters[bucket.arena].weights.flat, store.plan.settings.overlap_gather
            with phase("halfstep.send_weights"):
                works = store.teams[family.exchange].start_gather(flat, parcel.bounds, may_outlive)
            self.pending.setdefault(bucket, []).extend(works)

    def wait(self) -> None:
        for bucket in list(self.pending):
            self.wait_for(bucket)

    def wait_for(self, bucket: Bucket) -> None:
        with phase("halfstep.wait_for_weights"):
            for work in self.pending.pop(bucket):
                work.wait()
        self.on_arrival(bucket)
