"""The options of export and unwrap, and a wrapped model that an earlier release pickled."""

import io

import pytest
import torch
import torch.distributed as dist
from meshes import Run
from pairs import Pair, muon_with_adamw
from probes import ProbePair, says
from reference import Probe, assert_close, assert_equal, batch, masters, mlp
from small import adamw, stock_adamw
from torch import nn, optim

import halfstep

WORLDS = pytest.mark.parametrize("world", [1, 2])
RULES = {
    "adamw": optim.AdamW,
    "rprop": optim.Rprop,
    "adafactor": optim.Adafactor,
    "muon": muon_with_adamw,
}


def through_a_file(value, weights_only=True):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=weights_only)


def step(model, opt):
    opt.minimize(model(batch(dist.get_rank())[0]).square().mean())


def exports_state():
    states = {}
    for rule, make in RULES.items():
        pair = Pair(make, loss_scale=halfstep.LossScale(8, growth_interval=2)).train(3)
        state = pair.opt.export(optimizer_state=True)
        assert bool(state) == (dist.get_rank() == 0)
        states[rule] = through_a_file(state), pair.plain.state_dict(), _state_dicts(pair.stock)
    return states


def resumes_from_state(states):
    for rule, (state, weights, stock_states) in states.items():
        pair = Pair(RULES[rule], loss_scale=halfstep.LossScale(2, growth_interval=2))
        pair.opt.load_state_dict(state)
        assert pair.opt.loss_scale == 16
        again = pair.opt.export(optimizer_state=True, rank0_only=False)
        assert_equal([again["masters"], _tensors(again)], [state["masters"], _tensors(state)])
        pair.plain.load_state_dict(weights)
        for stock, saved in zip(_listed(pair.stock), stock_states):
            stock.load_state_dict(saved)
        pair.steps = 3
        pair.train(2).check()


def _listed(stock):
    return stock if isinstance(stock, list) else [stock]


def _state_dicts(stock):
    return [one.state_dict() for one in _listed(stock)]


def _tensors(state):
    return {name: {key: own[key] for key in own["rest"][0]} | own["rest"][1] for name, own in state["state"].items()}


@pytest.mark.parametrize(("before", "after"), [(2, 1), (1, 2)])
@pytest.mark.sampled(2)
def test_the_exported_state_resumes_on_another_number_of_ranks(ranks, before, after):
    ranks.run(after, resumes_from_state, ranks.run(before, exports_state)[0])


def state_on_a_mesh(sizes):
    run, fresh = Run(sizes, tied=True), Run(sizes, tied=True)
    run.train(2)
    state = through_a_file(run.opt.export(optimizer_state=True, rank0_only=False))
    assert len(state["masters"]) == len(list(run.plain.parameters()))
    for name, own in state["state"].items():
        expected = run.stock.state[run.plain.get_parameter(name)]["momentum_buffer"]
        torch.testing.assert_close(own["momentum_buffer"], expected, atol=1e-6, rtol=1e-4)
    fresh.opt.load_state_dict(state)
    for one in (run, fresh):
        one.backward(2)
        one.opt.step()
    assert_equal(fresh.opt.export(rank0_only=False), run.opt.export(rank0_only=False))


@pytest.mark.parametrize("sizes", [{"pp": 2}, {"tp": 2}], ids=str)
def test_the_exported_state_is_whole_on_a_mesh(ranks, sizes):
    ranks.run(2, state_on_a_mesh, sizes)


def test_the_exported_state_refuses_the_options_for_weights_and_runs_the_hooks():
    opt, calls = adamw(Probe(a=(3,))), []
    for name, value in {"dtype": torch.bfloat16, "trainable_only": True, "clean_names": False}.items():
        with pytest.raises(ValueError, match=f"{name} is for the model's weights"):
            opt.export(optimizer_state=True, **{name: value})
    opt.register_state_dict_pre_hook(calls.append)
    opt.register_state_dict_post_hook(lambda _, state: state | {"mine": 1})
    assert "mine" not in opt.export() and not calls
    assert opt.export(optimizer_state=True)["mine"] == 1 and calls == [opt]


def keeps_or_drops_state():
    for keep_state in (True, False):
        opt = adamw(model := mlp(), precision="bf16")
        step(model, opt)
        expected = masters(opt, model)
        _, stock = opt.unwrap(keep_state=keep_state)
        assert len(stock.state) == len(expected) * keep_state
        assert_equal(dict(model.named_parameters()), expected)


@WORLDS
def test_unwrap_can_drop_the_state_and_keeps_the_masters(ranks, world):
    ranks.run(world, keeps_or_drops_state)


def frozen_types():
    for widen_frozen in (True, False):
        model = mlp()
        given = model[0].bfloat16().requires_grad_(False).weight.clone()
        model[3].requires_grad_(False)
        adamw(model, precision="bf16").unwrap(widen_frozen=widen_frozen)
        assert_equal(model[0].weight, given.float() if widen_frozen else given)
        assert model[3].weight.dtype == model[6].weight.dtype == torch.float32


@WORLDS
def test_unwrap_can_leave_frozen_weights_in_the_type_they_came_in(ranks, world):
    ranks.run(world, frozen_types)


def exported_names():
    model = nn.Sequential(torch.compile(nn.Linear(2, 2), backend="eager"), nn.Linear(2, 2))
    opt = adamw(model, precision="bf16")
    clean, raw = (opt.export(rank0_only=False, clean_names=flag) for flag in (True, False))
    assert list(clean) == ["0.weight", "0.bias", "1.weight", "1.bias"]
    assert list(raw) == list(model.state_dict()) and "0._orig_mod.weight" in raw
    assert_equal(list(raw.values()), list(clean.values()))


@WORLDS
def test_export_can_keep_the_models_own_keys(ranks, world):
    ranks.run(world, exported_names)


def leaves_the_stock_optimizer_plain():
    stock = stock_adamw(model := mlp())
    opt = halfstep.Optimizer(model, stock, precision="fp16", storage="master")
    step(model, opt)
    opt.unwrap()
    assert not [name for name, value in vars(stock).items() if callable(value) or (name.endswith("hooks") and value)]
    assert type(stock) is optim.AdamW and type(stock.state) is type(stock_adamw(model).state)


@WORLDS
def test_unwrap_leaves_no_function_or_hook_on_the_stock_optimizer(ranks, world):
    ranks.run(world, leaves_the_stock_optimizer_plain)


def test_unwrap_works_after_the_step_whose_closure_it_was_refused_in():
    pair = ProbePair().train(1)
    with says("closure", "after step()"):
        pair.opt.step(pair.opt.unwrap)
    pair.opt.step(lambda: pair.opt.backward(pair.loss()))
    pair.check()
    model, _ = pair.opt.unwrap()
    assert_close(dict(model.named_parameters()), dict(pair.plain.named_parameters()))


def test_unwrap_works_in_a_hook_after_the_step():
    pair, unwrapped = ProbePair().train(1), []
    pair.stock.register_step_post_hook(lambda *_: (pair.check(), unwrapped.extend(pair.opt.unwrap())))
    pair.opt.backward(pair.loss())
    pair.opt.step()
    assert_close(dict(unwrapped[0].named_parameters()), dict(pair.plain.named_parameters()))
