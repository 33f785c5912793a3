"""Before a round leaves, ranks make sure that all of them send it now: an announcement, then an answer to that."""

import time
from typing import Any

import numpy as np

from .agreement import Agreement

PATIENCE = 2.0  # seconds that a backward waits for the other ranks' to begin


class Meeting:
    """It comes out true if all ranks came, and none of them is in a batch that another has given up."""

    def __init__(self, agreement: Agreement, in_backward: bool) -> None:
        self._agreement, self._in_backward = agreement, in_backward
        self._answer: tuple[Any, np.ndarray] | None = None
        self._announce()

    def poll(self) -> bool | None:
        """The outcome, or None if it is not known yet. This never waits."""
        if self._answer is None and self._announcement.is_completed():
            self._answer = self._agreement.answer()
        return self._conclude(self._answer[1]) if self._answer and self._answer[0].is_completed() else None

    def finish(self) -> bool:
        """A backward does not wait for long."""
        deadline = time.monotonic() + PATIENCE
        while True:
            while self._in_backward and not (self._answer or self._announcement.is_completed()):
                if (left := deadline - time.monotonic()) < 0:
                    self._agreement.answer(gives_up=True)
                    return False
                time.sleep((PATIENCE - left) / 50)
            if (outcome := self._conclude((self._answer or self._agreement.answer())[1])) is not None:
                return outcome

    def _announce(self) -> None:
        self._announcement, self._facts = self._agreement.announce(self._in_backward)
        self._answer = None

    def _conclude(self, gave_up: np.ndarray) -> bool | None:
        self._agreement.wait()
        if not gave_up[0]:
            return self._facts.in_step
        self._announce()  # this one met an old announcement
        return None
