"""The losses of one step: their weights, their scale, and whether they can be combined."""

import math
from typing import Any

import torch
from torch import Tensor

from .._distributed.message import Corrupted, Flag, Message
from .._plan.flat_buffer import Param
from .._precision.loss_scale import ScaleState
from .._utils.private import is_dtensor
from .._utils.tensors import is_number

SCALE_IT = (
    "Call opt.backward(loss), or opt.scale(loss).backward(), in place of loss.backward() or a GradScaler. A pipeline "
    "schedule needs opt.attach(schedule)."
)
_MIXED_FORMS = "Some backward calls of this step have a weight and some have none. Pass weight= to all or to none."


class Losses:
    def __init__(self, scale: ScaleState) -> None:
        self._scale = scale
        self.forget()

    def forget(self) -> None:
        self.flags: set[Flag] = set()
        self.values: list[Tensor] = []  # each times its weight
        self.weights: list[Tensor | float] = []
        self.gate: Tensor | None = None  # False while a loss of weight 0 is backpropagated

    def weigh(self, loss: Any, weight: Any) -> Tensor:
        """Record a loss, and return what to backpropagate for it."""
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.is_floating_point():
            got = f"{loss.dtype} of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise (ValueError if isinstance(loss, Tensor) else TypeError)(
                f"The loss must be a scalar floating-point tensor, not {got}. Reduce it first, as with .mean()."
            )
        weight = _read_weight(weight)
        spec, other = (Flag.UNWEIGHTED, Flag.WEIGHTED) if weight is None else (Flag.WEIGHTED, Flag.UNWEIGHTED)
        if other in self.flags:
            raise ValueError(_MIXED_FORMS)
        self.flags.add(spec)
        loss = (loss.full_tensor() if is_dtensor(loss) else loss).reshape(()).float()  # type: ignore[attr-defined]
        scale = self._scale
        value = loss.detach().to(scale.value.device, non_blocking=scale.value.is_cuda, copy=True)
        if weight is None:
            self.values.append(value)
            return loss * scale.value.float() if scale.is_on else loss
        factor = scale.value / scale.reference * weight
        # The mean over an empty micro-batch is NaN, and so may its gradient be: weight 0 must mean nothing.
        self.gate = None if isinstance(weight, float) and weight > 0 else factor != 0
        self.values.append(torch.where(factor != 0, value * weight, 0))
        self.weights.append(weight)
        return loss * factor.float()

    def retract(self) -> None:
        """The last loss's backward failed, and its weight would dilute the other gradients."""
        del self.values[-1:], self.weights[-1:]
        if not self.values and Flag.PLAIN not in self.flags:  # there may be no p.grad for a zero_grad() to clear
            self.flags -= {Flag.WEIGHTED, Flag.UNWEIGHTED}

    def unscale(self) -> Tensor | None:
        """On one rank, what turns a stored gradient into the true one so far. None stands for 1."""
        scale = self._scale
        if self.weights:
            total = torch.zeros_like(scale.value) + sum(self.weights)
            return torch.where(total > 0, scale.reference / scale.value / total, 0)
        return 1 / scale.value if scale.is_on else None

    def gated(self, values: dict[Param, Tensor]) -> dict[Param, Tensor]:
        """Gradients, or factors of them: zeros if their loss has weight 0."""
        if (gate := self.gate) is None:
            return values
        return {p: value if p.role.sharing.expert else torch.where(gate, value, 0) for p, value in values.items()}

    def note_plain_backward(self, scaled: bool) -> None:
        if Flag.PLAIN not in self.flags:
            self.flags |= {Flag.PLAIN, Flag.UNWEIGHTED}
        if self._scale.is_on and not scaled:
            self.flags.add(Flag.UNSCALED)  # an error only at the step: zero_grad() may yet discard it

    def note_replaced_gradient(self) -> None:
        if self._scale.is_on or Flag.WEIGHTED in self.flags:
            self.flags.add(Flag.REPLACED)

    def take_from_closure(self, loss: Any) -> None:
        """Take a closure's result as the loss of the plain backward that it ran."""
        if Flag.PLAIN in self.flags:
            if loss is None:
                raise TypeError("The closure must return the loss.")
            self.flags.remove(Flag.PLAIN)
            self.values = [torch.as_tensor(loss).detach().reshape(()).to(self._scale.value.device)]


def refuse_mixtures(message: Message) -> None:
    """The gradients of all ranks' losses must be whole, and have one scale."""
    if message.flags[Flag.SPOILED]:
        raise Corrupted(
            "A backward failed halfway, and only some parameters got its gradient, so this step's gradients are "
            "dropped. After catching an error from backward, call skip() or, on every rank, zero_grad()."
        )
    if message.flags[Flag.REPLACED]:
        raise Corrupted(
            "p.grad was replaced by a tensor that may lack the loss scale or the weight of the others, so this "
            "step's gradients are dropped. Change a gradient with p.register_hook, or with opt.clip_grad_norm."
        )
    if message.flags[Flag.UNSCALED]:
        raise Corrupted(f"A backward ran without the loss scale, so this step's gradients are dropped. {SCALE_IT}")
    if message.flags[Flag.WEIGHTED] and message.flags[Flag.UNWEIGHTED]:
        raise Corrupted(f"{_MIXED_FORMS} This step's gradients are dropped.")


def _read_weight(weight: Any) -> Tensor | float | None:
    """A number, checked now, or a value on the device, which the step checks without waiting for it."""
    if weight is None:
        return None
    if isinstance(weight, Tensor) and weight.numel() == 1 and not weight.is_complex():
        weight = (weight.full_tensor() if is_dtensor(weight) else weight).detach()  # type: ignore[attr-defined]
        if weight.device.type != "cpu":
            return weight.reshape(()).to(torch.float64, copy=True)
        weight = float(weight)
    if not is_number(weight):
        raise TypeError(f"weight must be a number or a tensor of one element, such as a token count, not {weight!r}.")
    if not 0 <= weight < math.inf:
        raise ValueError(f"weight must be finite and not negative, not {weight!r}. Pass 0 for an empty micro-batch.")
    return float(weight)
