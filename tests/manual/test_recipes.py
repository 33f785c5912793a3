"""The manual's recipes, run from the page itself, do what it says of them."""

import contextlib
import copy
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from reference import ROUNDOFF, assert_close, assert_equal, batch, masters, mlp, stock_step, twin, weights
from torch.nn.functional import softplus

import halfstep

PAGE = Path(__file__).parents[2] / "docs" / "recipes.md"


def recipe(title):
    """The names that the page's first block and the one under `title` define."""
    text, names = PAGE.read_text(), {}
    for section in (text, text.partition(f"\n## {title}\n")[2]):
        exec(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1].replace("halfstep.init()", "'cpu'"), names)
    return names


def lora(path):
    from safetensors.torch import load_file

    with contextlib.chdir(path):
        names = recipe("LoRA")
    trained = {name: p for name, p in masters(names["opt"], names["model"]).items() if "lora_" in name}
    assert all(p.any() for p in trained.values())  # B starts at zero
    dist.barrier()
    saved = load_file(path / "adapter" / "adapter_model.safetensors")
    assert_equal(saved, {name.replace(".default", ""): p for name, p in trained.items()})


def test_lora_saves_the_exact_adapters_and_nothing_else(ranks, tmp_path):
    ranks.run(2, lora, tmp_path)


def weight_average():
    names = recipe("A weight average")
    model, opt = names["model"], names["opt"]
    now, average = masters(opt, model), opt.export(ema=True, rank0_only=False)
    assert not any(value.equal(now[name]) for name, value in average.items())
    assert names["averaged_loss"] > torch.nn.functional.mse_loss(model(names["x"]), names["y"])  # it lags


def test_the_weight_average_lags_behind_the_weights(ranks):
    ranks.run(2, weight_average)


def gradient_penalty():
    penalised_loss = recipe("A gradient penalty")["penalised_loss"]
    for stage, fuse in ((1, False), (2, True)):
        critic = mlp(sizes=(6, 16, 1))
        plain = twin(critic)
        optimizer = torch.optim.SGD(critic.parameters())
        opt = halfstep.Optimizer(critic, optimizer, precision="fp16", loss_scale=64, zero_stage=stage, fuse_wgrad=fuse)
        x = batch(0, rows=8)[0].requires_grad_()
        opt.backward(penalised_loss(critic, opt, x[dist.get_rank() :: 2]))
        (slope,) = torch.autograd.grad(plain(x).sum(), x, create_graph=True)
        (plain(x).mean() + 10 * (slope.norm(dim=1) - 1).square().mean()).backward()
        got = torch.cat([opt.full_grad(p).flatten() for p in critic.parameters()])
        want = torch.cat([p.grad.flatten() for p in plain.parameters()])
        assert (got - want).norm() <= 8 * ROUNDOFF["fp16"] * want.norm()


def test_the_gradient_penalty_gives_the_fp32_gradient_under_a_loss_scale(ranks):
    ranks.run(2, gradient_penalty)


def gan(stage):
    nets = mlp(0, (3, 8, 6)), mlp(1, (6, 8, 1))
    plains = copy.deepcopy(nets)
    g_stock, d_stock = (torch.optim.SGD(net.parameters(), lr=0.1) for net in plains)
    settings = {"precision": "fp32", "zero_stage": stage, "fuse_wgrad": True}
    g_opt, d_opt = (
        halfstep.Optimizer(net, torch.optim.SGD(net.parameters(), lr=0.1), loss_scale=scale, **settings)
        for net, scale in zip(nets, (4, 64))
    )

    def losses(generator, discriminator, real, noise):
        fake = generator(noise)
        yield softplus(discriminator(fake.detach())).mean() + softplus(-discriminator(real)).mean()
        yield softplus(-discriminator(fake)).mean()

    for step in range(3):
        data = batch(step, rows=8)
        for opt, loss in zip((d_opt, g_opt), losses(*nets, *(rows[dist.get_rank() :: 2] for rows in data))):
            opt.minimize(loss)
        for stock, loss in zip((d_stock, g_stock), losses(*plains, *data)):
            stock.zero_grad()
            loss.backward()
            stock_step(stock)
    assert_close([weights(net) for net in nets], [weights(net) for net in plains])


@pytest.mark.parametrize("stage", [1, 2])
def test_the_generators_pass_leaves_nothing_in_the_discriminator(ranks, stage):
    ranks.run(2, gan, stage)
