"""Advice about ranks that disagree and about meshes, followed in the job that drew it."""

import pytest
import torch
import torch.distributed as dist
from following import Pair, momentum, one_group, probe, says, wrap
from meshes import Stage, make_mesh
from reference import Probe, assert_close, batch, masters, stock_step, twin, weights
from small import STAGES
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor


def construction(rank, folder):
    def limited(model, limit=0.1):
        return momentum([{"params": [model.a]}, {"params": [model.b], "clip_grad_norm": limit}])

    model = probe()
    with says("Pass the same arguments on every rank"):
        wrap(model, zero_stage=rank)
    with says("Pass mesh_dim_names from", "'dp'"):
        wrap(model, mesh=init_device_mesh("cpu", (2,)))
    mesh = make_mesh(dp=2, tp=1)
    with says("Pass the whole mesh, not a slice"):
        wrap(model, mesh=mesh["tp"])
    with says("Give every mesh in the list the same pipeline dimension"):
        wrap(model, mesh=[mesh, make_mesh(pp=2)])
    with says("give every rank the same groups"):
        wrap(model, limited(model, 1 + rank))
    Pair(model, limited, mesh=[mesh, make_mesh(dp=2)]).train()

    with says("Build the same model on every rank"):
        wrap(Probe(a=(2, 3), b=(3,)) if rank else Probe(a=(2, 3)))
    with says("Pass the plain model"):
        wrap(ddp := nn.parallel.DistributedDataParallel(probe()))
    model = ddp.module
    del ddp
    Pair(model).train()


def calls_and_options(rank, folder):
    pair = Pair().train(1)
    pair.opt.backward(pair.loss())
    with says("on every rank, in the same order"):
        pair.opt.grad_norms() if rank else pair.opt.step()
    pair.opt.grad_norms()
    pair.opt.param_groups[0]["lr"] = 0.25 + rank
    with says("Edit param_groups", "alike on every rank", "opt.last_step.loss"):
        pair.opt.step()
    pair.opt.param_groups[0]["lr"] = 0.25
    pair.opt.step()
    pair.check()
    losses = [None, None]
    dist.all_gather_object(losses, pair.opt.last_step.loss)
    assert losses[0] == losses[1]


def discarding(rank, folder):
    def attempt(discards, **first):
        pair.opt.backward(pair.loss() * (100 if discards else 0), **first)
        if discards:
            pair.opt.zero_grad()
        pair.opt.minimize(pair.loss())

    for stage in STAGES:
        pair = Pair(zero_stage=stage, bucket_mb=1e-5).train()
        with says("Call zero_grad() at the same point on every rank or, with zero_stage 0 or 1, pass sync=False"):
            attempt(rank == 1)
        attempt(True)
        pair.check()
        if stage < 2:
            attempt(rank == 1, sync=False)
            pair.check()


@torch.no_grad()
def fill(model, value):
    model.b.fill_(value)


def editing(rank, folder):
    pair = Pair().train()
    fill(pair.model, rank)
    with says("Make the same edit on every rank", "inside opt.temporary_weights()"):
        pair.opt.minimize(pair.loss())
    fill(pair.model, 2)
    edited = pair.opt.full_param(pair.model.b)
    assert (edited - 2).abs().max() <= 2**-7  # the low bits that stay
    pair.plain.b.data.copy_(edited)
    pair.opt.zero_grad()
    pair.train(1)
    with pair.opt.temporary_weights():
        fill(pair.model, rank)
    pair.train(1)


def saving(rank, folder):
    import torch.distributed.checkpoint as dcp

    pair = Pair().train()
    with says("Pass the same on every rank"):
        pair.opt.save(folder / "run", trainable_only=bool(rank))
    with says("Pass the same", "on every rank"):
        pair.opt.save(folder / f"rank {rank}")
    with says("Call opt.save(path) on every rank, or give the optimizer to torch.distributed.checkpoint.save"):
        torch.save(pair.opt.state_dict(), folder / f"{rank}.pt")
    pair.opt.save(folder / "run")
    Pair().opt.save(folder / "other")
    with says("Pass the same path on every rank"):
        pair.restart().load(folder / ("run", "other")[rank])
    pair.opt.load(folder / "run")
    pair.train()
    dcp.save({"opt": pair.opt}, checkpoint_id=folder / "dcp")
    dcp.load({"opt": pair.restart()}, checkpoint_id=folder / "dcp")
    pair.train()


class Own(torch.optim.SGD):
    pass


def placing(rank, folder):
    """`w` is split by hand along tp, and each rank has a term of the gradient of `b`."""
    mesh, right = make_mesh(tp=2), {"w": {"tp": Shard(0)}, "b": {"tp": Partial()}}

    def build():
        model = Probe(w=(2,), b=(3,))
        model.w.data.fill_(rank)
        model.b.data.zero_()
        return model

    def own(model):
        return Own(model.parameters(), lr=0.25)

    def trains(model, rule=one_group, **settings):
        opt = wrap(model, rule(model), mesh=mesh, placements=right, **settings)
        opt.minimize(model(w=1.0, b=1.0 + rank))
        assert_close(opt.full_param(model.w), torch.tensor([0.0, 0, 1, 1]) - 0.25)
        assert_close(opt.full_param(model.b), torch.full((3,), -0.75))
        opt.check_replicas()

    for advice, wrong in (
        ("say so in `placements`", {"placements": None}),
        ("placements must look like", {"placements": {"w": Shard(0)}}),
        ("Pass `mesh`, and use its dimensions' names", {"mesh": None}),
        ("Narrow them", {"placements": right | {"*": {"tp": Shard(0)}}}),
        ("name another dimension", {"placements": right | {"w": {"tp": Shard(1)}}}),
        ("Use Shard(d), Replicate() or Partial()", {"placements": right | {"b": {"tp": Partial("max")}}}),
    ):
        model = build()
        with says(advice):
            wrap(model, **{"mesh": mesh, "placements": right} | wrong)
        trains(model)

    for way in ({}, {"rule": own, "update_scope": "element"}):
        model = build()
        with says("Use an element-wise optimizer for what is split or, if this is one, pass update_scope='element'"):
            wrap(model, own(model), mesh=mesh, placements=right)
        trains(model, **way)

    model = build()
    opt = wrap(model, mesh=mesh, placements={"w": right["w"]})
    opt.minimize(model(w=1.0, b=1.0 + rank))
    with says("as Partial() in `placements`"):
        opt.check_replicas()
    trains(build())


def dtensors(rank, folder):
    mesh, model = make_mesh(tp=2), nn.Module()
    model.w = nn.Parameter(distribute_tensor(torch.ones(4), mesh, [Shard(0)]))
    model.b = nn.Parameter(DTensor.from_local(torch.ones(3), mesh, [Partial()]))
    with says("Pass the whole mesh as `mesh`"):
        wrap(model)
    with says("Redistribute it to Replicate()"):
        wrap(model, mesh=mesh)
    model.b = nn.Parameter(model.b.detach().redistribute(placements=[Replicate()]))
    model.plain = nn.Parameter(torch.ones(2))
    with says("Narrow the pattern to plain tensors"):
        wrap(model, mesh=mesh, placements={"*": {"tp": Replicate()}})
    opt = wrap(model, precision="fp32", mesh=mesh, placements={"plain": {"tp": Replicate()}})
    opt.minimize(model.w.full_tensor().sum() + model.b.full_tensor().sum())
    assert_close([opt.full_param(model.w), opt.full_param(model.b)], [torch.full((4,), 0.75), torch.full((3,), 1.75)])


def stages(rank, folder):
    def moved(model, **settings):
        (p,), opt = model.parameters(), wrap(model, mesh=mesh, **settings)
        opt.minimize(p.float().sum() * (1 + rank))
        return (Probe(w=(2,)).w.detach() - opt.full_param(p)).tolist()

    mesh, name = make_mesh(pp=2), ("embed", "head")[rank]
    with says("Keep the whole model's names in each stage", "pass tied=[('w', 'w')]"):
        wrap(model := Probe(w=(2,)), mesh=mesh)
    assert moved(model, tied=[("w", "w")]) == pytest.approx([0.75] * 2)
    assert moved(Probe(**{name: (2,)})) == pytest.approx([0.25 * (1 + rank)] * 2)
    with says("Use the whole model's names"):
        wrap(model := Probe(**{name: (2,)}), mesh=mesh, tied=[("embed", "output")])
    assert moved(model, tied=[("embed", "head")]) == pytest.approx([0.75] * 2)

    mesh, model = make_mesh(dp=2), Probe(embed=(2,), head=(2,))
    with says("within a rank, assign one parameter to both modules"):
        wrap(model, tied=[("embed", "head")])
    if rank:
        model.head = model.embed
    with says("Tie them alike on every rank"):
        wrap(model)
    model.head = model.embed
    assert moved(model) == pytest.approx([0.375] * 2)


def scheduling(rank, folder):
    torch.manual_seed(0)
    whole, mesh, (x, y) = nn.Sequential(nn.Linear(6, 4), nn.Linear(4, 3)), make_mesh(pp=2), batch(0)
    part, loss_fn = twin(whole)[rank : rank + 1], nn.functional.mse_loss
    stock = one_group(whole)

    def schedule(module=part, loss_fn=loss_fn, **options):
        stage = Stage(module, rank, 2, torch.device("cpu"), group=mesh.get_group("pp"))
        return pipelining.ScheduleGPipe(stage, 2, loss_fn, **options)

    def step(schedule):
        schedule.step(target=y) if rank else schedule.step(x)
        opt.step()

    with says("Pass halfstep a mesh with a 'pp' dimension, and PipelineStage group=mesh.get_group('pp')"):
        wrap(alike := nn.Linear(2, 2)).attach(schedule(alike))
    opt = wrap(part, precision="fp32", mesh=mesh, loss_scale=8)
    with says("A pipeline schedule needs opt.attach(schedule)"):
        step(schedule(scale_grads=False))
    with says("Pass the same value on every rank"):
        opt.attach(schedule(scale_grads=bool(rank)))
    with says("has no loss_fn. Give it one"):
        opt.attach(schedule(loss_fn=None), weight_fn=len)
    with says("Wrap the very modules of this rank's stages"):
        opt.attach(schedule(twin(whole)[rank : rank + 1]))
    for options in ({}, {"weight_fn": len}):
        opt.attach(right := schedule(), **options)
        step(right)
        loss_fn(whole(x), y).backward()
        stock_step(stock)
        assert_close(masters(opt, part), weights(whole[rank : rank + 1]))


def run(case, folder):
    case(dist.get_rank(), folder)


@pytest.mark.parametrize(
    "case", [construction, calls_and_options, discarding, editing, saving, placing, dtensors, stages, scheduling]
)
def test_two_ranks_follow_the_advice(ranks, tmp_path, case):
    ranks.run(2, run, case, tmp_path, timeout=60)
