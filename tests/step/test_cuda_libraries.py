"""What cuDNN, NCCL and CUDA's loader ask of a program: on real GPUs if there are any, else on the pretend one."""

import copy
import gc
import os
import sys
import warnings
from multiprocessing.reduction import ForkingPickler
from unittest import mock

import harness
import pytest
import torch
import torch.distributed as dist
from harness import pretend_cuda
from harness.pretend_driver import launches_from
from internals import nccl_branches, torch_kernels, using_kernels
from reference import ROUNDOFF, Probe
from sharded_models import build, loss_of
from small import sgd
from torch import nn

pytestmark = pytest.mark.cuda


def wrap(model, kernels=None, precision="bf16", **options):
    with nccl_branches(), using_kernels(kernels or torch_kernels()):
        return sgd(model, precision=precision, **options)


class Flattening(nn.GRU):
    """A common habit, and a subclass with a layer of its own."""

    def __init__(self):
        super().__init__(3, 4)
        self.before = nn.Linear(3, 3)

    def forward(self, x):
        self.flatten_parameters()
        return super().forward(self.before(x))


NETWORKS = {
    "LSTM": lambda: nn.LSTM(3, 4, 2, bidirectional=True, batch_first=True),
    "projected LSTM": lambda: nn.LSTM(3, 4, proj_size=2, bias=False),
    "GRU of a packed sequence": lambda: nn.GRU(3, 4),
    "RNN": lambda: nn.RNN(3, 4),
    "subclass": Flattening,
}


def recurrent(precision):
    """In bf16 the loss is so small that fp16 would lose every gradient."""
    torch.backends.cudnn.allow_tf32 = False
    warnings.filterwarnings("error", "RNN module weights")
    size = 2.0**-40 if precision == "bf16" else 1.0

    def loss(network, name, x):
        output, _ = network(nn.utils.rnn.pack_sequence(list(x)) if "packed" in name else x)
        return (output.data if "packed" in name else output).sum() * size

    for name, make in NETWORKS.items():
        plain, x = make(), torch.randn(2, 2, 3)
        model = copy.deepcopy(plain).to(harness.device)
        opt = wrap(model, precision=precision, loss_scale=None)
        addresses = [p.data_ptr() for p in model.parameters()]
        opt.backward(loss(model, name, x.to(harness.device)))
        loss(plain, name, x).backward()
        got = torch.cat([opt.full_grad(p).cpu().flatten() for p in model.parameters()]) / size
        want = torch.cat([p.grad.flatten() for p in plain.parameters()]) / size
        assert (got - want).norm() <= 8 * ROUNDOFF[precision] * want.norm(), name
        assert [p.data_ptr() for p in model.parameters()] == addresses, name
        loss(copy.deepcopy(model), name, x.to(harness.device))
        opt.zero_grad()
        opt.unwrap()
        assert not {"forward", "flatten_parameters"} & set(vars(model))


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_recurrent_networks_neither_warn_nor_fall_to_fp16(ranks, precision):
    ranks.run(1, recurrent, precision, device="cuda")


def stepped(**options):
    """A wrapper after one step, and the function that runs when the process exits."""
    model = Probe(a=(64,)).to(harness.device)
    with mock.patch("atexit.register") as register:
        opt = wrap(model, **options)
    opt.minimize(model(a=1.0))
    return model, opt, lambda: [call.args[0]() for call in register.call_args_list]


def exits(overlap_gather, dropped):
    _, opt, at_exit = stepped(overlap_gather=overlap_gather)
    if dropped:
        del opt
        gc.collect()
    assert harness.unfinished_collectives()
    at_exit()
    assert not harness.unfinished_collectives()


@pytest.mark.parametrize("dropped", [False, True])
@pytest.mark.parametrize("overlap_gather", [False, True])
def test_a_rank_exits_only_once_its_collectives_have_ended(ranks, overlap_gather, dropped):
    ranks.run(2, exits, overlap_gather, dropped, device="cuda")


def exits_with_a_stuck_card():
    model, opt, at_exit = stepped()
    opt.backward(model(a=1.0))
    with mock.patch.object(torch.cuda.Event, "query", return_value=False) as query, harness.no_device_waits():
        with mock.patch.object(sys, "last_value", ValueError(), create=True):
            at_exit()
        assert not query.called
        with mock.patch("halfstep._distributed.shutdown.PATIENCE_SECONDS", 0.0):
            at_exit()
        assert query.called
    opt.step()


def test_exiting_on_an_exception_or_in_mid_step_does_not_hang(ranks):
    ranks.run(2, exits_with_a_stuck_card, device="cuda")


def variants(kernels):
    """Triton compiles a program for each operand's type, and for whether its address is a multiple of 16."""
    found = {
        (name, *((arg.dtype, arg.data_ptr() % 16 == 0) for arg in args if isinstance(arg, torch.Tensor)))
        for name, args, _ in kernels.method_calls
    }
    kernels.reset_mock()
    return found


def first_launches(options):
    model = Probe(a=(3,), b=(4099,), c=(5,), d=(4104,)).to(harness.device)
    kernels = mock.Mock(wraps=torch_kernels())
    opt = wrap(model, kernels, bucket_mb=0.01, **options)
    loaded = variants(kernels)
    for names, sync in (("abcd", False), ("bd", False), ("bcd", True), ("abcd", True)):
        opt.backward(model(**dict.fromkeys(names, 1.0)), sync=sync)
    launched = variants(kernels)
    assert launched and launched <= loaded
    opt.step()


@pytest.mark.parametrize(
    ("world", "options"),
    [(1, {}), (2, {}), (2, {"zero_stage": 2}), (2, {"precision": "fp16"}), (2, {"precision": "fp32", "zero_stage": 0})],
)
def test_no_kernel_is_first_launched_in_a_backward(ranks, world, options):
    ranks.run(world, first_launches, options, device="cuda")


def first_launches_at_stage_3(options):
    model, kernels = build().to(harness.device), mock.Mock(wraps=torch_kernels())
    with launches_from("halfstep/_fsdp/reduction") as torchs:
        opt = wrap(model, kernels, zero_stage=3, bucket_mb=2e-4, **options)
        loaded = variants(kernels) | torchs
        torchs.clear()
        for sync in (True, False, True):
            opt.backward(loss_of(model, 0), sync=sync)
    launched = variants(kernels) | torchs
    assert launched and launched <= loaded
    opt.step()


@pytest.mark.parametrize(("world", "options"), [(2, {}), (3, {}), (2, {"precision": "fp32", "grad_dtype": "bf16"})])
def test_no_kernel_is_first_launched_in_a_backward_at_stage_3(ranks, world, options):
    ranks.run(world, first_launches_at_stage_3, options, device="cuda")


def with_host_names_on_loopback():
    create, interface = dist.new_group, os.environ.pop("GLOO_SOCKET_IFNAME", "lo")

    def new_group(*args, backend, **kwargs):
        if backend == "gloo" and "GLOO_SOCKET_IFNAME" not in os.environ:
            raise RuntimeError("Gloo connectFullMesh failed with Connection refused, remote=[127.0.1.1]:4000")
        return create(*args, backend=backend, **kwargs)

    model = Probe(a=(4,)).to(harness.device)
    with mock.patch.object(dist, "new_group", new_group):
        with pytest.raises(RuntimeError, match=r"GLOO_SOCKET_IFNAME.*connectFullMesh"):
            wrap(model)
        os.environ["GLOO_SOCKET_IFNAME"] = interface
        assert not wrap(model).minimize(model(a=1.0)).skipped


def test_gloo_that_cannot_connect_beside_nccl_names_its_interface(ranks):
    ranks.run(2, with_host_names_on_loopback, device="cuda")


def sends_a_clone():
    model = Probe(a=(4,), b=(4,)).to(harness.device)
    opt = wrap(model, precision="fp32")
    clone = model.b.detach().clone()
    ForkingPickler.dumps(clone.cpu() if pretend_cuda.installed() else clone)
    opt.minimize(model(b=1.0))
    assert torch.equal(model.b, clone - 1)


def test_a_clone_of_a_weight_can_be_sent_to_another_process(ranks):
    ranks.run(1, sends_a_clone, device="cuda")
