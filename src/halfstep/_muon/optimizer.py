"""`halfstep.Muon`. A wrapper reads only its groups and state, and never calls its `step`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .._utils.private import is_dtensor
from . import matrices
from .iteration import Triple


class Muon(torch.optim.Optimizer):
    """Momentum whose matrices are orthogonalised: `torch.optim.Muon`, with a faster and more exact iteration.

    The arguments and defaults are torch's. It works with or without `halfstep.Optimizer`. A parameter is a matrix, a
    stack of them (3-D), or a convolution's weight (4-D or more), which is flattened after its first dimension.

    Args:
        ns_coefficients: one triple (a, b, c), a triple for each of the `ns_steps`, or "polar_express".
        eps: a direction is divided by its norm, or by the square of this if that is more.

    A parameter group may also have:
        "split": the numbers of rows of the matrices that a fused weight holds, such as Q, K and V.
        "transposed": True if the matrices are stored as [inputs, outputs]. "split" then counts columns.
        "flatten": True if a 3-D weight is that of a `Conv1d`, and not a stack.
    """

    __module__ = "halfstep"  # which pickles name

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Triple | Sequence[Triple] | str = (3.4445, -4.7750, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
    ) -> None:
        moving = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "nesterov": nesterov}
        iterating = {"ns_coefficients": ns_coefficients, "eps": eps, "ns_steps": ns_steps, "adjust_lr_fn": adjust_lr_fn}
        super().__init__(params, moving | iterating)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        try:
            matrices.check(param_group, like_torch=False)
        except ValueError:
            self.param_groups.pop()
            raise

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        used = [(group, [p for p in group["params"] if p.grad is not None]) for group in self.param_groups]
        for group, params in used:
            for param in params:
                if is_dtensor(param):
                    raise ValueError("Muon needs halfstep.Optimizer to put sharded matrices together. Wrap it in one.")
                matrices.check_split(param.shape, group)
        with torch.no_grad():
            for group, params in used:
                self._step(group, params)
        return loss

    def _step(self, group: dict[str, Any], params: list[Tensor]) -> None:
        batch: list[tuple[Tensor, Tensor]] = []
        for param in sorted(params, key=lambda param: param.shape):
            assert param.grad is not None
            if not self.state[param]:
                self.state[param]["momentum_buffer"] = torch.zeros_like(param)
            tensors = param, param.grad.to_dense(), self.state[param]["momentum_buffer"]
            room = batch_elements(param.device)
            at_once = max(1, room * len(param) // max(param.numel(), 1))
            parts = zip(*(t.split(at_once) for t in tensors)) if matrices.is_stack(param.shape, group) else [tensors]
            for weight, grad, momentum in parts:
                if batch and (
                    batch[0][0].device != weight.device or sum(w.numel() for w, _ in batch) + weight.numel() > room
                ):
                    _apply(batch, group)
                momentum.lerp_(grad, 1 - group["momentum"])
                direction = grad.float().lerp(momentum.float(), group["momentum"]) if group["nesterov"] else momentum
                batch.append((weight, direction.float().contiguous()))
        _apply(batch, group)


def batch_elements(device: torch.device) -> int:
    """A CPU gains little from a batch, and a GPU needs one of many small matrices."""
    return 2**21 if device.type == "cpu" else 2**25


def _apply(batch: list[tuple[Tensor, Tensor]], group: dict[str, Any]) -> None:
    """Update the weights from their directions, and empty the batch."""
    jobs = [(direction, torch.empty_like(direction), group) for _, direction in batch]
    matrices.orthogonalise(jobs, like_torch=False)
    lr = group["lr"].reshape(()) if isinstance(group["lr"], Tensor) else group["lr"]
    for (weight, _), (_, update, _) in zip(batch, jobs):
        weight.mul_(1 - lr * group["weight_decay"]).sub_(update.mul_(lr))
    batch.clear()
