"""Which parameters and optimizers a wrapper has, so that no second one takes them."""

import gc
from collections.abc import Mapping, Sequence

import torch

from .model import Named

TAKEN = "_taken_by_halfstep"  # an attribute of wrappers, and of the optimizers that they have taken over
CLAIMED: set[int] = set()  # ids of parameters. An attribute would be pickled with them


def refuse_claimed(optimizers: Sequence[torch.optim.Optimizer], tensors: Mapping[str, Named]) -> None:
    if any(getattr(optimizer, TAKEN, False) for optimizer in optimizers):
        raise ValueError("The optimizer is already wrapped by halfstep. Keep using that wrapper, or call its unwrap().")
    if any(id(named.tensor) in CLAIMED for named in tensors.values()):
        gc.collect()  # a wrapper that was dropped may linger in a cycle
    if taken := [name for name, named in tensors.items() if id(named.tensor) in CLAIMED]:
        raise ValueError(
            f"{taken[0]!r} is already wrapped by another halfstep.Optimizer. Call its unwrap() first. For "
            "several optimizers, pass them to one wrapper as a list, or wrap separate modules."
        )
