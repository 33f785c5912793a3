"""Runs recorded from PaddlePaddle replay through halfstep."""

import json
import math
from pathlib import Path

import pytest
import torch
from reference import Probe, assert_close, weights
from small import rank_and_world, sgd
from torch import nn
from torch.nn.functional import mse_loss

import halfstep


def recorded(name):
    return json.loads((Path(__file__).parents[1] / "data" / "paddle" / f"{name}.json").read_text())


def replay_scale(name):
    run, (rank, world) = recorded(name), rank_and_world()
    settings, problem = run["settings"], run["problem"]
    model = Probe(w=())
    nn.init.constant_(model.w, problem["initial_weight"])
    scale = halfstep.LossScale(
        init_scale=settings["init_loss_scaling"],
        growth_factor=settings["incr_ratio"],
        backoff_factor=settings["decr_ratio"],
        growth_interval=settings["incr_every_n_steps"],
        backoff_after=settings["decr_every_n_nan_or_inf"],
    )
    opt = sgd(model, lr=problem["lr"], loss_scale=scale)
    got = {"scale_before": [], "skipped": [], "scale_after": [], "weight": []}
    for step, kind in enumerate(run["pattern"]):
        x = {".": problem["finite_x"], "I": math.inf, "N": math.nan}[kind if step % world == rank else "."]
        report = opt.minimize(model(w=x))
        for values, value in zip(got.values(), (report.loss_scale, report.skipped, opt.loss_scale, model.w.item())):
            values.append(value)
    assert got == {key: run["expected"][key] for key in got}


def replay_training(name):
    run, (rank, world) = recorded(name), rank_and_world()
    a, b, c, d = run["model"]["sizes"]
    model = nn.Sequential(nn.Linear(a, b), nn.Tanh(), nn.Linear(b, c), nn.Tanh(), nn.Linear(c, d))
    model.load_state_dict({key: torch.tensor(value) for key, value in run["initial_weights"].items()})
    limit, is_shared = run["clip"]["max_norm"], run["clip"]["scope"] == "global"
    groups = [
        {"params": list(map(model.get_parameter, group["params"])), "lr": group["lr"]}
        | {"weight_decay": group["weight_decay"]}
        | ({} if is_shared else {"clip_grad_norm": limit})
        for group in run["groups"]
    ]
    stock = getattr(torch.optim, run["optimizer"]["torch_class"])(groups, **run["optimizer"]["torch_kwargs"])
    opt = halfstep.Optimizer(model, stock, precision="fp32", max_grad_norm=limit if is_shared else None)
    count, got = run["micro_batches"], {"loss": [], "grad_norm": [], "group_grad_norms": []}
    for inputs, targets in zip(torch.tensor(run["inputs"]), torch.tensor(run["targets"])):
        for micro, (x, y) in enumerate(zip(inputs, targets)):
            opt.backward(mse_loss(model(x[rank::world]), y[rank::world]) / count, sync=micro == count - 1)
        norms = opt.grad_norms()
        opt.step()
        got["loss"].append(opt.last_step.loss)
        got["grad_norm"].append(opt.last_step.grad_norm)
        got["group_grad_norms"].append([math.hypot(*map(norms.get, group["params"])) for group in run["groups"]])
    assert_close(got, {key: run["expected"][key] for key in got})
    assert_close(weights(model), {key: torch.tensor(value) for key, value in run["expected"]["final_weights"].items()})


@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize("name", ["scale_basic", "scale_consecutive"])
def test_loss_scale_replays(ranks, name, world):
    ranks.run(world, replay_scale, name)


@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize("name", ["train_adamw_acc3_global", "train_momentum_acc3_per_group"])
def test_training_replays(ranks, name, world):
    ranks.run(world, replay_training, name)
