"""The gather after an update: new weights go to the ranks that did not compute them."""

from collections.abc import Callable
from typing import Any

from .._distributed.collectives import waiting_for
from .._plan.flat_buffer import Bucket, Chunk
from .._store.store import Store
from .._utils.private import phase


class Gather:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.pending: dict[Bucket, list[Any]] = {}
        self.on_arrival: Callable[[Bucket], None] = lambda bucket: None

    def send(self, bucket: Bucket, chunk: Chunk) -> None:
        store, pg = self._store, self._store.process_groups[bucket.flat.family.exchange]
        flat, bounds = store.masters[bucket.flat].weights.of(bucket), [bound - bucket.start for bound in chunk.bounds]
        with phase("halfstep.send_weights"):
            works = pg.start_gather(flat, bounds, may_outlive=store.plan.settings.overlap_gather)
        self.pending.setdefault(bucket, []).extend(works)

    def wait(self) -> None:
        for bucket in list(self.pending):
            self.wait_for(bucket)

    def forget(self) -> None:
        """After a capture that failed: nothing was really sent."""
        while self.pending:
            self.on_arrival(self.pending.popitem()[0])

    def wait_for(self, bucket: Bucket) -> None:
        with phase("halfstep.wait_for_weights"), waiting_for("the other ranks' new weights"):
            for work in self.pending.pop(bucket):
                work.wait()
        self.on_arrival(bucket)
