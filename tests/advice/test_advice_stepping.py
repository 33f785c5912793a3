"""What the errors of a running loop advise, followed on the same wrapper."""

import math

import pytest
import torch
from following import Pair, momentum, one_group, probe, quietly, says, warns, wrap
from reference import Probe, assert_close, assert_equal, masters, weights
from small import rank_and_world

import halfstep

SCALED = {"precision": "fp16", "loss_scale": 8}


def minimize(pair):
    pair.opt.minimize(pair.loss())


def reduced(pair):
    pair.opt.minimize(pair.loss().expand(2).mean())


def weighted_with_an_empty_batch(pair):
    pair.opt.backward(pair.loss() * math.nan, weight=0)
    pair.opt.minimize(pair.loss(), weight=3)


def plain_backward(pair):
    pair.loss().backward()
    pair.opt.step()


def scaled_backward(pair):
    pair.opt.scale(pair.loss()).backward()
    pair.opt.step()


def failing_backward(pair):
    early = pair.model.a * 1
    early.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        pair.opt.backward(early.float().sum() + pair.model(b=1.0))


def failure_ignored(pair):
    failing_backward(pair)
    minimize(pair)


def failure_cleared(pair):
    failing_backward(pair)
    pair.opt.zero_grad()
    minimize(pair)


def gradient_replaced(pair):
    pair.opt.backward(pair.loss())
    pair.model.a.grad = torch.ones_like(pair.model.a)
    pair.opt.step()


def gradient_hooked(pair):
    for model in (pair.model, pair.plain):
        model.a.register_hook(lambda grad: grad * 2)
    minimize(pair)


def clipped(pair):
    pair.opt.backward(pair.loss())
    pair.opt.clip_grad_norm(0.1)
    pair.opt.step()
    return 0.1


def clipped_early(pair):
    pair.opt.backward(pair.loss())
    pair.opt.clip_grad_norm(0.1)
    pair.opt.backward(pair.loss())


def stepped_after_clip(pair):
    pair.opt.step()
    return 0.1


def discarded_and_redone(pair):
    pair.opt.zero_grad()
    return clipped(pair)


def after_backward(call):
    def act(pair):
        pair.opt.backward(pair.loss())
        call(pair)

    return act


def gradient_read(pair):
    world = rank_and_world()[1]
    (want,) = torch.autograd.grad(sum(pair.loss_of(pair.plain, rank) for rank in range(world)) / world, pair.plain.a)
    assert_equal(pair.opt.full_grad(pair.model.a), want)
    assert pair.opt.grad_norms()["a"] == pytest.approx(want.norm().item())
    pair.opt.clip_grad_norm(0.1)
    return stepped_after_clip(pair)


def step(pair):
    pair.opt.step()


def step_inside_temporary(pair):
    with pair.opt.temporary_weights():
        minimize(pair)


def backward_inside_temporary(pair):
    pair.opt.zero_grad()
    with pair.opt.temporary_weights(), torch.no_grad():
        pair.model.a.add_(1)
        with torch.enable_grad():
            pair.opt.backward(pair.loss())
    pair.opt.step()


def loaded_after_zero_grad(pair):
    pair.opt.zero_grad()
    pair.opt.load_state_dict(pair.opt.state_dict())
    minimize(pair)


def state_reset(pair):
    pair.opt.load_state_dict(one_group(pair.model).state_dict())
    pair.plain_stock.state.clear()
    minimize(pair)


def state_read(pair):
    want = pair.plain_stock.state[pair.plain.a]["momentum_buffer"]
    assert_close(pair.opt.state_dict()["state"]["a"]["momentum_buffer"], want)
    pair.opt.unwrap()
    assert_close(pair.stock.state[pair.model.a]["momentum_buffer"], want)
    pair.opt = wrap(pair.model, pair.stock, **SCALED)
    minimize(pair)


# The advice, the mistake, and each way to take the next step. A way returns the limit that it clipped to.
MISTAKES = {
    "vector loss": ("as with .mean()", lambda p: p.opt.backward(p.loss().expand(2)),
                    [reduced]),
    "scaled twice": ("Pass it the loss", lambda p: p.opt.backward(p.opt.scale(p.loss())), [minimize]),
    "bad weight": ("Pass 0 for an empty micro-batch", lambda p: p.opt.backward(p.loss(), weight=math.nan),
                   [weighted_with_an_empty_batch]),
    "mixed weights": ("Pass weight= to all or to none", after_backward(lambda p: p.opt.backward(p.loss(), weight=1)),
                      [step]),
    "unscaled": ("opt.backward(loss), or opt.scale(loss).backward()", plain_backward, [minimize, scaled_backward]),
    "failed backward": ("call zero_grad() on every rank", failure_ignored, [failure_cleared]),
    "early clip": ("Clip after the last backward, or call step() or zero_grad() first", clipped_early,
                   [stepped_after_clip, discarded_and_redone]),
    "stranger": ("Pass one of model.parameters() itself", after_backward(lambda p: p.opt.full_grad(p.model.a.data)),
                 [gradient_read]),
    "stock step": ("Call step() on the halfstep.Optimizer", after_backward(lambda p: p.stock.step()), [step]),
    "temporary": ("Call it after the with block", step_inside_temporary, [backward_inside_temporary]),
    "load under gradients": ("Call zero_grad() first",
                             after_backward(lambda p: p.opt.load_state_dict(p.opt.state_dict())),
                             [loaded_after_zero_grad]),
    "state": ("state_dict() or unwrap(), and reset it by loading a fresh optimizer's state dict",
              lambda p: p.opt.state[p.model.a], [state_read, state_reset]),
}  # fmt: skip


MISTAKES_ON_RANKS = {
    "replaced gradient": ("with p.register_hook, or with opt.clip_grad_norm", gradient_replaced,
                          [gradient_hooked, clipped]),
    "placeholder": ("opt.full_grad(p) or opt.grad_norms() on every rank",
                    after_backward(lambda p: p.model.a.grad.norm()), [gradient_read]),
}  # fmt: skip


def goes_on(name):
    advice, mistake, ways = (MISTAKES | MISTAKES_ON_RANKS)[name]
    for way in ways:
        pair = Pair(**SCALED).train(1)
        with says(advice):
            mistake(pair)
        pair.check(way(pair))
        pair.train(1)


@pytest.mark.parametrize("name", MISTAKES)
def test_the_loop_goes_on_as_advised(name):
    goes_on(name)


@pytest.mark.parametrize("name", MISTAKES_ON_RANKS)
def test_the_loop_goes_on_as_advised_on_two_ranks(ranks, name):
    ranks.run(2, goes_on, name)


def test_a_step_without_gradients_wants_a_backward():
    pair = Pair().train(1)
    with warns("Call backward first"):
        pair.opt.step()
    with quietly():
        pair.train()


def test_lbfgs_gets_a_closure_that_returns_the_loss():
    model, plain = probe(), probe()
    opt = wrap(model, torch.optim.LBFGS(model.parameters(), max_iter=3), "fp32")

    def evaluate(model):
        model.zero_grad()
        (loss := model.a.square().sum() + model.b.pow(4).sum()).backward()
        return loss

    with says("call step(closure), with a closure that runs backward"):
        opt.step()
    with says("The closure must return the loss"):
        opt.step(lambda: model(a=1.0).backward())
    opt.step(lambda: evaluate(model))
    torch.optim.LBFGS(plain.parameters(), max_iter=3).step(lambda: evaluate(plain))
    assert_close(weights(model), weights(plain))


def test_state_carries_over_a_change_between_two_wrappers():
    model = probe()
    model.b.data.fill_(0.5)  # a frozen weight is rounded
    model.b.requires_grad_(False)
    pair = Pair(model, lambda m: momentum([m.a])).train()
    for net, optimizer in ((model, pair.stock), (pair.plain, pair.plain_stock)):
        optimizer.add_param_group({"params": [net.b.requires_grad_()]})
    with says("call opt.unwrap()", "wrap again; the state carries over"):
        minimize(pair)
    pair.opt.zero_grad()
    pair.opt = wrap(*pair.opt.unwrap())
    pair.train()


def test_what_was_wrapped_unfrozen_is_frozen_and_unfrozen_freely():
    pair = Pair()
    for trains in (False, True, False, True):
        for model in (pair.model, pair.plain):
            model.b.requires_grad_(trains)
        pair.train(1)


@pytest.mark.parametrize("way", ["without assign", "before wrapping"])
def test_weights_are_loaded_without_assign_or_before_wrapping(way):
    pair, other = Pair(), Probe(1, a=(2, 3), b=(3,)).state_dict()
    pair.plain.load_state_dict(other)
    with says("Leave assign out, or load before wrapping", "pass dict(state_dict)"):
        pair.model.load_state_dict(other, assign=True)
    if way == "without assign":
        pair.model.load_state_dict(dict(other))
    else:
        (model := probe()).load_state_dict(other, assign=True)
        pair.restart(model=model)
    pair.train()


def test_bf16_takes_a_gradient_that_no_fp16_scale_can():
    model = Probe(w=(2,))
    opt = wrap(model, precision="fp16", loss_scale=halfstep.LossScale(init_scale=1, min_scale=1))
    with says("use precision='bf16'"):
        for _ in range(5):
            opt.minimize(model(w=2.0**20))
    opt = wrap(*opt.unwrap(), "bf16")
    assert not opt.minimize(model(w=2.0**20)).skipped
    assert_close(masters(opt, model)["w"], Probe(w=(2,)).w.detach() - 2.0**18)


def drift(frozen, edit, **settings):
    """How far 40 steps move `b`. Its updates are 2**-12, which bf16 cannot hold."""
    model = Probe(a=(2,), b=(64,))
    model.b.data.copy_(start := 1 + torch.arange(64) / 64)
    model.b.requires_grad_(not frozen)
    opt = wrap(model, torch.optim.SGD(model.parameters(), lr=1), **settings)
    for _ in range(40):
        with torch.no_grad():
            edit(opt, model.b)
        opt.minimize(model(a=1.0, b=2.0**-12))
    return start - masters(opt, model)["b"]


def nudge(opt, b):
    b.sub_(2.0**-12)


def shift(opt, b):
    b.sub_(2.0**-6)


def undone(opt, b):
    with opt.temporary_weights():
        b.mul_(3)


def test_small_edits_of_a_frozen_weight_stay():
    with quietly():
        for settings in ({"storage": "auto"}, {"keep_fp32": ["b"]}, {"storage": "fp32"}):
            assert_equal(drift(True, nudge, **settings), torch.full((64,), 40 * 2.0**-12))
        assert_equal(drift(True, undone), torch.zeros(64))


def test_small_updates_survive_habitual_edits():
    with quietly():
        assert_equal(drift(False, undone), torch.full((64,), 40 * 2.0**-12))
        assert_equal(drift(False, shift, storage="auto"), torch.full((64,), 40 * (2.0**-6 + 2.0**-12)))


def test_unwrap_works_after_the_step_whose_closure_it_was_refused_in():
    pair = Pair().train(1)
    with says("unwrap was called by the closure", "Call it after step()"):
        pair.opt.step(pair.opt.unwrap)
    pair.opt.step(lambda: pair.opt.backward(pair.loss()))
    pair.check()
    model, _ = pair.opt.unwrap()
    assert_close(dict(model.named_parameters()), dict(pair.plain.named_parameters()))


def test_unwrap_works_in_a_hook_after_the_step():
    pair, unwrapped = Pair().train(1), []
    pair.stock.register_step_post_hook(lambda *_: (pair.check(), unwrapped.extend(pair.opt.unwrap())))
    pair.opt.backward(pair.loss())
    pair.opt.step()
    assert_close(dict(unwrapped[0].named_parameters()), dict(pair.plain.named_parameters()))
