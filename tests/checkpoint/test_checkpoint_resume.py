"""A resumed run is the unbroken one: bit for bit on its own layout, and within rounding on any other."""

import warnings

import pytest
import torch
import torch.distributed as dist
from harness import device
from internals import as_on_nccl
from reference import (
    Probe,
    assert_close,
    assert_equal,
    batch,
    exact_gradient,
    masters,
    mlp,
    stock_step,
    two_groups,
    weights,
)
from small import NARROW, rank_and_world
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.functional import mse_loss

import halfstep


def scheduled_run(seed, precision, storage, **settings):
    model = mlp(seed, sizes=(6, 9, 3)).to(device)
    stock = torch.optim.AdamW(two_groups(model, weight_decay=0.0), lr=0.02)
    scale = halfstep.LossScale(init_scale=256, growth_interval=4, backoff_after=2) if precision == "fp16" else None
    opt = halfstep.Optimizer(
        model, stock, precision=precision, storage=storage, loss_scale=scale, bucket_mb=1e-4, **settings
    )
    return model, opt, torch.optim.lr_scheduler.ExponentialLR(opt, 0.9)


def scheduled_steps(model, opt, scheduler, steps, overflows):
    history = []
    for step in steps:
        x, y = (t.to(device) for t in batch(step, rank_and_world()[0]))
        loss = mse_loss(model(x), y) * (float("inf") if step in overflows else 1)
        report = opt.minimize(loss, weight=1000.0 + step)
        if not report.skipped:
            scheduler.step()
        history.append((report.skipped, report.loss_scale, opt.param_groups[0]["lr"]))
    return history


def resumes_exactly(path, precision, storage, overflows, steps=10, **settings):
    model, opt, scheduler = scheduled_run(0, precision, storage, **settings)
    scheduled_steps(model, opt, scheduler, range(steps), overflows)
    opt.save(path, extra=scheduler.state_dict())
    expected = scheduled_steps(model, opt, scheduler, range(steps, 2 * steps), overflows)

    other, resumed, scheduler = scheduled_run(1, precision, storage, **settings)
    scheduler.load_state_dict(resumed.load(path))
    assert scheduled_steps(other, resumed, scheduler, range(steps, 2 * steps), overflows) == expected
    assert_equal(masters(resumed, other), masters(opt, model))
    assert_equal(weights(other), weights(model))
    assert_equal(*(list(one.unwrap()[1].state.values()) for one in (resumed, opt)))


@pytest.mark.parametrize(
    ("precision", "storage", "overflows", "stage"),
    [
        ("fp32", "master", (), 1),
        ("bf16", "master", (9,), 2),
        ("bf16", "stochastic", (9,), 1),
        ("bf16", "fp32", (), 0),
        ("fp16", "master", (9, 10), 1),  # the first of the two overflows that shrink the scale is saved
        ("fp16", "master", (6, 7), 0),  # saved two steps into the growth interval
        ("fp16", "stochastic", (8, 9), 2),
    ],
)
@pytest.mark.sampled(3)
def test_resumes_bit_for_bit(ranks, tmp_path, precision, storage, overflows, stage):
    ranks.run(2, resumes_exactly, tmp_path, precision, storage, overflows, zero_stage=stage, overlap_gather=stage == 2)


def test_resumes_without_a_process_group(ranks, tmp_path):
    ranks.run(0, resumes_exactly, tmp_path / "a" / "b", "bf16", "master", ())


@pytest.mark.cuda
def test_resumes_on_a_gpu(ranks, tmp_path):
    ranks.run(2, as_on_nccl, resumes_exactly, tmp_path, "fp16", "master", (1,), steps=2, device="cuda")


SHAPES = {
    "embed": (6, 5),
    "column": (7, 4),
    "row": (4, 6),
    "norm": (9,),
    "late": (5, 3),
    "scalar": (),
    "deep": (4, 3, 3, 3),
}
STAGES = (("embed", "column", "norm", "scalar"), ("head", "row", "late", "deep"))
LEGS = [
    ({"dp": 2}, {"precision": "bf16"}),
    ({"dp": 1}, {"precision": "fp32"}),
    ({"dp": 3}, {"precision": "fp16", "loss_scale": 16, "zero_stage": 2}),
    ({"dp": 4}, {"precision": "bf16", "storage": "fp32", "zero_stage": 0}),
    ({"dp": 2, "tp": 2}, {"precision": "bf16"}),
    ({"dp": 2, "pp": 2}, {"precision": "bf16", "tied": [("embed", "head")]}),
    ({"dp_replicate": 2, "dp_shard": 2}, {"precision": "bf16"}),
]
RULES = {
    "fused": lambda groups: torch.optim.AdamW(groups, lr=0.05, amsgrad=True),
    "stock": lambda groups: torch.optim.NAdam(groups, lr=0.05),
}


def tied_probe(seed):
    model = Probe(seed, **SHAPES)
    model.head = model.embed
    model.frozen = nn.Parameter(torch.arange(8.0) + seed, requires_grad=False)
    return model


def dictated(step):
    """`late` has no state until the leg with tp."""
    shapes = SHAPES | {"head": SHAPES["embed"]}
    return {n: exact_gradient(s, step, i) for i, (n, s) in enumerate(shapes.items()) if n != "late" or step >= 4}


def leg(path, number, rule):
    dims, settings = LEGS[number]
    mesh = init_device_mesh("cpu", tuple(dims.values()), mesh_dim_names=tuple(dims))
    model, gradients = tied_probe(seed=number), dictated(number)
    if number % 2 == 0:
        model.deep.data = model.deep.data.contiguous(memory_format=torch.channels_last)
        model.late.data = model.late.data.t().contiguous().t()
    if "tp" in dims:
        tp = mesh["tp"].get_local_rank()
        model.column = nn.Parameter(distribute_tensor(model.column.data, mesh["tp"], [Shard(0)]))
        model.row = nn.Parameter(model.row.data.chunk(2, 1)[tp].clone())
        model.frozen = nn.Parameter(model.frozen.data.chunk(2)[tp].clone(), requires_grad=False)
        gradients |= {"column": gradients["column"].chunk(2)[tp], "row": gradients["row"].chunk(2, 1)[tp]}
        settings = settings | {"placements": {"row": {"tp": Shard(1)}, "frozen": {"tp": Shard(0)}}}
    if "pp" in dims:
        for name in STAGES[1 - mesh["pp"].get_local_rank()]:
            delattr(model, name)
            gradients.pop(name, None)
    stock = RULES[rule](two_groups(model, lr=0.02 if number == 0 else 7.0))
    opt = halfstep.Optimizer(model, stock, mesh=mesh, bucket_mb=(number + 1) * 5e-5, **NARROW | settings)
    strides = [p.stride() for p in model.parameters()]
    if number:
        assert opt.load(path) == (number - 1, 0)
    local = {name: getattr(p, "to_local", p.clone)() for name, p in model.named_parameters(remove_duplicate=False)}
    opt.minimize(sum((local[name].float() * gradient).sum() for name, gradient in gradients.items()))
    opt.check_replicas()
    opt.save(path, extra=(number, dist.get_rank()))
    assert [p.stride() for p in model.parameters()] == strides
    return opt.export()


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.sampled(2)
def test_moves_through_world_sizes_meshes_and_precisions(ranks, tmp_path, rule):
    plain = tied_probe(seed=0)
    stock = RULES[rule](two_groups(plain, lr=0.02))
    for number, (dims, _) in enumerate(LEGS):
        world = torch.Size(dims.values()).numel()
        exported, *others = ranks.run(world, leg, tmp_path, number, rule, strict=rule == "stock")
        plain(**dictated(number)).backward()
        stock_step(stock)
        assert_close(exported, dict(plain.state_dict()))
        assert not any(others)


def global_batch_of_twelve(path, steps, load=None):
    rank, world = rank_and_world()
    model = mlp(seed=steps.start)
    opt = halfstep.Optimizer(model, torch.optim.AdamW(model.parameters(), lr=0.01), precision="fp32", max_grad_norm=0.5)
    if load:
        opt.load(load)
    for step in steps:
        x, y = (t.chunk(world)[rank] for t in batch(step, rows=12))
        opt.minimize(mse_loss(model(x), y))
    opt.save(path)
    return weights(model)


def test_a_real_model_continues_on_other_numbers_of_ranks(ranks, tmp_path):
    plain = mlp()
    stock = torch.optim.AdamW(plain.parameters(), lr=0.01)
    for step in range(6):
        x, y = batch(step, rows=12)
        mse_loss(plain(x), y).backward()
        stock_step(stock, 0.5)
    ranks.run(2, global_batch_of_twelve, tmp_path / "first", range(3))
    for world in (1, 3, 4):
        for got in ranks.run(world, global_batch_of_twelve, tmp_path / "second", range(3, 6), tmp_path / "first"):
            assert_close(got, weights(plain))


def experts(path, step, ep):
    rank, world = rank_and_world()
    mesh = init_device_mesh("cpu", (world // ep, ep), mesh_dim_names=("dp", "ep"))
    model = Probe(step, dense=(5,), stacked=(2, 3, 4), expert0=(6,), expert1=(6,))
    gradients = {name: exact_gradient(p.shape, step, i) for i, (name, p) in enumerate(model.named_parameters())}
    if ep > 1:
        delattr(model, f"expert{1 - rank % ep}")
        model.stacked = nn.Parameter(model.stacked.data[rank % ep, None].clone())
        gradients["stacked"] = gradients["stacked"][rank % ep, None]
    placements = {"stacked": {"ep": Shard(0)}} if ep > 1 else None
    stock = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    opt = halfstep.Optimizer(model, stock, precision="bf16", storage="master", mesh=mesh, placements=placements)
    if step:
        opt.load(path)
    opt.minimize(model(**{n: gradients[n] * (1 if n == "dense" else ep) for n, _ in model.named_parameters()}))
    opt.save(path)
    return opt.export(rank0_only=False)


def test_experts_move_between_ranks(ranks, tmp_path):
    plain = Probe(0, dense=(5,), stacked=(2, 3, 4), expert0=(6,), expert1=(6,))
    stock = torch.optim.SGD(plain.parameters(), lr=0.1, momentum=0.9)
    for step, (world, ep) in enumerate([(4, 2), (1, 1), (2, 2)]):
        plain(**{n: exact_gradient(p.shape, step, i) for i, (n, p) in enumerate(plain.named_parameters())}).backward()
        stock_step(stock)
        for exported in ranks.run(world, experts, tmp_path, step, ep):
            assert_close(exported, weights(plain))


class Counting(torch.optim.Optimizer):
    """Keeps a count under a key that is not a parameter."""

    def __init__(self, params):
        super().__init__(params, {"shape": torch.tanh})

    @torch.no_grad()
    def step(self):
        self.state["k"] = self.state.get("k", 0) + 1
        for p in self.param_groups[0]["params"]:
            p.sub_(self.param_groups[0]["shape"](p.grad) / self.state["k"])


WHOLE_RULES = {
    "muon": lambda m: [torch.optim.Muon([m.a, m.b], lr=0.05), torch.optim.AdamW([m.c], lr=0.05)],
    "adafactor": lambda m: [torch.optim.Adafactor(m.parameters(), lr=0.05)],
    "lbfgs": lambda m: [torch.optim.LBFGS(m.parameters(), lr=0.1, max_iter=2)],
    "counting": lambda m: [Counting(m.parameters())],
}


def bowl(model):
    return sum((p**4).sum() for p in model.parameters()) / 16


def whole_rule_legs(path, step):
    results = {}
    for name, make in WHOLE_RULES.items():
        model = Probe(step, a=(6, 5), b=(3, 7), c=(4,))
        with warnings.catch_warnings(action="ignore"):
            opt = halfstep.Optimizer(model, make(model), precision="fp32")
        if step:
            opt.load(path / name)

        def closure(opt=opt, model=model):
            opt.backward(loss := bowl(model))
            return loss

        opt.step(closure)
        opt.save(path / name)
        results[name] = weights(model)
    return results


def test_rules_that_need_whole_tensors_move_too(ranks, tmp_path):
    *_, last = (ranks.run(world, whole_rule_legs, tmp_path, step) for step, world in enumerate((2, 1, 4)))
    for name, make in WHOLE_RULES.items():
        plain = Probe(0, a=(6, 5), b=(3, 7), c=(4,))
        optimizers = make(plain)

        def closure(plain=plain):
            plain.zero_grad()
            (loss := bowl(plain)).backward()
            return loss

        for _ in range(3):
            closure()
            for stock in optimizers:
                stock.step(*[closure] * (name == "lbfgs"))
        assert_close([got[name] for got in last], [weights(plain)] * 4)


def one_element(path):
    results = []
    for rule in (torch.optim.Adam, torch.optim.RMSprop):
        for step in range(2):
            model = Probe(step, w=(1,), nothing=(0, 3))
            opt = halfstep.Optimizer(
                model, rule(model.parameters()), precision="fp16", storage="master", loss_scale=8, max_grad_norm=0.3
            )
            if step:
                opt.load(path)
            opt.minimize(model(w=torch.tensor([0.25 + step])))
            opt.save(path)
        results.append(opt.full_param(model.w))
    return results


def test_ranks_that_own_nothing_take_part(ranks, tmp_path):
    expected = []
    for rule in (torch.optim.Adam, torch.optim.RMSprop):
        plain = Probe(0, w=(1,))
        stock = rule(plain.parameters())
        for step in range(2):
            plain(w=torch.tensor([0.25 + step])).backward()
            stock_step(stock, 0.3)
        expected.append(plain.w.detach())
    assert_close(ranks.run(4, one_element, tmp_path), [expected] * 4, 1e-6)
