"""Any other optimizer: it runs its own `step()` on fp32 stand-ins for what this rank updates."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._kernels.decision import UNUSED, Outcome
from .._plan.arena import Arena, Bucket, Param
from .._plan.optimizers import is_torchs_own
from .._store.buffer import Buffer
from .._store.store import Store
from .rule import Evaluate, Order, Writers

Buckets = Mapping[Arena, Sequence[Bucket]]
_SEES = {"element": "flat slices", "parameter": "whole parameters", "model": "the whole model"}


class StockRule:
    """Stand-ins are flat slices for an element-wise rule, and otherwise whole tensors, or the `own` parameters."""

    def __init__(
        self, store: Store, optimizer: torch.optim.Optimizer, arenas: Sequence[Arena], scope: str, own: bool
    ) -> None:
        self._store, self._optimizer, self._arenas, self._scope = store, optimizer, arenas, scope
        self.description = f"{type(optimizer).__name__}, its own step() on {_SEES[scope]}"
        self.modes: Mapping[str, Callable[[], Writers]] = {
            mode: partial(self._run, partial(method, optimizer))
            for mode in ("train", "eval")
            if callable(method := getattr(type(optimizer), mode, None))
        }
        self._stand_ins = {p: stand_in for a in arenas for p, stand_in in store.stock_states[a].stand_ins.items()}
        by_id = {id(param.tensor): stand_in for param, stand_in in self._stand_ins.items()}
        self._other_lists: list[dict[str, list[Any]]] = []
        for group in () if own else optimizer.param_groups:
            lists: dict[str, list[Any]] = {"params": [by_id[id(p)] for p in group["params"] if id(p) in by_id]}
            if "param_names" in group:
                lists["param_names"] = [n for n, p in zip(group["param_names"], group["params"]) if id(p) in by_id]
            self._other_lists.append(lists)
        # With offload, torch's own classes step a bucket at a time. Others may count their calls of step().
        self._goes_by_bucket = store.plan.offloads and scope != "model" and is_torchs_own(optimizer)
        self._present: dict[Param, Tensor] = {}  # the stand-ins that have memory
        self._lent: dict[Arena, Buffer] = {}  # the masters that the stand-ins are views of

    def options(self) -> np.ndarray:
        return np.zeros(0)

    def prepare(self, order: Order, options: Tensor) -> Writers:
        def step() -> None:
            self._give_gradients(order)
            self._optimizer.step()

        if not self._arenas or order.totals.outcome[Outcome.SKIPPED]:  # the one wait for the device
            return {}
        if not self._goes_by_bucket:
            return self._run(step)
        for bucket in (bucket for arena in self._arenas for bucket in arena.buckets):
            if (order.clips[bucket.indices] != UNUSED).any():
                write = self._run(step, {bucket.arena: [bucket]})[bucket.arena]
                for parcel in bucket.parcels:
                    write(parcel.updated)
                del write  # and with it the bucket's masters
        return {arena: lambda segments: None for arena in self._arenas}

    def search(self, evaluate: Evaluate, publish: Callable[[Writers], None]) -> None:
        """A step that moves the weights and evaluates again, as LBFGS's does. If `evaluate` raises, nothing moves."""

        def closure() -> Tensor:
            publish(self._writers())
            self._swap()
            with ExitStack() as evaluation:
                try:
                    loss, order = evaluation.enter_context(evaluate())
                finally:
                    self._swap()
                self._give_gradients(order)
            return loss

        with self._standing_in():
            values = {param: self._master(param).clone() for param in self._present}
            state = {key: copy.deepcopy(value) for key, value in self._optimizer.state.items()}
            try:
                self._optimizer.step(closure)  # type: ignore[arg-type]
            except BaseException:
                self._optimizer.state.clear()
                self._optimizer.state.update(state)
                for param, master in values.items():
                    self._master(param).copy_(master)
                raise
            finally:
                publish(self._writers())
                self._store.counters.count_step()

    def _run(self, method: Callable[[], Any], buckets: Buckets | None = None) -> Writers:
        with self._standing_in(buckets):
            method()
            return self._writers()

    def _swap(self) -> None:
        """Trade the groups' parameters for the stand-ins, or back. In place: LBFGS keeps its list."""
        for group, lists in zip(self._optimizer.param_groups, self._other_lists):
            for key, other in lists.items():
                group[key][:], other[:] = list(other), list(group[key])

    @contextmanager
    def _standing_in(self, buckets: Buckets | None = None) -> Iterator[None]:
        buckets = buckets or {arena: arena.buckets for arena in self._arenas}
        params = {arena: [param for bucket in some for param in bucket.params] for arena, some in buckets.items()}
        self._lent = {arena: self._store.masters[arena].lend(some) for arena, some in buckets.items()}
        self._present = {p: self._stand_ins[p] for some in params.values() for p in some if p in self._stand_ins}
        for arena, some in params.items():
            self._store.stock_states[arena].fetch(some)
        before = {param: (stand_in.data, stand_in.grad) for param, stand_in in self._present.items()}
        for param, stand_in in self._present.items():
            stand_in.grad, stand_in.data = None, self._master(param)
        self._swap()
        try:
            yield
        finally:
            self._swap()
            self._lent = {}
            for param, stand_in in self._present.items():
                self._copy_borrowed(param, self._optimizer.state.get(stand_in, {}))
                stand_in.data, stand_in.grad = before[param]
            for arena, some in params.items():
                self._store.stock_states[arena].put_away(some)

    def _give_gradients(self, order: Order) -> None:
        factors, clips = order.totals.factors.tolist(), order.clips.tolist()
        own = [1.0] * len(clips) if order.own_factors is None else order.own_factors.tolist()
        for param, stand_in in self._present.items():
            stand_in.grad = None
            if clips[param.index] != UNUSED:
                grad = self._store.sums[param.arena].lend(param, factors[clips[param.index]] * own[param.index])
                stand_in.grad = self._shaped(param, grad)

    def _writers(self) -> Writers:
        for param, stand_in in self._present.items():
            if stand_in.data_ptr() != (master := self._master(param)).data_ptr():  # some optimizers assign p.data
                stand_in.data = master.copy_(stand_in.detach())
        masters, draw = self._store.masters, self._store.counters.draw()
        return {arena: partial(masters[arena].take_back, lent, draw) for arena, lent in self._lent.items()}

    def _master(self, param: Param) -> Tensor:
        return self._shaped(param, self._lent[param.arena].part(param))

    def _shaped(self, param: Param, owned: Tensor) -> Tensor:
        return owned if self._scope == "element" else param.shaped(owned)

    def _copy_borrowed(self, param: Param, state: dict[str, Any]) -> None:
        """An optimizer may keep `p.grad` itself, as torch would allocate the next one. Here the next overwrites it."""
        for key, value in state.items():
            if (
                type(value) is Tensor
                and value.layout == torch.strided
                and self._store.sums[param.arena].holds(param, value)
            ):
                state[key] = value.clone()
