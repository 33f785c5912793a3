"""The profiler shows each phase of a step under its own name."""

import pytest
import torch
from harness import delay_completion
from reference import batch, mlp
from torch.profiler import ProfilerActivity, profile

import halfstep

ALONE = {"backward", "reduce", "share_gradients", "norm", "decide", "update"}
WITH_PEERS = {"agree", "pack", "send", "wait_for_gradients", "sum", "send_weights", "wait_for_weights"}


def profiled():
    model = mlp()
    opt = halfstep.Optimizer(
        model, torch.optim.AdamW(model.parameters()), precision="bf16", storage="master", bucket_mb=2e-4
    )
    loss = model(batch(0)[0]).sum()
    if torch.distributed.get_world_size() > 1:  # once the ranks have met, so that the step has something to wait for
        loss.register_hook(lambda _: delay_completion(seed=0, max_polls=10**6))
    with profile(activities=[ProfilerActivity.CPU]) as trace:
        opt.minimize(loss)
    events = sorted(trace.events(), key=lambda event: event.time_range.start)
    return [(event.name.removeprefix("halfstep."), outermost(event)) for event in events if is_phase(event)]


def is_phase(event):
    return event.name.startswith("halfstep.")


def outermost(event):
    name = None
    while event := event.cpu_parent:
        name = event.name.removeprefix("halfstep.") if is_phase(event) else name
    return name


@pytest.mark.parametrize("world", [1, 2])
def test_ranges_name_each_phase(ranks, world):
    for phases in ranks.run(world, profiled, strict=True):
        assert {name for name, _ in phases} == (ALONE if world == 1 else ALONE | WITH_PEERS)
        assert [name for name, outer in phases if outer is None] == ["backward", "reduce", "decide", "update"]
        if world > 1:
            assert {("send", "backward"), ("send_weights", "update")} <= set(phases)
