"""Bad input gets an error that names the cause and the fix, and nothing is lost."""

import math
import re

import pytest
import torch
import torch.distributed as dist
from probes import ProbePair, momentum, one_group, probe, quietly, says, warns, wrap
from reference import Probe, assert_close, assert_equal, batch, masters, mlp, stock_step, twin, weights
from small import NARROW, sgd, stock_adamw
from torch import nn, optim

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


def with_b(tensor):
    model = probe()
    model.b = nn.Parameter(tensor)
    return model


def freeze_b(model):
    model.b.requires_grad_(False)


def on_one_memory():
    model = probe()
    model.b = nn.Parameter(model.a.detach()[1:])
    return model


MODELS = {
    "fp64, converted": (lambda: probe().double(), r"'a' is torch.float64.*model.float\(\)", nn.Module.float),
    "fp64, frozen": (lambda: with_b(torch.ones(3).double()), "or freeze it", freeze_b),
    "complex, frozen": (lambda: with_b(torch.ones(3).cfloat()), "Or freeze it", freeze_b),
    "all frozen": (
        lambda: probe().requires_grad_(False),
        "no parameter.*Unfreeze",
        lambda model: model.a.requires_grad_(),
    ),
    "one memory": (on_one_memory, "'a' and 'b'.*memory", lambda model: setattr(model, "b", model.a)),
}


@pytest.mark.parametrize(("build", "message", "follow"), MODELS.values(), ids=MODELS)
def test_a_refused_model_trains_once_mended(build, message, follow):
    model = build()
    with pytest.raises(ValueError, match=message):
        wrap(model)
    follow(model)
    ProbePair(model).train()


def steps_as_plain(model, x, rule=one_group, wrap=wrap):
    plain = twin(model)
    opt, stock = wrap(model, rule(model), "fp32"), rule(plain)
    for _ in range(2):
        opt.minimize(model(x).square().mean())
        plain(x).square().mean().backward()
        for p in plain.parameters():
            p.grad = p.grad.to_dense()
        stock_step(stock)
    assert_close(masters(opt, model), weights(plain))


def test_a_lazy_module_trains_after_one_forward():
    model, x = nn.LazyLinear(2), torch.ones(2, 3)
    with says("one forward"):
        wrap(model)
    model(x)
    steps_as_plain(model, x)


def test_adam_stands_in_for_sparse_adam_on_a_sparse_embedding():
    model = nn.Embedding(5, 2, sparse=True)
    steps_as_plain(model, torch.tensor([0, 3, 3]), lambda m: optim.Adam(m.parameters(), lr=0.1))


def test_a_list_brings_in_every_trained_module():
    model = nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 1))
    with says("as a list"):
        wrap(model[0], one_group(model))
    steps_as_plain(model, torch.ones(2, 3), wrap=lambda model, *rest: wrap(list(model), *rest))


def test_the_optimizer_is_built_after_a_parameter_is_replaced():
    stale = one_group(model := probe())
    model.b = nn.Parameter(torch.ones(3))
    with says("are replaced"):
        wrap(model, stale)
    ProbePair(model).train()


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
    opt.backward(model(w=2.0).expand(3).mean(), weight=1)
    opt.backward(model(w=math.nan), weight=0)  # an empty micro-batch
    assert_close(opt.full_grad(model.w), torch.full((3,), 2.0))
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

    def limited(model, limit=0.1):
        return momentum([{"params": [model.a]}, {"params": [model.b], "clip_grad_norm": limit}])

    with says("same groups"):
        wrap(model := probe(), limited(model, 1 + rank))
    ProbePair(model, limited).train()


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


@pytest.mark.parametrize("way", ["load", "delete"])
def test_state_of_another_shape_is_replaced_or_deleted(way):
    def adam(model):
        return optim.Adam(model.parameters(), lr=0.1)

    def stepped(model):
        model(a=1.0, b=1.0).backward()
        stock_step(stock := adam(model))
        return stock.state_dict()

    stock = adam(model := probe())
    stock.load_state_dict(stepped(Probe(a=(2, 3), b=(4,))))
    with says("'exp_avg' for 'b'", "(4,)", "(3,)", "optimizer.state[parameter]", error=ValueError):
        wrap(model, stock)
    assert model.b.dtype == torch.float32
    assert_equal(stock.state[model.b], stepped(Probe(a=(2, 3), b=(4,)))["state"][1])
    right = stepped(probe())
    if way == "load":
        stock.load_state_dict(stepped(probe()))
    else:
        del stock.state[model.b], right["state"][1]
    pair = ProbePair(model, adam, stock=stock)
    pair.plain_stock.load_state_dict(right)
    pair.train()


def test_what_is_wrapped_already_goes_on_or_is_unwrapped():
    pair = ProbePair().train()
    with says("that wrapper"):
        wrap(pair.model, pair.stock)
    pair.train()
    with says("its unwrap()"):
        wrap(pair.model)
    pair.opt.unwrap()
    with says("wrap it again"):
        pair.opt.step()
    pair.loss().backward()
    stock_step(pair.stock)
    pair.opt = wrap(pair.model, pair.stock)
    pair.check()
    pair.train()


def test_separate_modules_take_separate_wrappers():
    model = nn.ModuleList([probe(), probe()])
    first = ProbePair(model[0])
    with says("wrap separate modules"):
        wrap(model, one_group(model[1]))
    second = ProbePair(model[1])
    assert_equal(weights(first.train().model), weights(second.train().model))


def test_a_pattern_that_matches_nothing_is_shown_a_name_that_does():
    with says("matches nothing", "such as 'a'"):
        wrap(model := probe(), keep_fp32=["model.a"])
    ProbePair(model, keep_fp32=["a"]).train()


def test_an_fp16_wire_warns_until_it_is_bf16_or_has_a_loss_scale():
    with warns("reduce_dtype=torch.float16", "torch.bfloat16", "loss_scale="):
        ProbePair(precision="fp32", reduce_dtype=torch.float16)
    with quietly():
        ProbePair(reduce_dtype=torch.bfloat16).train()
        ProbePair(reduce_dtype=torch.float16, loss_scale=halfstep.LossScale()).train()
