"""What plain scripts do. Each takes the `Twins`, and does the same to both sides."""

import contextlib
import copy
import io

import pytest
import torch
from reference import batch
from torch import nn

from sequences.checks import same
from sequences.settings import LEARNING_RATES
from sequences.twins import BRANCHES, SIZES, Drift, autocast

HABITS = {}


def habit(frequency):
    def register(run):
        HABITS[run] = frequency
        return run

    return register


def draw_habit(t):
    return t.rng.choices(list(HABITS), list(HABITS.values()))[0]


def _draw_batch(t):
    return batch(t.rng.randrange(10**6), t.rank, sizes=SIZES)


def _generator(t):
    return torch.Generator().manual_seed(t.rng.randrange(10**9))


# Steps


@habit(14)
def step(t):
    _accumulate(t, recentre=True)
    for _ in range(t.choose("clips", (0, 1, 1, 2))):
        _clip(t)
        _use_gradients(t)
    t.drift.share()
    before = {name: t.plain.param(name).detach().clone() for name in t.names}
    for side in t.sides:
        side.opt.step()
    t.check_step(before)
    t.check_buffers()
    _zero_grad(t)
    t.start_from_the_twin()
    _move_averages(t)
    if t.choose("evaluate", (True, False, False)):
        _evaluate(t, [side.net for side in t.sides])


@habit(1)
def discard(t):
    _accumulate(t, recentre=False)
    _zero_grad(t)


def _accumulate(t, recentre):
    """Buffers travel once a step, and under DDP after each synced forward: so only the last one moves `centre`."""
    count = t.choose("micro-batches", (1, 1, 2, 3))
    for left in reversed(range(count)):
        _backward(t, count, sync=not left or t.choose("sync", (False, False, True)), recentre=recentre and not left)
        _use_gradients(t)


def _backward(t, count, sync, recentre):
    branches = [tuple(name for name in BRANCHES if t.rng.random() < 0.6) for _ in range(t.world)]
    if t.rng.random() < 0.75:
        branches = branches[:1] * t.world
    t.note(f"branches: {branches}")
    t.have_branched |= len(set(branches)) > 1
    (inputs, targets), losses = _draw_batch(t), []
    keeps_autocast, by_wrapper = (t.choose(what, (True, False)) for what in ("own autocast", "opt.backward"))
    for side in t.sides:
        with contextlib.nullcontext() if sync else side.no_sync():
            with autocast() if keeps_autocast or side is t.plain else contextlib.nullcontext():
                loss = nn.functional.mse_loss(side.net(inputs, branches[t.rank], recentre).float(), targets) / count
            side.opt.backward(loss) if by_wrapper and side is t.wrapped else loss.backward()
        losses.append(loss.detach())
    same("loss", *losses)
    t.drift.roundings += 1 + t.world  # adding it here, adding the other ranks', and dividing


def _clip(t):
    by_norm, limit = t.choose("by norm", (True, True, False)), t.choose("limit", (0.02, 0.3, 100.0))
    options = {"foreach": t.choose("foreach", (None, True, False))}
    options |= {"norm_type": t.choose("norm_type", (2.0, 2.0, float("inf")))} if by_norm else {}
    clip = nn.utils.clip_grad_norm_ if by_norm else nn.utils.clip_grad_value_
    try:
        actual = clip(t.wrapped.model.parameters(), limit, **options)
    except RuntimeError as error:
        if not (t.have_branched and "max_grad_norm" in str(error)):
            raise
        t.note("refused")
        return
    expected = clip(t.plain.model.parameters(), limit, **options)
    if by_norm:
        t.drift.share()
        t.drift.clip(sum(p.numel() for p in t.plain.model.parameters()))
        same("norm", actual, expected, t.drift.error * (1 + float(expected) / (t.drift.size or 1)))
    t.drift.roundings += 2


def _zero_grad(t, set_to_none=None):
    owner = t.choose("zero_grad on", ("opt", "model", "stock"))
    set_to_none = set_to_none or t.choose("set_to_none", (True, True, False))
    for side in t.sides:
        getattr(side, owner).zero_grad(set_to_none=set_to_none)
    t.drift = Drift()
    t.have_branched &= not set_to_none


def _evaluate(t, nets):
    (inputs, _), outputs = _draw_batch(t), []
    for net in nets:
        with torch.no_grad(), autocast():
            outputs.append(net.eval()(inputs).float())
        net.train()
    same("output", *outputs)


# p.grad, on one rank. No edit makes an element larger, except by adding the noise.

READS = {
    "clone": lambda grad: grad.clone(),
    "largest": lambda grad: grad.abs().max(),
    "numpy": lambda grad: torch.tensor(grad.numpy()),
    "data": lambda grad: grad.data.flatten()[:2].clone(),
}
GRADIENT_EDITS = {
    "mul_": lambda p, noise: p.grad.mul_(0.3),
    "mul_ by a tensor": lambda p, noise: p.grad.mul_(torch.tensor(0.3)),
    "add_": lambda p, noise: p.grad.add_(noise),
    "through .data": lambda p, noise: p.grad.data.div_(3),
    "through a view": lambda p, noise: p.grad.view(-1)[:2].zero_(),
    "mask": lambda p, noise: p.grad.__setitem__(noise > 0, 0),
    "clamp_": lambda p, noise: p.grad.clamp_(-0.01, 0.02),
    "zero_": lambda p, noise: p.grad.zero_(),
    "assign a sum": lambda p, noise: setattr(p, "grad", p.grad + noise),
    "assign .data": lambda p, noise: setattr(p.grad, "data", noise.clone()),
}
ASSIGNMENTS = {
    "assign": lambda p, noise: setattr(p, "grad", noise.clone()),
    "assign None": lambda p, noise: setattr(p, "grad", None),
}


def _use_gradients(t):
    for _ in range(t.choose("uses of p.grad", (0, 0, 1, 3)) if t.world == 1 else 0):
        name = t.choose("of", [name for name in t.names if name not in t.frozen])
        actual, expected = params = [side.param(name) for side in t.sides]
        assert (actual.grad is None) == (expected.grad is None), f"gradient of {name}"
        uses = ASSIGNMENTS if expected.grad is None else READS | GRADIENT_EDITS | ASSIGNMENTS
        if (use := t.choose("use", uses)) in READS:
            same(f"gradient of {name}", uses[use](actual.grad), uses[use](expected.grad), t.drift.error)
            continue
        noise = torch.randn(expected.shape, generator=_generator(t)) / 10
        for p in params:
            uses[use](p, noise)
        t.drift.add(name, noise)
        t.drift.roundings += 1


# Weights and buffers


@habit(4)
def edit(t):
    name = t.choose("of", [*t.names, "centre", "norm.running_mean"])
    route = t.choose("route", ("in place", "through .data", "assigning .data", "load_state_dict"))
    noise = torch.randn(t.plain.model.state_dict()[name].shape, generator=_generator(t))
    noise *= t.choose("size", (0.1, 1e-5))  # bf16 would lose the second
    for side in t.sides:
        tensor = side.model.state_dict(keep_vars=True)[name]
        if route == "load_state_dict":
            side.model.load_state_dict({name: tensor.detach() + noise}, strict=False)
        elif route == "assigning .data":
            tensor.data = tensor.data + noise
        else:
            with torch.no_grad():
                (tensor if route == "in place" else tensor.data).add_(noise)
    t.check_weights()


@habit(1)
def freeze_or_unfreeze(t):
    t.frozen = t.frozen ^ {name := t.choose("of", [t.rng.choice(t.names), *sorted(t.frozen)])}
    for side in t.sides:
        side.param(name).requires_grad_(name not in t.frozen)
    t.plain.wrap()  # DDP must be told
    t.watch_gradients()


@habit(1)
def set_learning_rate(t):
    index, rate = t.choose("group", (0, 1)), t.choose("lr", LEARNING_RATES)
    for side in t.sides:
        side.opt.param_groups[index]["lr"] = rate


@habit(2)
def begin_an_average(t):
    for side in t.sides:
        side.ema = copy.deepcopy(side.model).requires_grad_(False)


def _move_averages(t):
    if t.plain.ema is None:
        return
    for side in t.sides:
        for average, p in zip(side.ema.parameters(), side.model.parameters()):
            average.lerp_(p.detach(), 0.001)
    for (name, actual), expected in zip(t.wrapped.ema.named_parameters(), t.plain.ema.parameters()):
        same(f"average of {name}", actual, expected)
    if t.rank == 0:  # whose buffers are the same at any time
        _evaluate(t, [side.ema for side in t.sides])
    else:
        _draw_batch(t)


# Checkpoints and wrappers


@habit(3)
def save(t):
    by_wrapper, files = t.choose("opt.save", (True, False)), {}
    for side in t.sides:
        if by_wrapper and side is t.wrapped:
            side.opt.save(t.directory)
        else:
            state = side.opt.state_dict()
            if side is t.wrapped and t.world > 1:
                with pytest.raises(RuntimeError, match=r"opt\.save"):
                    torch.save(state, io.BytesIO())
                state = side.opt.export(optimizer_state=True, rank0_only=False)
            torch.save([side.model.state_dict(), state], files.setdefault(side, io.BytesIO()))
    t.saved = files, t.frozen
    actual, expected = (side.model.state_dict() for side in t.sides)
    assert list(actual) == list(expected)
    for name in actual if t.rank == 0 else t.names:
        same(f"saved {name}", actual[name], expected[name])


@habit(3)
def resume(t):
    if t.saved is None:
        return save(t)
    files, frozen = t.saved
    _zero_grad(t, set_to_none=True)
    if t.choose("new model", (True, False)):
        t.build(t.choose("seed", range(1000)), frozen)
    for side in t.sides:
        if side in files:
            weights, state = torch.load(io.BytesIO(files[side].getvalue()))
            side.model.load_state_dict(weights)
            side.opt.load_state_dict(state)
        else:
            side.opt.load(t.directory)
    t.plain.wrap()  # which sends the first rank's buffers, even after an evaluation
    t.check_weights()


@habit(2)
def wrap_again(t):
    """As a notebook's cell that is run twice, or a trainer's second `fit`."""
    _zero_grad(t, set_to_none=True)
    if (way := t.choose("way", ("drop", "drop", True, "sharded"))) != "drop":
        t.wrapped.opt.unwrap(keep_state=way)
    t.wrapped.opt = None
    t.wrapped.wrap()
    t.check_weights()
