"""What the step needs of an optimizer, whichever way it runs."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from .._kernels.decision import Totals
from .._kernels.interface import Segments
from .._plan.flat_buffer import FlatBuffer


class Order(NamedTuple):
    """What the step has decided."""

    totals: Totals
    clips: np.ndarray  # by a parameter's index, its place in `totals.factors`, or UNUSED
    device_clips: Tensor
    own_factors: Tensor | None  # by index, on top of those: what torch's `clip_grad_norm_` chose


Evaluate = Callable[[], AbstractContextManager[tuple[Tensor, Order]]]  # a loss, and gradients while the context lasts
Writers = dict[FlatBuffer, Callable[[Segments], None]]  # each writes the new weights of those segments


class Rule(Protocol):
    """One optimizer's update."""

    description: str
    modes: Mapping[str, Callable[[], Writers]]  # `train` and `eval`, with which schedule-free rules move the weights

    def options(self) -> np.ndarray:
        """What it needs on the device from the groups, in fp64. That joins the step's one upload."""

    def prepare(self, order: Order, options: Tensor) -> Writers:
        """Do all of a step but the writing of the weights."""
