"""Masters and state in pinned memory: on a real GPU if there is one, and otherwise on the pretend one."""

from unittest import mock

import harness
import pytest
import torch
from harness import DeviceFault, no_device_waits, pretend_cuda

from halfstep._kernels.interface import Action, Adam, Operand, Segment, Segments, Sgd, Weights
from halfstep._kernels.reference import TorchKernels

pytestmark = pytest.mark.cuda

SEGMENTS = Segments([Segment(0, 0, 0, 40), Segment(1, 40, 40, 24)])
CASES = [  # the types of the weights, the extra and the state
    (Action.ADAM, torch.bfloat16, torch.int16, [torch.int16]),
    (Action.ADAM, torch.float16, torch.float32, [torch.float32] * 2),
    (Action.SGD, torch.bfloat16, torch.int16, [torch.bfloat16]),
]


def both(tensor):
    return Operand(tensor.dtype, [tensor] * 2)


def triton_kernels():
    from halfstep._kernels.triton.kernels import TritonKernels

    return TritonKernels()


def train(kernels, place, action, weight_type, extra_type, state_types):
    torch.manual_seed(0)
    weight, grad, masters = (torch.randn(64).to(harness.device, t) for t in (weight_type, weight_type, torch.float32))
    extra, *state = (place(torch.zeros(64, dtype=dtype)) for dtype in (extra_type, *state_types))
    table = torch.rand(2, len(Adam if action == Action.ADAM else Sgd))
    table[0, Adam.ACTIVE] = 0
    weights, table = Weights(both(weight), both(extra)), table.to(harness.device)
    with no_device_waits():
        kernels.update(Action.WRITE, SEGMENTS, weights, both(masters))
        for draw in range(3):
            kernels.update(action, SEGMENTS, weights, both(grad), table, list(map(both, state)), draw)
        if extra_type == torch.float32:
            kernels.update(Action.WRITE, SEGMENTS, weights, weights.extra)
        kernels.update(Action.READ, SEGMENTS, weights, both(masters))
    torch.cuda.synchronize()
    return [tensor.cpu() for tensor in (weight, masters, extra, *state)]


def offload_changes_no_bit():
    for kernels in [TorchKernels()] + ([] if pretend_cuda.installed() else [triton_kernels()]):
        for case in CASES:
            on_device = train(kernels, lambda tensor: tensor.to(harness.device), *case)
            assert all(map(torch.equal, train(kernels, torch.Tensor.pin_memory, *case), on_device))


@pytest.mark.slow
def test_offload_changes_no_bit_and_never_waits(ranks):
    ranks.run(0, offload_changes_no_bit, device="cuda")


def pinned_masters_are_refreshed_in_place():
    stored = torch.full((64,), 1 + 2**-12)
    weight = torch.tensor([1.0, 3.0] * 32, dtype=torch.float16).to(harness.device)
    for kernels in [TorchKernels()] + ([] if pretend_cuda.installed() else [triton_kernels()]):
        extra = both(stored.clone().pin_memory())
        with no_device_waits():
            kernels.update(Action.READ, SEGMENTS, Weights(both(weight), extra), extra)
        torch.cuda.synchronize()
        assert extra.tensors[0].tolist() == [1 + 2**-12, 3] * 32


def test_pinned_masters_are_refreshed_in_place(ranks):
    ranks.run(0, pinned_masters_are_refreshed_in_place, device="cuda")


def only_pinned_memory_is_reached():
    kernels, ones = triton_kernels(), torch.ones(64)
    x, table = both(ones.to(harness.device)), torch.ones(2, len(Sgd), device=harness.device)
    pinned, unpinned = both(ones.pin_memory()), both(ones)
    for each in (TorchKernels(), kernels):
        with pytest.raises(ValueError, match="not pinned"):
            each.update(Action.SGD, SEGMENTS, Weights(x), x, table, [unpinned])
        with pytest.raises(ValueError, match="not pinned"):
            each.update(Action.READ, SEGMENTS, Weights(both(x.tensors[0].half()), unpinned), x)
        with pytest.raises(ValueError, match="not pinned"):
            each.update(Action.SGD, SEGMENTS, Weights(x), unpinned, table)
        with pytest.raises(ValueError, match="not pinned"):
            each.measure(SEGMENTS, unpinned, table[0].double())
    assert torch.equal(x.tensors[0].cpu(), ones)
    with mock.patch("halfstep._kernels.triton.kernels._launch") as launch:
        kernels.update(Action.SGD, SEGMENTS, Weights(x), x, table, [pinned])
        kernels.update(Action.WRITE, SEGMENTS, Weights(both(x.tensors[0].half()), pinned), pinned)
    assert launch.call_count == 2
    for call in launch.call_args_list:  # the host's own addresses, in a table on the device
        tables = [arg.view(torch.int64).tolist() for arg in call.args[9:15] if arg.is_cuda]
        assert len(tables) == 6 and [pinned.tensors[0].data_ptr()] * 2 in tables


def test_only_pinned_memory_is_reached(ranks):
    pytest.importorskip("triton")
    ranks.run(0, only_pinned_memory_is_reached, device="cuda")


def pinned_memory_follows_its_stream():
    if not pretend_cuda.installed():
        pytest.skip("a real card does not report races")
    host, twos = torch.ones(4).pin_memory(), torch.full((2,), 2.0, device=harness.device)
    host[1:3].copy_(twos, non_blocking=True)
    seen = host.to(harness.device, non_blocking=True)
    first = torch.cuda.current_stream().record_event()
    host[2:].copy_(twos + 1, non_blocking=True)
    assert host.isnan().tolist() == [False, True, True, True]
    with torch.cuda.stream(torch.cuda.Stream()), pytest.raises(DeviceFault, match="races"):
        host.to(harness.device, non_blocking=True)
    first.synchronize()
    assert host.isnan().tolist() == [False, False, True, True]
    assert seen.tolist() == [1, 2, 2, 1] and host.tolist() == [1, 2, 3, 3]


def test_the_pretend_card_orders_copies_of_pinned_memory_and_hides_them_from_the_host(ranks):
    ranks.run(0, pinned_memory_follows_its_stream, device="cuda")
