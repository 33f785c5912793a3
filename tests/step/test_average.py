"""`ema_decay`, against an average of the masters that is kept in fp64."""

import copy

import harness
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from internals import as_on_nccl
from probes import ProbePair, says
from reference import Probe, assert_close, assert_equal, batch, exact_gradient, masters, mlp, weights
from safetensors.torch import load_file
from small import NARROW, TINY_BUCKETS, adamw, rank_and_world, summary_rows

import halfstep
from halfstep._cli import main

SHAPES = {"a": (7, 13), "b": (5,), "c": ()}


class Oracle:
    def __init__(self, start):
        self.average, self.taken = {name: value.double() for name, value in start.items()}, 0

    def follow(self, now, decay):
        for name, value in now.items():
            self.average[name] += (1 - (decay(self.taken) if callable(decay) else decay)) * (value - self.average[name])
        self.taken += 1

    def check(self, opt):
        """A step rounds the sum once, and what it adds far more finely: a random walk, here to four deviations."""
        for name, value in opt.export(ema=True, rank0_only=False).items():
            bound = 4 * 2**-24 * self.taken**0.5 * self.average[name].abs().clamp(min=1)
            assert ((value - self.average[name]).abs() <= bound).all(), name


def wrap(rule=torch.optim.AdamW, seed=0, **options):
    model = Probe(seed, **SHAPES).to(harness.device)
    options = {"precision": "bf16", "bucket_mb": TINY_BUCKETS} | options
    return model, halfstep.Optimizer(model, rule(model.parameters(), lr=0.01), **NARROW | options)


def take_step(model, opt, step):
    """Every rank has the same gradients, so the layout does not matter. Some steps overflow, and some leave b out."""
    given = {name: exact_gradient(shape, step % 7) + 0.25 for name, shape in SHAPES.items() if name != "b" or step % 3}
    given["c"] = given["c"] / (step % 50 != 2)
    return opt.minimize(model(**{name: value.to(harness.device) for name, value in given.items()}))


def long_run(steps, load, save, oracle, **options):
    model, opt = wrap(seed=steps[0], ema_decay=0.9999, **options | {"bucket_mb": None})
    if load:
        opt.load(load)
    oracle = oracle or Oracle(masters(opt, model))
    for step in steps:
        if not take_step(model, opt, step).skipped:
            oracle.follow(masters(opt, model), 0.9999)
    oracle.check(opt)
    opt.save(save)
    return oracle, opt.export(ema=True, rank0_only=False)


@pytest.mark.slow
def test_a_thousand_steps_on_any_layout_and_across_resumes(ranks, tmp_path):
    straight, average = long_run(range(1021), None, tmp_path / "straight", None)
    assert straight.taken == 1000 and (average["a"] - Probe(0, **SHAPES).a).abs().min() > 0.01
    oracle, load = None, None
    legs = [(0, {}, 400), (2, {"zero_stage": 3}, 420), (3, {}, 440), (2, {"zero_stage": 0}, 460), (0, {}, 1021)]
    for start, (world, options, stop) in zip((0, 400, 420, 440, 460), legs):
        save = tmp_path / str(stop)
        oracle, resumed = ranks.run(world, long_run, range(start, stop), load, save, oracle, **options)[0]
        load = save
    assert_equal(resumed, average)
    assert main(["export", str(load), str(tmp_path / "average.safetensors"), "--ema"]) == 0
    assert_equal(load_file(tmp_path / "average.safetensors"), average)


def warming_up(taken):
    return (1 + taken) / (4 + taken)


def short_run(options):
    model, opt = wrap(ema_decay=warming_up, **options)
    with torch.no_grad():
        model.a.mul_(2)  # the first weights are those of the first step
    oracle = Oracle(masters(opt, model))
    assert_equal(opt.export(ema=True, rank0_only=False), masters(opt, model))
    for step in range(6):
        if not take_step(model, opt, step).skipped:
            oracle.follow(masters(opt, model), warming_up)
    oracle.check(opt)
    before, average = masters(opt, model), opt.export(ema=True, rank0_only=False)
    with opt.ema_weights():
        inside = opt.export(dtype=model.a.dtype, rank0_only=False)
    assert_equal(inside, {name: value.to(model.a.dtype) for name, value in average.items()})
    with opt.parked():
        pass
    assert_equal((masters(opt, model), opt.export(ema=True, rank0_only=False)), (before, average))
    opt.check_replicas()


@pytest.mark.parametrize(
    ("world", "on", "options"),
    [
        (0, "cpu", {"precision": "fp16", "loss_scale": 4.0, "moments": "packed"}),
        (2, "cpu", {"storage": "stochastic", "zero_stage": 2}),
        (2, "cpu", {"rule": torch.optim.Adafactor, "overlap_gather": True}),
        (2, "cpu", {"rule": torch.optim.SGD, "precision": "fp32", "zero_stage": 3}),
        pytest.param(2, "cuda", {"offload": True}, marks=pytest.mark.cuda),
        pytest.param(1, "cuda", {"offload": True, "rule": torch.optim.RMSprop}, marks=pytest.mark.cuda),
    ],
    ids=str,
)
def test_a_decay_that_counts_the_steps_taken(ranks, world, on, options):
    ranks.run(world, as_on_nccl, short_run, options, device=on)


def state_dicts(folder):
    model, opt = wrap(ema_decay=warming_up)
    for step in range(4):
        take_step(model, opt, step)
    dcp.save({"opt": opt}, checkpoint_id=folder)
    whole, own = opt.export(optimizer_state=True, rank0_only=False), opt.state_dict()
    kept = {name: value.clone() for name, value in model.state_dict().items()}
    take_step(model, opt, 4)
    for load in (whole, own, None):
        other_model, other = wrap(seed=1, ema_decay=warming_up)
        other.load_state_dict(load) if load else dcp.load({"opt": other}, checkpoint_id=folder)
        if load is own:
            other_model.load_state_dict(kept)
        take_step(other_model, other, 4)
        assert_equal(other.export(ema=True), opt.export(ema=True))


def test_state_dicts_carry_the_average(ranks, tmp_path):
    ranks.run(2, state_dicts, tmp_path)


def test_a_checkpoint_without_an_average_starts_one_from_its_weights(tmp_path, capsys):
    model, opt = wrap()
    take_step(model, opt, 0)
    opt.save(tmp_path)
    _, averaging = wrap(seed=1, ema_decay=0.5)
    averaging.load(tmp_path)
    assert_equal(averaging.export(ema=True), opt.export())
    assert main(["export", str(tmp_path), str(tmp_path / "out.safetensors"), "--ema"]) == 2
    assert "leave --ema out" in capsys.readouterr().err
    for ask in (opt.ema_weights().__enter__, lambda: opt.export(ema=True)):
        with pytest.raises(RuntimeError, match="Wrap with ema_decay"):
            ask()


def test_lbfgs_moves_the_average_once_a_step():
    model, (x, y) = mlp(), batch(0)
    opt = halfstep.Optimizer(model, torch.optim.LBFGS(model.parameters(), max_iter=3), precision="fp32", ema_decay=0.5)
    oracle = Oracle(weights(model))
    opt.step(lambda: opt.backward(loss := (model(x) - y).square().mean()) or loss)
    oracle.follow(weights(model), 0.5)
    oracle.check(opt)


def test_the_average_is_counted():
    model = mlp()
    extra = halfstep.estimate(model, ema_decay=0.9).total - halfstep.estimate(model).total
    held, _ = summary_rows(adamw(model, ema_decay=0.9))
    assert extra == held["average"] == held["optimizer state"] / 2


def bad_decays():
    with pytest.raises(ValueError, match="ema_decay must be a number from 0 to 1"):
        wrap(ema_decay=99.9)
    decays = [0.5, 2 if rank_and_world()[0] else 0.5]
    model, opt = wrap(ema_decay=lambda taken: decays[taken])
    take_step(model, opt, 0)
    with pytest.raises(ValueError, match=r"ema_decay\(1\) must be"):
        take_step(model, opt, 1)
    decays[1] = 0.25 + dist.get_rank() / 2
    with pytest.raises(RuntimeError, match="ema_decay differ"):
        opt.step()


def test_a_bad_decay_is_refused_on_every_rank(ranks):
    ranks.run(2, bad_decays)


def test_an_average_is_saved_after_its_block():
    pair = ProbePair(ema_decay=0.5)
    start = weights(pair.plain)
    pair.train(1)
    average = {name: (start[name] + value) / 2 for name, value in weights(pair.plain).items()}
    with pair.opt.ema_weights(), says("after the with block"):
        pair.opt.state_dict()
    state = copy.deepcopy(pair.opt.state_dict())
    pair.restart(ema_decay=0.5).load_state_dict(state)
    pair.model.load_state_dict(pair.plain.state_dict())
    assert_close(dict(pair.opt.export(ema=True)), average)
    pair.train()
