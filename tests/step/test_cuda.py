"""The branches for CUDA and NCCL: on real GPUs if there are any, and otherwise on the pretend one.

The pretend device raises on mixed devices and on races between streams, in every test here.
"""

import contextlib
import gc
import re
import warnings
from collections import Counter
from unittest import mock

import harness
import pytest
import torch
import torch.distributed as dist
from harness import no_device_waits, pretend_cuda
from internals import (
    forget_what_the_card_multiplies,
    nccl_branches,
    torch_kernels,
    using_kernels,
    watch_fused_gradients,
)
from reference import DTYPES, Probe, assert_close, assert_equal, exact_gradient, masters, two_groups
from small import NARROW
from torch import nn

import halfstep

pytestmark = pytest.mark.cuda

CPU = torch.device("cpu")
SHAPES = {"a": (7, 13), "b": (5,), "c": (), "d": (150,)}


class Dictated(Probe):
    """Every gradient is exact in 16 bits, a linear layer's included, so devices differ only in fp32 rounding."""

    def __init__(self):
        super().__init__(**SHAPES)
        torch.manual_seed(0)
        self.layer, self.transposed = nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False)
        self.transposed.weight.data = self.transposed.weight.data.t().contiguous().t()

    def forward(self, x, dy, **gradients):
        return super().forward(**gradients) + ((self.layer(x).float() + self.transposed(x).float()) * dy).sum()


def inputs(device, *key):
    given = {name: exact_gradient(shape, *key, dist.get_rank()) for name, shape in SHAPES.items()}
    given |= {"x": exact_gradient((1, 8), *key).sign(), "dy": exact_gradient((1, 8), *key, dist.get_rank())}
    return {name: value.to(device) for name, value in given.items()}


def wrap(model, optimizer, precision="bf16", kernels=None, **options):
    """As on NCCL. The pretend card cannot run compiled Triton programs, so it gets the torch kernels."""
    torch.manual_seed(0)
    with contextlib.ExitStack() as patches:
        if pretend_cuda.installed():
            patches.enter_context(nccl_branches())
            kernels = kernels or torch_kernels()
        if kernels:
            patches.enter_context(using_kernels(kernels))
        return halfstep.Optimizer(model, optimizer, precision=precision, **NARROW | {"bucket_mb": 4e-4} | options)


def adamw(model, lr):
    return torch.optim.AdamW(two_groups(model, weight_decay=0.0, clip_grad_norm=0.5), lr=lr, foreach=False)


def sgd(model, lr):
    return torch.optim.SGD(model.parameters(), lr=lr, momentum=0.5)


def rmsprop(model, lr):
    return torch.optim.RMSprop(model.parameters(), lr=float(lr), foreach=False)


def adafactor(model, lr):
    return torch.optim.Adafactor(model.parameters(), lr=float(lr), foreach=False)


def train(rule, options, on_device=False, clip=None, waits=False):
    """Three steps of two micro-batches. With `on_device`, the weights of the losses and `lr` are tensors."""
    device = harness.device
    model = Dictated().to(device)
    lr, weight = (torch.tensor(value, device=device) if on_device else value for value in (1 / 16, 2.0))
    opt = wrap(model, rule(model, lr), **options)
    norms, reports = [], []
    for step in range(3):
        given = [inputs(device, step, micro) for micro in range(2)]
        with no_device_waits() if rule in (adamw, sgd) and not waits else contextlib.nullcontext():
            for micro in range(2):
                opt.backward(model(**given[micro]), weight=weight if on_device else None, sync=micro == step % 2)
            if clip:
                norms.append(opt.clip_grad_norm(*clip))
            opt.step()
        reports.append(opt.last_step)
    opt.check_replicas()
    assert not any(report.skipped for report in reports)
    assert {p.device for p in model.parameters()} | {norm.device for norm in norms} == {device}
    return masters(opt, model), norms, [(report.grad_norm, report.loss_scale) for report in reports]


FP16 = {"precision": "fp16", "loss_scale": halfstep.LossScale(4, growth_interval=2)}
CASES = {
    "bf16": (adamw, {"max_grad_norm": 1.0, "fuse_wgrad": True, "overlap_gather": True}, True),
    "fp32 at stage 0": (sgd, {"precision": "fp32", "zero_stage": 0, "fuse_wgrad": True}, False, (1.0,)),
    "fp16 at stage 2": (adamw, FP16 | {"zero_stage": 2, "fuse_wgrad": True, "overlap_gather": True}, True, (1.0, 3)),
    "fp32 storage": (sgd, {"storage": "fp32", "reduce_dtype": torch.bfloat16, "fuse_wgrad": True}, True, (0.1, "inf")),
    "stochastic": (sgd, {"storage": "stochastic", "reduce_dtype": torch.float32, "keep_fp32": ["b"]}),
    "stock": (rmsprop, {"zero_stage": 2, "max_grad_norm": 1.0}),
    "whole parameters": (adafactor, {"precision": "fp32", "overlap_gather": True}),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.sampled(3)
def test_equals_the_cpu_and_a_fused_step_never_waits(ranks, world, case):
    first, *others = ranks.run(world, train, *CASES[case], device="cuda")
    assert_equal(others, [first] * len(others))
    assert_close(first, ranks.run(world, train, *CASES[case])[0])


def collectives(precision):
    model = Dictated().to(harness.device)
    opt = wrap(model, sgd(model, 0.1), precision)
    log = harness.collective_log()
    log.clear()
    opt.minimize(model(**inputs(harness.device, 0)))
    return {(call.op, call.dtype) for call in log if not call.host}, {call.dtype for call in log if call.host}


@pytest.mark.parametrize(("precision", "scatter"), [("fp32", "reduce_scatter"), ("bf16", "all_to_all")])
def test_nccl_runs_its_own_collectives_and_host_facts_go_by_the_cpu(ranks, precision, scatter):
    on_device = {(scatter, DTYPES[precision]), ("all_reduce", torch.float64), ("all_gather", DTYPES[precision])}
    assert ranks.run(2, collectives, precision, device="cuda") == [(on_device, {torch.int32})] * 2


def connections(rule, options):
    model, log = Dictated().to(harness.device), harness.collective_log()
    with mock.patch.multiple(dist, create=True, is_nccl_available=lambda: True, ProcessGroupNCCL=mock.Mock()):
        opt = wrap(model, rule(model, 0.1), **options)

    def scatters():
        return {call for call in log if call.op in ("all_to_all", "reduce_scatter", "reduce")}

    connected = scatters()
    log.clear()
    opt.minimize(model(**inputs(harness.device, 0)))
    assert connected == scatters() and connected
    return {(call.op, call.channels) for call in log if call.channels}, re.findall(r"([\d,]+) MiB", opt.summary())


def muon_channels():
    model = nn.Linear(8, 8, bias=False).to(harness.device)
    with mock.patch.multiple(dist, create=True, is_nccl_available=lambda: True, ProcessGroupNCCL=mock.Mock()):
        opt = wrap(model, halfstep.Muon(model.parameters()), "fp32")
    opt.minimize(model(torch.ones(8, device=harness.device)).sum())
    return {call.channels for call in harness.collective_log() if call.op == "all_to_all"}


def test_muons_all_to_all_is_bounded_too(ranks):
    assert ranks.run(4, muon_channels, device="cuda") == [{16}] * 4


BOUNDED = {("all_to_all", 16)}, ["576"]  # 16 channels x 3 peers x 12 MiB


@pytest.mark.parametrize(
    ("rule", "options", "expected"),
    [
        (sgd, {}, BOUNDED),
        (sgd, {"zero_stage": 3}, BOUNDED),
        (sgd, {"precision": "fp32"}, (set(), [])),
        (adafactor, {}, (set(), [])),
    ],
    ids=["bf16", "stage 3", "fp32", "whole parameters"],
)
def test_nccl_connects_what_a_step_sends_and_only_the_all_to_all_is_bounded(ranks, rule, options, expected):
    assert ranks.run(4, connections, rule, options, device="cuda") == [expected] * 4


def whole_parameters():
    """Bytes that a step adds to the card at its peak, for each element of the one large parameter."""
    model = Probe(large=(64, 64), small=(2, 3)).to(harness.device)
    opt = wrap(model, adafactor(model, 0.1))
    given = {name: exact_gradient(p.shape, dist.get_rank()).to(harness.device) for name, p in model.named_parameters()}
    loss = model(**given)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with mock.patch.object(type(opt._engine.store.kernels), "reduce"):  # its temporaries would hide the rest
        opt.backward(loss)
    peak = torch.cuda.max_memory_allocated() - before
    opt.zero_grad()
    opt.backward(model(**given))
    terms = [exact_gradient((64, 64), rank) for rank in range(dist.get_world_size())]
    assert_close(opt.full_grad(model.large).cpu(), sum(terms) / len(terms))
    return round(peak / 64**2)


def test_the_owner_of_a_whole_parameter_receives_one_copy_from_any_number_of_ranks(ranks):
    assert max(ranks.run(3, whole_parameters, device="cuda")) == max(ranks.run(4, whole_parameters, device="cuda"))


def uneven():
    """Rank 1 runs nothing in the first step, and leaves a parameter out in the second."""
    model = Dictated().to(harness.device)
    opt = wrap(model, adamw(model, 0.05), fuse_wgrad=True, overlap_gather=True)
    for step in range(2):
        given = inputs(harness.device, step)
        if dist.get_rank():
            del given["d"]
        with no_device_waits():
            for _ in range(step if dist.get_rank() else 2):
                opt.backward(model(**given))
            opt.step()
    return masters(opt, model)


def test_ranks_may_differ(ranks):
    assert_close(ranks.run(2, uneven, device="cuda"), ranks.run(2, uneven))


def late_news():
    """What rank 1 alone did wrong reaches every rank in the following step, and no step waits for it."""
    device, culprit = harness.device, dist.get_rank() == 1
    model = Probe(a=(4,)).to(device)
    good, bad = torch.ones(4, device=device), torch.full((4,), torch.inf if culprit else 1.0, device=device)
    weight = torch.tensor(-1.0 if culprit else 1.0, device=device)

    def step(gradient, **options):
        with no_device_waits():
            return opt.minimize(model(a=gradient), **options)

    opt = wrap(model, sgd(model, 0.1))
    start = masters(opt, model)
    step(good, weight=weight)
    with pytest.raises(ValueError, match="The previous step was skipped: a weight"):
        step(good)
    opt.zero_grad()
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        for _ in range(19):
            assert step(bad).nonfinite == ["a"]
    assert_equal(masters(opt, model), start)
    with pytest.warns(RuntimeWarning, match="20 steps in a row"):
        assert not step(good).skipped

    model = Probe(a=(4,)).to(device)
    opt = wrap(model, sgd(model, 0.1), "fp16", loss_scale=halfstep.LossScale(2, min_scale=1))
    step(bad), step(bad)
    with pytest.raises(RuntimeError, match="The previous step was skipped, and the loss scale cannot shrink"):
        step(good)


def test_errors_and_warnings_come_a_step_late_on_every_rank(ranks):
    ranks.run(2, late_news, device="cuda")


def kernel_calls(tensors, bucket_mb):
    model = Probe(**{f"p{index}": (192 // tensors,) for index in range(tensors)}).to(harness.device)
    kernels = mock.Mock(wraps=torch_kernels())
    opt = wrap(model, sgd(model, 0.1), kernels=kernels, bucket_mb=bucket_mb)
    kernels.reset_mock()
    for sync in (False, True):
        opt.backward(model(**{name: 1.0 for name, _ in model.named_parameters()}), sync=sync)
    opt.step()
    return Counter(name for name, *_ in kernels.method_calls)


def calls_follow_buckets():
    few = kernel_calls(2, None)
    assert few["update"] == 1 and kernel_calls(12, None) == few
    by_bucket = ("combine", "reduce", "update") if dist.get_world_size() > 1 else ()
    assert kernel_calls(12, 128 / 2**20) == {
        name: count * (3 if name in by_bucket else 1) for name, count in few.items()
    }


@pytest.mark.parametrize("world", [1, 2])
def test_kernel_calls_follow_buckets_that_travel_and_not_parameters(ranks, world):
    ranks.run(world, calls_follow_buckets, device="cuda")


def products(widening):
    """257 is not a bf16 number, so only a product that is summed in fp32 gives it."""
    addmm = torch.addmm

    def old_card(*args, **kwargs):
        if "out_dtype" in kwargs:
            raise RuntimeError("not on this card")
        return addmm(*args, **kwargs)

    forget_what_the_card_multiplies()
    model = nn.Linear(8, 8).to(harness.device)
    model.weight.data = model.weight.data.t().contiguous().t()
    opt = wrap(model, sgd(model, 0.1), fuse_wgrad=True)
    with mock.patch("torch.addmm", addmm if widening else old_card):
        for _ in range(2):
            opt.backward(model(torch.ones(257, 8, device=harness.device)).sum())
    forget_what_the_card_multiplies()
    return opt.full_grad(model.weight)


def test_a_fused_gradient_is_summed_in_fp32_where_the_card_can(ranks):
    assert_equal(ranks.run(1, products, False, device="cuda"), [torch.full((8, 8), 2.0 * 256)])
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() >= (8, 0):
        assert_equal(ranks.run(1, products, True, device="cuda"), [torch.full((8, 8), 2.0 * 257)])


def on_a_stream_of_its_own():
    """Autograd would not order a fused write on this stream before the hook that sends it from another."""
    model = nn.Linear(8, 8).to(harness.device)
    opt = wrap(model, sgd(model, 0.1), fuse_wgrad=True)
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream), watch_fused_gradients() as fused:
        fused.side_effect = AssertionError
        opt.backward(model(torch.ones(3, 8, device=harness.device)).sum())
        return opt.full_grad(model.weight).cpu()


def test_a_layer_on_another_stream_takes_the_ordinary_path(ranks):
    assert_equal(ranks.run(2, on_a_stream_of_its_own, device="cuda"), [torch.full((8, 8), 3.0)] * 2)


def dropped_in_mid_step():
    model = Probe(a=(64,)).to(harness.device)
    opt = wrap(model, sgd(model, 0.1))
    opt.backward(model(a=1.0))
    protected, record_stream = [], torch.Tensor.record_stream

    def record(tensor, stream):
        protected.append((tensor.dtype, stream == torch.cuda.current_stream()))
        record_stream(tensor, stream)

    with mock.patch.object(torch.Tensor, "record_stream", record):
        del opt
        gc.collect()
    assert set(protected) == {(torch.bfloat16, False), (torch.float32, False), (torch.float64, False)}


def test_a_wrapper_dropped_in_mid_step_frees_nothing_that_the_side_stream_uses(ranks):
    ranks.run(2, dropped_in_mid_step, device="cuda")
