"""What a step did, and the warnings and errors that follow from values on the device."""

import warnings
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ._gradients.norms import Totals
from ._torch.tensors import Download


class _Head(NamedTuple):
    """The numbers that come before the squares."""

    skipped: Any
    stuck: Any
    bad_weight: Any
    scale: Any
    unscale: Any
    loss: Any


class StepReport:
    """What one step did, as Python values. Reading one waits for the device, never for another rank."""

    def __init__(self, names: Sequence[str], totals: Totals, skip: Tensor, stuck: Tensor, scale: Tensor) -> None:
        self._names, self._used, self._has_loss = names, totals.used, totals.loss is not None
        head = _Head(skip, stuck, totals.bad_weight, scale, totals.unscale, totals.loss if self._has_loss else scale)
        self._values = Download(torch.cat([torch.stack([value.double() for value in head]), totals.squares]))

    @cached_property
    def _head(self) -> _Head:
        return _Head(*self._values.read()[: len(_Head._fields)].tolist())

    def _squares(self) -> np.ndarray:
        return self._values.read()[len(_Head._fields) :]

    @property
    def skipped(self) -> bool:
        """Whether the step left weights and state as they were."""
        return bool(self._head.skipped)

    @property
    def grad_norm(self) -> float:
        """The L2 norm of the unscaled gradient of every parameter, before clipping."""
        return float(self._squares().sum()) ** 0.5 * self._head.unscale

    @property
    def loss(self) -> float | None:
        """The losses, combined as their gradients were. None after a plain `loss.backward()`."""
        return self._head.loss if self._has_loss else None

    @property
    def loss_scale(self) -> float:
        """The scale that this step used."""
        return self._head.scale

    @property
    def nonfinite(self) -> list[str]:
        """The parameters whose gradient held an inf or a NaN."""
        return [self._names[index] for index in np.flatnonzero(~np.isfinite(self._squares())).tolist()]

    def _norms(self) -> dict[str, float]:
        return norms_by_name(self._names, self._used, self._squares(), self._head.unscale)

    def __repr__(self) -> str:
        fields = ("skipped", "grad_norm", "loss", "loss_scale", "nonfinite")
        return f"StepReport({', '.join(f'{name}={getattr(self, name)!r}' for name in fields)})"


def norms_by_name(names: Sequence[str], used: np.ndarray, squares: np.ndarray, unscale: float) -> dict[str, float]:
    return {names[index]: float(squares[index]) ** 0.5 * unscale for index in np.flatnonzero(used).tolist()}


class Reports:
    """On a GPU, a step's report is looked at during the next step, when waiting for it costs nothing."""

    def __init__(self, device: torch.device) -> None:
        self.last: StepReport | None = None
        self._late = device.type != "cpu"
        self._unseen: StepReport | None = None
        self._skips = 0

    def post(self, report: StepReport) -> None:
        self.last = self._unseen = report
        if not self._late:
            self.deliver()

    def deliver(self) -> None:
        report, self._unseen = self._unseen, None
        if report is None:
            return
        which = "The previous step" if self._late else "This step"
        self._skips = self._skips + 1 if report.skipped else 0
        if report._head.bad_weight:
            raise ValueError(
                f"{which} was skipped: a weight passed to backward was negative or not finite. "
                "Pass 0 for an empty micro-batch."
            )
        if report._head.stuck:
            raise RuntimeError(
                f"{which} was skipped, and the loss scale cannot shrink below min_scale={report.loss_scale:g}. "
                f"{_culprits(report)} Weights and state are intact. Look for NaN in the data or the forward, "
                "lower the learning rate, or use precision='bf16'."
            )
        # A scale that starts too high needs fewer skips than this to come down.
        if self._skips == 20 or (self._skips and self._skips % 500 == 0):
            warnings.warn(
                f"halfstep has skipped {self._skips} steps in a row, so the model is not learning. {_culprits(report)}",
                RuntimeWarning,
                stacklevel=2,
            )


def _culprits(report: StepReport) -> str:
    names = report.nonfinite
    if not names:
        return "They had no gradient, or no weight."
    more = f" and {len(names) - 10} more" if len(names) > 10 else ""
    return f"Gradients are not finite in {', '.join(names[:10])}{more}."
