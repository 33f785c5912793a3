"""Construction and the wrapper's members on a mesh."""

import pytest
import torch
import torch.distributed as dist
from internals import fused_names, watch_fused_gradients
from meshes import Run, make_mesh, mean_loss
from reference import Probe, assert_close, assert_equal, two_groups, weights
from small import NARROW
from torch import nn
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import halfstep


def wrap(model, mesh, rule=torch.optim.SGD, precision="fp32", **options):
    return halfstep.Optimizer(
        model, rule(model.parameters(), lr=0.1), precision=precision, mesh=mesh, **NARROW | options
    )


def inspecting(sizes, options):
    run = Run(sizes, frozen=("layers.2.up",), **options)
    run.backward(0)
    loss = run.plain_backward(0)
    for name, p in run.params.items():
        got, want = run.opt.full_grad(p), run.plain.get_parameter(name).grad
        assert got is None if want is None else torch.allclose(got, want, atol=1e-6), name
    wanted = {name: p.grad.norm().item() for name, p in run.plain.named_parameters() if p.grad is not None}
    assert run.opt.grad_norms() == pytest.approx(wanted, rel=1e-4)

    run.backward(1)  # after the copies were summed
    loss += run.plain_backward(1)
    grads = [p.grad for p in run.plain.parameters() if p.grad is not None]
    for order in (1, float("inf")):
        assert_close(run.opt.clip_grad_norm(1e9, order), nn.utils.get_total_norm(grads, order))
    run.opt.clip_grad_norm(run.limit)
    run.step(loss)
    run.compare_weights()


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({"pp": 2, "tp": 2}, {"tied": True, "sequence_parallel": True}),
        ({"tp": 2, "dp": 2}, {"sequence_parallel": True}),
        ({"dp": 2, "pp": 2}, {"tied": True, "zero_stage": 0}),
        ({"dp_replicate": 2, "ep": 2}, {}),
    ],
    ids=str,
)
def test_whole_gradients_and_norms_equal_one_process(ranks, sizes, options):
    ranks.run(4, inspecting, sizes, options)


def minimize_and_step():
    finals = []
    for spelled_out in (False, True):
        scale = halfstep.LossScale(init_scale=2.0**19, backoff_factor=2.0**-8, growth_interval=1)
        run = Run({"dp": 2, "tp": 2}, "fp16", loss_scale=scale, groups=lambda model: two_groups(model, lr=0.1))
        reports = []
        for step in range(3):
            x, y = run.batch(step)
            with run.context():
                loss = mean_loss(run.parts[0](x), y) * 16
                if spelled_out:
                    run.opt.backward(loss)
                    run.opt.step()
                else:
                    run.opt.minimize(loss)
            reports.append(run.opt.last_step)
        assert [report.skipped for report in reports] == [True, False, False]
        finals.append((repr(reports), [run.opt.full_param(p) for p in run.params.values()]))
    assert finals[0][0] == finals[1][0]
    assert_equal(finals[0][1], finals[1][1])


def test_minimize_equals_backward_then_step(ranks):
    ranks.run(4, minimize_and_step)


def fused_products():
    run = Run({"tp": 2}, fuse_wgrad=True)
    with watch_fused_gradients() as fused:
        run.train(steps=1)
    names = fused_names(fused)
    assert names == {name for name in run.params if name.endswith(("up.weight", "down.weight", "head.weight"))}


def test_column_and_row_parallel_layers_are_fused(ranks):
    ranks.run(2, fused_products)


def seeded_by_rank(dim):
    mesh = make_mesh(**{"dp": 2, dim: 2})

    def build(seed):
        torch.manual_seed(seed)
        model = nn.ModuleDict({"part": nn.Linear(3, 2), "frozen": nn.Linear(2, 2), "norm": nn.BatchNorm1d(2)})
        model["norm"](torch.randn(4, 2))
        model["frozen"].requires_grad_(False)
        return model

    position, shared = mesh.get_local_rank(dim), 10 * mesh.get_local_rank("dp")
    model, wanted = build(shared), build(0)
    model["part"], wanted["part"] = build(shared + 1 + position)["part"], build(1 + position)["part"]
    with pytest.raises(ValueError, match=r"'part.weight' differs between ranks 0, 1.*placements"):
        wrap(model, mesh)
    opt = wrap(model, mesh, precision="bf16", placements={"part.*": {dim: Shard(0)}})
    assert_equal(dict(model.named_buffers()), dict(wanted.named_buffers()))
    assert_equal(weights(model["frozen"]), weights(wanted["frozen"].bfloat16()))
    assert_equal(opt.full_param(model["part"].weight), torch.cat([build(i)["part"].weight for i in (1, 2)]))
    opt.check_replicas()


@pytest.mark.parametrize("dim", ["tp", "ep"])
def test_construction_copies_along_dp_and_overwrites_no_slice_or_expert(ranks, dim):
    ranks.run(4, seeded_by_rank, dim)


def drifting():
    for dim in ("dp", "dp_replicate", "cp", "tp", "ep", "pp"):
        model = Probe(w=(4,))
        opt = wrap(model, make_mesh(**{dim: 2}), tied=[("w", "w")] if dim == "pp" else None)
        opt.minimize(model(w=1.0))
        opt.check_replicas()
        model.w.data[0] += dist.get_rank()
        with pytest.raises(RuntimeError, match="w: rank 0 against rank 1"):
            opt.check_replicas()


def test_check_replicas_covers_every_dimension(ranks):
    ranks.run(2, drifting)


def an_empty_part():
    mesh, plain, model = make_mesh(tp=2, dp=2), Probe(w=(1, 5)), Probe()
    model.w = nn.Parameter(distribute_tensor(plain.w.detach().clone(), mesh["tp"], [Shard(0)]))
    for rule in (torch.optim.AdamW, torch.optim.RMSprop):
        stock, opt = rule(plain.parameters(), lr=0.1), wrap(model, mesh, rule)
        plain.w.grad = torch.ones(1, 5)
        stock.step()
        assert opt.minimize(model.w.sum()).grad_norm == pytest.approx(5**0.5)
        assert_close(opt.full_param(model.w), plain.w.detach())
        del opt


def test_a_rank_may_hold_none_of_a_split_weight(ranks):
    ranks.run(4, an_empty_part)


def on_the_whole_mesh():
    mesh, model = make_mesh(dp=2, tp=2), Probe()
    model.w = nn.Parameter(distribute_tensor(torch.zeros(4), mesh, [Replicate(), Shard(0)]))
    opt = wrap(model, mesh)
    opt.minimize(model.w.to_local().sum() * (1 + 2 * mesh.get_local_rank("dp")))
    assert_close(opt.full_param(model.w), torch.full((4,), -0.2))
    rows = distribute_tensor(torch.ones(2, 4), mesh, [Shard(0), Shard(1)])
    with pytest.raises(RuntimeError, match="along 'dp', which halfstep reduces itself"):
        opt.backward((rows * model.w).mean())


def test_a_dtensor_may_be_replicated_along_dp_but_its_inputs_not_split(ranks):
    ranks.run(4, on_the_whole_mesh)
