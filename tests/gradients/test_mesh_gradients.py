"""Who sums and who counts, with gradients that the test dictates."""

import itertools
import math

import pytest
import torch
import torch.distributed as dist
from harness import collective_log
from meshes import Language, Run, make_mesh, mean_loss, tokens
from reference import DTYPES, Probe, assert_close, assert_equal, exact_gradient, masters, stock_step, weights
from small import NARROW
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import halfstep


def wrap(model, mesh, precision="fp32", rule=torch.optim.SGD, lr=1.0, **options):
    return halfstep.Optimizer(
        model, rule(model.parameters(), lr=lr), precision=precision, mesh=mesh, **NARROW | options
    )


def holding(**values):
    model = Probe()
    for name, value in values.items():
        setattr(model, name, nn.Parameter(value.clone()))
    return model


def whole_experts():
    rank, mesh = dist.get_rank(), make_mesh(ep=2)
    for mine, stage in itertools.product((rank, 1 - rank), (0, 1, 2)):
        name, norm = [("first", 3.0), ("second", 4.0)][mine]
        model = holding(dense=torch.zeros(1), **{name: torch.zeros(1)})
        opt = wrap(model, mesh, max_grad_norm=1.0, zero_stage=stage)
        # An expert's gradient is the sum over both ranks' losses, and is halved like the others.
        assert opt.minimize(model(dense=12.0, **{name: 2 * norm})).grad_norm == pytest.approx(13)
        assert_close(weights(model), {"dense": torch.tensor([-12 / 13]), name: torch.tensor([-norm / 13])})
        assert opt.grad_norms() == pytest.approx({"dense": 12, "first": 3, "second": 4})


def test_the_norm_does_not_depend_on_where_experts_lie(ranks):
    ranks.run(2, whole_experts)


def folded_meshes():
    rank, dense = dist.get_rank(), make_mesh(dp=2, tp=2)
    meshes = [dense, make_mesh(ep=4)]
    shapes = {"split": (5, 3), "copied": (4,), "stacked": (6, 2), **{f"expert{i}": (3,) for i in range(4)}}
    for stage, precision in enumerate(DTYPES):
        plain = Probe(**shapes)
        given = {name: exact_gradient(shape, i) for i, (name, shape) in enumerate(shapes.items())}

        def my_part(whole):
            return {
                "split": whole["split"].tensor_split(2)[rank % 2],
                "copied": whole["copied"],
                "stacked": whole["stacked"].tensor_split(4)[rank],
                f"expert{rank}": whole[f"expert{rank}"],
            }

        model = holding(**my_part(weights(plain)))
        placements = {"split": {"tp": Shard(0)}, "stacked": {"ep": Shard(0)}}
        options = {"zero_stage": stage, "max_grad_norm": 1.0, "loss_scale": 4}
        opt = wrap(model, meshes, precision, placements=placements, **options)
        mine = {name: grad * (1 if name in ("split", "copied") else 2) for name, grad in my_part(given).items()}
        opt.backward(model(**mine))
        assert_equal({name: opt.full_grad(p) for name, p in model.named_parameters()}, {n: given[n] for n in mine})
        opt.step()
        plain(**given).backward()
        assert opt.last_step.grad_norm == pytest.approx(stock_step(torch.optim.SGD(plain.parameters(), lr=1), 1.0))
        assert_close(masters(opt, model), {name: weights(plain)[name] for name in mine})
        opt.check_replicas()


def test_with_experts_folded_another_way_each_element_counts_once(ranks):
    ranks.run(4, folded_meshes)


def copies_count_once():
    for mesh, stage in [(make_mesh(tp=2), 1), (make_mesh(dp=2), 0)]:
        model = Probe(split=(3, 2), norm=(4,))
        placements = {"split": {"tp": Shard(0)}} if "tp" in mesh.mesh_dim_names else None
        opt = wrap(model, mesh, zero_stage=stage, placements=placements)
        assert opt.minimize(model(norm=1.5)).grad_norm == pytest.approx(3)


def test_a_replicated_weight_counts_once(ranks):
    ranks.run(2, copies_count_once)


def only_the_tied_weight():
    mesh = make_mesh(pp=2, dp=dist.get_world_size() // 2)
    name, gradient = [("embed", 1.0), ("head", 2.0)][mesh.get_local_rank("pp")]
    for stage, precision in itertools.product((0, 1, 2), DTYPES):
        model = Probe(seed=dist.get_rank(), **{name: (4, 4), f"beside_{name}": (3,)})
        opt = wrap(model, mesh, precision, zero_stage=stage, loss_scale=8, tied=[("embed", "head")])
        assert opt.minimize(model(**{name: gradient})).grad_norm == pytest.approx(12)
        assert_close(opt.full_param(getattr(model, name)), Probe(embed=(4, 4)).embed.detach() - 3)
        opt.check_replicas()


@pytest.mark.parametrize("world", [2, 4])
def test_a_tied_weight_is_summed_and_counts_once(ranks, world):
    ranks.run(world, only_the_tied_weight)


def tied_copies():
    run = Run({"pp": 2, "dp": 2}, "bf16", tied=True)
    run.train(steps=3)
    return run.params["embed.weight" if run.first else "head.weight"].detach()


def test_the_four_copies_of_a_tied_embedding_stay_equal(ranks):
    first, *others = ranks.run(4, tied_copies)
    assert_equal(others, [first] * 3)


def half_the_sequence():
    rank = dist.get_rank()
    plain, model = (nn.ModuleDict({"norm": nn.LayerNorm(4), "sees_all": nn.LayerNorm(4)}) for _ in range(2))
    stock = torch.optim.SGD(plain.parameters(), lr=1.0)
    opt = wrap(model, make_mesh(tp=2), max_grad_norm=1.0, placements={"norm.*": {"tp": Partial()}})
    for step in range(5):
        x, y = torch.randn(2, 6, 4, generator=torch.Generator().manual_seed(step))
        ((plain["norm"](x) + plain["sees_all"](x)) * y).sum().backward()
        opt.minimize((model["norm"](x) * y).chunk(2)[rank].sum() + (model["sees_all"](x) * y).sum())
        assert opt.last_step.grad_norm == pytest.approx(stock_step(stock, 1.0), rel=1e-5)
    assert_close(weights(model), weights(plain))
    return weights(model)


def test_a_partial_gradient_is_summed_and_a_whole_one_is_not(ranks):
    assert_equal(*ranks.run(2, half_the_sequence))


def all_ones():
    mesh = make_mesh(dp=2, ep=2)
    for stage, as_dtensor in itertools.product((0, 1, 2), (False, True)):
        model = holding(dense=torch.zeros(37), experts=torch.zeros(2, 19), idle=torch.ones(2, 3))
        placements = {"[ei]*": {"ep": Shard(0)}}
        if as_dtensor:
            model.experts = nn.Parameter(distribute_tensor(torch.zeros(4, 19), mesh["ep"], [Shard(0)]))
            placements = {"idle": {"ep": Shard(0)}}
        stock = torch.optim.SGD(model.parameters(), lr=1.0, weight_decay=0.5)
        opt = halfstep.Optimizer(
            model, stock, precision="fp32", mesh=mesh, placements=placements, zero_stage=stage, bucket_mb=5e-5
        )
        experts = model.experts.to_local() if as_dtensor else model.experts
        opt.minimize(model.dense.sum() + experts.sum())
        # Four ranks gave to a dense weight and two to an expert; both sums are divided by four.
        wanted = {"dense": torch.full((37,), -1.0), "experts": torch.full((4, 19), -0.5), "idle": torch.ones(4, 3)}
        assert_equal(masters(opt, model), wanted)
        assert_equal(model.dense.detach(), wanted["dense"])
        assert_equal((model.experts.to_local() if as_dtensor else model.experts).detach(), wanted["experts"][:2])


def test_every_dense_and_expert_element_moves_and_an_idle_expert_does_not(ranks):
    ranks.run(4, all_ones)


def one_overflow():
    rank = dist.get_rank()
    for dim in ("dp", "tp", "pp", "ep"):
        name = f"w{rank}" if dim in ("pp", "ep") else "w1"
        model = Probe(**{name: (4,)})
        placements = {"w1": {"tp": Shard(0)}} if dim == "tp" else None
        scale = halfstep.LossScale(init_scale=8)
        opt = wrap(model, make_mesh(**{dim: 2}), "fp16", torch.optim.AdamW, placements=placements, loss_scale=scale)
        before = masters(opt, model)
        report = opt.minimize(model(**{name: torch.tensor([1, 1, math.inf if rank else 1, 1])}))
        assert (report.skipped, report.nonfinite, opt.loss_scale) == (True, ["w1"], 4)
        assert_equal(masters(opt, model), before)
        assert not opt.minimize(model(**{name: 1.0})).skipped


def test_an_overflow_on_one_rank_skips_on_all(ranks):
    ranks.run(2, one_overflow)


def one_global_batch(sizes):
    """The same eight rows, however they are spread."""
    x, y = tokens(0, 0, padded=False)
    if "pp" in sizes:
        run = Run(sizes, max_grad_norm=None)
        run.backward(0)
        run.opt.step()
        return run.opt.last_step.grad_norm, {name: p.detach() for name, p in run.params.items()}
    model, world = Language(), sizes.get("dp", 1)
    opt = wrap(model, None, lr=0.5)
    pieces = sizes.get("accumulate", 1)
    for rows, targets in zip(*(t.chunk(world)[dist.get_rank()].chunk(pieces) for t in (x, y))):
        opt.backward(mean_loss(model(rows), targets) / pieces)
    opt.step()
    return opt.last_step.grad_norm, weights(model)


@pytest.mark.parametrize(("world", "sizes"), [(1, {}), (1, {"accumulate": 4}), (2, {"dp": 2}), (2, {"pp": 2})], ids=str)
def test_the_norm_and_update_depend_only_on_the_global_batch(ranks, world, sizes):
    plain = Language()
    x, y = tokens(0, 0, padded=False)
    mean_loss(plain(x), y).backward()
    wanted = stock_step(torch.optim.SGD(plain.parameters(), lr=0.5))
    for norm, got in ranks.run(world, one_global_batch, sizes):
        assert norm == pytest.approx(wanted, rel=1e-5)
        assert_close(got, {name: weights(plain)[name] for name in got})


def stochastic_weights(sizes):
    mesh = make_mesh(**sizes)
    shapes = {"rows": (7, 6), "columns": (5, 9), "copied": (40,)}
    model = Probe(**shapes)
    if "tp" in sizes:
        for name, placement in (("rows", Shard(0)), ("columns", Shard(1)), ("copied", Replicate())):
            setattr(model, name, nn.Parameter(distribute_tensor(getattr(model, name).data, mesh["tp"], [placement])))
    if "pp" in sizes:
        for name in ["rows"] if mesh.get_local_rank("pp") else ["columns", "copied"]:
            delattr(model, name)
    torch.manual_seed(5)
    opt = wrap(model, mesh, "bf16", lr=2**-6, storage="stochastic", bucket_mb=5e-5)
    for step in range(3):
        whole = {n: p.full_tensor() if isinstance(p, DTensor) else p for n, p in model.named_parameters()}
        opt.minimize(sum((p.float() * exact_gradient(p.shape, step)).sum() for p in whole.values()))
    return masters(opt, model)


def test_stochastic_rounding_does_not_depend_on_the_mesh(ranks):
    (wanted,) = ranks.run(1, stochastic_weights, {"dp": 1})
    for sizes in ({"dp": 2, "tp": 2}, {"tp": 2, "pp": 2}):
        for got in ranks.run(4, stochastic_weights, sizes):
            assert_equal(got, {name: wanted[name] for name in got})


def traffic(sizes, count, placements=None):
    """One step's collectives on this rank, for `count` parameters of 256 elements."""
    model = Probe(**{f"w{i}": (256,) for i in range(count)})
    opt = wrap(model, make_mesh(**sizes), rule=torch.optim.AdamW, placements=placements)
    collective_log().clear()
    for last in (False, False, True):
        opt.backward(model(**{f"w{i}": 1.0 for i in range(count)}), sync=last)
    opt.step()
    return list(collective_log())


def test_with_hybrid_sharding_only_the_shard_crosses_replicas(ranks):
    calls = ranks.run(4, traffic, {"dp_replicate": 2, "dp_shard": 2}, 4, strict=True)[0]
    assert [(call.op, call.bytes) for call in calls if call.ranks == (0, 2)] == [("all_reduce", 4 * 1024 // 2)]
    assert [call.bytes for call in calls if call.op == "all_to_all"] == [4 * 1024]


def test_the_number_of_collectives_does_not_grow_with_the_parameters(ranks):
    placements = {"w*[02468]": {"tp": Partial()}, "w*[13579]": {"tp": Shard(0)}}
    few, many = (ranks.run(4, traffic, {"dp": 2, "tp": 2}, n, placements, strict=True)[0] for n in (2, 40))
    assert len(few) == len(many)
    assert [call.op for call in many if call.ranks == (0, 1)] == ["all_reduce"]  # partial sums, once a step
