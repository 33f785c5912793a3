"""A trainable parameter in no group. halfstep neither averages nor unscales its gradient, so nobody may use that."""

from functools import partial

from torch import Tensor, nn

from .._distributed.message import Flag
from .._plan.validate import CLAIMED
from .._store.store import Store
from .._utils.patches import Undo
from .._utils.private import is_dtensor
from .losses import Losses
from .p_grad.placeholder import Placeholder, Source


class Ungrouped:
    def __init__(self, store: Store, losses: Losses, undo: Undo) -> None:
        plan, self._counters, self._losses = store.plan, store.counters, losses
        self._names: dict[Tensor, str] = {}
        for name, tensor in plan.frozen.items():
            is_ordinary = type(tensor) is nn.Parameter or is_dtensor(tensor)
            if (
                id(tensor) in plan.optimizers.places
                or not (is_ordinary and tensor.is_floating_point())
                or tensor.is_inference()
            ):
                continue
            sharing, trainable = plan.topology.roles[name].sharing, tensor.requires_grad
            has_peers = plan.topology.data_ranks > 1 or len(sharing.summed) > 1
            self._names[tensor] = name
            hook = tensor.requires_grad_().register_post_accumulate_grad_hook(partial(self._on_gradient, has_peers))
            tensor.requires_grad_(trainable)
            undo.push(hook.remove)
        undo.push(self._clear)

    def withhold(self, tensor: Tensor) -> None:
        if tensor in self._names:
            tensor.grad = Placeholder(tensor, _Withheld(self._names[tensor]))

    def _on_gradient(self, has_peers: bool, tensor: Tensor) -> None:
        is_wrong = has_peers or self._counters.loss_scale.is_on or Flag.WEIGHTED in self._losses.flags
        if is_wrong and id(tensor) not in CLAIMED and not isinstance(tensor.grad, Placeholder | None):
            self.withhold(tensor)

    def _clear(self) -> None:
        for tensor in self._names:
            if isinstance(tensor.grad, Placeholder) and id(tensor) not in CLAIMED:
                tensor.grad = None


class _Withheld(Source):
    def __init__(self, name: str) -> None:
        super().__init__(
            f"{name!r} is in no parameter group of the halfstep.Optimizer, so its gradient has not been averaged over "
            "the ranks or unscaled. If another optimizer trains it, pass both optimizers to the wrapper as a list. "
            "Otherwise freeze it."
        )

    def accumulate(self, gradient: Tensor) -> bool:
        return True
