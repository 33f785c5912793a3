"""Masters follow what the user writes to the weights, and wrapping starts every rank from the same place."""

import pytest
import torch
import torch.distributed as dist
from probes import quietly, wrap
from reference import DTYPES, Probe, assert_close, assert_equal, exact_gradient, masters, stock_step, twin, weights
from small import STAGES, TINY_BUCKETS, adamw, sgd, stock_adamw
from torch import nn

import halfstep

HALVES = ("bf16", "fp16")


def loading(precision):
    for stage in (0, 1):
        model, loaded = Probe(w=(6, 20), b=(3,)), Probe(seed=1, w=(6, 20), b=(3,)).state_dict()
        opt = sgd(model, lr=0, precision=precision, zero_stage=stage, bucket_mb=TINY_BUCKETS, loss_scale=None)
        model.load_state_dict(loaded)
        opt.minimize(model(w=1.0, b=1.0))
        assert_equal(masters(opt, model), dict(loaded))

        model.load_state_dict(model.state_dict())  # the same 16-bit weights: masters keep their low bits
        assert_equal(masters(opt, model), dict(loaded))
        with pytest.raises(RuntimeError, match=r"assign=True.*Leave assign out"):
            model.load_state_dict(loaded, assign=True)

        halves = {name: (value + 3).to(DTYPES[precision]) for name, value in loaded.items()}
        model.load_state_dict(halves)
        opt.minimize(model(w=1.0, b=1.0))
        assert_equal(weights(model), halves)
        assert_equal(masters(opt, model), {name: value.float() for name, value in halves.items()})


@pytest.mark.parametrize("precision", HALVES)
@pytest.mark.parametrize("world", [1, 2])
def test_weights_loaded_after_wrapping_survive_a_step(ranks, world, precision):
    ranks.run(world, loading, precision)


def editing(precision):
    for stage in (0, 1):
        model = Probe(w=(6, 20), other=(30,))
        opt = sgd(model, lr=0.01, precision=precision, zero_stage=stage, bucket_mb=TINY_BUCKETS, loss_scale=None)
        opt.minimize(model(w=1.0, other=1.0))
        opt.param_groups[0]["lr"] = 0
        other = opt.full_param(model.other)

        with torch.no_grad():
            model.w[1] = 0
        opt.minimize(model(w=1.0, other=1.0))
        assert_equal(opt.full_param(model.other), other)

        model.w.data[4] = 0
        opt.minimize(model(w=1.0, other=1.0))
        for values in (model.w, opt.full_param(model.w)):
            assert values.count_nonzero(1).tolist() == [20, 0, 20, 20, 0, 20]

        model.other.data = torch.full_like(model.other, 2)
        edited = opt.full_param(model.other)
        assert (edited - 2).abs().max() <= torch.finfo(DTYPES[precision]).eps  # half a unit in the last place
        opt.param_groups[0]["lr"] = 0.5
        opt.minimize(model(other=1.0))
        assert_equal(opt.full_param(model.other), edited - 0.5)


@pytest.mark.parametrize("precision", HALVES)
def test_edited_weights_do_not_spring_back(ranks, precision):
    ranks.run(2, editing, precision)


@pytest.mark.parametrize("precision", HALVES)
def test_a_clamp_after_every_step_keeps_updates_that_16_bits_would_lose(precision):
    model = Probe(w=(2,))
    nn.init.ones_(model.w)
    opt = sgd(model, lr=2**-14, precision=precision, loss_scale=None)
    for _ in range(40):
        opt.minimize(model(w=1.0))
        with torch.no_grad():
            model.w.clamp_(-2, 2)
    assert opt.full_param(model.w).tolist() == [1 - 40 * 2**-14] * 2


def test_a_cast_after_wrapping_is_refused():
    model = Probe(w=(2,))
    opt = sgd(model, precision="bf16")
    model.float()
    with pytest.raises(RuntimeError, match=r"'w' changed after wrapping.*before wrapping"):
        opt.minimize(model(w=1.0))


def seeded_by_rank():
    def build(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.BatchNorm1d(4), nn.Linear(4, 2))
        for _ in range(1 + seed):
            model(torch.randn(8, 4))
        return model

    model, first = build(dist.get_rank()), build(0)
    opt = adamw(model, precision="bf16")
    assert_equal(dict(model.named_buffers()), dict(first.named_buffers()))
    assert_equal(weights(model[0]), weights(first[0].bfloat16()))
    assert_equal(masters(opt, model[1:]), weights(first[1:]))
    opt.check_replicas()
    with torch.no_grad():
        model[0].bias[0] += dist.get_rank()
    with pytest.raises(RuntimeError, match=r"0\.bias: rank 0 against rank 1"):
        opt.check_replicas()
    model[0].bias.data.fill_(2)
    opt.check_replicas()


def test_wrapping_copies_the_first_ranks_model_and_check_replicas_finds_drift(ranks):
    ranks.run(2, seeded_by_rank)


def adopting(kind, options):
    shapes = {"a": (7, 13), "b": (5,), "late": (3,)}

    def given(names, *key):
        return {name: exact_gradient(shapes[name], *key, ord(name[0])) for name in names}

    def trained(seed):
        model = Probe(**shapes)
        stock = kind(model.parameters(), lr=0.05, **options)
        for step in range(2):
            model(**given("ab", seed, step)).backward()
            stock_step(stock)
        return model, stock

    for stage in STAGES:
        (model, theirs), (plain, stock) = trained(dist.get_rank()), trained(0)
        opt = halfstep.Optimizer(
            model, theirs, precision="bf16", storage="master", zero_stage=stage, bucket_mb=TINY_BUCKETS
        )
        for step in range(2, 4):
            opt.minimize(model(**given(shapes, step)))
            plain(**given(shapes, step)).backward()
            stock_step(stock)
        assert_close(masters(opt, model), weights(plain))


@pytest.mark.parametrize(
    ("kind", "options"),
    [(torch.optim.AdamW, {}), (torch.optim.SGD, {"momentum": 0.9, "dampening": 0.5}), (torch.optim.NAdam, {})],
)
def test_existing_state_is_adopted_from_the_rank_that_gives_the_weights(ranks, kind, options):
    ranks.run(2, adopting, kind, options)


def state_on_one_rank():
    model = Probe(w=(4,))
    stock = stock_adamw(model)
    if dist.get_rank() == 0:
        model(w=1.0).backward()
        stock_step(stock)
    with pytest.raises(ValueError, match=r"Ranks disagree about 'w'.*state"):
        halfstep.Optimizer(model, stock, precision="fp32")


def test_state_on_only_some_ranks_is_refused(ranks):
    ranks.run(2, state_on_one_rank)


def test_a_model_that_arrives_in_16_bits_gets_exact_masters():
    model = Probe(w=(9,)).bfloat16()
    plain, opt = twin(model), sgd(model, lr=2**-20, precision="bf16")
    opt.minimize(model(w=1.0))
    assert_equal(opt.full_param(model.w), plain.w.detach() - 2**-20)


def drift(frozen, edit, **settings):
    """How far 40 steps move `b`. Its updates are 2**-12, which bf16 cannot hold."""
    model = Probe(a=(2,), b=(64,))
    model.b.data.copy_(start := 1 + torch.arange(64) / 64)
    model.b.requires_grad_(not frozen)
    opt = wrap(model, torch.optim.SGD(model.parameters(), lr=1), **settings)
    for _ in range(40):
        with torch.no_grad():
            edit(opt, model.b)
        opt.minimize(model(a=1.0, b=2.0**-12))
    return start - masters(opt, model)["b"]


def nudge(opt, b):
    b.sub_(2.0**-12)


def shift(opt, b):
    b.sub_(2.0**-6)


def undone(opt, b):
    with opt.temporary_weights():
        b.mul_(3)


def test_small_edits_of_a_frozen_weight_stay():
    with quietly():
        for settings in ({"storage": "auto"}, {"keep_fp32": ["b"]}, {"storage": "fp32"}):
            assert_equal(drift(True, nudge, **settings), torch.full((64,), 40 * 2.0**-12))
        assert_equal(drift(True, undone), torch.zeros(64))


def test_small_updates_survive_habitual_edits():
    with quietly():
        assert_equal(drift(False, undone), torch.full((64,), 40 * 2.0**-12))
        assert_equal(drift(False, shift, storage="auto"), torch.full((64,), 40 * (2.0**-6 + 2.0**-12)))
