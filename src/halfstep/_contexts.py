"""The members that are `with` blocks: `temporary_weights`, `ema_weights` and `parked`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from ._engine import Engine
from ._plan.settings import one_of
from ._precision.temporary import keeping_weights
from ._store.parking import parking
from ._utils.private import like_parameter
from ._utils.signals import holding_signals


@contextmanager
def temporary_weights(engine: Engine) -> Iterator[None]:
    checks, counters = engine.checks, engine.store.counters
    counters.require_whole()
    with ExitStack() as restoring:
        restoring.callback(setattr, checks, "in_temporary", checks.in_temporary)
        checks.in_temporary += 1
        restoring.enter_context(engine.edits.overlooking())
        restoring.enter_context(keeping_weights(engine.plan))
        try:
            yield
        finally:
            with holding_signals(), counters.changing("the end of temporary_weights()"):
                restoring.close()


@contextmanager
def ema_weights(engine: Engine) -> Iterator[None]:
    checks, store = engine.checks, engine.store
    checks.agree("ema_weights", store.require_ema, checks.to_read)
    with temporary_weights(engine):
        with torch.no_grad():
            for param in engine.plan.trained.values():
                param.tensor.copy_(like_parameter(param.tensor, store.local(store.ema(param))))
        checks.in_ema += 1
        try:
            yield
        finally:
            checks.in_ema -= 1


@contextmanager
def parked(engine: Engine, weights: bool) -> Iterator[None]:
    checks, views = engine.checks, engine.param_views

    def check() -> None:
        one_of("weights", weights, (True, False))
        checks.outside_temporary("parked")
        if checks.in_parked:
            raise RuntimeError("The optimizer is parked already. Use one `with opt.parked()` block at a time.")
        if not engine.store.parked:  # as it is after an exit that ran out of memory
            engine.edits.follow()

    checks.agree("parked", check)
    try:
        checks.in_parked = True
        engine.graphs.clear()
        with parking(engine.store, weights):
            yield
    finally:
        checks.in_parked = False
        views.take_note()
        views.has_left |= weights
        views.bring_back()
