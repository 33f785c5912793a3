"""Refusing a plan that the device or the host has no room for, before its buffers are allocated."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from .._distributed.collectives import ProcessGroup
from .._distributed.together import together
from .._utils.pinned import free_host_bytes
from .._utils.private import leaves, local_part, point_at
from .._utils.tensors import bytes_in
from .footprint import footprint, out_of_room, pinning_less
from .plan import Plan

_AS_THEY_WERE = "The model and the optimizer are as they were."
BUILD_AGAIN = (
    "Weights and state may have been changed by now, so build the model and the optimizer again, from the start."
)


def check_room(plan: Plan, host: ProcessGroup, is_untouched: bool) -> None:
    outcome = _AS_THEY_WERE if is_untouched else BUILD_AGAIN
    needs = footprint(plan, accumulating=False)
    pinned = sum(
        size for name, size in zip(plan.hosts, host.gather_objects(needs.host)) if name == plan.hosts[plan.rank]
    )

    def check() -> None:
        if pinned and pinned > (free := free_host_bytes()):
            raise MemoryError(
                f"offload=True needs {pinned / 2**30:,.2f} GiB of pinned memory for the ranks on this host, which has "
                f"{free / 2**30:,.2f} GiB available. Free host memory, or leave offload out.{pinning_less(plan)} "
                + outcome
            )
        # Gradients are left out: not every parameter need get one.
        if (room := device_room(plan)) is not None and needs.total - needs.on_device["gradients"] > room:
            raise torch.OutOfMemoryError(f"{out_of_room(plan, room)} {outcome}")

    together(host, check)


@contextmanager
def taking_over() -> Iterator[None]:
    """Around what fills, shards or rounds the weights: a second attempt would take what is left for the real values."""
    try:
        yield
    except BaseException as error:
        if BUILD_AGAIN not in str(error):
            error.add_note(BUILD_AGAIN)
        raise


@contextmanager
def failing_cleanly(plan: Plan) -> Iterator[None]:
    """Around a construction from a model that has not been changed yet."""
    params = [named.tensor for named in plan.tensors.values() if named.is_parameter]
    if any(plan.precision.dtype_of(param) not in (param.dtype, torch.float32) for param in params):
        with taking_over():
            yield
        return
    before = [(param, param.dtype, param.grad) for param in params]
    states = [(optimizer, dict(optimizer.state)) for optimizer in plan.optimizers.stock]
    try:
        yield
    except BaseException as error:
        for param, dtype, grad in before:
            if param.dtype != dtype:  # it was widened
                point_at(param, local_part(param).detach().to(dtype))
            param.grad = grad
        for optimizer, state in states:
            optimizer.state.clear()
            optimizer.state.update(state)
        error.add_note(_AS_THEY_WERE)
        raise


def device_room(plan: Plan) -> float | None:
    """What is free on a GPU, or held by the parameters and state that halfstep's buffers replace."""
    if plan.device.type != "cuda":
        return None
    params = [named.tensor for named in plan.tensors.values() if named.is_parameter]
    replaced = [[p, p.grad, plan.optimizers.state_of(p) if id(p) in plan.trained else None] for p in params]
    cached = torch.cuda.memory_reserved(plan.device) - torch.cuda.memory_allocated(plan.device)
    here = [local for local in map(local_part, leaves(replaced)) if local is not None and local.is_cuda]
    return torch.cuda.mem_get_info(plan.device)[0] + cached + bytes_in(here)
