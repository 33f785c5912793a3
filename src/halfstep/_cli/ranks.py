"""What the ranks of a run tell each other outside the optimizer: small facts, and when to stop."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import TypeVar

import torch
import torch.distributed as dist

from halfstep._cli.errors import UserError, handling, signal_status
from halfstep._distributed.collectives import ProcessGroup

T = TypeVar("T")


class Ranks(ProcessGroup):
    """Every rank of the job, on a CPU group so that no exchange waits for a GPU."""

    def __init__(self) -> None:
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        size = dist.get_world_size() if dist.is_initialized() else 1
        super().__init__(tuple(range(size)), self.rank, dist.new_group(backend="gloo") if size > 1 else None)
        self._signal = 0

    def on_first(self, work: Callable[[], T]) -> T:
        """Do `work` on the first rank. Every rank gets its result, or its error about flags or files."""
        outcome: T | Exception | None = None
        if self.rank == 0:
            try:
                outcome = work()
            except (UserError, OSError) as error:
                outcome = error
        shared = self.gather_objects(outcome)[0]
        if isinstance(shared, Exception):
            raise shared
        return shared

    def wait_for_all(self) -> None:
        self.gather_objects(None)

    def stop_signal(self) -> int:
        """The signal that any rank has received, or 0. All ranks get the same answer."""
        number = torch.tensor(self._signal)
        self.max(number)
        return int(number)

    @contextmanager
    def deferred_signals(self) -> Iterator[None]:
        """Keep SIGINT and SIGTERM for `stop_signal`. Only a second Ctrl-C acts at once.

        A rank that left in the middle of a step would make its peers fail inside a collective. SIGTERM often
        comes twice, from a scheduler and again from the launcher, and that must not cost the checkpoint.
        """
        # A shell starts its background jobs with SIGINT ignored, and they should go on ignoring it.
        numbers = [n for n in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(n) != signal.SIG_IGN]
        on_interrupt = signal.getsignal(signal.SIGINT)

        def note(number: int, frame: FrameType | None) -> None:
            self._signal = self._signal or number
            if number == signal.SIGINT:
                signal.signal(number, on_interrupt)

        with handling(numbers, note):
            try:
                self.wait_for_all()
            except RuntimeError:
                if self._signal:  # The same signal ended a peer that was not yet deferring it.
                    raise SystemExit(signal_status(self._signal)) from None
                raise
            yield
