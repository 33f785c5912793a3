"""How much of a difference in the convergence benchmark is chance.

    python -m benchmarks.convergence_noise

Repeats one pretraining task with the rate changed by a few parts in 100,000. That is too little to matter by itself,
but it changes which way weights round. Packed moments also round by random bits, which follow from torch's seed, so
they are repeated both with the task's own bits and with new ones.
"""

import statistics
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import nn

from benchmarks.convergence import BASELINE, PACKED, held_out_loss, train
from benchmarks.convergence_tasks import Task, pretraining
from benchmarks.report import progress, table

TASK = "small GPT, beta2 0.95, seed 1"
NUDGE = 1e-5
ROWS = {  # the variant, whether its random bits are new, and the number of repeats
    "packed, new random bits": (PACKED, True, 5),
    "packed, the same random bits": (PACKED, False, 8),
    BASELINE: (BASELINE, False, 8),
}


def then_seed(make_model: Callable[[], nn.Module], seed: int) -> nn.Module:
    model = make_model()
    torch.manual_seed(seed)
    return model


def repeat(task: Task, variant: str, number: int, new_bits: bool) -> float:
    task = replace(task, lr=task.lr * (1 + number * NUDGE))
    if new_bits:
        task = replace(task, make_model=partial(then_seed, task.make_model, 100 + number))
    loss = held_out_loss(task, train(task, variant))
    progress(f"{variant}, repeat {number}: {loss:.5f}")
    return loss


def main() -> None:
    torch.set_num_threads(1)
    task = next(task for task in pretraining(1.0) if task.name == TASK)
    columns = {"mean": statistics.fmean, "standard deviation": statistics.stdev, "lowest": min, "highest": max}
    rows = []
    for label, (variant, new_bits, repeats) in ROWS.items():
        losses = [repeat(task, variant, number, new_bits) for number in range(1, repeats + 1)]
        rows.append([label, repeats, *(f"{of(losses):.4f}" for of in columns.values())])
    print(f"Held-out loss in repeats of {TASK}\n\n{table(['', 'repeats', *columns], rows)}")


if __name__ == "__main__":
    main()
