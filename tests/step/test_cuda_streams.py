"""Which stream waits for which at stage 3, and memory that the allocator hands out again."""

from unittest import mock

import harness
import pytest
import torch
from harness import DeviceFault, pretend_cuda
from internals import nccl_branches, torch_kernels, using_kernels
from sharded_models import Twins, build, loss_of
from small import sgd

pytestmark = pytest.mark.cuda


def on_a_busy_card(job, *args):
    """The host is far ahead, so nothing that it asks about has ended."""
    if not pretend_cuda.installed():
        pytest.skip("a real card does not report races or waits")
    with nccl_branches(), using_kernels(torch_kernels()), mock.patch.object(torch.cuda.Event, "query", lambda _: False):
        return job(*args)


def frees_what_another_stream_reads(protection):
    side, values = torch.cuda.Stream(), torch.ones(4, device=harness.device)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        values.sum()
    if protection == "record_stream":
        values.record_stream(side)
    del values
    if protection == "wait":
        torch.cuda.current_stream().wait_stream(side)
    try:
        torch.zeros(4, device=harness.device)
    except DeviceFault as fault:
        return "freed" in str(fault)
    return False


def test_the_pretend_card_hands_freed_memory_out_again(ranks):
    for protection in (None, "record_stream", "wait"):
        faults = ranks.run(0, on_a_busy_card, frees_what_another_stream_reads, protection, device="cuda")
        assert faults == [protection is None]


def parks_between_micro_batches():
    def gradients(parks):
        model = build().to(harness.device)
        opt = sgd(model, precision="bf16", zero_stage=3)
        opt.backward(loss_of(model, 0))
        if parks:
            with opt.parked():
                pass
        opt.backward(loss_of(model, 1))
        return [opt.full_grad(p) for p in model.parameters()]

    assert all(map(torch.equal, gradients(parks=True), gradients(parks=False)))


def test_gradients_that_were_parked_outlive_the_wires_use_of_them(ranks):
    ranks.run(2, on_a_busy_card, parks_between_micro_batches, device="cuda")


def overlaps():
    twins, seen = Twins(bucket_mb=1e-5), []
    twins.step()

    def watch(module, inputs, output):
        output.register_hook(lambda _: seen.append(harness.overlapped_collectives().count("reduce_scatter")))

    twins.model.blocks[0].up.register_forward_hook(watch)
    twins.step()
    return seen


def test_all_of_a_units_reduction_overlaps_the_next_units_backward(ranks):
    assert ranks.run(2, on_a_busy_card, overlaps, device="cuda") == [[6]] * 2  # each of its tensors travels alone
