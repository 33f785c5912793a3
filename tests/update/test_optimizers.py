"""Any optimizer gives its one-process result at each stage that its scope allows, or is refused with the reason."""

import copy
import itertools
import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
from pairs import SHAPES, Pair, muon_with_adamw
from reference import (
    DTYPES,
    Probe,
    assert_close,
    assert_equal,
    batch,
    exact_gradient,
    masters,
    mlp,
    stock_step,
    twin,
    weights,
)
from small import summary_entry, summary_stage
from torch import nn, optim
from torch.nn.functional import mse_loss

import halfstep

MATRICES = {"a": (6, 5), "b": (3, 11), "c": (9, 2)}

# Options that bring out all of each rule's state.
TORCH = {
    "ASGD": {"lr": 0.05, "t0": 1, "weight_decay": 0.1},
    "Adadelta": {"weight_decay": 0.1},
    "Adafactor": {"lr": 0.05, "weight_decay": 0.1},
    "Adagrad": {"lr": 0.05, "lr_decay": 0.1, "initial_accumulator_value": 0.1},
    "Adam": {"lr": 0.05, "weight_decay": 0.1},
    "AdamW": {"lr": 0.05},
    "Adamax": {"lr": 0.05},
    "Muon": {"lr": 0.05},
    "NAdam": {"lr": 0.05},
    "RAdam": {"lr": 0.05, "betas": (0.9, 0.99)},
    "RMSprop": {"momentum": 0.5, "centered": True},
    "Rprop": {},
    "SGD": {"lr": 0.05, "momentum": 0.9},
}


def from_torch(name):
    return partial(getattr(optim, name), **TORCH[name])


def published(name):
    """The optimizer, and the scope that its rule needs."""
    if name == "Lion":
        from lion_pytorch import Lion

        return partial(Lion, lr=0.01, betas=(0.87, 0.97), weight_decay=0.1), "element"
    if name == "LAMB":
        from pytorch_optimizer import Lamb

        return partial(Lamb, lr=0.05, weight_decay=0.1), "parameter"
    from schedulefree import AdamWScheduleFree

    def in_training_mode(params):
        optimizer = AdamWScheduleFree(params, lr=0.05, warmup_steps=2, weight_decay=0.1)
        optimizer.train()
        return optimizer

    return in_training_mode, "element"


def test_every_class_of_torch_is_covered_here():
    classes = {name for name, cls in vars(optim).items() if isinstance(cls, type) and issubclass(cls, optim.Optimizer)}
    assert classes == {*TORCH, "LBFGS", "SparseAdam", "Optimizer"}


def torch_class(name):
    warnings.simplefilter("error")
    shapes = MATRICES if name == "Muon" else SHAPES
    for stage, precision in enumerate(("fp32", "bf16", "fp16")):
        Pair(from_torch(name), shapes, zero_stage=stage, precision=precision).train(7).check()
    adopted = Pair(from_torch(name), shapes, before=2)
    assert summary_stage(adopted.opt) == 1
    adopted.train(3).check()


@pytest.mark.parametrize("name", TORCH)
@pytest.mark.sampled(3)
def test_each_class_of_torch_equals_one_process_at_every_stage_and_keeps_the_state_it_came_with(ranks, name):
    ranks.run(2, torch_class, name)


def fused_options(precision):
    tensor = torch.tensor
    adams = [
        {"amsgrad": True, "betas": (0.9, 0.5)},
        {"maximize": True, "weight_decay": 0.3},
        {"lr": tensor(0.05), "betas": (tensor(0.8), tensor(0.9)), "eps": 0.1},
        {"betas": (0.0, 0.9), "fused": True},
    ]
    sgds = [
        {"weight_decay": 0.3, "maximize": True},
        {"momentum": 0.9, "nesterov": True, "weight_decay": 0.3},
        {"momentum": 0.9, "dampening": 0.4},
        {"momentum": 0.5, "lr": tensor(0.1), "maximize": True},
    ]

    def group_each(cls, options, params):
        groups = [{"params": [p], **copy.deepcopy(o)} for p, o in zip(params, itertools.cycle(options))]
        return cls(groups, lr=0.05)

    rules = [(optim.Adam, [*adams, {"decoupled_weight_decay": True, "weight_decay": 0.3}]), (optim.AdamW, adams)]
    for cls, options in [*rules, (optim.SGD, sgds)]:
        shapes = {f"p{i}": (7, 3 + i) for i in range(len(options))}
        pair = Pair(partial(group_each, cls, options), shapes, precision=precision)
        assert "fused" in summary_entry(pair.opt, "update")
        pair.train(4).check()
        edits = [{"lr": 0.02, "weight_decay": 0.2, "maximize": False}]
        if cls is optim.SGD:
            edits += [{"momentum": 0}, {"momentum": 0.7}]
        else:
            edits += [{"betas": (0.5, 0.7), "eps": 0.01}, {"amsgrad": False}]
        for edit in edits:
            for group in pair.opt.param_groups + pair.stock.param_groups:
                group.update(edit)
            pair.train(2).check()


@pytest.mark.parametrize("precision", DTYPES)
def test_each_option_of_the_fused_rules_is_honoured_and_may_change_between_steps(ranks, precision):
    ranks.run(2, fused_options, precision)


def published_class(name):
    make, scope = published(name)
    with pytest.warns(UserWarning, match="update_scope"):
        Pair(make).train(4).check()
    warnings.simplefilter("error")
    for stage, precision in enumerate(("fp32", "fp16", "bf16")):
        pair = Pair(make, update_scope=scope, zero_stage=stage, precision=precision, before=stage).train(4)
        pair.check()
        if name == "schedule-free":
            training = weights(pair.model)
            for switched in (pair.opt, pair.inner):
                switched.eval()
                pair.stock.eval()
                pair.check()
                assert not torch.equal(pair.model.a, training["a"])
                switched.train()
                pair.stock.train()
                pair.train(1).check()
    Pair(make, {"only": (6, 5)}, update_scope=scope).train(2).check()  # with LAMB, one rank owns nothing


@pytest.mark.parametrize("name", ["Lion", "LAMB", "schedule-free"])
def test_published_optimizers_equal_one_process(ranks, name):
    ranks.run(2, published_class, name)


def whole_matrices():
    for stage in (0, 1, 2):
        Pair(muon_with_adamw, zero_stage=stage).train(4).check()
    Pair(from_torch("Adafactor"), overlap_gather=True).train(4).check()
    model = Probe(**{f"p{i}": (rows, 8) for i, rows in enumerate([40, 3, 21, 19, 8, 8, 16, 2, 30, 13])})
    stock = optim.Adafactor(model.parameters())
    opt = halfstep.Optimizer(model, stock, precision="bf16", storage="master", bucket_mb=5e-4)
    opt.minimize(model(**{name: torch.ones(p.shape) for name, p in model.named_parameters()}))
    return sum(len(state["row_var"]) for state in stock.state.values())


@pytest.mark.parametrize("world", [2, 3])
def test_whole_parameter_rules_are_sharded_evenly(ranks, world):
    rows = ranks.run(world, whole_matrices)
    assert sum(rows) == 160
    assert max(rows) - min(rows) <= 3


def resumed(name, path):
    make, scope = published(name) if name not in (*TORCH, "list") else (None, None)
    make = make or (muon_with_adamw if name == "list" else from_torch(name))
    pair = Pair(make, update_scope=scope).train(3)
    pair.resume(path / "sharded", make, zero_stage=0).train(2).check()
    pair.resume(path / "whole", make, zero_stage=2, bucket_mb=None).train(2).check()
    pair.model, pair.inner = pair.opt.unwrap()
    for model, optimizer in ((pair.model, pair.inner), (pair.plain, pair.stock)):
        pair._stock_step(model, optimizer)
    assert_close(weights(pair.model), weights(pair.plain))


@pytest.mark.parametrize("name", ["list", "Adafactor", "NAdam", "Lion", "LAMB", "schedule-free"])
def test_state_survives_saving_loading_at_another_stage_and_unwrapping(ranks, tmp_path, name):
    ranks.run(2, resumed, name, tmp_path)


def quasi_newton(line_search, path):
    """A smooth convex loss, so that rounding does not send the search another way."""
    rank, world = dist.get_rank(), dist.get_world_size()
    make = partial(optim.LBFGS, lr=0.5, max_iter=2, max_eval=6, line_search_fn=line_search)

    def wrapped(seed):
        model = mlp(seed, (6, 3))
        return model, halfstep.Optimizer(model, make(model.parameters()), precision="fp32", loss_scale=8)

    def closure(factor=lambda: 1.0):
        opt.zero_grad()
        loss = mse_loss(model(x[rank::world]), y[rank::world]) * factor()
        opt.backward(loss)
        return loss

    def stock_closure():
        stock.zero_grad()
        loss = mse_loss(plain(x), y)
        loss.backward()
        return loss

    x, y = batch(0, rows=8)
    plain = mlp(0, (6, 3))
    stock = make(plain.parameters())
    model, opt = wrapped(0)
    with pytest.raises((TypeError, RuntimeError), match="return the loss"):
        opt.step(lambda: opt.scale(model(x).sum()).backward())
    for step in range(3):
        if step == 1:  # an overflow in a later evaluation, on one rank, undoes the step
            before, factors = weights(model), iter([1.0, torch.inf if rank else 1.0])
            opt.step(partial(closure, factors.__next__))
            assert opt.last_step.skipped
            assert_equal(weights(model), before)
        if step == 2:
            opt.save(path)
            model, opt = wrapped(1)
            opt.load(path)
        opt.step(closure)
        assert opt.last_step.loss == pytest.approx(stock.step(stock_closure).item(), rel=1e-5)
        assert_close(weights(model), weights(plain), 1e-4)
        opt.check_replicas()
    with pytest.raises(TypeError, match=r"LBFGS.*step\(closure\)"):
        opt.minimize(model(x).sum())


@pytest.mark.parametrize("line_search", [None, "strong_wolfe"])
def test_lbfgs_equals_one_process_across_an_overflow_and_a_checkpoint(ranks, tmp_path, line_search):
    ranks.run(2, quasi_newton, line_search, tmp_path / "saved")


class GloballyNormalised(optim.SGD):
    """Mixes information across parameters, though its base class does not."""

    def step(self, closure=None):
        grads = [p.grad for group in self.param_groups for p in group["params"] if p.grad is not None]
        norm = nn.utils.get_total_norm(grads)
        for grad in grads:
            grad.div_(norm)
        super().step()


class Informal(optim.Optimizer):
    """Does what research code does: assigns `.data`, keeps the gradient itself, reads names and marks."""

    def __init__(self, params):
        for position, p in enumerate(params):
            p.rate = 0.1 * (1 + position)
        super().__init__([("x" * (1 + position), p) for position, p in enumerate(params)], {})

    def step(self, closure=None):
        for group in self.param_groups:
            for name, p in zip(group["param_names"], group["params"]):
                if p.grad is not None:
                    p.data = p.data - p.rate * p.grad + self.state[p].get("previous", 0) / len(name)
                    self.state[p]["previous"] = p.grad


class Holder(optim.Optimizer):
    def __init__(self, params):
        self.inner = optim.Adam(params, lr=0.05)
        super().__init__(self.inner.param_groups, {})

    def step(self, closure=None):
        self.inner.step()


def unknown_classes():
    make = partial(GloballyNormalised, lr=0.1, momentum=0.9)
    for settings in ({}, {"zero_stage": 0}):
        with pytest.warns(UserWarning, match="GloballyNormalised.*update_scope"):
            pair = Pair(make, **settings)
        assert summary_stage(pair.opt) == 0
        pair.train(3).check()
    with pytest.raises(ValueError, match=r"GloballyNormalised.*update_scope"):
        Pair(make, zero_stage=1)
    with pytest.raises(ValueError, match=r"Holder keeps state outside.*Leave update_scope and zero_stage out"):
        Pair(Holder, update_scope="element")
    with pytest.warns(UserWarning, match="does not know Holder"):
        Pair(Holder).train(3).check()
    warnings.simplefilter("error")
    Pair(make, update_scope="model").train(3).check()
    for scope in ("element", "parameter"):
        Pair(Informal, update_scope=scope, zero_stage=1).train(2).check()
    for scope in ("element", "parameter", "model"):
        Pair(Informal, update_scope=scope).train(4).check()


def test_unknown_classes_run_whole_until_their_scope_is_given(ranks):
    ranks.run(2, unknown_classes)


def sparse_gradients():
    rank = dist.get_rank()
    rows = [torch.tensor([1, 1, 3]), torch.tensor([3, 6, 6])]
    for stage in (0, 1, 2):
        torch.manual_seed(0)
        model = nn.Embedding(8, 5, sparse=True)
        plain = twin(model)
        plain.sparse = False
        stock = optim.SGD(plain.parameters(), lr=0.5)
        opt = halfstep.Optimizer(
            model,
            optim.SGD(model.parameters(), lr=0.5),
            precision="fp16",
            storage="master",
            loss_scale=256,
            zero_stage=stage,
        )
        for step in range(2):
            losses = [(m(rows[r]) * exact_gradient((3, 5), step, r)).sum() for m, r in [(plain, 0), (plain, 1)]]
            (sum(losses) / 2).backward()
            opt.backward((model(rows[rank]) * exact_gradient((3, 5), step, rank)).sum())
            norm = opt.clip_grad_norm(0.5)
            opt.step()
            assert float(norm) == pytest.approx(stock_step(stock, 0.5), rel=1e-5)
        assert_close(masters(opt, model), weights(plain))


def test_sparse_embedding_gradients_equal_dense_ones(ranks):
    ranks.run(2, sparse_gradients)


def two_optimizers_one_scale():
    def make(pair):
        return [optim.Adafactor(pair[0].parameters()), optim.SGD(pair[1].parameters(), lr=0.5)]

    models, plains = [Probe(w=(6, 5)), Probe(1, w=(9,))], [Probe(w=(6, 5)), Probe(1, w=(9,))]
    stocks, scale = make(plains), halfstep.LossScale(init_scale=4, growth_interval=1)
    opt = halfstep.Optimizer(
        models, make(models), precision="fp16", storage="master", loss_scale=scale, max_grad_norm=1.0
    )
    scales = []
    for step, overflowing in enumerate([None, None, 0, 1, None]):
        given = [exact_gradient(model.w.shape, step) for model in models]
        if overflowing is None:
            sum(plain(w=gradient) for plain, gradient in zip(plains, given)).backward()
            nn.utils.clip_grad_norm_([plain.w for plain in plains], 1.0)
            for stock in stocks:
                stock_step(stock)
        elif dist.get_rank() == 1:
            given[overflowing].view(-1)[0] = 1e5
        report = opt.minimize(sum(model(w=gradient) for model, gradient in zip(models, given)))
        assert list(report.nonfinite) == ([] if overflowing is None else [f"{overflowing}.w"])
        assert_close([opt.full_param(model.w) for model in models], [plain.w.detach() for plain in plains])
        scales.append(opt.loss_scale)
    assert scales == [8, 16, 8, 4, 8]


def test_two_optimizers_share_one_norm_one_scale_and_one_decision_to_skip(ranks):
    ranks.run(2, two_optimizers_one_scale)
