"""Noticing that a parameter which was frozen at wrapping now requires a gradient."""

import operator
from collections.abc import Callable
from functools import partial
from itertools import compress
from typing import Any

import torch

from .._fsdp.units import tops
from .._pickled import pickled_as
from .._plan.plan import Plan
from .._utils.patches import Link, Undo
from .._utils.private import outside_compiler

_UNFREEZE_BETWEEN_STEPS = (
    "Unfreeze between steps, on every rank. To go on, call zero_grad() and repeat the step with opt.backward."
)
_UNFREEZE_UNWRAPPED = (
    "On a mesh with 'pp' or 'ep', call opt.unwrap() and wrap again; the state carries over. Or wrap it unfrozen: it "
    "may then be frozen and unfrozen freely."
)


class FrozenMembers:
    """The parameters of the groups that were frozen when this was built."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._frozen = {name: tensor for name, tensor in plan.frozen.items() if id(tensor) in plan.optimizers.places}
        # Elsewhere ranks hold different parameters, so only some would see it.
        self.is_followed = all(mesh.size("pp", "ep") == 1 for mesh in plan.settings.meshes)

    def thawed(self) -> str | None:
        """One that now requires a gradient."""
        return next(compress(self._frozen, map(operator.attrgetter("requires_grad"), self._frozen.values())), None)

    def watch(self, follow: Callable[[], None], undo: Undo) -> None:
        """A plain backward tells nobody that it begins, and FSDP2 must know before the forward."""
        hook = outside_compiler(_before_forward) if self._plan.gathers else _before_forward
        link = undo.link(follow)
        for _, root in self._plan.model.roots if self._frozen and self.is_followed else ():
            # A training_step may call the model's parts, or its `forward`, and never the model.
            for module in {root: None} | {top: None for child in root.children() for top in tops(child)}:
                undo.push(module.register_forward_pre_hook(partial(hook, link), prepend=True).remove)
            if not self._plan.gathers and next(root.parameters(recurse=False), None) is not None:
                undo.patch(root, "forward", _forward, link)

    def refuse_thawed(self) -> None:
        if thawed := self.thawed():
            advice = _UNFREEZE_BETWEEN_STEPS if self.is_followed else _UNFREEZE_UNWRAPPED
            raise RuntimeError(f"{thawed!r} was frozen when it was wrapped, so it has no master or state yet. {advice}")


@pickled_as("follow_unfreezing")
def _before_forward(link: Link[Any], *_: Any) -> None:
    if torch.is_grad_enabled():
        link.call("__call__")


@pickled_as("follow_unfreezing_and_run")
def _forward(run: Callable[..., Any], link: Link[Any], /, *args: Any, **kwargs: Any) -> Any:
    _before_forward(link)
    return run(*args, **kwargs)
