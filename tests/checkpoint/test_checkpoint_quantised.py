"""Quantised optimizer state resumes, or is refused before the run is spent. The classes stand in for the packages'."""

from types import SimpleNamespace

import pytest
import torch
from reference import Probe, assert_equal, exact_gradient, masters, stock_step, twin, weights
from small import NARROW
from torch.testing._internal.two_tensor import TwoTensor

import halfstep

SIZE = 4096  # both packages keep plain state for smaller tensors
IN_A_SUBCLASS = r"for 'w' in a tensor subclass.*torch.optim.AdamW.*AdamW8bit with update_scope='parameter'"


class InASubclass(torch.optim.Optimizer):
    """As torchao's optimizers, which make their state in their first step."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.25})

    @torch.no_grad()
    def step(self, closure=None):
        for p in self.param_groups[0]["params"]:
            self.state[p]["exp_avg"] = TwoTensor(p.grad.clone(), p.grad.clone()) if p.numel() >= SIZE else p.grad + 0
            p.sub_(p.grad, alpha=0.25)


class InBlocks(torch.optim.Optimizer):
    """As bitsandbytes' optimizers: a byte for each element of the momentum, and a scale for each block."""

    def __init__(self, params, optim_bits=8):
        super().__init__(params, {"lr": 0.25})
        self.args = SimpleNamespace(optim_bits=optim_bits, min_8bit_size=SIZE)

    @torch.no_grad()
    def step(self, closure=None):
        for p in self.param_groups[0]["params"]:
            state = self.state[p]
            if self.args.optim_bits == 32 or p.numel() < SIZE:
                momentum = state["state1"] = p.grad + state.get("state1", 0) / 2
            else:
                earlier = (state["state1"].view(-1, 256) - 127.0) * state["absmax1"][:, None] / 127 if state else 0
                momentum = p.grad.view(-1, 256) + earlier / 2
                state["absmax1"] = momentum.abs().amax(1)
                state["state1"] = (momentum / state["absmax1"][:, None] * 127 + 127).round().byte().view(p.shape)
            p.sub_(momentum.view(p.shape), alpha=0.25)


Torchao = type("AdamW8bit", (InASubclass,), {"__module__": "torchao.optim.adam"})
Bitsandbytes = type("AdamW8bit", (InBlocks,), {"__module__": "bitsandbytes.optim.adamw"})


def wrap(model, rule, **options):
    return halfstep.Optimizer(model, rule(model.parameters()), precision="bf16", **NARROW | options)


def loss(model, step):
    """No two blocks have the same scale."""
    size = model.w.numel()
    return model(w=exact_gradient((size,), step) * 2.0 ** -(torch.arange(size) // 256))


def resumes(path, rule, size=2 * SIZE, **options):
    model, other = Probe(w=(size,)), Probe(1, w=(size,))
    plain = twin(model)
    opt, fresh, stock = wrap(model, rule, **options), wrap(other, rule, **options), rule(plain.parameters())
    opt.minimize(loss(model, 0))
    opt.save(path)
    fresh.load(path)
    opt.minimize(loss(model, 1)), fresh.minimize(loss(other, 1))
    assert_equal(masters(fresh, other), masters(opt, model))
    for step in range(2):
        loss(plain, step).backward()
        stock_step(stock)
    fresh.unwrap()
    torch.testing.assert_close(weights(other), weights(plain))


@pytest.mark.parametrize("rule", [Torchao, type("Derived", (Torchao,), {})])
def test_torchaos_state_is_refused_at_construction_and_both_other_optimizers_resume(rule, tmp_path):
    model = Probe(w=(SIZE,))
    before = weights(model)
    with pytest.raises(TypeError, match=IN_A_SUBCLASS):
        wrap(model, rule)
    assert_equal(weights(model), before)
    resumes(tmp_path, torch.optim.AdamW)
    resumes(tmp_path, Bitsandbytes, update_scope="parameter")


def test_torchao_resumes_where_every_tensor_is_too_small_to_quantise(tmp_path):
    resumes(tmp_path, Torchao, SIZE - 1, update_scope="element")


def test_an_unknown_optimizers_subclass_is_refused_as_soon_as_it_exists():
    model = Probe(w=(SIZE,))
    opt = wrap(model, InASubclass, update_scope="element")
    with pytest.raises(TypeError, match=IN_A_SUBCLASS):
        opt.minimize(loss(model, 0))
    model = Probe(w=(SIZE,))
    loss(model, 0).backward()
    stock_step(stock := InASubclass(model.parameters()))
    with pytest.raises(TypeError, match=IN_A_SUBCLASS):
        halfstep.Optimizer(model, stock, precision="bf16", storage="master", update_scope="element")


def blocks_on_two_ranks(path):
    advice = r"'absmax1' for 'w' is neither.*update_scope='parameter'"
    model = Probe(w=(2 * SIZE,))
    with pytest.raises(ValueError, match=advice):
        wrap(model, Bitsandbytes, update_scope="element")
    opt = wrap(model, InBlocks, update_scope="element")
    with pytest.raises(ValueError, match=advice):
        opt.minimize(loss(model, 0))
    for rule in (Bitsandbytes, InBlocks):
        resumes(path, rule, update_scope="parameter")
    resumes(path, lambda params: Bitsandbytes(params, optim_bits=32), update_scope="element")


def test_state_in_blocks_is_refused_when_split_and_resumes_when_whole(ranks, tmp_path):
    ranks.run(2, blocks_on_two_ranks, tmp_path)
