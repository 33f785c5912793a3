"""Applies a step's decision: each optimizer's rule to what this rank owns, chunk by chunk."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._kernels.decision import UNUSED, Outcome
from .._kernels.interface import Segments
from .._plan.flat_buffer import Bucket
from .._store.store import Store
from .._utils.private import phase
from .fused import FusedRule
from .gather import Gather
from .generic import StockRule
from .muon import MuonRule
from .muon_dealing import Holding
from .rule import Evaluate, Order, Rule, Writers


class Updater:
    """Each of `after_writing` is called whenever the weights have changed, while they may still be travelling."""

    def __init__(self, store: Store, gather: Gather, after_writing: Sequence[Callable[[], None]]) -> None:
        self._counters, self._gather, self._after_writing = store.counters, gather, after_writing
        self._flats, optimizers = store.plan.flats, store.plan.optimizers
        self._emas = store.emas
        self.rules: list[Rule] = []
        self.search: Callable[[Evaluate], None] | None = None  # in place of `update`
        matrices = [param for param in store.plan.params if optimizers.is_muon(param.flat.family.optimizer)]
        holdings = store.process_groups.host.gather_objects(
            {param.role.name: Holding.of(param, store.plan.rank) for param in matrices}
        )
        for position, optimizer in enumerate(optimizers.stock):
            flats = [flat for flat in self._flats if flat.family.optimizer == position]
            if optimizers.is_muon(position):
                self.rules.append(MuonRule(store, optimizer, flats, holdings))
                continue
            if optimizers.is_fused(position):
                self.rules.append(FusedRule(store, optimizer, flats))
                continue
            rule = StockRule(
                store, optimizer, flats, optimizers.scopes[position], optimizers.sees_own_parameters(position)
            )
            self.rules.append(rule)
            if optimizers.by_closure:
                self.search = partial(rule.search, publish=self.publish)

    def update(self, order: Order, options: Mapping[Any, Tensor], buckets: Sequence[Bucket]) -> None:
        """`options` are by rule. `buckets` come in the order in which the next forward is likely to need them."""
        used = (order.clips != UNUSED).tolist()
        buckets = [bucket for bucket in buckets if any(used[bucket.indices])]
        with phase("halfstep.update"):
            self._gather.wait()  # some rules write weights as they prepare
            self.start_emas()
            # Those that communicate go first: a failure of another must not leave ranks waiting in one.
            rules = sorted(self.rules, key=lambda rule: not isinstance(rule, MuonRule))
            try:
                writers = {a: write for rule in rules for a, write in rule.prepare(order, options[rule]).items()}
            except torch.OutOfMemoryError:  # the other ranks may have had room, and now wait for this one's weights
                self.publish(self._as_they_are(), buckets)
                raise
            self._counters.count_step()
            self.publish(self._averaging(writers, used, order.totals.outcome[Outcome.EMA_REST]), buckets)

    def start_emas(self) -> None:
        for average in self._emas.values():
            average.start()

    def move_emas(self, rest: Tensor) -> None:
        """After a step that wrote its weights several times."""
        self._gather.wait()
        self._averaging({}, [False] * sum(len(flat.params) for flat in self._flats), rest)

    def _averaging(self, writers: Writers, used: list[bool], rest: Tensor) -> Writers:
        """An unused parameter's average moves now. One that the kernel leaves moves once its weights are written."""
        for flat, average in self._emas.items():
            if not all(slots := used[flat.indices]):
                unused = average.only([not is_used for is_used in slots])
                for segments in flat.updated:
                    average.move(unused, rest, segments)
            if flat in writers and not average.moves_in_update:
                writers[flat] = partial(_both, writers[flat], partial(average.move, average.only(slots), rest))
        return writers

    def publish(self, writers: Writers, buckets: Sequence[Bucket] | None = None) -> None:
        """Each chunk leaves as soon as it is written, and travels while the next is. What stays is one launch."""
        self._gather.wait()
        buckets = [bucket for flat in writers for bucket in flat.buckets] if buckets is None else buckets
        for bucket in buckets:
            for chunk in bucket.chunks if bucket.flat in writers and bucket.flat.family.sharded else ():
                writers[bucket.flat](chunk.updated)
                self._gather.send(bucket, chunk)
        for flat in dict.fromkeys(bucket.flat for bucket in buckets):
            if flat in writers and not flat.family.sharded:
                writers[flat](*flat.updated)
        for follow in self._after_writing:
            follow()

    def publish_all(self) -> None:
        """After each rank has written the masters that it owns."""
        self.publish(self._as_they_are())
        self._gather.wait()

    def _as_they_are(self) -> Writers:
        return {flat: lambda segments: None for flat in self._flats}


def _both(write: Callable[[Segments], None], average: Callable[[Segments], None], segments: Segments) -> None:
    write(segments)
    average(segments)
