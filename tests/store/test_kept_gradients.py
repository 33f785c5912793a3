"""On one rank a gradient stays in autograd's own tensor, but only if nothing else can write to it."""

import numpy as np
import pytest
import torch
from reference import assert_close, batch, masters, mlp, twin, weights
from small import sgd

import halfstep

ROUTES = {
    "itself": lambda memory: memory,
    "detached": lambda memory: memory.detach(),
    "view": lambda memory: memory.view(-1),
    "numpy": lambda memory: torch.from_numpy(np.asarray(memory)),
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_gradient_in_memory_that_others_hold_is_copied_before_they_change_it(route):
    model, memory = torch.nn.ParameterList([torch.zeros(8)]), torch.ones(8)
    opt = sgd(model)
    model[0].register_hook(lambda grad: ROUTES[route](memory))
    opt.backward(model[0].sum())
    memory.fill_(10)
    opt.backward(model[0].sum())
    opt.step()
    assert opt.full_param(model[0]).eq(-11).all()


def test_gradients_that_torch_has_not_written_out_are_read_right():
    model = torch.nn.ParameterList([torch.ones(8), torch.ones(8)])
    opt = sgd(model)
    model[1].register_hook(lambda grad: torch._neg_view(grad.contiguous().clone()))
    opt.minimize(model[0].sgn().sum() + model[1].sum())
    assert [opt.full_param(p).unique().item() for p in model] == [1, 2]


def test_a_fresh_gradient_is_read_where_it_lies():
    model, pointers = torch.nn.Linear(8, 8, bias=False), []
    stock = torch.optim.RMSprop(model.parameters())
    opt = halfstep.Optimizer(model, stock, precision="fp32", fuse_wgrad=False)
    model.weight.register_hook(lambda grad: pointers.append(grad.data_ptr()))
    opt.backward(model(torch.ones(2, 8)).sum())
    (sums,) = opt._engine.store.grad_storage.values()
    assert [held.data_ptr() for held in sums._held] == pointers


def test_lbfgs_on_one_rank_has_its_gradients_until_it_has_read_them():
    model, (x, y) = mlp(), batch(0)
    reference = twin(model)
    stock = torch.optim.LBFGS(reference.parameters(), max_iter=3)
    opt = halfstep.Optimizer(model, torch.optim.LBFGS(model.parameters(), max_iter=3), precision="fp32")
    for net, optimizer in ((reference, stock), (model, opt)):

        def closure(net=net, optimizer=optimizer):
            optimizer.zero_grad()
            loss = (net(x) - y).square().mean()
            loss.backward()
            return loss

        optimizer.step(closure)
    assert_close(masters(opt, model), weights(reference))
