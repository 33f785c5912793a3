"""What a step did, and the warnings and errors that follow from values on the device."""

import warnings
from collections import deque
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch

from ._grads.norms import Reduced
from ._kernels.decision import Outcome, Reason, Totals
from ._utils.tape import Tape
from ._utils.uploads import Download


class StepReport:
    """What one step did, as Python values. Reading one waits for the device, never for another rank."""

    def __init__(self, names: Sequence[str], reduced: Reduced) -> None:
        self._names, self._used, self._has_loss = names, reduced.used, reduced.has_loss
        self._weighted, self._is_requested = reduced.weighted, reduced.is_void
        self._ends = np.cumsum([len(part) for part in reduced.totals[:-1]])
        self._numbers = None if Tape.current() else Download(reduced.numbers)
        self._replayed: StepReport | None = None  # if this was made in a capture, that of the last replay

    @property
    def _totals(self) -> Totals:
        if self._numbers is None or Tape.current():
            raise RuntimeError("it reads last_step, which has no values yet inside a graph. Read that after the call")
        return self._parts

    @cached_property
    def _parts(self) -> Totals:
        assert self._numbers is not None
        return Totals(*np.split(self._numbers.read(), self._ends))

    def _outcome(self, which: Outcome) -> float:
        return float(self._totals.outcome[which])

    @property
    def skipped(self) -> bool:
        """Whether the step left weights and state as they were."""
        return bool(self._outcome(Outcome.SKIPPED))

    @property
    def reason(self) -> str | None:
        """Why the step was skipped: "nonfinite", "spike", "empty" or "requested". None if it was not."""
        if self._is_requested:
            return "requested"
        return Reason(int(self._outcome(Outcome.SKIPPED))).name.lower() if self.skipped else None

    @property
    def grad_norm(self) -> float:
        """The L2 norm of the unscaled gradient of every parameter, before clipping."""
        return float(self._totals.squares.sum()) ** 0.5 * self._outcome(Outcome.UNSCALE)

    @property
    def loss(self) -> float | None:
        """The losses, combined as their gradients were. None after a plain `loss.backward()`."""
        return self._outcome(Outcome.LOSS) if self._has_loss else None

    @property
    def rank_losses(self) -> list[float | None] | None:
        """Each data-parallel rank's own loss, or None for one without weight. None where `loss` is."""
        losses, weights = self._totals.losses.tolist(), self._totals.weights.tolist()
        if self._weighted:
            losses = [loss / weight if weight > 0 else None for loss, weight in zip(losses, weights)]
        return losses if self._has_loss else None

    @property
    def loss_scale(self) -> float:
        """The scale that this step used."""
        return self._outcome(Outcome.SCALE)

    @property
    def nonfinite(self) -> list[str]:
        """The parameters whose gradient held an inf or a NaN."""
        return [self._names[index] for index in np.flatnonzero(~np.isfinite(self._totals.squares)).tolist()]

    def _norms(self) -> dict[str, float]:
        return norms_by_name(self._names, self._used, self._totals.squares, self._outcome(Outcome.UNSCALE))

    def __repr__(self) -> str:
        fields = ("skipped", "reason", "grad_norm", "loss", "loss_scale", "nonfinite")
        return f"StepReport({', '.join(f'{name}={getattr(self, name)!r}' for name in fields)})"


def norms_by_name(names: Sequence[str], used: np.ndarray, squares: np.ndarray, unscale: float) -> dict[str, float]:
    return {names[index]: float(squares[index]) ** 0.5 * unscale for index in np.flatnonzero(used).tolist()}


class Reports:
    """On a GPU, a step's report is looked at during the next step, when waiting for it costs nothing."""

    def __init__(self, device: torch.device) -> None:
        self.last: StepReport | None = None
        self._late = device.type != "cpu"
        self.unseen: deque[StepReport] = deque()
        self._skips = 0

    def take_over(self, earlier: "Reports") -> None:
        self.last, self.unseen, self._skips = earlier.last, earlier.unseen, earlier._skips

    def post(self, report: StepReport) -> None:
        self.last = report
        self.unseen.append(report)
        if not self._late:
            self.deliver()

    def deliver(self, but_last: int = 0) -> None:
        while len(self.unseen) > but_last and not Tape.current():
            self._look_at(self.unseen.popleft())

    def _look_at(self, report: StepReport) -> None:
        which = "The previous step" if self._late else "This step"
        self._skips = self._skips + 1 if report.skipped else 0
        if report._totals.bad_weights[0]:
            raise ValueError(
                f"{which} was skipped: a weight passed to backward was negative or not finite. "
                "Pass 0 for an empty micro-batch."
            )
        if report._outcome(Outcome.STUCK):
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
                stacklevel=3,
            )


def _culprits(report: StepReport) -> str:
    names = report.nonfinite
    if report.reason == "spike":
        return f"The gradient's norm, last {report.grad_norm:.3g}, is over skip_norm_above. Raise that."
    if report.reason == "requested":
        return "Some rank called skip() in them."
    if not names:
        return "They had no gradient, or no weight."
    more = f" and {len(names) - 10} more" if len(names) > 10 else ""
    return f"Gradients are not finite in {', '.join(names[:10])}{more}."
