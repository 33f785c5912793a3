"""Bad input gets an error that names the cause and the fix, and nothing is lost."""

import math
import re

import pytest
import torch
import torch.distributed as dist
from reference import Probe, assert_close, assert_equal, batch, mlp, stock_step, weights
from small import NARROW, sgd, stock_adamw
from torch import nn

import halfstep

BAD_ARGUMENTS = {
    "precision": ["fp8", "BF16", torch.float64, None, 16],
    "storage": ["O2", None],
    "keep_fp32": [[3], None, ["no such name*"]],
    "output_dtype": [torch.int64, "float"],
    "loss_scale": ["dynamic", 0, -1, math.inf, math.nan, True],
    "max_grad_norm": [0, -1.0, math.nan, "1", True],
    "zero_stage": [4, -1, "1", True, 1.0],
    "reduce_dtype": [torch.int8, torch.float64],
    "bucket_mb": [0, -2, math.inf, "25"],
    "fuse_wgrad": ["yes"],
    "overlap_gather": [None],
    "update_scope": ["tensor", ["element", "element"]],
}


def train_plainly(model, stock):
    model(batch(0)[0]).square().mean().backward()
    stock_step(stock)


def refused(wrap, message, prepare=lambda model, stock: None):
    """`wrap(model, stock)` raises, and the two then train exactly as a pair that it never saw."""
    pairs = []
    for _ in range(2):
        model = mlp(seed=dist.get_rank() if dist.is_initialized() else 0)
        pairs.append((model, stock := stock_adamw(model)))
        train_plainly(model, stock)
        prepare(model, stock)
    with pytest.raises((TypeError, ValueError), match=message):
        wrap(model, stock)
    for pair in pairs:
        train_plainly(*pair)
    untouched, tried = ((model.state_dict(), stock.state_dict()["state"]) for model, stock in pairs)
    assert_equal(tried, untouched)


def with_settings(**settings):
    return lambda model, stock: halfstep.Optimizer(model, stock, **NARROW | {"precision": "bf16", **settings})


@pytest.mark.parametrize("name", BAD_ARGUMENTS)
def test_a_bad_argument_is_named(name):
    for value in BAD_ARGUMENTS[name]:
        refused(with_settings(**{name: value}), name)


def test_a_bad_model_or_optimizer_is_refused():
    def wrap(model, stock):
        return halfstep.Optimizer(model, stock, precision="bf16", storage="master")

    refused(lambda model, stock: wrap(stock, model), r"model must be a torch\.nn\.Module")
    refused(lambda model, stock: wrap([], stock), r"model must be a torch\.nn\.Module")
    refused(lambda model, stock: wrap(model, torch.optim.AdamW), "must be an instance")
    refused(
        lambda model, stock: wrap(model, [stock, stock_adamw(model)]), "'0.weight' is given to the optimizers twice"
    )
    refused(lambda model, stock: wrap(model[:-1], stock), r"shape \(3, 9\) that is not the model's")
    refused(lambda model, stock: wrap([model, nn.LazyLinear(1)], stock), "'1.weight' is not initialised")
    refused(
        wrap, "clip_grad_norm.* must be a positive", lambda _, stock: stock.param_groups[0].update(clip_grad_norm=-1)
    )
    with pytest.raises(ValueError, match=r"'w' is torch\.float64.*model\.float\(\)"):
        sgd(Probe(w=(2,)).double())
    with pytest.raises(ValueError, match="no parameter that requires a gradient"):
        sgd(Probe(w=(2,)).requires_grad_(False))
    shared = Probe(a=(4,))
    shared.b = nn.Parameter(shared.a.detach()[2:])
    with pytest.raises(ValueError, match="'a' and 'b' are separate parameters on the same memory"):
        sgd(shared)


def test_state_of_another_shape_is_refused():
    old, model = Probe(w=(4,)), Probe(w=(6,))
    old_stock, stock = stock_adamw(old), stock_adamw(model)
    old(w=1.0).backward()
    old_stock.step()
    stock.load_state_dict(old_stock.state_dict())
    with pytest.raises(ValueError, match=r"'exp_avg' for 'w' has shape \(4,\), but the parameter has \(6,\)"):
        halfstep.Optimizer(model, stock, precision="bf16", storage="master")
    assert model.w.dtype == torch.float32
    assert_equal(stock.state[model.w], old_stock.state[old.w])


@pytest.mark.parametrize(
    ("name", "values"),
    {
        "init_scale": [0, math.inf, math.nan, "1", 2**25, 2**-15],
        "growth_factor": [0.5, math.inf],
        "backoff_factor": [0, 1, 2],
        "growth_interval": [0, 1.5, True],
        "backoff_after": [0, None],
        "min_scale": [0, -1, 2**17],
        "max_scale": [math.inf, 1],
    }.items(),
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_loss_scale_setting_is_named(name, values):
    for value in values:
        with pytest.raises(ValueError, match=name):
            halfstep.LossScale(**{name: value})


def test_a_refused_call_leaves_the_step_as_it_was():
    model = Probe(w=(3,))
    start, opt = weights(model), sgd(model, loss_scale=8)
    first = model(w=torch.tensor(2.0))
    opt.backward(first, weight=3)
    loss, stranger = model(w=100.0), nn.Parameter(torch.ones(3))
    calls = [
        (r"scalar.*shape \(3,\).*\.mean\(\)", lambda: opt.backward(model.w * 2, weight=1)),
        ("scalar.*not float", lambda: opt.minimize(1.0, weight=1)),
        ("scalar.*not NoneType", lambda: opt.backward(None, weight=1)),
        ("floating-point.*int64", lambda: opt.backward(torch.tensor(1), weight=1)),
        ("not 'weigth'", lambda: opt.backward(loss, weigth=1)),
        ("sync must be", lambda: opt.backward(loss, weight=1, sync="no")),
        ("as a tensor", lambda: opt.scale(1.0)),
        ("not a parameter of the wrapped model", lambda: opt.full_grad(stranger)),
        ("not a parameter of the wrapped model", lambda: opt.full_param("w")),
        ("norm_type must be a positive", lambda: opt.clip_grad_norm(0.1, 0)),
    ]
    for limit in (0, -1, math.nan, None, model.parameters()):
        calls.append(("max_norm must be a positive", lambda limit=limit: opt.clip_grad_norm(limit)))
    for weight in (-1, math.nan, math.inf, torch.tensor(-1), torch.tensor(math.nan), torch.ones(2), "3", True):
        calls.append(("weight must be", lambda weight=weight: opt.minimize(loss, weight=weight)))
    for message, call in calls:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    with pytest.raises(RuntimeError, match=r"not opt\.scale\(loss\)"):
        opt.backward(opt.scale(loss), weight=1)
    with pytest.raises(RuntimeError, match="a second time"):
        opt.backward(first, weight=1)
    opt.step()
    assert opt.last_step.loss == pytest.approx(first.item())
    assert_close(weights(model), {"w": start["w"] - 2})


def disagreeing():
    rank = dist.get_rank()
    settings = {
        "precision": ("bf16", "fp16"),
        "storage": ("master", "fp32"),
        "keep_fp32": ((), ["0.*"]),
        "loss_scale": (halfstep.LossScale(), halfstep.LossScale(growth_interval=5)),
        "max_grad_norm": (1.0, None),
        "zero_stage": (1, 2),
        "reduce_dtype": (None, torch.float32),
        "bucket_mb": (1, 2),
    }
    for name, values in settings.items():
        refused(with_settings(**{name: values[rank]}), f"Ranks disagree about {name}: .* on rank 0, .* on rank 1")
    refused(with_settings(zero_stage=1 + 6 * rank), ("On rank 1: " if rank == 0 else "^") + "zero_stage must be")

    def on_rank_1(change):
        return lambda model, stock: change(model, stock) if rank else None

    changes = {
        "0.bias": lambda model, _: model[0].bias.requires_grad_(False),
        "extra": lambda model, _: model.register_parameter("extra", nn.Parameter(torch.ones(1))),
        "count": lambda model, _: model.register_buffer("count", torch.ones(1)),
        "0.weight": lambda _, stock: stock.param_groups[0].update(lr=0.01),
    }
    for name, change in changes.items():
        refused(with_settings(), re.escape(repr(name)), on_rank_1(change))
    with pytest.raises(ValueError, match=r"Ranks disagree about 'w'.*\(2, 3\) on rank 0, \(3, 2\) on rank 1"):
        sgd(Probe(w=(2 + rank, 3 - rank)))


def test_ranks_that_disagree_are_all_refused(ranks):
    ranks.run(2, disagreeing)


def parting_ways():
    rank = dist.get_rank()
    model = Probe(w=(4,))
    start, opt = weights(model), sgd(model)
    opt.backward(model(w=1.0))
    with pytest.raises(RuntimeError, match="on every rank, in the same order"):
        opt.grad_norms() if rank else opt.step()
    opt.param_groups[0]["clip_grad_norm"] = "tight" if rank else None
    with pytest.raises(ValueError, match=r"clip_grad_norm.*'tight'"):
        opt.step()
    del opt.param_groups[0]["clip_grad_norm"]
    opt.step()
    assert_close(weights(model), {"w": start["w"] - 1})


def test_one_ranks_mistake_in_a_step_raises_everywhere_and_keeps_the_gradient(ranks):
    ranks.run(2, parting_ways)


def test_an_fp16_wire_without_a_loss_scale_warns():
    model = torch.nn.Linear(2, 2)
    with pytest.warns(UserWarning, match="reduce_dtype=torch.float16 rounds gradients"):
        halfstep.Optimizer(model, torch.optim.SGD(model.parameters()), precision="fp32", reduce_dtype=torch.float16)
