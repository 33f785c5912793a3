"""`offload_gradients`: the same bits as without it, in two bytes a parameter of the device."""

import contextlib
import gc
from functools import partial
from unittest import mock

import harness
import pytest
import torch
from graphing import compare, doing
from harness import no_device_waits, pretend_cuda, pretend_driver, streams
from internals import nccl_branches, torch_kernels, using_kernels
from reference import assert_equal, masters
from sharded_models import Net, Twins, adamw, momentum
from small import NARROW, gradients, rank_and_world, sgd, summary_rows
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import halfstep

pytestmark = pytest.mark.cuda

LEAN = {"moments": "packed", "grad_dtype": torch.bfloat16}


def on_the_card(job, *args, **kwargs):
    with nccl_branches(), using_kernels(torch_kernels()) if pretend_cuda.installed() else contextlib.nullcontext():
        return job(*args, **kwargs)


def train(rule, options):
    """With a tied head: a step of three micro-batches, one that overflows, and one of a single backward."""
    torch.manual_seed(0)
    model, device, seen = Net(depth=1).to(harness.device), harness.device, []
    settings = NARROW | {"precision": "bf16", "max_grad_norm": 0.5, "bucket_mb": 4e-4} | options
    opt = halfstep.Optimizer(model, rule(model.parameters()), **settings)
    for factors in ((1, 2, 3), (torch.inf,), (1,)):
        batches = torch.randint(13, (len(factors), 2, 1, 3))[:, rank_and_world()[0]].to(device)
        with no_device_waits() if rule is not torch.optim.RMSprop else contextlib.nullcontext():
            for number, factor in enumerate(factors):
                opt.backward(model(batches[number]) * factor, sync=number == len(factors) - 1)
            opt.step()
        seen.append((opt.last_step.skipped, opt.last_step.skipped or opt.last_step.grad_norm))
    assert [skipped for skipped, _ in seen] == [False, True, False]
    return seen, masters(opt, model), [opt.full_state(p) for p in model.parameters()]


def muon(params):
    params = list(params)
    return [halfstep.Muon([p for p in params if p.ndim == 2], lr=0.01), adamw([p for p in params if p.ndim != 2])]


def changes_no_bit(rule, options):
    assert_equal(train(rule, options | {"offload_gradients": True}), train(rule, options))


@pytest.mark.parametrize(
    ("world", "rule", "options"),
    [
        (0, adamw, LEAN),
        (0, momentum, {"storage": "auto", "ema_decay": 0.5}),
        (0, torch.optim.RMSprop, {"precision": "fp16", "loss_scale": 4.0, "grad_dtype": "bf16"}),
        (2, muon, {"zero_stage": 2}),
        (2, momentum, {"zero_stage": 3}),
    ],
    ids=["lean", "fp32 weights", "fp16 and a stock rule", "Muon at stage 2", "stage 3"],
)
@pytest.mark.sampled(3)
def test_it_changes_no_bit_and_never_waits(ranks, world, rule, options):
    ranks.run(world, on_the_card, changes_no_bit, rule, options, device="cuda")


def edited(offload_gradients):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2)).to(harness.device), torch.randn(5, 3).to(harness.device)
    opt = sgd(model, precision="bf16", offload_gradients=offload_gradients)
    first, second = model
    opt.backward(model(x).square().sum())
    seen = [first.weight.grad.clone()]
    first.weight.grad.mul_(0.5)
    first.bias.grad.data[1] = 7
    second.bias.grad = torch.ones_like(second.bias)
    with opt.parked():
        pass
    opt.backward(model(x).sum())
    nn.utils.clip_grad_value_(model.parameters(), 6.0)
    seen += [gradients(opt, model), nn.utils.clip_grad_norm_(model.parameters(), 1.0, 3)]
    opt.step()
    opt.zero_grad(set_to_none=False)
    opt.backward(first(x.bfloat16()).sum())
    opt.step()
    return seen, opt.last_step.grad_norm, masters(opt, model)


def test_p_grad_full_grad_and_torchs_clips_see_the_hosts_sums(ranks):
    assert_equal(*(ranks.run(0, on_the_card, edited, offloads, device="cuda") for offloads in (True, False)))


def on_replicas(stage):
    mesh = init_device_mesh("cuda", (2, 1), mesh_dim_names=("dp_replicate", "dp_shard"))
    twins = Twins(Net(depth=1), offload_gradients=True, zero_stage=stage, mesh=mesh, bucket_mb=4e-4)
    twins.step(micro_batches=2).opt.check_replicas()


@pytest.mark.parametrize("stage", [2, 3])
def test_replicas_add_up_their_hosts_sums(ranks, stage):
    ranks.run(2, on_the_card, seeded, on_replicas, stage, device="cuda")


def seeded(job, *args):
    torch.manual_seed(0)
    job(*args)


def graphed():
    compare(doing(lambda *_: None, calls=4), replays=2, offload_gradients=True)


def test_a_graph_replays_it(ranks):
    ranks.run(0, graphed, device="cuda")


WIDTH, LAYERS = 256, 48


def peak():
    """In bytes a parameter. Like Triton's, the kernels that stand in here take no memory of their own."""
    if not pretend_cuda.installed():
        pytest.skip("a real card's workspace for products is larger than this model")
    # An earlier job may have loaded torch.compile's graphs, and beside those no gradient is held for long.
    mock.patch("halfstep._grads.batcher.graphs_reuse_memory", lambda: False).start()
    gc.collect()
    start, size = torch.cuda.memory_allocated(), LAYERS * WIDTH**2
    pinned_before = sum(pretend_driver.registered.values())
    layer = partial(nn.Linear, WIDTH, WIDTH, bias=False, dtype=torch.bfloat16, device=harness.device)
    model, waited = nn.Sequential(*(layer() for _ in range(LAYERS))), []
    with using_kernels(
        mock.Mock(wraps=torch_kernels(), **dict.fromkeys(["update", "reduce", "measure"], lambda *_: None))
    ):
        opt = halfstep.Optimizer(model, adamw(model.parameters()), precision="bf16", offload_gradients=True, **LEAN)

    def note_whether_backward_has_waited(_):
        waited.append(all(streams.follows(*last) for last in streams.now.latest.items()))

    torch.cuda.reset_peak_memory_stats()
    for _ in range(2):
        x = torch.ones(1, WIDTH, device=harness.device, requires_grad=True)
        (middle := model[: LAYERS // 2](x.bfloat16())).register_hook(note_whether_backward_has_waited)
        opt.backward(model[LAYERS // 2 :](middle).float().sum())
        assert (torch.cuda.memory_allocated() - start) / size < 2.01
    opt.step()
    on_host = sum(count for kind, count in summary_rows(opt)[0].items() if kind.endswith("on the host"))
    assert on_host == sum(pretend_driver.registered.values()) - pinned_before
    return (torch.cuda.max_memory_allocated() - start) / size, on_host / size, waited


def test_the_device_holds_two_bytes_a_parameter_and_the_host_six(ranks):
    [(on_device, on_host, waited)] = ranks.run(0, peak, device="cuda")
    assert on_device <= 2.2 and on_host == 6 and waited == [False, False]


def refused():
    model = nn.Linear(2, 2)
    for stage in (None, 0, 1):
        with pytest.raises(ValueError, match=r"offload_gradients.*Pass zero_stage=2"):
            sgd(model, offload_gradients=True, zero_stage=stage)
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("cp",))
    with pytest.raises(ValueError, match=r"offload_gradients.*'cp'.*zero_stage=3"):
        sgd(model, offload_gradients=True, zero_stage=2, mesh=mesh)
    assert not sgd(model, offload_gradients=True, zero_stage=3, mesh=mesh).minimize(model(torch.ones(2)).sum()).skipped


def test_it_is_refused_where_a_whole_gradient_would_wait_on_the_device(ranks):
    ranks.run(2, refused)
