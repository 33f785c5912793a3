"""Muon and AdamW in a trainer, which has room for one optimizer."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from halfstep import muon_with_adamw

from ._shares import parameters_of


class Bundle(torch.optim.Optimizer):
    """Several optimizers as one. A wrapper is given its `members`."""

    def __init__(self, members: list[torch.optim.Optimizer]) -> None:
        self.members = members
        super().__setstate__({"defaults": dict(members[0].defaults)})  # __init__ would copy the groups

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for member in self.members for group in member.param_groups]

    @property
    def state(self) -> Any:  # type: ignore[override]
        return {p: state for member in self.members for p, state in member.state.items()}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.members[-1].add_param_group(param_group)  # as the wrapper does

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = self.members[0].step(closure)
        for member in self.members[1:]:
            member.step()
        return loss

    def state_dict(self) -> dict[str, Any]:
        return {"members": [member.state_dict() for member in self.members]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for member, state in zip(self.members, state_dict["members"], strict=True):
            member.load_state_dict(state)


def in_place_of(adamw: torch.optim.Optimizer, model: nn.Module, args: Any, options: Mapping[str, Any]) -> Bundle:
    """The trainer has built `adamw` from its `args`. Whatever else it asked for would be lost, and so is refused."""
    if type(adamw) is not torch.optim.AdamW or any(group["lr"] != args.learning_rate for group in adamw.param_groups):
        raise ValueError(
            f"halfstep's muon takes the place of the trainer's plain AdamW, but this is a {type(adamw).__name__} with "
            f"the rates {sorted({group['lr'] for group in adamw.param_groups})}. Use optim='adamw_torch' with one "
            "learning rate, or leave muon out."
        )
    members = muon_with_adamw(model, args.learning_rate, weight_decay=args.weight_decay, **options)
    trained = set(parameters_of([adamw]))
    for member in members:
        for group in member.param_groups:
            group["params"] = [p for p in group["params"] if p in trained]
        for settings in (member.defaults, *member.param_groups) if isinstance(member, torch.optim.AdamW) else ():
            settings.update(betas=(args.adam_beta1, args.adam_beta2), eps=args.adam_epsilon)
    if others := trained.difference(parameters_of(members)):  # such as a loss's own weights
        raise ValueError(
            f"halfstep's muon trains only the model, and {len(others)} parameters lie outside it. Leave it out."
        )
    return Bundle([member for member in members if parameters_of([member])])
