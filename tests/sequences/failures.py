"""Actions in which some ranks raise, skip or get a signal, at a random point of a forward, a backward or a step."""

import contextlib
import itertools
import signal
import sys
from unittest import mock

import pytest
import torch
from torch import nn

from sequences import actions
from sequences.actions import action, can_step, has_checkpoint, has_gradients, not_clipped, skipped, sums_stay_exact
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


def _run_batches(t, batches, faults, calls):
    rounds = t.rounds
    for rank, (batch, call) in enumerate(zip(batches, calls)):
        sync, fault = t.choose(f"rank {rank}: {call.__name__}, sync", (True, False)), faults.get(rank)
        sync |= t.sends_together and not t.sends_in_every_backward
        if fault and fault.place == "backward" and call is actions.plain_call:
            rounds.unsure = True  # it sends only if some gradient came first
        elif not fault or fault.place == "backward":
            rounds.backward(rank, sync)
        if rank == t.rank:
            with _raises_if(fault, fault and fault.error):
                call(t.opt, t.model(batch, fault), batch.weight, sync)


def _draw_calls(t, batches):
    return [actions.draw_call(t, plain=each.weight is None and bool(t.oracle.gradients_of(each))) for each in batches]


def _draw_error(t):
    return t.choose("error", (torch.OutOfMemoryError, ValueError))


@action(3, not_clipped)
def fail_in_forward_or_backward(t):
    """No rank skips, so at stage 2 every rank must get as far as to begin its round."""
    while True:
        batches, faults = _draw_faults(t, ("forward", "backward", "backward"), _draw_error(t), alike=t.sharded)
        calls = _draw_calls(t, batches)
        halfway = {rank for rank, fault in faults.items() if _strikes_halfway(t, batches[rank], fault)}
        seen = {r for r, fault in faults.items() if fault.place == "backward" and calls[r] is not actions.plain_call}
        if not t.sends_together or faults.keys() == halfway | seen:
            break
    _run_batches(t, batches, faults, calls)
    if t.sends_in_every_backward:
        t.rounds.reduce()
        t.rounds.failed |= faults.keys()
    if faults.keys() == halfway and not (t.sharded or skipped(t)) and t.choose("steps", (True, False)):
        with pytest.raises(RuntimeError, match="failed halfway"):
            t.opt.step()
        t.oracle.discard()
        t.oracle.end_step()
        t.oracle.consumed = set()
        if t.oracle.zeros:
            actions.zero_grad(t)
    else:
        actions.zero_grad(t)


@action(1.5, not_clipped)
def run_out_of_memory_on_the_way_into_a_step(t):
    """At stage 3, only a closure lets some ranks fail alone."""
    by_closure = t.choose("closure", (True, False))
    places = ("forward", "backward") if by_closure else ("backward",)
    batches, faults = _draw_faults(t, places, torch.OutOfMemoryError, alike=t.sharded and not by_closure)
    batch, fault = batches[t.rank], faults.get(t.rank)
    _skip_for_earlier_failures(t, [rank for rank in faults if faults[rank].place == "forward"])
    with pytest.raises(torch.OutOfMemoryError, match="pretend"):
        if by_closure:
            t.opt.step(lambda: t.opt.backward(t.model(batch, fault), weight=batch.weight))
        else:
            t.opt.minimize(t.model(batch, fault), weight=batch.weight)
    if t.world > 1:  # the step is over
        t.oracle.drop_step()
    actions.zero_grad(t)


# skip()


def _skip(t, ranks):
    clears = t.choose("zero_grad", (None, None, None, "before", "after"))
    t.oracle.skippers.update(ranks)
    t.rounds.failed.difference_update(ranks)
    if t.rank in ranks:
        if clears == "before":
            t.opt.zero_grad()
        t.opt.skip()
        if clears == "after":
            t.model.zero_grad()


def _skip_for_earlier_failures(t, ranks):
    """At stage 2 a skip() stands for the last backward if that failed, so the next needs one of its own."""
    if owing := t.rounds.failed.intersection(ranks):
        _skip(t, owing)


@action(3, not_clipped, sums_stay_exact)
def skip_after_a_failure(t):
    """At stage 3 all ranks fail alike, and some skip."""
    batches, faults = _draw_faults(t, ("forward", "backward", "backward"), _draw_error(t), alike=t.sharded)
    _skip_for_earlier_failures(t, faults)
    _run_batches(t, batches, faults, _draw_calls(t, batches))
    for rank, batch in enumerate(batches):
        if rank not in faults or t.sharded:
            t.oracle.backward(rank, batch)
    _skip(t, _some_ranks(t) if t.sharded else faults)


@action(2, not_clipped, sums_stay_exact, lambda t: not t.sharded)
def skip_in_place_of_a_batch(t):
    _skip_for_earlier_failures(t, ranks := _some_ranks(t))
    actions.backward(t, leaving_out=ranks)
    _skip(t, ranks)


@action(1, not_clipped, sums_stay_exact)
def skip_within_a_closure(t):
    actions.step(t, closure=lambda: (skip_after_a_failure if t.sharded else skip_in_place_of_a_batch)(t))


@action(1)
def skip_beside_no_backward(t):
    """At stage 2 it counts as one, so all ranks call it."""
    _skip_for_earlier_failures(t, range(t.world))
    _skip(t, range(t.world) if t.sends_together else _some_ranks(t))


@action(8, skipped)
def ask_about_the_gradient_of_a_skipped_step(t):
    """There is none. A rank that has skipped may leave the question out, and go on to the step."""
    params = [p for p in map(t.param, t.names) if p.grad is not None]
    calls = {
        "clip_grad_norm": lambda: t.opt.clip_grad_norm(0.25).item(),
        "full_grad": lambda: t.opt.full_grad(t.param(t.oracle.trained[0])),
        "grad_norms": lambda: t.opt.grad_norms() and None,  # those of the last step
        "clip_grad_norm_": lambda: nn.utils.clip_grad_norm_(params, 0.25).item(),
        "clip_grad_value_": lambda: nn.utils.clip_grad_value_(params, 0.25) if params else None,  # torch needs some
    }
    call, by_all = calls[t.choose("call", calls)], t.choose("on every rank", (True, False))
    if by_all or t.rank not in t.oracle.skippers:
        assert not call()
    actions.step(t)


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


@action(2, can_step)
def interrupt_a_step(t):
    calls, hit = t.choose("calls", range(100 if skipped(t) else 400)), t.rank in _some_ranks(t)
    actions.step(t, _interrupted(calls) if hit else None)
