"""Which groups may have packed moments. Their options stay live, so every step asks again."""

from .optimizers import FUSED, Optimizers
from .plan import Plan
from .settings import MOMENTS, one_of


def check_moments(optimizers: Optimizers, default: str) -> None:
    fused = [optimizers.is_fused(position) for position in range(len(optimizers.stock))]
    for optimizer, can in zip(optimizers.stock, fused):
        for group in optimizer.param_groups:
            asked = one_of('A group\'s "moments"', group.get("moments", "fp32"), MOMENTS)
            if not can and (asked == "packed" or (default == "packed" and not any(fused))):
                raise ValueError(
                    f"moments='packed' works with AdamW, Adam, SGD and Muon, not with {type(optimizer).__name__}. "
                    "Use one of those, or leave moments out."
                )
            if can and group.get("moments", default) == "packed":
                FUSED[type(optimizer)].check_packed(group)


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
            (group, group.get("moments", self._default), FUSED[type(optimizer)])
            for position, optimizer in enumerate(plan.optimizers.stock)
            for group in optimizer.param_groups
            if plan.optimizers.is_fused(position)
        ]

    def check(self) -> None:
        for group, moments, rule in self._groups:
            if group.get("moments", self._default) != moments:
                raise RuntimeError(
                    'A group\'s "moments" was changed after wrapping. Change it back, or call opt.unwrap() and wrap '
                    "again; the state carries over."
                )
            if moments == "packed":
                rule.check_packed(group)
