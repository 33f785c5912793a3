import os

import pytest
import torch
import torch.distributed as dist
from harness import RanksFailed
from small import rank_and_world, sgd

import halfstep
from sequences import actions
from sequences.trial import Trial

DEFAULT_SEEDS = "0:18"
ACTIONS_PER_SEQUENCE = 40
SEQUENCES_PER_JOB = 25
# Seeds take these in turn: a world, of which 0 is one process with no group, and whether its groups are strict.
WORLDS = ((0, False), (2, True), (3, False), (1, False), (2, False), (3, True))


def jobs():
    first, _, end = os.environ.get("HALFSTEP_SEEDS", DEFAULT_SEEDS).partition(":")
    wanted = range(int(first), int(end or int(first) + 1))
    for turn, (world, strict) in enumerate(WORLDS):
        seeds = [seed for seed in wanted if seed % len(WORLDS) == turn]
        for start in range(0, len(seeds), SEQUENCES_PER_JOB):
            share = seeds[start : start + SEQUENCES_PER_JOB]
            yield pytest.param(world, strict, share, id=f"world{world}-seeds{share[0]}to{share[-1]}")


def play(seeds, directory):
    rank, world = rank_and_world()
    for seed in seeds:
        # A file, so that it outlives a rank that hangs or dies.
        with open(directory / f"journal{rank}", "w", buffering=1) as journal:
            print(f"Rerun with HALFSTEP_SEEDS={seed}. Rank {rank} of {world} got this far:\nwrap", file=journal)
            t = Trial(seed, directory / "checkpoint", journal)
            for action in sequence(t):
                print(action.__name__, file=journal)
                action(t)
        if world > 1:
            dist.barrier()  # no rank starts the next journal before all have passed


def sequence(t):
    for _ in range(ACTIONS_PER_SEQUENCE):
        yield actions.draw_action(t)
    yield actions.step if actions.has_gradients(t) else actions.idle_step
    yield actions.unwrap


@pytest.mark.parametrize(("world", "strict", "seeds"), list(jobs()))
def test_random_sequences_match_plain_pytorch(ranks, tmp_path, world, strict, seeds):
    try:
        ranks.run(world, play, seeds, tmp_path, strict=strict, timeout=240)
    except RanksFailed as failure:
        failure.add_note(min((path.read_text() for path in tmp_path.glob("journal*")), key=len, default=""))
        raise


def test_a_checkpoint_keeps_the_state_of_a_frozen_parameter(tmp_path):
    def wrapped(steps):
        model = torch.nn.Linear(2, 2)
        stock = torch.optim.Adam(model.parameters())
        for _ in range(steps):
            model(torch.ones(2)).sum().backward()
            stock.step()
            stock.zero_grad()
        model.bias.requires_grad_(False)
        return halfstep.Optimizer(model, stock, precision="fp32")

    unbroken, resumed = wrapped(steps=1), wrapped(steps=0)
    unbroken.save(tmp_path)
    resumed.load(tmp_path)
    actual, expected = (opt.unwrap()[1].state_dict()["state"] for opt in (resumed, unbroken))
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def test_accumulation_after_zeroing_in_place_and_loading(tmp_path):
    model = torch.nn.Linear(1, 1)
    opt = sgd(model)
    opt.save(tmp_path)
    opt.backward(model(torch.ones(1)).sum())
    model.zero_grad(set_to_none=False)
    opt.load(tmp_path)
    for _ in range(2):
        opt.backward(model(torch.ones(1)).sum())
    assert opt.full_grad(model.bias).item() == 2
