"""What construction refuses on a mesh, on every rank, and the same model training once that is mended."""

import pytest
import torch
import torch.distributed as dist
from meshes import make_mesh
from probes import ProbePair, momentum, one_group, probe, says, wrap
from reference import Probe, assert_close
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor


def refusals():
    rank, mesh = dist.get_rank(), make_mesh(dp=2, tp=2)
    stages, other = make_mesh(dp=2, pp=2), DeviceMesh("cpu", [[0, 3], [1, 2]], mesh_dim_names=("dp", "tp"))

    def on(dims, placement):
        model = Probe()
        model.w = nn.Parameter(DTensor.from_local(torch.ones(2, 4), dims, [placement]))
        return model

    def plain():
        return Probe(w=(4, 4))

    cases = [
        ("mesh_dim_names", plain(), init_device_mesh("cpu", (4,), mesh_dim_names=("data",)), {}),
        ("must be a DeviceMesh", plain(), (2, 2), {}),
        ("disagree about meshes", plain(), mesh if rank else stages, {}),
        ("unsupported placement", on(mesh["dp"], Shard(0)), mesh, {}),
        ("not a slice of a given mesh", on(other["tp"], Shard(0)), mesh, {}),
        ("no given mesh has", plain(), mesh, {"placements": {"w": {"ep": Shard(0)}}}),
        ("matches nothing", plain(), mesh, {"placements": {"v": {"tp": Shard(0)}}}),
        ("in its shape", Probe(w=(4, 2 + rank % 2)), mesh, {}),
        ("not on all ranks", Probe(**{f"w{rank % 2}": (2,)}), mesh, {}),
        ("no rank holds all of 'w'", on(mesh["tp"], Shard(0)), mesh, {"rule": torch.optim.Adafactor}),
        ("no rank holds all of the model", Probe(**{f"w{rank % 2}": (2,)}), stages, {"rule": torch.optim.LBFGS}),
    ]
    for message, model, given, options in cases:
        with pytest.raises((TypeError, ValueError), match=message):
            wrap(model, options.pop("rule", momentum)(model.parameters()), "fp32", mesh=given, **options)
    model = plain()
    assert not wrap(model, mesh=mesh).minimize(model(w=1.0)).skipped  # the ranks are still in step


def test_construction_refuses_on_every_rank(ranks):
    ranks.run(4, refusals)


def refused(*words):
    return says(*words, error=(TypeError, ValueError))


def meshes(rank):
    model, mesh = probe(), make_mesh(dp=2, tp=1)
    with refused("mesh_dim_names", "'dp'"):
        wrap(model, mesh=init_device_mesh("cpu", (2,)))
    with refused("covers 1", "whole mesh"):
        wrap(model, mesh=mesh["tp"])
    with refused("differ in 'pp'"):
        wrap(model, mesh=[mesh, make_mesh(pp=2)])
    ProbePair(model, mesh=[mesh, make_mesh(dp=2)]).train()


class Own(torch.optim.SGD):
    pass


def placing(rank):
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
        ("`placements`", {"placements": None}),
        ("must look like", {"placements": {"w": Shard(0)}}),
        ("Pass `mesh`", {"mesh": None}),
        ("contradict each other", {"placements": right | {"*": {"tp": Shard(0)}}}),
        ("splits dimension 1", {"placements": right | {"w": {"tp": Shard(1)}}}),
        ("unsupported placement", {"placements": right | {"b": {"tp": Partial("max")}}}),
    ):
        model = build()
        with refused(advice):
            wrap(model, **{"mesh": mesh, "placements": right} | wrong)
        trains(model)

    for way in ({}, {"rule": own, "update_scope": "element"}):
        model = build()
        with refused("update_scope='element'"):
            wrap(model, own(model), mesh=mesh, placements=right)
        trains(model, **way)

    model = build()
    opt = wrap(model, mesh=mesh, placements={"w": right["w"]})
    opt.minimize(model(w=1.0, b=1.0 + rank))
    with says("Partial()"):
        opt.check_replicas()
    trains(build())


def dtensors(rank):
    mesh, model = make_mesh(tp=2), nn.Module()
    model.w = nn.Parameter(distribute_tensor(torch.ones(4), mesh, [Shard(0)]))
    model.b = nn.Parameter(DTensor.from_local(torch.ones(3), mesh, [Partial()]))
    with refused("not a slice"):
        wrap(model)
    with refused("unsupported placement", "Replicate()"):
        wrap(model, mesh=mesh)
    model.b = nn.Parameter(model.b.detach().redistribute(placements=[Replicate()]))
    model.plain = nn.Parameter(torch.ones(2))
    with refused("contradicts its own"):
        wrap(model, mesh=mesh, placements={"*": {"tp": Replicate()}})
    opt = wrap(model, precision="fp32", mesh=mesh, placements={"plain": {"tp": Replicate()}})
    opt.minimize(model.w.full_tensor().sum() + model.b.full_tensor().sum())
    assert_close([opt.full_param(model.w), opt.full_param(model.b)], [torch.full((4,), 0.75), torch.full((3,), 1.75)])


def stages(rank):
    def moved(model, **settings):
        (p,), opt = model.parameters(), wrap(model, mesh=mesh, **settings)
        opt.minimize(p.float().sum() * (1 + rank))
        return (Probe(w=(2,)).w.detach() - opt.full_param(p)).tolist()

    mesh, name = make_mesh(pp=2), ("embed", "head")[rank]
    with refused("several pipeline stages", "pass tied=[('w', 'w')]"):
        wrap(model := Probe(w=(2,)), mesh=mesh)
    assert moved(model, tied=[("w", "w")]) == pytest.approx([0.75] * 2)
    assert moved(Probe(**{name: (2,)})) == pytest.approx([0.25 * (1 + rank)] * 2)
    with refused("no rank has"):
        wrap(model := Probe(**{name: (2,)}), mesh=mesh, tied=[("embed", "output")])
    assert moved(model, tied=[("embed", "head")]) == pytest.approx([0.75] * 2)

    mesh, model = make_mesh(dp=2), Probe(embed=(2,), head=(2,))
    with refused("separate parameters"):
        wrap(model, tied=[("embed", "head")])
    if rank:
        model.head = model.embed
    with refused("Tie them"):
        wrap(model)
    model.head = model.embed
    assert moved(model) == pytest.approx([0.375] * 2)


def on_this_rank(case):
    case(dist.get_rank())


@pytest.mark.parametrize("case", [meshes, placing, dtensors, stages])
def test_a_refused_model_trains_once_mended(ranks, case):
    ranks.run(2, on_this_rank, case)
