"""Which bytes a step trains on. That depends on the seed and the step alone, never on the ranks."""

import os
import random
from collections.abc import Sequence
from typing import BinaryIO, NamedTuple

import torch
from torch import Tensor

from halfstep._utils.uploads import upload

BATCH = 32  # Sequences in a step, over all ranks.
CONTEXT = 64  # Bytes predicted in a sequence.
WINDOW = CONTEXT + 1
HELD_OUT_PART = 10  # The last tenth of the text is never trained on.
MIN_BYTES = HELD_OUT_PART * WINDOW
MAX_HELD_OUT_WINDOWS = 256
IGNORED = -100  # The target that cross_entropy leaves out.


class Batch(NamedTuple):
    inputs: Tensor
    targets: Tensor
    weight: int  # The bytes that count in the loss.


class Batches:
    """Windows of an open file, read as needed. A memory map would grow this process by each page touched."""

    def __init__(self, file: BinaryIO, device: torch.device) -> None:
        self._file = file
        self.device = device
        self.size = file.seek(0, os.SEEK_END)
        self.training_size = self.size - self.size // HELD_OUT_PART

    def micro_batches(self, seed: int, step: int, rank: int, ranks: int, accumulate: int) -> list[Batch]:
        """This rank's part of a step, as exactly `accumulate` micro-batches."""
        starts = self._starts(seed, step)
        parts = [starts[rank::ranks][index::accumulate] for index in range(accumulate)]
        # Stages 2 and 3 need as many backward calls on every rank, so an empty part runs with no weight.
        return [self._read(part) if part else self._read(starts[:1])._replace(weight=0) for part in parts]

    def padded(self, seed: int, step: int, rank: int, ranks: int, count: int) -> Batch:
        """This rank's part of a step, padded to split into `count` micro-batches of one shape, as a pipeline needs."""
        own = self._starts(seed, step)[rank::ranks]
        batch = self._read(own + [0] * (-len(own) % count if own else count))
        targets = batch.targets.clone()
        targets[len(own) :].fill_(IGNORED)
        return Batch(batch.inputs.contiguous(), targets, len(own) * CONTEXT)

    def held_out(self) -> list[Batch]:
        """Windows spread evenly over the held-out text."""
        size = self.size - self.training_size
        count = min(size // WINDOW, MAX_HELD_OUT_WINDOWS)
        starts = [self.training_size + index * (size // count) for index in range(count)]
        return [self._read(starts[first : first + BATCH]) for first in range(0, count, BATCH)]

    def _starts(self, seed: int, step: int) -> list[int]:
        # Of the generator's methods, only random() is promised to give the same values in every Python.
        generator = random.Random(f"{seed}:{step}")
        return [int(generator.random() * (self.training_size - CONTEXT)) for _ in range(BATCH)]

    def _read(self, starts: Sequence[int]) -> Batch:
        data = bytearray()
        for start in starts:
            self._file.seek(start)
            data += self._file.read(WINDOW)
        windows = upload(data, self.device, torch.long).view(len(starts), WINDOW)
        return Batch(windows[:, :-1], windows[:, 1:], len(starts) * CONTEXT)
