"""Actions in which some ranks raise, or get a signal, at a random point of a forward, a backward or a step."""

import contextlib
import itertools
import signal
import sys
from unittest import mock

import pytest
import torch

from sequences import actions
from sequences.actions import action, has_checkpoint, has_gradients, not_clipped
from sequences.model import Fault, draw_micro_batch

# The function that a stock optimizer's own step() calls for each group.
_GROUP_UPDATES = {"RMSprop": ("torch.optim.rmsprop", "rmsprop"), "Adafactor": ("torch.optim._adafactor", "adafactor")}


def _some_ranks(t):
    return t.choose("ranks", [t.rng.sample(range(t.world), count) for count in (1, t.rng.randint(1, t.world))])


def _draw_faults(t, places, error, alike=False):
    """A micro-batch for each rank, and for some a fault. With `alike`, all fail in the same pass."""
    window = t.oracle.window
    weighted = window.weighted if window.batches else t.rng.random() < 0.4
    batches, faults = [draw_micro_batch(t.rng, weighted) for _ in range(t.world)], {}
    places = [t.rng.choice(places)] if alike else places
    for rank in range(t.world) if alike else _some_ranks(t):
        faults[rank] = Fault(t.rng.choice(places), t.rng.randint(0, len(batches[rank].uses)), error)
    t.note(*batches, faults)
    t.oracle.unsure = set(t.names)
    return batches, faults


def _raises_if(condition, error):
    return pytest.raises(error, match="pretend") if condition else contextlib.nullcontext()


def _strikes_halfway(t, batch, fault):
    """Whether some parameter has its whole gradient by then. Backward takes the last use first."""
    done, due = batch.part(fault.position, None), batch.part(0, fault.position)
    return fault.place == "backward" and t.oracle.gradients_of(done).keys() - t.oracle.gradients_of(due).keys()


@action(3, not_clipped)
def fail_in_forward_or_backward(t):
    error = t.choose("error", (torch.OutOfMemoryError, ValueError))
    batches, faults = _draw_faults(t, ("forward", "backward", "backward"), error, alike=t.sharded)
    for rank, batch in enumerate(batches):
        call = actions.draw_call(t, plain=batch.weight is None and bool(t.oracle.gradients_of(batch)))
        sync = t.choose(f"rank {rank}: {call.__name__}, sync", (True, False))
        if rank == t.rank:
            with _raises_if(rank in faults, error):
                call(t.opt, t.model(batch, faults.get(rank)), batch.weight, sync)
    halfway = all(_strikes_halfway(t, batches[rank], fault) for rank, fault in faults.items())
    if halfway and not t.sharded and t.choose("steps", (True, False)):
        with pytest.raises(RuntimeError, match="failed halfway"):
            t.opt.step()
        t.oracle.discard()
        t.oracle.consumed = set()
        if t.oracle.zeros:
            actions.zero_grad(t)
    else:
        actions.zero_grad(t)


@action(1.5, not_clipped)
def run_out_of_memory_on_the_way_into_a_step(t):
    by_closure = t.choose("closure", (True, False))
    batches, faults = _draw_faults(t, ("forward", "backward") if by_closure else ("backward",), torch.OutOfMemoryError)
    batch, fault = batches[t.rank], faults.get(t.rank)
    with pytest.raises(torch.OutOfMemoryError, match="pretend"):
        if by_closure:
            t.opt.step(lambda: t.opt.backward(t.model(batch, fault), weight=batch.weight))
        else:
            t.opt.minimize(t.model(batch, fault), weight=batch.weight)
    actions.zero_grad(t)


def _stock_steps(t):
    """The rules whose own step() the next step runs."""
    gradients = t.oracle.gradients()
    if t.oracle.reason_to_skip(gradients):
        return []
    rules = [rule for rule in t.rules if rule.name in _GROUP_UPDATES]
    return [rule.name for rule in rules if any(name in gradients for group in rule.groups for name in group["params"])]


@action(6, has_gradients, has_checkpoint, _stock_steps)
def run_out_of_memory_in_a_stock_optimizer(t):
    module, function = _GROUP_UPDATES[t.choose("in", _stock_steps(t))]
    update, fails = getattr(sys.modules[module], function), t.rank in _some_ranks(t)

    def update_one_group(*args, **kwargs):
        update(*args, **kwargs)
        if fails:
            raise torch.OutOfMemoryError("pretend")

    with mock.patch.object(sys.modules[module], function, update_one_group), _raises_if(fails, torch.OutOfMemoryError):
        t.opt.step()
    t.oracle.step()
    calls = {
        "step": t.opt.step,
        "save": lambda: t.opt.save(t.directory),
        "export": t.opt.export,
        "unwrap": t.opt.unwrap,
        "full_param": lambda: t.opt.full_param(t.model.matrix),
    }
    for _ in range(2):
        with pytest.raises(RuntimeError, match="halfway"):
            calls[t.choose("refused", calls)]()
    actions.load(t)


@contextlib.contextmanager
def _interrupted(calls):
    """Raise SIGINT this many calls after the step has taken over the handler."""
    counter = itertools.count()

    def count(*_):
        if signal.getsignal(signal.SIGINT) is not signal.default_int_handler and next(counter) == calls:
            sys.settrace(tracer)
            signal.raise_signal(signal.SIGINT)

    handler, tracer = signal.signal(signal.SIGINT, signal.default_int_handler), sys.gettrace()
    try:
        with pytest.raises(KeyboardInterrupt):
            sys.settrace(count)
            yield
    finally:
        sys.settrace(tracer)
        signal.signal(signal.SIGINT, handler)


@action(2, has_gradients)
def interrupt_a_step(t):
    calls, hit = t.choose("calls", range(400)), t.rank in _some_ranks(t)
    actions.step(t, _interrupted(calls) if hit else None)
