"""Linear layers whose backward writes the weight's gradient straight to where it is kept."""

from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from .._pickled import pickled_as
from .._plan.flat_buffer import Param
from .._plan.plan import Plan
from .._store.store import Store
from .._utils.patches import Link, Undo
from .._utils.private import arrived_part, is_dtensor, local_part, tensor_hooks, under_transform, will_accumulate
from .._utils.tensors import HALVES, has_instructions_for
from .accumulation import Accumulation

# Below this many elements, a Function written in Python costs more than the pass that it saves.
_WORTHWHILE = 2**16


class FusedLinears:
    def __init__(self, store: Store, accumulation: Accumulation, undo: Undo) -> None:
        plan, self._store, self.hooks, self._losses = store.plan, store, accumulation.hooks, accumulation.losses
        self.trained, self.count = plan.trained, 0
        self._asked = plan.settings.fuse_wgrad
        self._passed_over: Counter[str] = Counter()
        self._emulated = {dtype for dtype in HALVES if plan.device.type == "cpu" and not has_instructions_for(dtype)}
        link = undo.link(self)
        for module in plan.model.distinct_modules() if self._asked is not False else ():
            stored_in_out = type(module).__name__ == "Conv1D" and type(module).__module__.startswith("transformers")
            if not (stored_in_out or isinstance(module, nn.Linear)):
                continue
            if reason := _obstacle(plan, module, stored_in_out):
                self._passed_over[reason] += 1
                continue
            undo.patch(module, "forward", _forward, module, stored_in_out, link)
            self.count += 1

    def describe(self) -> str:
        if self._asked is False:
            return "off"
        fused = f"{self.count} linear layers fused" + (" (outside torch.compile)" if self.count else "")
        return "; ".join([fused, *(f"{count} on the ordinary path, {why}" for why, count in self._passed_over.items())])

    def multiply(self, left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
        """`left @ right + bias`. A product that the CPU would emulate is up to 70 times as fast in fp32."""
        if (dtype := left.dtype) not in self._emulated:
            return torch.mm(left, right) if bias is None else torch.addmm(bias, left, right)
        with torch.autocast("cpu", enabled=False):
            return self.multiply(left.float(), right.float(), None if bias is None else bias.float()).to(dtype)

    def accumulate(self, param: Param, left: Tensor, right: Tensor) -> None:
        """Add `left @ right` to a gradient."""
        if self._losses.gate is not None:
            left, right = (self._losses.gated({param: factor})[param] for factor in (left, right))
        if left.dtype in self._emulated:
            left, right = left.float(), right.float()
        into_fp32 = left.is_cuda and left.dtype != torch.float32 and _multiplies_into_fp32(left.device, left.dtype)
        if (destination := self.hooks.destination(param, torch.float32 if into_fp32 else left.dtype)) is None:
            product = torch.mm(left, right, out_dtype=torch.float32) if into_fp32 else torch.mm(left, right)
            return self.hooks.take_product(param, product)
        out, add = destination
        if not out.is_contiguous():
            out, left, right = out.t(), right.t(), left.t()
        if out.dtype == left.dtype:
            torch.addmm(out, left, right, out=out) if add else torch.mm(left, right, out=out)
        elif out.dtype == torch.float32 and into_fp32:
            if add:
                torch.addmm(out, left, right, out_dtype=out.dtype, out=out)
            else:
                torch.mm(left, right, out_dtype=out.dtype, out=out)
        else:
            product = torch.mm(left, right, out=self._store.pool.scratch(out.shape, left.dtype))
            self._store.grad_storage[param.flat].write([out], [product], [add])


@cache
def _multiplies_into_fp32(device: torch.device, dtype: torch.dtype) -> bool:
    """Not every card, and not every build of torch, has this product."""
    factor, out = torch.zeros(8, 8, dtype=dtype, device=device), torch.zeros(8, 8, dtype=torch.float32, device=device)
    try:
        torch.addmm(out, factor, factor, out_dtype=out.dtype, out=out)
    except RuntimeError:
        return False
    return True


def _obstacle(plan: Plan, module: nn.Module, stored_in_out: bool) -> str | None:
    weight: Any = dict(module.named_parameters(recurse=False)).get("weight")
    asked, device = plan.settings.fuse_wgrad, plan.device
    if plan.gathers:
        return "as FSDP2 gathers the weights"
    if "forward" in vars(module) or not (stored_in_out or type(module).forward is nn.Linear.forward):
        return "with a forward of their own"
    if weight is None or not (type(weight) is nn.Parameter or is_dtensor(weight)):
        return "whose weight is computed or of a tensor subclass"
    if isinstance(module, nn.modules.linear.NonDynamicallyQuantizableLinear):
        return "that MultiheadAttention never calls"
    if id(weight) not in plan.trained:
        return "not trained here"
    if is_dtensor(weight) and not (weight.device_mesh.ndim == 1 and weight.placements[0].is_shard()):
        return "whose DTensor weight is not split along one mesh dimension"
    if not local_part(weight).numel():
        return "that are empty"
    if asked is None and device.type != "cpu":
        return f"left alone on {device.type}, where fusing measured slower or level"
    if asked is None and weight.dtype != plan.settings.precision:
        return "left to autocast, whose arithmetic fusing would change"
    if asked is None and local_part(weight).numel() < _WORTHWHILE:
        return "too small to gain (fuse_wgrad=True fuses them)"
    return None


@pickled_as("fused_linear")
def _forward(
    ordinary: Callable[..., Any],
    module: Any,
    stored_in_out: bool,
    link: Link[FusedLinears],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if torch.compiler.is_compiling() or len(args) != 1 or kwargs or not torch.is_grad_enabled():
        return ordinary(*args, **kwargs)
    x, weight, bias = args[0], module.weight, module.bias
    owner = link.target
    if (
        not (owner and id(weight) in owner.trained and weight.requires_grad)
        or under_transform()
        or torch.jit.is_tracing()
    ):
        return ordinary(x)
    entry = owner, owner.trained[id(weight)]
    if not ((type(x) is Tensor and x.layout is torch.strided and not x.is_nested) or is_dtensor(x)):
        return ordinary(x)
    if not x.numel() or x.shape[-1:] != (weight.shape[0 if stored_in_out else 1],) or _splits_rows(x):
        return ordinary(x)
    if torch.is_autocast_enabled(device_type := x.device.type) and x.dtype in (torch.float32, *HALVES):
        x = _cast(x, torch.get_autocast_dtype(device_type))
        bias = None if bias is None else _cast(bias, x.dtype)
    elif x.dtype != weight.dtype:
        return ordinary(x)
    if x.ndim == 2:
        return _Linear.apply(x, weight, bias, stored_in_out, entry)
    # Reshaped out here, because a view made inside a Function may not be changed in place.
    out = _Linear.apply(x.reshape(-1, x.shape[-1]), weight, bias, stored_in_out, entry)
    return out.view(*x.shape[:-1], out.shape[-1])


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)  # `to` is slow even when it does nothing


def _splits_rows(x: Any) -> bool:
    return type(x) is not Tensor and any(p.is_shard() and p.dim % x.ndim != x.ndim - 1 for p in x.placements)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, stored_in_out: bool, entry: Any) -> Tensor:
        cast = _cast(weight, x.dtype)
        ctx.save_for_backward(x, weight, None if cast is weight else cast)
        ctx.stored_in_out, ctx.entry = stored_in_out, entry
        return entry[0].multiply(x, cast if stored_in_out else cast.t(), bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, weight, cast = ctx.saved_tensors
        owner, param = ctx.entry
        differentiated_again = torch.is_grad_enabled()
        if cast is None or differentiated_again:
            cast = _cast(weight, x.dtype)
        # needs_input_grad stays true when only the weights' gradient is asked for, as in a zero-bubble schedule.
        wants_x = ctx.needs_input_grad[0] and will_accumulate(ctx.next_functions[0][0]) is not False
        x_grad = owner.multiply(grad, cast.t() if ctx.stored_in_out else cast) if wants_x else None
        bias_grad = grad.sum(0) if ctx.needs_input_grad[2] else None
        left, right = (x.t(), grad) if ctx.stored_in_out else (grad.t(), x)

        nodes = owner.hooks.accumulators.nodes  # none, once the wrapper has let go
        # After a cast, autograd has another accumulator than the one that is hooked.
        hooked = nodes and ctx.next_functions[1][0] is nodes[param.index]
        accumulates = will_accumulate(nodes[param.index]) if hooked else None
        watched = differentiated_again or tensor_hooks(param.tensor) or under_transform()
        elsewhere = owner.hooks.accumulators.on_another_stream()
        if accumulates is False:
            weight_grad = None
        elif accumulates is None or watched or elsewhere or not _is_local(left, right, param.tensor):
            weight_grad = owner.multiply(left, right)
        else:
            weight_grad = None
            if param.tensor.requires_grad and not owner.hooks.is_bystander():  # it may have been frozen since
                owner.accumulate(param, arrived_part(left), arrived_part(right))
        return x_grad, weight_grad, bias_grad, None, None


def _is_local(left: Any, right: Any, weight: Any) -> bool:
    """Whether this rank's part of the weight's gradient is the product of its parts of the factors."""
    if not is_dtensor(weight):
        return type(left) is Tensor and type(right) is Tensor
    dim = weight.placements[0].dim
    split, whole = (left, right) if dim == 0 else (right, left)
    return split.placements[0].is_shard(dim) and whole.placements[0].is_replicate()
