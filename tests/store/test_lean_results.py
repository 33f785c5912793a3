"""What packed moments, bf16 gradients, offload and parking do to a run's result, and what they leave alone."""

import contextlib
import warnings
from unittest import mock

import harness
import pytest
import torch
from internals import as_on_nccl
from meshes import make_mesh
from probes import ProbePair, quietly, says, wrap
from reference import Probe, assert_close, assert_equal, exact_gradient, masters, twin, two_groups
from small import NARROW, STAGES, TINY_BUCKETS, adamw, sgd
from torch import optim
from torch.distributed.tensor import Shard, distribute_tensor

import halfstep

SHAPES = {"a": (6, 5), "b": (7,), "c": (), "d": (130,)}
RULES = {
    "AdamW": lambda params: torch.optim.AdamW(params, lr=0.01),
    "SGD": lambda params: torch.optim.SGD(params, lr=0.01, momentum=0.9),
    "RMSprop": lambda params: torch.optim.RMSprop(params, lr=0.01),
    "Adafactor": lambda params: torch.optim.Adafactor(params, lr=0.01),
}


def wrapped(rule="AdamW", **options):
    torch.manual_seed(0)  # for the rounding
    model = Probe(**SHAPES).to(harness.device)
    return model, halfstep.Optimizer(model, RULES[rule](model.parameters()), **NARROW | {"precision": "bf16"} | options)


def loss(model, *key):
    """The same on every rank, so the mean gradient is the same in any world."""
    return model(**{name: exact_gradient(s, *key, len(s)).to(harness.device) for name, s in SHAPES.items()})


def train(model, opt, steps, meanwhile=contextlib.nullcontext):
    for step in steps:
        for micro in range(1 + step % 2):
            opt.backward(loss(model, step, micro))
            with meanwhile():
                pass
        opt.step()
        with meanwhile():
            pass
    return outcome(model, opt)


def outcome(model, opt):
    state = {name: {k: v.cpu() for k, v in opt.full_state(p).items()} for name, p in model.named_parameters()}
    return masters(opt, model), state


def packed_runs(rule, layouts):
    return [train(*wrapped(rule, moments="packed", **layout), range(4)) for layout in layouts]


@pytest.mark.parametrize("rule", ["AdamW", "SGD"])
@pytest.mark.sampled(2)
def test_packed_runs_are_equal_across_worlds_stages_and_buckets(ranks, rule):
    (expected,) = packed_runs(rule, [{}])
    layouts = [{"zero_stage": stage, "bucket_mb": size} for stage in STAGES for size in (None, TINY_BUCKETS)]
    for world in (1, 2, 4):
        for runs in ranks.run(world, packed_runs, rule, layouts):
            assert_equal(runs, [expected] * len(layouts))


def packed_over_tensor_parallel_ranks():
    torch.manual_seed(0)
    mesh, model = make_mesh(tp=2), Probe(**SHAPES)
    model.a = torch.nn.Parameter(distribute_tensor(model.a.detach(), mesh, [Shard(1)]))
    stock = RULES["AdamW"](model.parameters())
    opt = halfstep.Optimizer(
        model, stock, precision="bf16", storage="master", mesh=mesh, moments="packed", grad_dtype=torch.bfloat16
    )

    def forward(a, **others):
        return (model.a.full_tensor().float() * a).sum() + model(**others)

    return train(mock.Mock(wraps=model, side_effect=forward), opt, range(4))


def test_a_packed_run_on_a_mesh_equals_one_process(ranks):
    (expected,) = packed_runs("AdamW", [{}])
    assert_equal(ranks.run(2, packed_over_tensor_parallel_ranks), [expected] * 2)


def resumed(path, rule, **options):
    model, opt = wrapped(rule, **options)
    opt.load(path)
    return outcome(model, opt), train(model, opt, range(2, 4))


@pytest.mark.parametrize("rule", ["AdamW", "SGD"])
def test_a_packed_run_resumes_bit_for_bit_on_other_ranks_and_opens_with_fp32_moments(ranks, tmp_path, rule):
    model, opt = wrapped(rule, moments="packed")
    saved = train(model, opt, range(2))
    opt.save(tmp_path)
    expected = saved, train(model, opt, range(2, 4))
    assert_equal(ranks.run(2, resumed, tmp_path, rule, moments="packed", zero_stage=2), [expected] * 2)
    assert_equal(resumed(tmp_path, rule)[0], saved)


def test_fp32_moments_open_packed_within_the_formats_precision(tmp_path):
    model, opt = wrapped()
    saved_masters, saved = train(model, opt, range(4))
    opt.save(tmp_path)
    (loaded_masters, loaded), _ = resumed(tmp_path, "AdamW", moments="packed")
    assert_equal(loaded_masters, saved_masters)
    first, second = saved["d"]["exp_avg"], saved["d"]["exp_avg_sq"]
    assert not loaded["d"]["exp_avg_sq"].equal(second)
    torch.testing.assert_close(loaded["d"]["exp_avg_sq"], second, rtol=2**-3, atol=0)
    assert ((loaded["d"]["exp_avg"] - first).abs() <= 2**-4 * first.abs() + 2**-7 * second.sqrt()).all()


@pytest.mark.parametrize("rule", RULES)
def test_full_state_is_the_stock_optimizers(rule):
    reference = twin(Probe(**SHAPES))
    stock = RULES[rule](reference.parameters())
    for step in range(3):
        sum(loss(reference, step, micro) for micro in range(1 + step % 2)).backward()
        stock.step()
        stock.zero_grad()
    _, state = train(*wrapped(rule), range(3))
    for name, p in reference.named_parameters():
        assert_close({key: value.float() for key, value in state[name].items()}, stock.state[p])


def counted_after_a_load(path):
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(4)))
    opt = adamw(model, zero_stage=1)
    opt.minimize(model(torch.ones(8)).sum())
    opt.save(path)
    opt.load(path)
    opt.minimize(model(torch.ones(8)).sum())
    return [int(opt.full_state(p)["step"]) for p in model.parameters()]


def test_full_state_counts_steps_as_a_parameters_owners_do(ranks, tmp_path):
    assert ranks.run(2, counted_after_a_load, tmp_path) == [[2] * 8] * 2


def test_a_group_keeps_fp32_moments_beside_packed_ones():
    model = Probe(**SHAPES)
    stock = RULES["AdamW"](two_groups(model, moments="fp32"))
    _, mixed = train(
        model, halfstep.Optimizer(model, stock, precision="bf16", storage="master", moments="packed"), range(3)
    )
    _, exact = train(*wrapped(), range(3))
    assert_equal(mixed["d"], exact["d"])
    assert not mixed["a"]["exp_avg_sq"].equal(exact["a"]["exp_avg_sq"])


def adam(**group):
    return lambda model: optim.Adam([{"params": model.parameters(), **group}], lr=0.125)


def first_step_is_right(rule):
    """Moments are packed after the update has used them."""
    with quietly():
        ProbePair(rule=rule, moments="packed").train(1)


def test_what_cannot_be_packed_is_refused_by_name_and_the_advice_works():
    with pytest.raises(ValueError, match=r"moments='packed'.*RMSprop.*leave moments out"):
        wrapped("RMSprop", moments="packed")
    ProbePair(rule=lambda model: torch.optim.RMSprop(model.parameters())).train()
    first_step_is_right(adam())
    ProbePair(rule=adam(amsgrad=True, moments="fp32"), moments="packed").train()
    model = Probe(**SHAPES)
    stock = torch.optim.AdamW(two_groups(model, amsgrad=True))
    with pytest.raises(ValueError, match=r'amsgrad.*"moments": "fp32"'):
        halfstep.Optimizer(model, stock, precision="bf16", storage="master", moments="packed")
    stock.param_groups[1]["moments"] = "fp32"
    opt = halfstep.Optimizer(model, stock, precision="bf16", storage="master", moments="packed")
    assert "max_exp_avg_sq" in train(model, opt, range(1))[1]["d"]


@pytest.mark.parametrize("way", ["back", "again"])
def test_a_groups_moments_are_changed_back_or_between_wrappers(way):
    pair = ProbePair().train()
    pair.opt.param_groups[0]["moments"] = "packed"
    with says("changed after wrapping", "opt.unwrap()", error=RuntimeError):
        pair.opt.minimize(pair.loss())
    if way == "back":
        del pair.opt.param_groups[0]["moments"]
    pair.opt.zero_grad()
    pair.opt = pair.opt if way == "back" else wrap(*pair.opt.unwrap())
    pair.train(1)


def test_betas_whose_ratio_does_not_fit_are_refused_until_they_are_changed_back():
    with says("betas=", '"moments": "fp32"'):
        ProbePair(rule=adam(betas=(0.99, 0.5)), moments="packed")
    first_step_is_right(adam(betas=(0.99, 0.5), moments="fp32"))
    model, opt = wrapped(moments="packed")
    betas, opt.param_groups[0]["betas"] = opt.param_groups[0]["betas"], (0.5, 0.9999)
    with pytest.raises(ValueError, match=r"betas=\(0.5, 0.9999\)"):
        train(model, opt, range(2))
    opt.param_groups[0]["betas"] = betas
    opt.zero_grad()
    assert_equal(train(model, opt, range(2)), train(*wrapped(moments="packed"), range(2)))


def small_contributions(stage, sync):
    """Each is a quarter of bf16's spacing at 1, so rounding to nearest would drop them all."""
    model = Probe(w=(4096,))
    opt = sgd(model, precision="bf16", grad_dtype=torch.bfloat16, zero_stage=stage)
    for size in [1.0] + [2.0**-9] * 32:
        opt.backward(model(w=torch.full((4096,), size)), sync=sync)
    gradient = opt.full_grad(model.w)
    assert float(gradient.mean()) == pytest.approx(1 + 32 * 2**-9, abs=0.002)
    assert 0 < gradient.std() < 0.03  # it was rounded


@pytest.mark.parametrize(("world", "stage", "sync"), [(0, 1, True), (2, 1, False), (2, 2, True)])
def test_bf16_gradients_keep_small_contributions(ranks, world, stage, sync):
    ranks.run(world, small_contributions, stage, sync)


def moved_and_not(path, cases):
    warnings.filterwarnings("ignore", "halfstep runs its slower")
    for number, (rule, options) in enumerate(cases):
        options |= {"bucket_mb": 3 * TINY_BUCKETS, "max_grad_norm": 1.0}
        expected = train(*wrapped(rule, **options), range(3))
        model, opt = wrapped(rule, offload=True, **options)
        train(model, opt, range(2))
        opt.save(path / str(number))
        assert_equal(train(model, opt, [2]), expected)
        opt.load(path / str(number))
        assert_equal(train(model, opt, [2]), expected)
        model, opt = wrapped(rule, offload=number == 0, **options)
        assert_equal(train(model, opt, range(3), lambda: opt.parked(weights=number % 2 == 0)), expected)  # noqa: B023


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("world", "cases"),
    [
        (0, [("AdamW", {}), ("SGD", {"moments": "packed", "storage": "stochastic"}), ("Adafactor", {})]),
        (2, [("AdamW", {"moments": "packed", "zero_stage": 2}), ("RMSprop", {"precision": "fp16", "loss_scale": 8})]),
    ],
)
@pytest.mark.sampled(2)
def test_offload_and_parking_change_no_bit(ranks, tmp_path, world, cases):
    ranks.run(world, as_on_nccl, moved_and_not, tmp_path, cases, device="cuda", timeout=180)


def one_rank_has_data(stage):
    warnings.filterwarnings("ignore", "halfstep runs its slower")
    outcomes = []
    for parks in (False, True):
        model, opt = wrapped(zero_stage=stage, bucket_mb=TINY_BUCKETS)
        if torch.distributed.get_rank() == 0:
            opt.backward(loss(model, 0))
        else:
            opt.backward(torch.zeros((), device=harness.device))
        with opt.parked() if parks else contextlib.nullcontext():
            pass
        opt.step()
        outcomes.append(outcome(model, opt))
    assert_equal(*outcomes)


@pytest.mark.cuda
def test_a_rank_that_had_no_batch_parks_its_peers_sums(ranks):
    ranks.run(2, as_on_nccl, one_rank_has_data, 2, device="cuda", timeout=180)


def test_a_parked_optimizer_refuses_to_train_until_the_block_ends():
    model = Probe(**SHAPES)
    opt = adamw(model)
    opt.backward(loss(model, 0))
    with opt.parked():
        with says("at a time"), opt.parked():
            pass
        for call in (opt.step, opt.export):
            with pytest.raises(RuntimeError, match=r"parked.*after the `with"):
                call()
    with opt.parked():
        pass
    opt.step()
    assert not opt.last_step.skipped
