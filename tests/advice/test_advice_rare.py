"""Advice about rare strides, compiled autograd and a pipeline's weights."""

import torch
import torch.distributed as dist
from following import Pair, one_group, says, wrap
from meshes import Stage, make_mesh
from reference import Probe, assert_close, batch, masters, stock_step, twin, weights
from torch import nn
from torch.distributed import pipelining


def test_a_contiguous_weight_takes_stochastic_storage():
    model = Probe(w=(2,) * 5)
    model.w.data = torch.ones((2,) * 5).permute(4, 3, 2, 1, 0)
    with says("'w' has strides", "Make it contiguous"):
        wrap(model, storage="stochastic")
    model.w.data = model.w.data.contiguous()
    Pair(model, storage="stochastic").train(1)


def test_the_run_goes_on_with_compiled_autograd_off():
    pair = Pair().train(1)
    with (
        torch._dynamo.compiled_autograd._enable(lambda graph: graph),
        says("Leave torch._dynamo.config.compiled_autograd off"),
    ):
        pair.opt.backward(pair.loss())
    pair.train()


def weighs_micro_batches():
    torch.manual_seed(0)
    whole, mesh, (x, y) = nn.Sequential(nn.Linear(6, 3)), make_mesh(pp=1), batch(0)
    part, loss_fn = twin(whole), nn.functional.mse_loss
    opt = wrap(part, precision="fp32", mesh=mesh)
    stage = Stage(part, dist.get_rank(), 1, torch.device("cpu"), group=mesh.get_group("pp"))
    schedule = pipelining.ScheduleGPipe(stage, 2, loss_fn)
    opt.attach(schedule, weight_fn=lambda target: None)
    with says("weight_fn returned None. Return the micro-batch's weight"):
        schedule.step(-x, target=y)
    opt.attach(schedule, weight_fn=len)
    schedule.step(x, target=y)
    opt.step()
    loss_fn(whole(x), y).backward()
    stock_step(one_group(whole))
    assert_close(masters(opt, part), weights(whole))


def test_a_weight_fn_that_returns_the_weight_trains(ranks):
    ranks.run(1, weighs_micro_batches)
