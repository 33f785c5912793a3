"""What a sequence is made of. Each action takes the `Trial`, and does one thing to the wrapper and to the oracle."""

import contextlib
import gc
import weakref
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import harness
import pytest
import torch
import torch.distributed as dist
from torch import nn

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
    return not (t.oracle.window.batches or skipped(t))


def skipped(t):
    return bool(t.oracle.skippers)


def has_gradients(t):
    return not skipped(t) and any(gradients for _, _, gradients in t.oracle.window.batches) and t.oracle.divisor() > 0


def can_step(t):
    return has_gradients(t) or skipped(t)


def clipped(t):
    return t.oracle.window.max_norm is not None


def not_clipped(t):
    return not (clipped(t) or t.oracle.window.factor is not None or t.oracle.window.clamped)


def every_rank_has_gradients(t):
    return len({rank for rank, _, gradients in t.oracle.window.batches if gradients}) == t.world


def sums_stay_exact(t):
    return max(Counter(rank for rank, _, _ in t.oracle.window.batches).values(), default=0) < MAX_MICRO_BATCHES


def _holding_back(t):
    return [] if t.rounds.unsure and t.world > 1 else [r for r in range(t.world) if r not in _senders(t)]


def _used_by(t, rank):
    return {name for owner, _, gradients in t.oracle.window.batches if owner == rank for name in gradients}


def _clearable(t):
    """A rank sees `p.grad = None` only if it had one, and clearing its last discards its losses too."""
    used = [_used_by(t, rank) for rank in range(t.world)]
    return sorted(set.intersection(*used)) if min(map(len, used)) > 1 and t.rounds.even else []


def _senders(t):
    return sorted(t.rounds.senders) if t.world > 1 else []


def _senders_beside_others(t):
    users = {rank for rank, _, gradients in t.oracle.window.batches if gradients}
    return [rank for rank in _senders(t) if users - {rank}]


def has_checkpoint(t):
    return t.saved is not None


# Gradients


@action(24, not_clipped, sums_stay_exact)
def backward(t, leaving_out=()):
    """At most one micro-batch on each rank. Ranks differ in what they use, in how they call and in whether they do."""
    window, stage = t.oracle.window, t.oracle.options["zero_stage"]
    weighted = window.weighted if window.batches else t.rng.random() < 0.4
    ranks = range(t.world)
    alike = stage < 2 and t.sends_together
    if stage < 2 and not alike and t.rng.random() < 0.3:
        ranks = sorted(t.rng.sample(ranks, t.rng.randint(1, t.world)))
    sizes = (1.0, FINE) if t.oracle.options["grad_dtype"] else (1.0,)
    usual, rounds = t.rng.random() < 0.6, t.rounds
    for rank in (rank for rank in ranks if rank not in leaving_out):
        batch, sync = draw_micro_batch(t.rng, weighted, sizes), usual ^ (t.rng.random() < 0.1)
        sync = usual or bool(leaving_out) if alike else sync
        t.oracle.backward(rank, batch)
        call = draw_call(t, plain=not weighted and bool(window.batches[-1][2]))
        window.plain |= call is plain_call
        rounds.backward(rank, sync)
        t.note(f"rank {rank}: {call.__name__}, sync={sync}, {batch}")
        if rank == t.rank:
            call(t.opt, t.model(batch), batch.weight, sync)


def draw_call(t, plain):
    return t.rng.choice([_with_argument, _with_context, *([plain_call] if plain else [])])


def _with_argument(opt, loss, weight, sync):
    opt.backward(loss, weight=weight, sync=sync)


def _with_context(opt, loss, weight, sync):
    with contextlib.nullcontext() if sync else opt.no_sync():
        opt.backward(loss, weight=None if weight is None else torch.tensor(weight, device=loss.device))


def plain_call(opt, loss, weight, sync):
    with contextlib.nullcontext() if sync else opt.no_sync():
        opt.scale(loss).backward()


@action(4)
def zero_grad(t):
    rounds = t.rounds
    owners = {"wrapper": [t.opt], "model": [t.model], "stock": t.stocks}
    set_to_none, owners = t.choose("set_to_none", (True, False)), owners[t.choose("on", owners)]
    if not set_to_none:
        for owner in owners:
            owner.zero_grad(set_to_none=False)
    if set_to_none or not t.oracle.zero_gradients():
        for owner in owners:
            owner.zero_grad()
        t.oracle.forget_gradients()
    is_even = rounds.even
    rounds.discard()
    if not (is_even or skipped(t)):
        _after_discarding_in_different_rounds(t)


def _after_discarding_in_different_rounds(t):
    """That is refused, unless the next collective call finds no gradient on any rank."""
    if not t.rounds.unsure and t.choose("goes on", (True, False)):
        backward(t)
        if has_gradients(t):
            return _refused_for_a_discard(t)
        t.opt.zero_grad()
        t.oracle.forget_gradients()
        t.rounds.discard()
    t.opt.check_replicas()


def _refused_for_a_discard(t):
    calls = {
        "step": t.opt.step,
        "export": t.opt.export,
        "grad_norms": t.opt.grad_norms,
        "save, which is refused anyway": lambda: t.opt.save(t.directory),
    }
    with pytest.raises(RuntimeError, match=r"skip\(\)"):
        calls[t.choose("refused", calls)]()
    t.oracle.drop_step()
    zero_grad(t)


def _zero_grad_on(t, rank):
    owner = t.choose("on", ("opt", "model"))
    if rank == t.rank:
        getattr(t, owner).zero_grad()


@action(3, has_gradients, not_clipped, _holding_back, lambda t: not t.oracle.zeros)
def zero_grad_on_one_rank(t):
    _zero_grad_on(t, rank := t.choose("rank", _holding_back(t)))
    t.oracle.discard(rank)


@action(3, has_gradients, not_clipped, _clearable)
def clear_one_gradient(t):
    t.param(name := t.choose("of", _clearable(t))).grad = None
    t.rounds.cleared.add(name)
    t.oracle.clear(name)


@action(1.5, has_gradients, _senders_beside_others)
def discard_on_one_rank_what_it_has_sent(t):
    rank = t.choose("rank", _senders_beside_others(t))
    names = _used_by(t, rank) - t.rounds.cleared
    if not names or t.choose("all", (True, False)):
        _zero_grad_on(t, rank)
    elif (name := t.choose("of", sorted(names))) and rank == t.rank:
        t.param(name).grad = None
    _refused_for_a_discard(t)


@action(3, has_gradients, lambda t: not clipped(t))
def clip(t):
    max_norm = t.choose("max_norm", (0.25, 2.0, 100.0))
    norm = t.opt.clip_grad_norm(max_norm)
    checks.take_rounded_gradients(t)
    checks.norm("clip_grad_norm", norm, t.oracle.shared_norm())
    t.oracle.window.max_norm = max_norm
    t.rounds.reduce()


@action(6, has_gradients, not_clipped, every_rank_has_gradients)
def clip_with_torch(t):
    oracle, params = t.oracle, [t.param(name) for name in t.names]
    checks.take_rounded_gradients(t)
    gradients = oracle.gradients()
    is_exact = not oracle.options["grad_dtype"] and all(each.isfinite().all() for each in gradients.values())
    by_norm = t.choose("by norm", (True, True, not is_exact))
    limit = t.choose("limit", (0.25, 2.0, 100.0) if by_norm else (0.125, 0.25))
    clip = nn.utils.clip_grad_norm_ if by_norm else nn.utils.clip_grad_value_
    lists = [{name for name, p in zip(t.names, params) if p.grad is not None}] * t.world
    if t.sends_together and not t.sends_in_every_backward:
        t.opt.check_replicas()  # sends the buckets that wait for an unused parameter
    if t.world > 1:
        dist.all_gather_object(lists, lists[0])
    assert set().union(*lists) == gradients.keys()
    t.rounds.unsure = True
    if any(names != lists[0] for names in lists):
        with pytest.raises(RuntimeError, match="max_grad_norm"):
            clip(params, limit)
    elif by_norm:
        checks.norm("clip_grad_norm_", clip(params, limit), oracle.clip_as_torch(limit))
    else:
        clip(params, limit)
        oracle.window.clamped = {name: gradient.clamp(-limit, limit) for name, gradient in gradients.items()}


@action(1, lambda t: t.oracle.consumed and not skipped(t))
def read_a_gradient_after_its_step(t):
    grad = t.param(t.choose("of", sorted(t.oracle.consumed))).grad
    with pytest.raises(RuntimeError, match="step"):
        grad.sum()


@action(2, has_gradients)
def full_grad(t):
    name = t.choose("of", t.oracle.trained)
    checks.take_rounded_gradients(t)
    checks.gradient(name, t.opt.full_grad(t.param(name)), t.oracle.gradients().get(name))
    t.rounds.reduce()


@action(1, has_gradients)
def grad_norms(t):
    norms = t.opt.grad_norms()
    checks.take_rounded_gradients(t)
    for name, gradient in t.oracle.gradients().items():
        checks.norm(f"norm of {name}", norms[name], float(gradient.double().norm()))
    t.rounds.reduce()


@action(24, can_step)
def step(t, context=None, closure=None):
    checks.take_rounded_gradients(t)
    average = checks.average(t)
    with context or contextlib.nullcontext():
        t.opt.step(closure)
    expected = t.oracle.step()
    checks.weights(t, expected.moved)
    checks.take_packed(t, expected.moved)
    checks.moved_average(t, average, expected.skipped)
    checks.report(t.opt.last_step, expected)


@action(2, lambda t: not can_step(t))
def idle_step(t):
    """No backward gave a gradient, or the weights add up to 0."""
    if t.oracle.zeros and t.oracle.divisor():
        return step(t)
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
            t.rounds.unsure = True
        if t.choose("raises", (True, False)):
            raise Left
    assert all(_local(p).device.type == harness.device.type for p in t.model.parameters())
    if t.choose("check", (True, False)):
        checks.weights(t)


@action(1)
def export(t):
    t.oracle.read_masters()
    expected = dict(t.oracle.model.state_dict()) | {"count": torch.tensor(t.oracle.counts[0])}
    checks.same("export", dict(t.opt.export(rank0_only=False)), expected)


# Checkpoints and wrapping


@action(3, between_steps)
def save(t):
    t.opt.save(t.directory, extra=t.rank, wait=t.choose("wait", (True, False)))
    checks.note_averages(t)
    t.saved = t.oracle.snapshot()


@action(3, between_steps, lambda t: len(t.oracle.trained) < len(t.names))
def unfreeze_what_was_wrapped_frozen(t):
    """The next call must be one that all ranks make."""
    (name,) = set(t.names).difference(t.oracle.trained)
    t.set_trainable(name, True)
    t.oracle.thaw(name)
    t.opt.save(t.directory)
    checks.weights(t)
    checks.averages_go_on(t, [name])
    checks.take_packed(t, [name], nearest=True)
    save(t)


@action(2, has_checkpoint)
def load(t):
    assert t.opt.load(t.directory) == t.rank
    t.oracle.restore(t.saved)
    _goes_on(t)


def _goes_on(t):
    checks.averages_go_on(t, t.names)
    checks.take_packed(t, t.names, nearest=True)


@action(2, between_steps, has_checkpoint)
def resume(t):
    """Load into a new model, with new options, in which another parameter may be frozen."""
    unwrap(t)
    t.build(t.choose("seed", range(1000)))
    t.oracle.scale = None
    t.freeze_at_most_one()
    t.wrap(t.cast(t.oracle.params))
    load(t)


@action(1, between_steps)
def reload_state_dict(t):
    t.opt.load_state_dict(t.opt.state_dict())
    t.oracle.assign({name: t.oracle.weights[name].master() for name in t.oracle.trained})
    t.oracle.forget_loads()


@action(2, between_steps)
def rewrap(t):
    checks.note_averages(t)
    unwrap(t, t.choose("keep_state", (True, "sharded")))
    t.freeze_at_most_one()
    t.wrap(t.cast(t.oracle.params))
    _goes_on(t)


@action(2, between_steps)
def drop_and_wrap_again(t):
    """The model stays as the wrapper had it: in its types, and at stage 3 in shards."""
    checks.note_averages(t)
    wrapper, t.opt = weakref.ref(t.opt), None
    if wrapper():  # an error's traceback holds it in a cycle
        gc.collect()
    t.oracle.drop()
    t.freeze_at_most_one()
    arriving = {name: weight.value for name, weight in t.oracle.weights.items()}
    t.wrap(arriving, again=t.choose("same settings", (True, False)))
    _goes_on(t)


def unwrap(t, keep_state=True):
    t.oracle.read_masters()
    t.opt.unwrap(keep_state=keep_state)
    t.shards = {}
    checks.unwrapped(t, with_state=keep_state is True)


# Calls that raise, after which the sequence goes on as if they had not been made


@action(3, clipped, lambda t: not skipped(t))
def backward_after_clip(t):
    with pytest.raises(RuntimeError, match="clip_grad_norm"):
        t.opt.backward(t.model(draw_micro_batch(t.rng, weighted=False)), weight=1 if t.oracle.window.weighted else None)


@action(0.5, has_gradients)
def save_within_a_step(t):
    with pytest.raises(RuntimeError, match="step"):
        t.opt.save(t.directory)
