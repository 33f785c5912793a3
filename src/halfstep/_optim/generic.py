"""Any other optimizer: it runs its own `step()` on fp32 main parameters for what this rank updates."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._kernels.decision import UNUSED, Outcome
from .._plan.flat_buffer import Bucket, FlatBuffer, Param
from .._plan.optimizers import is_torchs_own
from .._store.buffer import Buffer
from .._store.store import Store
from .rule import Evaluate, Order, Writers

Buckets = Mapping[FlatBuffer, Sequence[Bucket]]
_SEES = {"element": "flat slices", "parameter": "whole parameters", "model": "the whole model"}


class StockRule:
    """Main parameters are flat slices for an element-wise rule, and otherwise whole tensors, or the `own` ones."""

    def __init__(
        self, store: Store, optimizer: torch.optim.Optimizer, flats: Sequence[FlatBuffer], scope: str, own: bool
    ) -> None:
        self._store, self._optimizer, self._flats, self._scope = store, optimizer, flats, scope
        self.description = f"{type(optimizer).__name__}, its own step() on {_SEES[scope]}"
        self.modes: Mapping[str, Callable[[], Writers]] = {
            mode: partial(self._run, partial(method, optimizer))
            for mode in ("train", "eval")
            if callable(method := getattr(type(optimizer), mode, None))
        }
        self._main_params = {
            p: main_param for a in flats for p, main_param in store.stock_states[a].main_params.items()
        }
        by_id = {id(param.tensor): main_param for param, main_param in self._main_params.items()}
        self._other_lists: list[dict[str, list[Any]]] = []
        for group in () if own else optimizer.param_groups:
            lists: dict[str, list[Any]] = {"params": [by_id[id(p)] for p in group["params"] if id(p) in by_id]}
            if "param_names" in group:
                lists["param_names"] = [n for n, p in zip(group["param_names"], group["params"]) if id(p) in by_id]
            self._other_lists.append(lists)
        # With offload, torch's own classes step a bucket at a time. Others may count their calls of step().
        self._goes_by_bucket = store.plan.offloads and scope != "model" and is_torchs_own(optimizer)
        self._present: dict[Param, Tensor] = {}  # the main parameters that have memory
        self._lent: dict[FlatBuffer, Buffer] = {}  # the masters that the main parameters are views of

    def options(self) -> np.ndarray:
        return np.zeros(0)

    def prepare(self, order: Order, options: Tensor) -> Writers:
        def step() -> None:
            self._give_gradients(order)
            self._optimizer.step()

        if not self._flats or order.totals.outcome[Outcome.SKIPPED]:  # the one wait for the device
            return {}
        if not self._goes_by_bucket:
            return self._run(step)
        for bucket in (bucket for flat in self._flats for bucket in flat.buckets):
            if (order.clips[bucket.indices] != UNUSED).any():
                write = self._run(step, {bucket.flat: [bucket]})[bucket.flat]
                for chunk in bucket.chunks:
                    write(chunk.updated)
                del write  # and with it the bucket's masters
        return {flat: lambda segments: None for flat in self._flats}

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

        with self._on_main_params():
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
        with self._on_main_params(buckets):
            method()
            return self._writers()

    def _swap(self) -> None:
        """Trade the groups' parameters for the main parameters, or back. In place: LBFGS keeps its list."""
        for group, lists in zip(self._optimizer.param_groups, self._other_lists):
            for key, other in lists.items():
                group[key][:], other[:] = list(other), list(group[key])

    @contextmanager
    def _on_main_params(self, buckets: Buckets | None = None) -> Iterator[None]:
        buckets = buckets or {flat: flat.buckets for flat in self._flats}
        params = {flat: [param for bucket in some for param in bucket.params] for flat, some in buckets.items()}
        self._lent = {flat: self._store.masters[flat].lend(some) for flat, some in buckets.items()}
        self._present = {p: self._main_params[p] for some in params.values() for p in some if p in self._main_params}
        for flat, some in params.items():
            self._store.stock_states[flat].fetch(some)
        before = {param: (main_param.data, main_param.grad) for param, main_param in self._present.items()}
        for param, main_param in self._present.items():
            main_param.grad, main_param.data = None, self._master(param)
        self._swap()
        try:
            yield
        finally:
            self._swap()
            self._lent = {}
            for param, main_param in self._present.items():
                self._copy_borrowed(param, self._optimizer.state.get(main_param, {}))
                main_param.data, main_param.grad = before[param]
            for flat, some in params.items():
                self._store.stock_states[flat].put_away(some)

    def _give_gradients(self, order: Order) -> None:
        factors, clips = order.totals.factors.tolist(), order.clips.tolist()
        own = [1.0] * len(clips) if order.own_factors is None else order.own_factors.tolist()
        for param, main_param in self._present.items():
            main_param.grad = None
            if clips[param.index] != UNUSED:
                grad = self._store.grad_storage[param.flat].lend(param, factors[clips[param.index]] * own[param.index])
                main_param.grad = self._shaped(param, grad)

    def _writers(self) -> Writers:
        for param, main_param in self._present.items():
            if main_param.data_ptr() != (master := self._master(param)).data_ptr():  # some optimizers assign p.data
                main_param.data = master.copy_(main_param.detach())
        masters, draw = self._store.masters, self._store.counters.draw()
        return {flat: partial(masters[flat].take_back, lent, draw) for flat, lent in self._lent.items()}

    def _master(self, param: Param) -> Tensor:
        return self._shaped(param, self._lent[param.flat].part(param))

    def _shaped(self, param: Param, owned: Tensor) -> Tensor:
        return owned if self._scope == "element" else param.shaped(owned)

    def _copy_borrowed(self, param: Param, state: dict[str, Any]) -> None:
        """An optimizer may keep `p.grad` itself, as torch would allocate the next one. Here the next overwrites it."""
        for key, value in state.items():
            if (
                type(value) is Tensor
                and value.layout == torch.strided
                and self._store.grad_storage[param.flat].holds(param, value)
            ):
                state[key] = value.clone()
