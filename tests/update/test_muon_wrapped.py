"""Muon as a fused rule: on shards, meshes and the pretend GPU, against fp64."""

import math
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import graphing
import harness
import meshes
import pytest
import torch
import torch.distributed as dist
from internals import nccl_branches, torch_kernels, using_kernels
from muon_reference import ExactMuon
from reference import ROUNDOFF, Probe, assert_close, assert_equal, exact_gradient, stock_step
from small import summary_rows
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor
from torch.utils.flop_counter import FlopCounterMode

import halfstep

MATRICES = {"wide": (5, 22), "twin": (5, 22), "tall": (19, 7), "square": (9, 9), "idle": (3, 4)}
OTHERS = {"stack": (7, 4, 6), "filters": (6, 2, 3, 2), "fused": (11, 5)}
GROUPS = {"fused": {"split": [7, 2, 2]}}
CUTS = {"stack": list, "filters": lambda w: [w.view(6, -1)], "fused": lambda w: w.split([7, 2, 2])}
LR, LIMIT = 0.05, 0.5


def cut(name, whole):
    return CUTS.get(name, lambda w: [w])(whole)


def build(rule, seed=0, **options):
    shapes = MATRICES | (OTHERS if rule is halfstep.Muon else {})
    model = Probe(seed, bias=(5,), **shapes)
    start = {name: model.get_parameter(name).detach().clone() for name in shapes}
    if "filters" in shapes:
        model.filters.data = model.filters.data.contiguous(memory_format=torch.channels_last)
    model.to(harness.device)
    plain = [model.get_parameter(name) for name in shapes if name not in GROUPS]
    groups = [{"params": plain}, *({"params": [model.get_parameter(n)], **GROUPS[n]} for n in GROUPS if n in shapes)]
    stock = [torch.optim.AdamW([model.bias]), rule(groups, lr=LR)]
    options = {"precision": "bf16", "storage": "master", "max_grad_norm": LIMIT, "bucket_mb": 4e-4} | options
    return model, halfstep.Optimizer(model, stock, **options), start


def gradients(shapes, step, rank, micro):
    used = {name: shape for name, shape in shapes.items() if name != "idle" or step % 2 == 0}
    return {name: exact_gradient(shape, step, rank, micro, at) for at, (name, shape) in enumerate(used.items())}


def train(rule, folder, first, then):
    """Steps of two micro-batches, with a clip, an overflow and a resume with other settings."""
    rank, world = dist.get_rank(), dist.get_world_size()
    model, opt, start = build(rule, **first)
    shapes = {name: weight.shape for name, weight in start.items()}
    exact = ExactMuon(start, cut, LR)
    alone = {name: nn.Parameter(start[name].clone()) for name in MATRICES}
    stock = torch.optim.Muon(alone.values(), lr=LR)
    for step in range(5):
        if step == 3:
            opt.save(folder)
            model, opt, _ = build(rule, seed=1, **then)
            opt.load(folder)
        for micro in range(2):
            given = gradients(shapes, step, rank, micro)
            if (step, rank, micro) == (1, world - 1, 0):
                given["tall"][3, 3] = math.inf
            opt.backward(model(**{name: grad.to(harness.device) for name, grad in given.items()}), sync=micro == 1)
        with harness.no_device_waits():
            opt.step()
        assert opt.last_step.skipped == (step == 1)
        if step != 1:
            terms = [gradients(shapes, step, other, micro) for other in range(world) for micro in range(2)]
            mean = {name: sum(term[name] for term in terms) / world for name in terms[0]}
            factor = LIMIT / (nn.utils.get_total_norm(mean.values()) + 1e-6)
            exact.step(clipped := {name: grad * factor for name, grad in mean.items()})
            for name, p in alone.items():
                p.grad = clipped.get(name)
            stock.step()
    opt.check_replicas()
    is_packed = "packed" in (first.get("moments"), then.get("moments"))
    for name in shapes:
        p = model.get_parameter(name)
        error, momentum = exact.error(name, opt.full_param(p)), opt.full_state(p)["momentum_buffer"].cpu().double()
        torch.testing.assert_close(momentum, exact.momenta[name], rtol=0, atol=2e-4 if is_packed else 1e-8)
        if rule is torch.optim.Muon and not is_packed:
            assert error < 1.25 * exact.error(name, alone[name].detach()), name
        elif rule is halfstep.Muon:
            assert error < (0.03 if is_packed or harness.device.type == "cuda" else 1e-3), name


@pytest.mark.parametrize("rule", [halfstep.Muon, torch.optim.Muon], ids=["halfstep", "torch"])
@pytest.mark.parametrize(("world", "stage", "then"), [(1, 1, 3), (2, 2, 0), (3, 3, 1), (3, 0, 2), (4, 1, 3)])
@pytest.mark.sampled(3)
def test_every_stage_gives_the_exact_update(ranks, tmp_path, rule, world, stage, then):
    first = {"zero_stage": stage, "overlap_gather": stage == 2}
    ranks.run(world, train, rule, tmp_path, first, {"zero_stage": then, "bucket_mb": None}, strict=world == 3)


def on_the_card(*arguments):
    with nccl_branches(), using_kernels(torch_kernels()) if harness.pretend_cuda.installed() else nullcontext():
        train(*arguments)


@pytest.mark.parametrize(("world", "stage"), [(1, 0), (2, 1)])
@pytest.mark.sampled(2)
def test_offloaded_and_packed_it_never_waits_for_the_device(ranks, tmp_path, world, stage):
    first = {"zero_stage": stage, "offload": True, "moments": "packed", "ema_decay": 0.5}
    ranks.run(world, on_the_card, halfstep.Muon, tmp_path, first, first | {"zero_stage": 3}, device="cuda")


def split_by_hand(sizes, dim, stage):
    """A stack or a fused weight whose matrices a mesh dimension cuts, or deals out."""
    mesh, along = meshes.make_mesh(**sizes), next(name for name in sizes if name in ("tp", "ep"))
    model = Probe(stack=OTHERS["stack"], fused=OTHERS["fused"], square=(9, 9))
    exact = ExactMuon(dict(model.named_parameters()), cut, LR)
    for name in ("stack", "fused"):
        setattr(model, name, nn.Parameter(distribute_tensor(getattr(model, name).data, mesh[along], [Shard(dim)])))
    groups = [{"params": [model.stack, model.square]}, {"params": [model.fused], **GROUPS["fused"]}]
    muon = halfstep.Muon(groups, lr=LR)
    opt = halfstep.Optimizer(model, muon, precision="fp32", mesh=mesh, zero_stage=stage, bucket_mb=2e-4)
    for step in range(2):
        grads = gradients({name: w.shape for name, w in exact.weights.items()}, step, 0, 0)
        parts = {n: grads[n].chunk(sizes[along], dim)[mesh.get_local_rank(along)] for n in ("stack", "fused")}
        opt.minimize(
            model(square=grads["square"]) + sum((getattr(model, n).to_local() * parts[n]).sum() for n in parts)
        )
        exact.step(grads)
    opt.check_replicas()
    assert max(exact.error(name, opt.full_param(p)) for name, p in model.named_parameters()) < 1e-3


@pytest.mark.parametrize(
    ("sizes", "dim", "stage"),
    [({"tp": 3}, 0, 1), ({"dp": 2, "tp": 2}, 1, 2), ({"dp": 2, "ep": 2}, 0, 1), ({"dp": 2, "tp": 2}, 0, 0)],
    ids=str,
)
def test_split_weights_are_orthogonalised_whole(ranks, sizes, dim, stage):
    ranks.run(math.prod(sizes.values()), split_by_hand, sizes, dim, stage, strict=True)


def with_muon(model):
    params = list(model.parameters())
    # Each step of the iteration magnifies a gradient's rounding 3.4 times, and the tolerance is SGD's.
    hidden = halfstep.Muon([p for p in params if p.ndim == 2], lr=0.05, ns_steps=2)
    return [hidden, torch.optim.SGD([p for p in params if p.ndim != 2], lr=0.5)]


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({"pp": 2, "tp": 2}, {"tied": True}),
        ({"dp": 2, "ep": 2}, {}),
        ({"dp_replicate": 2, "dp_shard": 2}, {"zero_stage": 3}),
        ({"dp": 2, "tp": 2}, {"zero_stage": 3}),
    ],
    ids=str,
)
@pytest.mark.sampled(2)
def test_a_language_model_on_a_mesh_equals_one_process(ranks, sizes, options):
    meshes.check_training(ranks, sizes, "fp32", rule=with_muon, **options)


def work(stage, count):
    model = nn.Sequential(*(nn.Linear(*sides, bias=False) for _ in range(count) for sides in ((8, 32), (32, 8))))
    opt = halfstep.Optimizer(
        model, halfstep.Muon(model.parameters()), precision="fp32", zero_stage=stage, bucket_mb=3e-3
    )
    opt.backward(model(torch.randn(2, 8)).sum())
    opt.clip_grad_norm(1.0)  # which finishes the reduction
    harness.collective_log().clear()
    with FlopCounterMode(display=False) as counter:
        opt.step()
    return counter.get_total_flops(), max(c.bytes for c in harness.collective_log() if c.op == "all_to_all")


@pytest.mark.parametrize("stage", [0, 1, 3])
def test_ranks_share_the_arithmetic_and_no_message_grows_with_them(ranks, stage):
    torchs = 12 * 5 * 2 * (2 * 8 * 8 * 32 + 8**3)
    for world in (2, 4):
        flops, largest = zip(*ranks.run(world, work, stage, 6, strict=True))
        assert len(set(flops)) == 1 and 0 < sum(flops) <= 0.72 * torchs
        assert max(largest) <= 3e-3 * 2**20


def test_state_moves_to_and_from_the_stock_class():
    (model, opt, _), plain = build(torch.optim.Muon), Probe(**MATRICES)
    opt.minimize(model(**gradients(MATRICES, 0, 0, 0)))
    momentum = opt.full_state(model.tall)["momentum_buffer"]
    _, (_, stock) = opt.unwrap()
    assert_equal(stock.state[model.tall], {"momentum_buffer": momentum})
    ours = halfstep.Muon(plain.parameters())
    ours.load_state_dict(stock.state_dict())
    assert_equal(
        halfstep.Optimizer(plain, ours, precision="bf16").full_state(plain.tall), {"momentum_buffer": momentum}
    )


def load_released(rule):
    """That release ran torch's own step on whole matrices. It saved these two steps on two ranks."""
    shapes = {"a": (3, 5), "b": (4, 2)}
    plain, model = Probe(**shapes), Probe(seed=1, **shapes)
    stock = torch.optim.Muon(plain.parameters(), lr=0.05)
    for step in range(2):
        plain(**{name: exact_gradient(shape, step) for name, shape in shapes.items()}).backward()
        stock_step(stock)
    opt = halfstep.Optimizer(model, rule(model.parameters()), precision="bf16", zero_stage=3)
    opt.load(Path(__file__).parents[1] / "data/muon_701b07d")
    assert opt.param_groups[0]["lr"] == 0.05
    for p, want in zip(model.parameters(), plain.parameters()):
        assert_close(opt.full_state(p), stock.state[want])
        assert_close(
            opt.full_param(p), want.detach(), 2 * 0.05 * ROUNDOFF["bf16"] * 4
        )  # CPUs round bf16 products apart


@pytest.mark.parametrize("rule", [halfstep.Muon, torch.optim.Muon], ids=["halfstep", "torch"])
def test_a_checkpoint_of_an_earlier_release_loads(ranks, rule):
    ranks.run(3, load_released, rule)


def test_a_momentum_that_warms_up_from_zero_is_kept():
    model, opt, _ = build(halfstep.Muon, max_grad_norm=None)
    for group in opt.param_groups[1:]:
        group["momentum"] = 0
    opt.minimize(model(**(given := gradients(MATRICES, 0, 0, 0))))
    assert_equal(opt.full_state(model.tall), {"momentum_buffer": given["tall"]})


def graphed(rule):
    def script(model, opt, graphed):
        step = graphed(graphing.plain_step(model, opt))
        for number in range(9):
            opt.param_groups[0].update(lr=0.01 / (1 + number), weight_decay=number / 10, ns_steps=5 - (number > 5))
            step(*graphing.data(number))

    def listed(groups, lr):
        return [rule(groups[:1], lr=lr), torch.optim.AdamW(groups[1:], lr=lr)]

    graphing.compare(script, replays=5, rule=listed, moments="packed")


@pytest.mark.parametrize(("world", "rule"), [(1, torch.optim.Muon), (2, halfstep.Muon)], ids=["torch", "halfstep"])
@pytest.mark.sampled(2)
def test_a_graph_follows_the_options(ranks, world, rule):
    ranks.run(world, graphed, rule, device="cuda")


def test_what_torchs_class_would_ignore_or_a_wrong_split_is_refused():
    model = Probe(a=(4, 6))
    wrap = partial(halfstep.Optimizer, model, precision="bf16")
    with pytest.raises(ValueError, match=r"'split'.*halfstep\.Muon"):
        wrap(torch.optim.Muon([{"params": [model.a], "split": [2, 2]}]))
    with pytest.raises(ValueError, match="add up to 4"):
        wrap(halfstep.Muon([{"params": [model.a], "split": [3, 3]}]))
    wrap(halfstep.Muon([{"params": [model.a], "split": [3, 3], "transposed": True}])).minimize(model.a.sum())


@pytest.mark.parametrize(
    ("rule", "key", "value", "words"),
    [
        (halfstep.Muon, "adjust_lr_fn", "rms", "match_rms_adamw"),
        (halfstep.Muon, "ns_coefficients", "polar", "polar_express"),
        (halfstep.Muon, "split", [3, 3], "add up to 4"),
        (torch.optim.Muon, "split", [2, 2], "halfstep.Muon"),
    ],
    ids=["scale", "coefficients", "split", "torch"],
)
def test_a_bad_option_that_is_set_later_is_refused_before_anything_moves(rule, key, value, words):
    def train(is_mistaken):
        model = Probe(a=(4, 6))
        opt = halfstep.Optimizer(model, rule([{"params": [model.a], "split": None}]), precision="bf16")
        opt.backward(model(a=exact_gradient((4, 6), 0)))
        if is_mistaken:
            before, opt.param_groups[0][key] = opt.param_groups[0][key], value
            with pytest.raises(ValueError, match=words):
                opt.step()
            opt.param_groups[0][key] = before
        opt.step()
        return opt.full_state(model.a) | {"weight": opt.full_param(model.a)}

    assert_equal(train(True), train(False))


def shaping_goes_astray():
    model, opt, _ = build(halfstep.Muon)
    opt.param_groups[-1]["split"] = [7, 4] if dist.get_rank() else [4, 7]
    with pytest.raises(RuntimeError, match="differ"):
        opt.minimize(model.fused.sum())
    model = Probe(a=(4, 6), b=(3,), c=(4, 4))
    opt = halfstep.Optimizer(model, [halfstep.Muon([model.a]), torch.optim.AdamW([model.b])], precision="bf16")
    with pytest.raises(ValueError, match="AdamW would ignore"):
        opt.add_param_group({"params": [model.c], "split": [2, 2]})


def test_a_split_that_differs_between_ranks_or_reaches_adamw_is_refused(ranks):
    ranks.run(2, shaping_goes_astray, strict=True)


def test_the_estimate_and_the_summary_count_one_momentum_and_a_bounded_batch():
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(5))).bfloat16()
    options = {"precision": "bf16", "bucket_mb": 2 * 64 * 64 * 4 / 2**20}
    planned = halfstep.estimate(model, optimizer="muon", **options)
    assert planned.on_device["optimizer state"] == (4 * 4 + 8) * 64 * 64
    assert planned.total == (4 * 10 + 14 + 2 * 18) * 64 * 64
    assert (
        halfstep.estimate(model, lambda net: net(torch.ones(1, 64)).sum(), optimizer="muon", **options).total
        == planned.total
    )
    held, _ = summary_rows(halfstep.Optimizer(model, halfstep.muon_with_adamw(model, 0.1), **options))
    assert (held["optimizer state"], held["Muon's batch, in step()"]) == (24 * 64 * 64, 2 * 27 * 64 * 64)
