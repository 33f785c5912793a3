"""What the step needs of an optimizer, whichever way it runs."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from torch import Tensor

from .._kernels.interface import Segments
from .._plan.arena import Arena


class Order(NamedTuple):
    """What the step has decided for one arena. Entries are by slot."""

    used: list[bool]
    factors: Tensor  # fp64: turns the stored gradient into the clipped, true one
    skip: Tensor  # one bool, on the device


Orders = Mapping[Arena, Order]
Evaluate = Callable[[], AbstractContextManager[tuple[Tensor, Orders]]]  # a loss, and gradients while the context lasts
Writers = dict[Arena, Callable[[Segments], None]]  # each writes the new weights of those segments


class Rule(Protocol):
    """One optimizer's update."""

    description: str
    modes: Mapping[str, Callable[[], Writers]]  # `train` and `eval`, with which schedule-free rules move the weights

    def prepare(self, orders: Orders) -> Writers:
        """Do all of a step but the writing of the weights."""
