"""How many steps Muon, packed Muon and AdamW need to reach one held-out loss, on the convergence benchmark's GPT.

    python -m benchmarks.convergence_muon [--steps 600] [--jobs 2]

Each optimizer gets the best of a few rates. The loss to reach is AdamW's after all the steps. A rate that falls to zero
says little halfway, so shorter runs have whole schedules of their own, and the steps are interpolated between them.
The exit status is 1 if packed Muon ends more than 0.3% above Muon.
"""

import argparse
import math
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context

import numpy as np
from torch import nn

import halfstep
from benchmarks.convergence import (
    ALLOWED,
    MAX_NORM,
    Trainer,
    adamw,
    held_out_loss,
    train_with,
    work_quietly_on_one_thread,
)
from benchmarks.convergence_tasks import PRETRAINING_STEPS, Task, pretraining
from benchmarks.options import Options
from benchmarks.report import describe_machine, progress, table

ADAMW, MUON, PACKED = "AdamW", "Muon", "packed Muon"
RATES = (2e-3, 5e-3, 1.2e-2)
SHARES = (0.5, 0.75)


def final_loss(task: Task, variant: str, lr: float, share: float = 1.0) -> float:
    task = replace(task, lr=lr, batches=task.batches[: math.ceil(share * len(task.batches))])

    def wrap(model: nn.Module, task: Task) -> Trainer:
        stock = [adamw(model, task)] if variant == ADAMW else halfstep.muon_with_adamw(model, lr, weight_decay=0.01)
        for group in stock[-1].param_groups:
            group["betas"] = (0.9, task.beta2)
        for group in stock[0].param_groups if variant == PACKED else ():
            group["moments"] = "packed"
        opt = halfstep.Optimizer(model, stock, precision="fp32", max_grad_norm=MAX_NORM)
        return opt, lambda losses: ([*map(opt.backward, losses)], opt.step()), opt.export

    loss = held_out_loss(task, train_with(task, wrap))
    progress(f"{variant}, rate {lr:g}, {len(task.batches)} steps: {loss:.4f}")
    return loss


def steps_to_reach(target: float, steps: list[int], losses: list[float]) -> str:
    if losses[0] < target or losses[-1] > target:
        return f"under {steps[0]}" if losses[0] < target else f"over {steps[-1]}"
    return f"{np.interp(target, losses[::-1], steps[::-1]):.0f}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=600, help="of the longest runs (default: %(default)s)")
    parser.add_argument("--jobs", type=int, default=2, help="how many runs go on at once (default: %(default)s)")
    args = parser.parse_args()
    task = next(pretraining(args.steps / PRETRAINING_STEPS))
    with ProcessPoolExecutor(args.jobs, get_context("spawn"), work_quietly_on_one_thread) as pool:
        runs = {(v, lr, 1.0): pool.submit(final_loss, task, v, lr) for v in (ADAMW, MUON) for lr in RATES}
        best = {v: min(RATES, key=lambda lr: runs[v, lr, 1.0].result()) for v in (ADAMW, MUON)}
        lr = best[PACKED] = best[MUON]
        for key in [(PACKED, lr, 1.0), *((v, lr, share) for v in (MUON, PACKED) for share in SHARES)]:
            runs[key] = pool.submit(final_loss, task, *key)
        losses = {key: run.result() for key, run in runs.items()}
    target, shares = losses[ADAMW, best[ADAMW], 1.0], (*SHARES, 1.0)
    steps = [math.ceil(share * len(task.batches)) for share in shares]
    rows = [
        [
            variant,
            *(f"{losses[variant, rate, 1.0]:.4f}" if (variant, rate, 1.0) in losses else "" for rate in RATES),
            steps[-1] if variant == ADAMW else steps_to_reach(target, steps, [losses[variant, lr, s] for s in shares]),
        ]
        for variant in (ADAMW, MUON, PACKED)
    ]
    print(f"Held-out loss after {steps[-1]} steps, in fp32; {describe_machine(Options('cpu', None, None, (), None))}\n")
    print(table(["", *(f"rate {rate:g}" for rate in RATES), f"steps to {target:.4f}"], rows))
    above = losses[PACKED, lr, 1.0] / losses[MUON, lr, 1.0] - 1
    print(f"\nPacked Muon ends {above:+.3%} from Muon.")
    return int(not above <= ALLOWED)


if __name__ == "__main__":
    sys.exit(main())
