"""Which groups may have packed moments. Their options stay live, so every step asks again."""

from functools import lru_cache
from typing import Any

from torch import Tensor, optim

from .._kernels.packed import holds_ratio
from .optimizers import Optimizers
from .plan import Plan
from .settings import MOMENTS, one_of


def check_moments(optimizers: Optimizers, default: str) -> None:
    fused = [optimizers.is_fused(position) for position in range(len(optimizers.stock))]
    for optimizer, can in zip(optimizers.stock, fused):
        for group in optimizer.param_groups:
            asked = one_of('A group\'s "moments"', group.get("moments", "fp32"), MOMENTS)
            if not can and (asked == "packed" or (default == "packed" and not any(fused))):
                raise ValueError(
                    f"moments='packed' works with torch's AdamW, Adam and SGD, not with {type(optimizer).__name__}. "
                    "Use one of those, or leave moments out."
                )
            if can and group.get("moments", default) == "packed" and not isinstance(optimizer, optim.SGD):
                _check_adam(group)


def can_pack(optimizers: Optimizers) -> bool:
    try:
        check_moments(optimizers, "packed")
    except ValueError:
        return False
    return True


class PackedGroups:
    def __init__(self, plan: Plan) -> None:
        self._default = plan.settings.moments
        self._groups = [
            (group, group.get("moments", self._default), not isinstance(optimizer, optim.SGD))
            for position, optimizer in enumerate(plan.optimizers.stock)
            for group in optimizer.param_groups
            if plan.optimizers.is_fused(position)
        ]

    def check(self) -> None:
        for group, moments, is_adam in self._groups:
            if group.get("moments", self._default) != moments:
                raise RuntimeError(
                    'A group\'s "moments" was changed after wrapping. Change it back, or call opt.unwrap() and wrap '
                    "again; the state carries over."
                )
            if moments == "packed" and is_adam:
                _check_adam(group)


_holds_ratio = lru_cache(holds_ratio)


def _check_adam(group: dict[str, Any]) -> None:
    if group.get("amsgrad"):
        raise ValueError(
            "moments='packed' has no room for the maximum that amsgrad keeps. Turn amsgrad off, or give that group "
            '"moments": "fp32".'
        )
    if any(isinstance(beta, Tensor) and not beta.is_cpu for beta in group["betas"]):
        return
    beta1, beta2 = map(float, group["betas"])
    # A scheduler that cycles the momentum would get to its lowest only in the middle of the run.
    for betas in ((beta1, beta2), (group.get("base_momentum", beta1), beta2)):
        if not _holds_ratio(*betas):
            raise ValueError(
                f"With betas={betas}, Adam's first moment can outgrow what moments='packed' holds beside the second. "
                "Use betas such as (0.9, 0.999) or (0.9, 0.95), give a scheduler that moves them cycle_momentum=False, "
                'or give that group "moments": "fp32".'
            )
