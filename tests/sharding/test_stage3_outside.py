"""Weights that are used or edited outside their unit's call, and results that leave a unit by other ways.

Each script runs on the wrapped model and on a plain copy.
"""

import copy
import io
import types
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import device
from internals import nccl_branches
from probes import says
from reference import assert_close, weights
from sharded_models import Block, Net, Twins, build, is_shard, loss_of
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import halfstep


def values(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def train(twins, loss, steps=1, backward=None):
    """`loss(model, x)`, with other inputs on each rank."""
    rank, ranks = twins.data
    for step in range(steps):
        (backward or twins.opt.backward)(loss(twins.model, values(2, 7, seed=9 * step + rank).to(device)))
        for source in range(ranks):
            (loss(twins.plain, values(2, 7, seed=9 * step + source)) / ranks).backward()
        twins.finish()


def seeded(make, **settings):
    torch.manual_seed(0)
    with nccl_branches() if device.type == "cuda" else nullcontext():
        return Twins(make(), **settings)


# Edits


def like(p):
    return values(*p.shape).to(p.device)


def swap_and_restore(p):
    old = p.data
    p.data = like(p)
    p.data = old + p.data


def keep_a_view(p):
    row = p.data[-1]
    p.data.mul_(0.5)
    row.add_(row)


EDITS = [
    lambda p: setattr(p, "data", like(p)),
    lambda p: setattr(p, "data", p.data * 0.9),
    lambda p: p.data.copy_(like(p)),
    lambda p: p.data.mul_(like(p) > 0),
    lambda p: p.data[-1].zero_(),
    lambda p: p.data.view(-1)[::3].fill_(0.25),
    lambda p: p.data.__setitem__(p.data.abs() > 1, 0.5),
    lambda p: p.data.div_(p.data.norm()),
    lambda p: p.data.chunk(2, -1)[1].neg_(),
    lambda p: nn.init.normal_(p, generator=torch.Generator().manual_seed(1)),
    lambda p: torch._foreach_lerp_([p.data], [like(p)], 0.5),
    swap_and_restore,
    keep_a_view,
]


def editing(gathered):
    twins = Twins()
    twins.model.blocks[0].down.requires_grad_(False), twins.plain.blocks[0].down.requires_grad_(False)
    for edit in EDITS:
        for model in (twins.model, twins.plain):
            if gathered:
                loss_of(model, 0)  # no backward follows, so the root stays gathered
            for p in (model.row, model.embed.weight, model.blocks[0].down.weight, model.blocks[1].up.bias):
                edit(p)
        twins.validate().check()
    with twins.opt.temporary_weights():
        if gathered:
            loss_of(twins.model, 0)
        for p in twins.model.parameters():
            p.data = like(p)
    twins.step()


@pytest.mark.parametrize("gathered", [False, True])
def test_edits_give_the_plain_weights(ranks, gathered):
    ranks.run(3 - gathered, editing, gathered)


class Constrained(Block):
    def forward(self, x):
        self.up.weight.data *= (values(11, 7) > 0).to(x.device)
        self.down.weight.data = self.down.weight.data.renorm(2, 0, 0.4)
        with torch.no_grad():
            self.up.bias.clamp_(-0.1, 0.1)
        return super().forward(x)


def editing_within_a_pass():
    twins = seeded(partial(Net, Constrained)).step().step().step(micro_batches=2)
    for model, backward in ((twins.model, twins.opt.backward), (twins.plain, torch.Tensor.backward)):
        loss = loss_of(model, 0)
        held, aliases = model.row, [p.data for p in model.parameters()]
        aliases[-1].mul_(0.5), aliases[0].add_(1)
        backward(loss)
        held.data.mul_(0.5)  # it has been freed by now
    twins.finish()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_edits_within_a_forward_or_before_its_backward_are_kept(ranks, device):
    ranks.run(2, editing_within_a_pass, device=device)


def refusing():
    twins, rank = Twins(), dist.get_rank()
    model, weight = twins.model, twins.model.blocks[0].up.weight
    with says("'blocks.0.up.weight'", "same values", "full_param"):
        weight.data.add_(values(11, 7, seed=rank))
    with says("a use of 'blocks.0.up.weight'", "export"):
        twins.opt.export() if rank else weight.data.norm()
    with says("shape", "unwrap"):
        weight.data = values(3, 7)
    with says("tolist", "full_param"):
        weight.tolist()
    for layer in (model.blocks[1].down, model.head):
        shard = layer.weight
        loss_of(model, 0)
        layer.weight = nn.Parameter(values(*shard.shape))
        model.zero_grad()
        with says("was replaced", ".data", "unwrap"):
            loss_of(model, 0)
        layer.weight = shard
    twins.step()
    loss_of(model, 0)
    if rank:  # a row that the other rank holds
        model.row.data.zero_()
    with says("edited differently"):
        twins.opt.export()
    twins.step()


def test_what_only_some_ranks_do_to_a_weight_is_refused(ranks):
    ranks.run(2, refusing)


def mixing(name):
    twins, use = Twins(), MIXING[name]
    weight, number = twins.model.blocks[0].up.weight, dist.get_rank()
    with says("'blocks.0.up.weight'", "same numbers"):
        use(weight, number), twins.opt.export()
    for _ in range(2):  # after which only a checksum is compared
        twins.opt.minimize(loss_of(twins.model, 0))
    with says("DETAIL"):
        use(weight, number), twins.opt.export()


MIXING = {
    "scaled": lambda p, number: p.data.mul_(number),
    "column": lambda p, number: p.data[:, 0].fill_(number),
    "own row": lambda p, number: p.data[number].zero_(),
    "own chunk": lambda p, number: p.data.t().chunk(2)[number].neg_(),
    "from own row": lambda p, number: p.data[2].copy_(p.data[number]),
    "one rank": lambda p, number: number or p.data.zero_(),
    "threshold": lambda p, number: p.data > number,
}


@pytest.mark.parametrize("name", MIXING)
def test_numbers_that_differ_between_ranks_are_refused(ranks, name):
    ranks.run(2, mixing, name)


def communicating():
    twins = Twins()
    dist.broadcast(twins.model.row.data, 0)
    with says("'row'", "allreduce", "full_param"):
        dist.all_reduce(twins.model.row.data)
    twins.step()


def test_a_collective_that_would_write_to_a_shard_is_refused(ranks):
    ranks.run(2, communicating)


def holding_aliases():
    twins, seen = Twins(), []
    for model, backward in ((twins.model, twins.opt.backward), (twins.plain, torch.Tensor.backward)):
        loss = loss_of(model, 0)
        seen.append([model.row.data, model.head.weight.detach()])
        model.embed.weight.detach().numpy()  # which forbids resizing its memory
        backward(loss)
    twins.finish()
    assert type(seen[0][0]) is not torch.Tensor  # or reading it would end the process
    for model, (row, _) in zip((twins.model, twins.plain), seen):
        row.mul_(0.5)
        loss_of(model, 0)
        row.add_(1)  # it has memory again
    twins.step()
    assert_close(*([alias.sum() for alias in aliases] for aliases in seen))


def test_an_alias_of_a_gathered_weight_outlives_its_memory(ranks):
    ranks.run(2, holding_aliases)


def merging(folder):
    twins = Twins(build("lora")).step()
    for model in (twins.model, twins.plain):
        model.merge_adapter()
    twins.validate().check()
    with says("unmerge_adapter"):
        twins.opt.load_weights(folder)
    for model in (twins.model, twins.plain):
        model.unmerge_adapter()
    twins.step()
    for model in (twins.model, twins.plain):
        model.merge_and_unload(safe_merge=True)
    assert_close(twins.opt.export(rank0_only=False), dict(twins.plain.state_dict()))
    assert_close(weights(twins.opt.unwrap()[0]), weights(twins.plain))


def test_merged_adapters_reach_the_export(ranks, tmp_path):
    build("llama").save_pretrained(tmp_path)
    ranks.run(2, merging, tmp_path)


# Reading


def follow_as_trl_does(targets, params):
    for target, p in zip(targets, params):
        target.data.mul_(0.4).add_(p.data, alpha=0.6)


@torch.no_grad()
def follow_as_diffusers_does(targets, params):
    for target, p in zip(targets, params):
        target.sub_(0.3 * (target - p))
    torch._foreach_sub_(targets, torch._foreach_sub(targets, params), alpha=0.3)


def following():
    twins = Twins()
    teachers = [[p.detach() for p in build(seed=1).parameters()] for _ in range(2)]
    shadows = [[p.clone().detach() for p in model.parameters()] for model in (twins.model, twins.plain)]
    for follow in (follow_as_trl_does, follow_as_diffusers_does):
        twins.step()
        for model, *followers in zip((twins.model, twins.plain), teachers, shadows):
            for targets in followers:
                follow(targets, list(model.parameters()))
    assert_close(*teachers)
    assert_close([s.full_tensor() if is_shard(s) else s for s in shadows[0]], shadows[1])
    assert sum(map(is_shard, shadows[0])) == sum(map(is_shard, twins.model.parameters())) > 0
    with torch.inference_mode():
        assert_close(*(F.linear(values(2, 7), model.head.weight.data) for model in (twins.model, twins.plain)))

    torch.save(twins.model.state_dict(), file := io.BytesIO())
    twins.model.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    twins.step()
    assert_close(*(copy.deepcopy(model.head)(values(2, 7)) for model in (twins.model, twins.plain)))
    assert f"{twins.model.head.weight[0, 1]:.3f}" == f"{twins.plain.head.weight[0, 1]:.3f}"


def test_a_teacher_and_an_average_follow_the_weights(ranks):
    ranks.run(2, following)


# Gradients


def whole_pass(model, x):
    return model(torch.tensor([[1, 2, 5]], device=x.device) + (x[0, 0] > 0))


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.t()

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight, grad.t() @ x


OUTSIDE = [
    lambda model, x: model.blocks[1].forward(model.blocks[0].forward(x)).square().mean(),
    lambda model, x: model.blocks[0].up(x).square().mean() + whole_pass(model, x),
    lambda model, x: (x * model.row).square().mean() + whole_pass(model, x),
    lambda model, x: whole_pass(model, x) + x.mean() * sum(p.square().sum() for p in model.parameters()),
    lambda model, x: whole_pass(model, x).detach() * (x * model.row).square().mean(),
    lambda model, x: Product.apply(x, model.blocks[1].up.weight).square().mean(),
    lambda model, x: model.blocks[0](model.blocks[0].forward(x))[:, :3].mul(model.embed.weight[2, :3]).mean(),
]


def using():
    twins = seeded(Net)
    for loss in OUTSIDE:
        train(twins, loss)
    train(twins, OUTSIDE[0], backward=torch.Tensor.backward)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_weights_train_outside_their_units_call(ranks, device):
    ranks.run(2, using, device=device)


def with_tp():
    def prepare(model):
        for block in model.blocks:
            parallelize_module(block, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    twins = seeded(
        partial(Net, partial(Block, hidden=10)), prepare=prepare, data=(mesh["dp"].get_local_rank(), 2), mesh=mesh
    )
    train(twins, OUTSIDE[3])
    for model in (twins.model, twins.plain):
        model.blocks[0].up.weight.data[3:8] = 0.1
        model.blocks[1].register_forward_pre_hook(
            lambda block, _: block.down.weight.data.clamp_(-0.2, 0.2) is None or None
        )
    twins.step()
    with says("'blocks.0.up", "shard_units"):
        twins.model.blocks[0].forward(values(2, 7))


def test_weights_that_are_split_along_tp(ranks):
    ranks.run(4, with_tp)


def differentiating():
    twins = Twins().step()
    x = values(2, 7, seed=dist.get_rank())
    for loss in (whole_pass, OUTSIDE[1], OUTSIDE[0]):
        got, right = (
            torch.autograd.grad(loss(model, x), list(model.parameters()), allow_unused=True)
            for model in (twins.model, twins.plain)
        )
        torch.testing.assert_close(got, right)
    with says("allow_unused"):
        torch.autograd.grad(OUTSIDE[0](twins.model, x), twins.model.row)
    twins.step()
    if torch.__version__ >= "2.13":  # an earlier backward does not ask its inputs
        whole_pass(twins.model, x).backward(inputs=[twins.model.blocks[1].up.weight])
        assert list(twins.opt.grad_norms()) == ["blocks.1.up.weight"]


def test_autograd_grad_gives_a_ranks_own_gradients(ranks):
    ranks.run(2, differentiating)


# Results


class Leaking(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.first, self.second, self.wrap = nn.Linear(7, 7), nn.Linear(7, 7), wrap

    def forward(self, x):
        self.kept = self.first(x).tanh()
        return self.wrap(self, self.second(self.kept[None]))


class Chain(nn.Module):
    def __init__(self, wrap, unwrap):
        super().__init__()
        self.blocks, self.unwrap = nn.ModuleList(Leaking(wrap) for _ in range(3)), unwrap

    def forward(self, x):
        for block in self.blocks:
            x = self.unwrap(block(x))
        return x.square().mean()


def by_output(model, x):
    return model(x)


def by_attribute(model, x):
    model(x)
    return model.blocks[1].kept.square().mean()


def by_hook(model, x):
    seen = []
    with model.blocks[1].first.register_forward_hook(lambda *args: seen.append(args[2])):
        model(x)
    return seen[0].square().mean()


def boxed(_, y):
    return types.SimpleNamespace(values=[y])


RESULTS = [
    (boxed, lambda box: box.values[0], by_output),
    (boxed, lambda box: box.values[0].add_(1), by_output),
    (lambda _, y: (y, None), lambda pair: pair[0].add_(1), by_output),
    (lambda block, y: (y, block.first.bias), lambda pair: pair[0] * pair[1], by_output),
    (lambda block, y: boxed(block, (y, block.first.weight[0])), lambda box: torch.mul(*box.values[0]), by_output),
    (lambda _, y: y, lambda y: y, by_attribute),
    (lambda _, y: y, lambda y: y, by_hook),
]


def leaving():
    for wrap, unwrap, loss in RESULTS:
        twins = seeded(partial(Chain, wrap, unwrap))
        assert is_shard(twins.model.blocks[0].first.weight)
        train(twins, loss, steps=2, backward=torch.Tensor.backward)
        with torch.no_grad():
            assert_close(twins.model(values(2, 7)), twins.plain(values(2, 7)))

    def by_closure(model, x):
        model(x)
        return seen[-2].square().mean()

    seen, make = [], partial(Chain, lambda _, y: seen.append(y) or y + 1, lambda y: y)
    with says("blocks.1", "dataclass", "shard_units"):
        train(seeded(make), by_closure)
    train(seeded(make, shard_units=[]), by_closure)


def test_results_may_leave_a_unit_by_other_ways(ranks):
    ranks.run(2, leaving)


class Collecting(Leaking):
    def forward(self, x, state):
        state["losses"].append(self.second(x).square().mean())
        state["x"] = self.first(x)


class Collector(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Collecting(None) for _ in range(3))

    def forward(self, x):
        state = {"x": x, "losses": []}
        for block in self.blocks:
            block(state["x"], state=state)
        assert len(state["losses"]) == 3
        return sum(state["losses"], state["x"].mean())


def collecting():
    train(seeded(Collector), by_output, steps=2)


def test_a_block_may_write_to_lists_and_dicts_among_its_arguments(ranks):
    ranks.run(2, collecting)


def shard_as_data():
    model, teacher = nn.Linear(4, 4), nn.Linear(4, 4)
    opt = halfstep.Optimizer(model, torch.optim.SGD(model.parameters()), precision="fp32", zero_stage=3)
    with pytest.raises(RuntimeError, match="copy_"):
        teacher.weight.data = model.weight.data.clone()
    teacher.weight.data.copy_(model.weight.data)
    assert torch.equal(teacher.weight, opt.full_param(model.weight))


def test_a_shard_cannot_become_a_plain_tensors_data(ranks):
    ranks.run(2, shard_as_data)
