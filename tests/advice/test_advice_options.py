"""Advice about packed moments, averages, parking, spikes and `autocast=False`."""

import copy

import pytest
import torch
from following import Pair, momentum, probe, quietly, says, wrap
from reference import assert_close, assert_equal, masters, weights
from torch import nn, optim


def adam(**group):
    return lambda model: optim.Adam([{"params": model.parameters(), **group}], lr=0.125)


def first_step_is_right(rule):
    """Moments are packed after the update has used them."""
    with quietly():
        Pair(rule=rule, moments="packed").train(1)


def test_amsgrad_is_turned_off_or_keeps_fp32_moments():
    with says("Turn amsgrad off", '"moments": "fp32"'):
        Pair(rule=adam(amsgrad=True), moments="packed")
    first_step_is_right(adam())
    Pair(rule=adam(amsgrad=True, moments="fp32"), moments="packed").train()


def test_unusual_betas_are_changed_or_keep_fp32_moments():
    with says("Use betas such as (0.9, 0.999)", '"moments": "fp32"'):
        Pair(rule=adam(betas=(0.99, 0.5)), moments="packed")
    first_step_is_right(adam(betas=(0.9, 0.999)))
    first_step_is_right(adam(betas=(0.99, 0.5), moments="fp32"))


def test_another_rule_is_replaced_or_not_packed():
    def rmsprop(model):
        return optim.RMSprop(model.parameters())

    with says("Use one of those, or leave moments out"):
        Pair(rule=rmsprop, moments="packed")
    first_step_is_right(adam())
    Pair(rule=rmsprop).train()


@pytest.mark.parametrize("way", ["back", "again"])
def test_a_groups_moments_are_changed_back_or_between_wrappers(way):
    pair = Pair().train()
    pair.opt.param_groups[0]["moments"] = "packed"
    with says("Change it back, or call opt.unwrap() and wrap again"):
        pair.opt.minimize(pair.loss())
    if way == "back":
        del pair.opt.param_groups[0]["moments"]
    pair.opt.zero_grad()
    pair.opt = pair.opt if way == "back" else wrap(*pair.opt.unwrap())
    pair.train(1)


def test_an_average_is_asked_for_and_saved_after_its_block():
    pair = Pair()
    with says("Wrap with ema_decay"):
        pair.opt.export(ema=True)
    pair.restart(model=probe(), ema_decay=0.5)
    start = weights(pair.plain)
    pair.train(1)
    average = {name: (start[name] + value) / 2 for name, value in weights(pair.plain).items()}
    with pair.opt.ema_weights(), says("Save it after the with block: it holds the average too"):
        pair.opt.state_dict()
    state = copy.deepcopy(pair.opt.state_dict())
    pair.restart(ema_decay=0.5).load_state_dict(state)
    assert_close(dict(pair.opt.export(ema=True)), average)
    pair.train()


def test_parking_ends_before_the_next_call():
    pair = Pair().train(1)
    with pair.opt.parked():
        with says("Use one `with opt.parked()` block at a time"), pair.opt.parked():
            pass
        with says("Do this after the `with opt.parked()` block"):
            pair.opt.export()
    with pair.opt.parked():
        pass
    pair.train()


def test_a_group_is_added_between_steps():
    (model := probe()).b.requires_grad_(False)
    pair = Pair(model, lambda model: momentum([model.a]), precision="fp32").train(1)
    with says("Call it between steps"):
        pair.opt.step(lambda: pair.opt.add_param_group({"params": [model.b]}))
    for net, optimizer in ((model, pair.opt), (pair.plain, pair.plain_stock)):
        optimizer.add_param_group({"params": [net.b.requires_grad_()]})
    pair.train()


def test_a_higher_limit_ends_a_run_of_spikes():
    pair = Pair(skip_norm_above=1e-3)
    with pytest.warns(RuntimeWarning, match="over skip_norm_above. Raise that"):
        for _ in range(100):
            assert pair.opt.minimize(pair.loss()).skipped
    pair.opt = wrap(*pair.opt.unwrap(), skip_norm_above=1e3)
    pair.train()


def test_cast_like_takes_a_copy():
    model, x = nn.Linear(3, 2), torch.ones(3)
    opt = wrap(model)
    with says("such as a copy.deepcopy"):
        opt.cast_like(model)
    assert_equal(opt.cast_like(copy.deepcopy(model))(x), model(x))


def test_autocast_or_fp32_storage_is_left_out():
    with says("Leave one of the two out"):
        Pair(autocast=False, storage="fp32")
    Pair(autocast=False).train()
    Pair(storage="fp32").train()


class Mixing(nn.Linear):
    casts = False

    def forward(self, x):
        return super().forward(x) @ torch.eye(2, dtype=self.weight.dtype if self.casts else None)


@pytest.mark.parametrize("way", ["cast", "autocast"])
def test_a_tensor_of_the_forward_is_cast_or_left_to_autocast(way):
    model, x = Mixing(3, 2), torch.ones(1, 3)
    before, opt = weights(model), wrap(model, autocast=False)
    with says("Cast it to the weights' type, or wrap with autocast=True"):
        model(x)
    model.casts = way == "cast"
    opt = opt if model.casts else wrap(*opt.unwrap(), autocast=True)
    opt.minimize(model(x).sum())
    assert_close(masters(opt, model), {name: value - 0.25 for name, value in before.items()})
