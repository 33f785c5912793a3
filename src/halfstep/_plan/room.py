"""Refusing a plan that the device or the host has no room for, while the model is still as it was."""

import torch

from .._torch.collectives import Team, together
from .._torch.pinned import free_host_bytes
from .._torch.private import leaves, local_part
from .._torch.tensors import bytes_in
from .footprint import footprint, out_of_room
from .plan import Plan


def check_room(plan: Plan, host: Team) -> None:
    needs = footprint(plan, accumulating=False)
    pinned = sum(
        size for name, size in zip(plan.hosts, host.gather_objects(needs.host)) if name == plan.hosts[plan.rank]
    )

    def check() -> None:
        if pinned and pinned > (free := free_host_bytes()):
            raise MemoryError(
                f"offload=True needs {pinned / 2**30:,.2f} GiB of pinned memory for the ranks on this host, which has "
                f"{free / 2**30:,.2f} GiB available. Use moments='packed' to need less, free host memory, or leave "
                "offload out."
            )
        # Gradients are left out: not every parameter need get one.
        if (room := device_room(plan)) is not None and needs.total - needs.on_device["gradients"] > room:
            raise torch.OutOfMemoryError(f"{out_of_room(plan, room)} The model and the optimizer are as they were.")

    together(host, check)


def device_room(plan: Plan) -> float | None:
    """What is free on a GPU, or held by the parameters and state that halfstep's buffers replace."""
    if plan.device.type != "cuda":
        return None
    params = [named.tensor for named in plan.tensors.values() if named.is_parameter]
    replaced = [[p, p.grad, plan.optimizers.state_of(p) if id(p) in plan.trained else None] for p in params]
    cached = torch.cuda.memory_reserved(plan.device) - torch.cuda.memory_allocated(plan.device)
    here = [local for local in map(local_part, leaves(replaced)) if local is not None and local.is_cuda]
    return torch.cuda.mem_get_info(plan.device)[0] + cached + bytes_in(here)
