"""What a sequence is made of. Each action takes the `Trial`, and does one thing to the wrapper and to the oracle."""

import contextlib
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import harness
import pytest
import torch

from sequences import checks
from sequences.model import FINE, MAX_MICRO_BATCHES, draw_micro_batch
from sequences.settings import LEARNING_RATES


class Action(NamedTuple):
    run: Callable
    frequency: float
    conditions: tuple[Callable, ...]


class Left(Exception):
    """Leaves a `with` block early."""


ACTIONS = []


def action(frequency, *conditions):
    """Draw this action with a relative `frequency`, whenever all `conditions` hold."""

    def register(run):
        ACTIONS.append(Action(run, frequency, conditions))
        return run

    return register


def draw_action(t):
    allowed = [each for each in ACTIONS if all(holds(t) for holds in each.conditions)]
    return t.rng.choices(allowed, [each.frequency for each in allowed])[0].run


# When the manual allows a call


def between_steps(t):
    return not t.oracle.window.batches


def has_gradients(t):
    return any(gradients for _, _, gradients in t.oracle.window.batches) and t.oracle.divisor() > 0


def clipped(t):
    return t.oracle.window.max_norm is not None


def not_clipped(t):
    return not clipped(t)


def sums_stay_exact(t):
    return max(Counter(rank for rank, _, _ in t.oracle.window.batches).values(), default=0) < MAX_MICRO_BATCHES


def nothing_shared(t):
    return not t.oracle.window.shared


def has_checkpoint(t):
    return t.saved is not None


def same_parameters_trained(t):
    return t.saved.trained == t.oracle.trained


# Gradients


@action(24, not_clipped, sums_stay_exact)
def backward(t):
    """At most one micro-batch on each rank. Ranks differ in what they use, in how they call and in whether they do."""
    window, stage = t.oracle.window, t.oracle.options["zero_stage"]
    weighted = window.weighted if window.batches else t.rng.random() < 0.4
    ranks = range(t.world)
    if stage < 2 and t.rng.random() < 0.3:
        ranks = sorted(t.rng.sample(ranks, t.rng.randint(1, t.world)))
    sizes = (1.0, FINE) if t.oracle.options["grad_dtype"] else (1.0,)
    usual, synced = t.rng.random() < 0.6, []
    for rank in ranks:
        batch, sync = draw_micro_batch(t.rng, weighted, sizes), usual ^ (t.rng.random() < 0.1)
        t.oracle.backward(rank, batch)
        call = draw_call(t, plain=not weighted and bool(window.batches[-1][2]))
        window.plain |= call is _plain
        synced.append(sync or stage >= 2)
        t.note(f"rank {rank}: {call.__name__}, sync={sync}, {batch}")
        if rank == t.rank:
            call(t.opt, t.model(batch), batch.weight, sync)
    window.shared |= any(synced)


def draw_call(t, plain):
    return t.rng.choice([_with_argument, _with_context, *([_plain] if plain else [])])


def _with_argument(opt, loss, weight, sync):
    opt.backward(loss, weight=weight, sync=sync)


def _with_context(opt, loss, weight, sync):
    with contextlib.nullcontext() if sync else opt.no_sync():
        opt.backward(loss, weight=None if weight is None else torch.tensor(weight, device=loss.device))


def _plain(opt, loss, weight, sync):
    with contextlib.nullcontext() if sync else opt.no_sync():
        opt.scale(loss).backward()


@action(2)
def zero_grad(t):
    owners = {"wrapper": [t.opt], "model": [t.model], "stock": t.stocks}
    set_to_none = t.choose("set_to_none", (True, False))
    for owner in owners[t.choose("on", owners)]:
        owner.zero_grad(set_to_none=set_to_none)
    t.oracle.discard()


@action(3, has_gradients, nothing_shared)
def zero_grad_on_one_rank(t):
    rank = t.choose("rank", range(t.world))
    if rank == t.rank:
        t.opt.zero_grad()
    t.oracle.discard(rank)


@action(3, has_gradients, not_clipped)
def clip(t):
    max_norm = t.choose("max_norm", (0.25, 2.0, 100.0))
    norm = t.opt.clip_grad_norm(max_norm)
    checks.take_rounded_gradients(t)
    checks.norm("clip_grad_norm", norm, t.oracle.shared_norm())
    t.oracle.window.max_norm, t.oracle.window.shared = max_norm, True


@action(2, has_gradients)
def full_grad(t):
    name = t.choose("of", t.oracle.trained)
    checks.take_rounded_gradients(t)
    checks.gradient(name, t.opt.full_grad(t.param(name)), t.oracle.gradients().get(name))
    t.oracle.window.shared = True


@action(1, has_gradients)
def grad_norms(t):
    norms = t.opt.grad_norms()
    checks.take_rounded_gradients(t)
    for name, gradient in t.oracle.gradients().items():
        checks.norm(f"norm of {name}", norms[name], float(gradient.double().norm()))
    t.oracle.window.shared = True


@action(24, has_gradients)
def step(t, context=None):
    checks.choose_masters(t)
    checks.take_rounded_gradients(t)
    average = checks.average(t)
    with context or contextlib.nullcontext():
        t.opt.step()
    expected = t.oracle.step()
    checks.weights(t, expected.moved)
    checks.take_packed(t, expected.moved)
    checks.moved_average(t, average, expected.skipped)
    checks.report(t.opt.last_step, expected)


@action(1, lambda t: not has_gradients(t))
def idle_step(t):
    """No rank has a gradient, or the weights add up to 0."""
    checks.choose_masters(t)
    expected = t.oracle.step()
    with contextlib.nullcontext() if expected else pytest.warns(UserWarning, match="gradient"):
        t.opt.step()
    checks.weights(t)
    if expected:
        checks.report(t.opt.last_step, expected)


# Options and reads


@action(2)
def freeze_or_unfreeze(t):
    name = t.choose("of", t.oracle.trained)
    t.set_trainable(name, not t.oracle.params[name].requires_grad)


@action(1)
def set_learning_rate(t):
    index, rate = t.choose("group", range(len(t.oracle.groups))), t.choose("lr", LEARNING_RATES)
    t.opt.param_groups[index]["lr"] = t.oracle.groups[index]["lr"] = rate


@action(1)
def inspect(t):
    checks.weights(t)
    t.opt.check_replicas()


@action(2)
def full_param(t):
    checks.full_param(t, t.choose("of", t.names))


@action(3)
def full_state(t):
    name = t.choose("of", t.oracle.trained)
    state = t.opt.full_state(t.param(name))
    checks.state(t, name, state)
    for value in state.values():
        value.fill_(7)  # it is a copy


def _local(p):
    return p.to_local() if hasattr(p, "to_local") else p


@action(4)
def parked(t):
    """Also in the middle of a window. Whatever happens inside, all is as it was afterwards."""
    calls = {
        "step": t.opt.step,
        "save": lambda: t.opt.save(t.directory),
        "export": t.opt.export,
        "full_state": lambda: t.opt.full_state(t.model.matrix),
        "parked": lambda: t.opt.parked().__enter__(),
    }
    weights = t.choose("weights", (True, False))
    with contextlib.suppress(Left), t.opt.parked(weights=weights):
        assert all(_local(p).is_cpu == (weights or harness.device.type == "cpu") for p in t.model.parameters())
        if refused := t.choose("refused", (*[None] * len(calls), *calls)):
            with pytest.raises(RuntimeError, match="parked"):
                calls[refused]()
            t.oracle.window.shared |= not between_steps(t)
        if t.choose("raises", (True, False)):
            raise Left
    assert all(_local(p).device.type == harness.device.type for p in t.model.parameters())
    if t.choose("check", (True, False)):
        checks.weights(t)


@action(1)
def export(t):
    checks.choose_masters(t)
    checks.same("export", dict(t.opt.export(rank0_only=False)), dict(t.oracle.model.state_dict()))


# Checkpoints and wrapping


@action(3, between_steps)
def save(t):
    checks.choose_masters(t)
    t.opt.save(t.directory, extra=t.rank, wait=t.choose("wait", (True, False)))
    t.saved = t.oracle.snapshot()
    t.saved.average = checks.average(t)


@action(3, between_steps, lambda t: len(t.oracle.trained) < len(t.names))
def unfreeze_what_was_wrapped_frozen(t):
    """The next call must be one that all ranks make."""
    (name,) = set(t.names).difference(t.oracle.trained)
    checks.choose_masters(t)
    t.set_trainable(name, True)
    t.oracle.thaw(name)
    t.opt.save(t.directory)
    checks.take_packed(t, [name], nearest=True)
    save(t)


@action(2, has_checkpoint, same_parameters_trained)
def load(t):
    assert t.opt.load(t.directory) == t.rank
    t.oracle.restore(t.saved)
    for name, average in (checks.average(t) or {}).items():
        if name in t.oracle.trained:
            checks.same(f"loaded average of {name}", average, (t.saved.average or t.saved.masters)[name].detach())
    checks.take_packed(t, t.names, nearest=True)


@action(2, between_steps, has_checkpoint)
def resume(t):
    """Load into a new model, with new options."""
    unwrap(t)
    t.build(t.choose("seed", range(1000)))
    t.oracle.scale = None
    for name in t.names:
        t.set_trainable(name, name in t.saved.trained)
    t.wrap()
    load(t)


@action(1, between_steps)
def reload_state_dict(t):
    """`state_dict` does not communicate, so a rank whose part an edit left alone does not round its masters."""
    t.opt.load_state_dict(t.opt.state_dict())
    weights = t.oracle.weights
    checks.take_masters(t, {name: weight.masters_without_asking() for name, weight in weights.items()})
    t.oracle.assign(t.oracle.params)


@action(2, between_steps)
def rewrap(t):
    """With new options, and with at most one parameter that is frozen from the start."""
    unwrap(t)
    frozen = t.choose("frozen", [None] * len(t.names) + t.names)
    for name in t.names:
        t.set_trainable(name, name != frozen)
    t.wrap()
    checks.take_packed(t, t.names, nearest=True)


def unwrap(t):
    checks.choose_masters(t)
    t.opt.unwrap()
    t.shards = {}
    checks.unwrapped(t)


# Calls that raise, after which the sequence goes on as if they had not been made


@action(3, clipped)
def backward_after_clip(t):
    with pytest.raises(RuntimeError, match="clip_grad_norm"):
        t.opt.backward(t.model(draw_micro_batch(t.rng, weighted=False)), weight=1 if t.oracle.window.weighted else None)


@action(0.5, has_gradients)
def save_within_a_step(t):
    with pytest.raises(RuntimeError, match="step"):
        t.opt.save(t.directory)
