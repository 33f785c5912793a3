"""Which groups may have packed moments. Their options stay live, so every step asks again."""

import warnings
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
            if can and group.get("moments", default) == "packed":
                _refuse_amsgrad(group)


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
        self._warned = False
        self.check()

    def check(self) -> None:
        for group, moments, is_adam in self._groups:
            if group.get("moments", self._default) != moments:
                raise RuntimeError(
                    'A group\'s "moments" was changed after wrapping. Change it back, or call opt.unwrap() and wrap '
                    "again; the state carries over."
                )
            if moments == "packed" and is_adam:
                _refuse_amsgrad(group)
                self._warn_about_betas(group["betas"])

    def _warn_about_betas(self, betas: Any) -> None:
        if self._warned or any(isinstance(beta, Tensor) and not beta.is_cpu for beta in betas):
            return
        if not _holds_ratio(*map(float, betas)):
            self._warned = True
            warnings.warn(
                f"With betas={tuple(map(float, betas))}, Adam's first moment can outgrow what moments='packed' holds "
                "beside the second. It is then cut short, so a rare, large gradient moves its weight less than it "
                'would. Use betas such as (0.9, 0.999), or give that group "moments": "fp32".',
                stacklevel=2,
            )


_holds_ratio = lru_cache(holds_ratio)


def _refuse_amsgrad(group: dict[str, Any]) -> None:
    if group.get("amsgrad"):
        raise ValueError(
            "moments='packed' has no room for the maximum that amsgrad keeps. Turn amsgrad off, or give that group "
            '"moments": "fp32".'
        )
