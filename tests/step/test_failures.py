"""A step is whole or absent, and a run goes on after running out of memory, wherever that struck."""

import gc
import os
import signal
import threading
import warnings
from unittest import mock

import harness
import pytest
import torch
import torch.distributed as dist
from reference import Probe, assert_close, assert_equal, batch, mlp, weights
from small import TINY_BUCKETS, adamw, sgd, stock_adamw
from torch import nn

import halfstep


def out_of_memory(*_):
    raise torch.OutOfMemoryError("pretend")


def loss(model, *key, fails=None):
    if fails == "forward":
        out_of_memory()
    x, y = (tensor.to(harness.device) for tensor in batch(*key, dist.get_rank()))
    hidden = model[:3](x)
    value = (model[3:](hidden) - y).square().mean()
    if fails:
        (hidden if fails == "backward" else value).register_hook(out_of_memory)
    return value


def within_the_step(stage):
    model = mlp()
    opt = sgd(model, zero_stage=stage)
    fails = "backward" if dist.get_rank() else None
    for call in (
        lambda: opt.minimize(loss(model, 0, fails=fails)),
        lambda: opt.step(lambda: opt.backward(loss(model, 0, fails=fails))),
    ):
        with pytest.raises(torch.OutOfMemoryError, match="pretend"):
            call()
        opt.zero_grad()
    assert_equal(weights(model), weights(mlp()))
    opt.minimize(loss(model, 1))
    reference = mlp()
    sgd(reference).minimize(loss(reference, 1))
    assert_close(weights(model), weights(reference))


@pytest.mark.parametrize("stage", [1, 2])
def test_running_out_of_memory_in_minimize_or_a_closure_raises_on_every_rank(ranks, stage):
    ranks.run(2, within_the_step, stage)


@pytest.mark.parametrize("plain", [False, True])
def test_half_a_backward_is_never_used(plain):
    model = Probe(a=(1,), b=(1,))
    opt, before = sgd(model), weights(model)
    backward = torch.Tensor.backward if plain else opt.backward
    for clears in (False, True):
        (hidden := model.a * 1).register_hook(out_of_memory)
        with pytest.raises(torch.OutOfMemoryError):
            backward((hidden + model.b).sum())
        if clears:
            opt.zero_grad()
        backward(model(a=1.0, b=1.0))
        if not clears:
            with pytest.raises(RuntimeError, match=r"failed halfway.*zero_grad"):
                opt.step()
            assert_equal(weights(model), before)
    opt.step()
    assert_equal(weights(model), {name: value - 1 for name, value in before.items()})


@pytest.mark.parametrize("weight", [1e-40, 1e-300])
def test_a_tiny_total_weight_skips_the_step(weight):
    model = Probe(w=(3,))
    opt, before = sgd(model, max_grad_norm=1.0), weights(model)
    assert opt.minimize(model(w=1.0), weight=weight).skipped
    assert_equal(weights(model), before)


class Interrupted(torch.optim.SGD):
    """It stops after its first group."""

    def step(self, closure=None):
        groups, self.param_groups = self.param_groups, self.param_groups[:1]
        super().step()
        self.param_groups = groups[1:]
        try:
            self.between()
            super().step()
        finally:
            self.param_groups = groups


def interrupted(between):
    model = Probe(a=(8,), b=(8,))
    stock = Interrupted([{"params": [model.a]}, {"params": [model.b]}], lr=1.0)
    stock.between = between
    return model, halfstep.Optimizer(model, stock, precision="fp32", update_scope="element")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_waits_for_the_end_of_the_step(number):
    model, opt = interrupted(lambda: signal.raise_signal(number))
    before, earlier = weights(model), signal.signal(number, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            opt.minimize(model(a=1.0, b=1.0))
        assert signal.getsignal(number) is signal.default_int_handler
    finally:
        signal.signal(number, earlier)
    assert_equal(opt.export(), {name: value - 1 for name, value in before.items()})


def torn(path):
    fails = [dist.get_rank() == 1]
    model, opt = interrupted(lambda: fails.pop() and out_of_memory() if fails else None)
    opt.save(path)
    before = weights(model)
    with pytest.raises(torch.OutOfMemoryError) if fails[0] else torch.enable_grad():
        opt.minimize(model(a=1.0, b=1.0))
    for refused in (opt.step, opt.export, opt.unwrap, lambda: opt.save(path), lambda: opt.full_param(model.a)):
        with pytest.raises(RuntimeError, match=r"stopped a step halfway.*opt.load"):
            refused()
    opt.load(path)
    opt.minimize(model(a=1.0, b=1.0))
    assert_equal(weights(model), {name: value - 1 for name, value in before.items()})


def test_half_a_step_is_never_used_or_saved_and_a_load_mends_it(ranks, tmp_path):
    ranks.run(2, torn, tmp_path)


@pytest.mark.parametrize("plain", [False, True])
def test_compiled_autograd_is_refused_by_name(plain):
    model = Probe(a=(2,), b=(2,))
    opt = sgd(model)
    backward = torch.Tensor.backward if plain else opt.backward
    step = torch.compile(lambda: backward(model(a=1.0, b=1.0)), backend="eager")
    with torch._dynamo.config.patch(compiled_autograd=True), pytest.raises(RuntimeError, match="compiled_autograd"):
        torch.compile(lambda: backward(model(a=1.0, b=1.0)), backend="eager")()
    opt.zero_grad()
    step()
    assert [opt.full_grad(p).tolist() for p in model.parameters()] == [[1, 1]] * 2


def test_two_models_train_in_two_threads():
    busy, quiet = Probe(w=(1,)), Probe(w=(1,))
    busy_opt, quiet_opt = sgd(busy), sgd(quiet)

    def meanwhile(_):
        thread = threading.Thread(target=lambda: quiet(w=2.0).backward())
        thread.start(), thread.join()

    (hidden := busy.w * 1).register_hook(meanwhile)
    busy_opt.backward(hidden.sum())
    assert (busy_opt.full_grad(busy.w).item(), quiet_opt.full_grad(quiet.w).item()) == (1, 2)


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.RMSprop])
@pytest.mark.parametrize("wraps_again", [False, True])
def test_a_dropped_wrapper_lets_go_and_leaves_its_state(kind, wraps_again):
    model = nn.Linear(2, 2)
    stock = kind(model.parameters())
    attributes = set(vars(model))
    halfstep.Optimizer(model, stock, precision="fp32").minimize(model(torch.ones(2)).sum())
    assert len(stock.state) == 2 and set(vars(model)) == attributes
    before = weights(model)
    with warnings.catch_warnings(action="error"):
        opt = halfstep.Optimizer(model, stock, precision="fp32") if wraps_again else stock
        for _ in range(2):
            model(torch.ones(2)).sum().backward()
            opt.step()
    if wraps_again:
        opt.unwrap()
    assert [state["step"] for state in stock.state.values()] == [3, 3]
    assert (model.bias < before["bias"]).all()


def dropping(stage):
    def held():
        return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))

    counts = []
    for _ in range(8):
        model = mlp()
        adamw(model, zero_stage=stage, bucket_mb=TINY_BUCKETS).backward(loss(model, 0))
        gc.collect()
        opt = halfstep.Optimizer(model, stock_adamw(model), precision="fp32")
        opt.unwrap()
        counts.append(held())
    assert all(late <= early + 2 for early, late in zip(counts[1], counts[-1])), counts  # a thread may be ending


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="counts through /proc")
@pytest.mark.parametrize("stage", [1, 2])
def test_wrappers_dropped_after_a_backward_leak_nothing(ranks, stage):
    ranks.run(2, dropping, stage)


def wrapping_after_the_job_has_ended():
    model = mlp()
    opt = sgd(model, zero_stage=1, bucket_mb=TINY_BUCKETS)
    with pytest.raises(torch.OutOfMemoryError):
        opt.backward(loss(model, 0, fails="backward"))
    del opt
    gc.collect()
    dist.barrier()
    dist.destroy_process_group()
    with mock.patch.object(dist, "all_to_all_single") as send:
        sgd(mlp())
    assert not send.called


def test_a_dropped_wrapper_owes_nothing_once_its_default_group_is_gone(ranks):
    ranks.run(2, wrapping_after_the_job_has_ended)
