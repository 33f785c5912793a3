"""Deals seeds out to jobs, and plays them."""

import contextlib
import os
import random
from unittest import mock

import pytest
import torch.distributed as dist
from harness import RanksFailed
from internals import torch_kernels, using_kernels
from small import rank_and_world

SEQUENCES_PER_JOB = 25
# Numba compiles for about a second for each new mix of options, so only every so many seeds use its kernels.
NUMBA_EVERY = 23


class Draws:
    """One sequence's random numbers, which are the same on every rank, and its journal."""

    def __init__(self, seed, journal):
        self.rng, self._journal = random.Random(seed), journal
        self.rank, self.world = rank_and_world()

    def choose(self, what, choices):
        """Draw one of `choices`, and write it in the journal."""
        choice = self.rng.choice(list(choices))
        self.note(f"{what}: {choice}")
        return choice

    def note(self, *lines):
        for line in lines:
            print("   ", line, file=self._journal)


def jobs(default_seeds, place_of):
    """`place_of(seed)` is a world, whether its groups are strict, and a device."""
    first, _, end = os.environ.get("HALFSTEP_SEEDS", default_seeds).partition(":")
    wanted = range(int(first), int(end or int(first) + 1))
    for place in dict.fromkeys(map(place_of, wanted)):
        world, _, device = place
        seeds = [seed for seed in wanted if place_of(seed) == place]
        for start in range(0, len(seeds), SEQUENCES_PER_JOB):
            share = seeds[start : start + SEQUENCES_PER_JOB]
            yield pytest.param(*place, share, id=f"{device}-world{world}-seeds{share[0]}to{share[-1]}")


def play(begin, sequence, seeds, directory):
    rank, world = rank_and_world()
    for seed in seeds:
        kernels = using_kernels(torch_kernels()) if seed % NUMBA_EVERY else contextlib.nullcontext()
        # A file, so that it outlives a rank that hangs or dies.
        with kernels, mock.patch("os.fsync"), open(directory / f"journal{rank}", "w", buffering=1) as journal:
            print(f"Rerun with HALFSTEP_SEEDS={seed}. Rank {rank} of {world} got this far:\nwrap", file=journal)
            t = begin(seed, directory / "checkpoint", journal)
            for action in sequence(t):
                print(action.__name__, file=journal)
                action(t)
        if world > 1:
            dist.barrier()  # no rank starts the next journal before all have passed


@contextlib.contextmanager
def showing_the_journal(directory):
    try:
        yield
    except RanksFailed as failure:
        failure.add_note(min((path.read_text() for path in directory.glob("journal*")), key=len, default=""))
        raise
