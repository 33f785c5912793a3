"""What the settings that save memory cost in held-out loss, in pretraining and in fine-tuning.

    python -m benchmarks.convergence [--scale 3] [--jobs 8]

All variants of a task start from the same weights and see the same batches, each on one thread. The exit status
is 1 if packed moments end more than 0.3% above fp32 moments in any task.
"""

import argparse
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from transformers.utils import logging

import halfstep
from benchmarks.convergence_tasks import Task, fine_tuning, pretraining
from benchmarks.options import Options
from benchmarks.report import describe_machine, progress, table

BASELINE, PACKED = "fp32 moments", "packed"
ALLOWED = 0.003
MAX_NORM, WARM_UP = 1.0, 0.05

Step = Callable[[Iterable[torch.Tensor]], None]
Weights = Callable[[], dict[str, torch.Tensor]]
Trainer = tuple[torch.optim.Optimizer, Step, Weights]


def adamw(model: nn.Module, task: Task, **options: Any) -> torch.optim.AdamW:
    return torch.optim.AdamW(model.parameters(), task.lr, betas=(0.9, task.beta2), weight_decay=0.01, **options)


def with_halfstep(model: nn.Module, task: Task, storage: str = "master", **settings: Any) -> Trainer:
    opt = halfstep.Optimizer(
        model, adamw(model, task), precision="bf16", storage=storage, max_grad_norm=MAX_NORM, **settings
    )

    def step(losses: Iterable[torch.Tensor]) -> None:
        for loss in losses:
            opt.backward(loss)
        opt.step()

    return opt, step, opt.export


def in_pure_bf16(model: nn.Module, task: Task) -> Trainer:
    optimizer = adamw(model.bfloat16(), task, fused=True)

    def step(losses: Iterable[torch.Tensor]) -> None:
        for loss in losses:
            loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    return optimizer, step, model.state_dict


VARIANTS: dict[str, Callable[[nn.Module, Task], Trainer]] = {
    BASELINE: with_halfstep,
    PACKED: partial(with_halfstep, moments="packed"),
    "packed, stochastic": partial(with_halfstep, moments="packed", storage="stochastic"),
    "bf16 gradients": partial(with_halfstep, grad_dtype=torch.bfloat16),
    "pure bf16 AdamW": in_pure_bf16,
}


def next_token_loss(model: nn.Module, rows: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(model(rows[:, :-1]).float().flatten(0, 1), rows[:, 1:].flatten())


def starting_model(task: Task) -> nn.Module:
    """Some variants have no masters, so all start from weights that bf16 can hold."""
    return task.make_model().bfloat16().float()


@torch.no_grad()
def held_out_loss(task: Task, weights: dict[str, torch.Tensor] | None = None) -> float:
    """In fp32, so that only the training differs."""
    model = starting_model(task).eval()
    if weights is not None:
        model.load_state_dict(weights)
    return statistics.fmean(next_token_loss(model, rows).item() for rows in task.held_out.split(8))


def train(task: Task, variant: str) -> dict[str, torch.Tensor]:
    return train_with(task, VARIANTS[variant])


def train_with(task: Task, wrap: Callable[[nn.Module, Task], Trainer]) -> dict[str, torch.Tensor]:
    """The rate warms up, and then falls in a line to zero, which damps the noise in the final loss."""
    model, steps = starting_model(task).train(), len(task.batches)
    optimizer, step, weights = wrap(model, task)
    for number, batch in enumerate(task.batches):
        for group in optimizer.param_groups:
            group["lr"] = task.lr * min((number + 1) / math.ceil(WARM_UP * steps), 1 - number / steps)
        step(next_token_loss(model, rows) / len(batch) for rows in batch)
    return weights()


def final_loss(task: Task, variant: str) -> float:
    start = time.process_time()
    loss = held_out_loss(task, train(task, variant))
    progress(f"{task.name}; {variant}: {loss:.5f} ({time.process_time() - start:.0f} CPU seconds)")
    return loss


def work_quietly_on_one_thread() -> None:
    torch.set_num_threads(1)
    logging.set_verbosity_error()
    logging.disable_progress_bar()


def run(tasks: list[Task], jobs: int) -> dict[str, dict[str, float]]:
    """Held-out losses by task and variant. The two variants that decide the exit status come first."""
    with ProcessPoolExecutor(jobs, get_context("spawn"), work_quietly_on_one_thread) as pool:
        runs = {(task.name, variant): pool.submit(final_loss, task, variant) for variant in VARIANTS for task in tasks}
        return {task.name: {variant: runs[task.name, variant].result() for variant in VARIANTS} for task in tasks}


def report(tasks: list[Task], losses: dict[str, dict[str, float]]) -> str:
    rows = []
    for task in tasks:
        after = losses[task.name]
        baseline = after[BASELINE]
        others = [f"{after[v]:.4f} ({after[v] / baseline - 1:+.3%})" for v in VARIANTS if v != BASELINE]
        rows.append([task.name, len(task.batches), f"{held_out_loss(task):.4f}", f"{baseline:.4f}", *others])
    storages = 'halfstep has storage=master, and storage=stochastic where a column says "stochastic".'
    return table(["", "steps", "before", *VARIANTS], rows) + f"\n\n{storages}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the steps of every run (default: 1)")
    parser.add_argument("--jobs", type=int, default=2, help="how many runs go on at once (default: 2)")
    args = parser.parse_args()
    if not (0 < args.scale < math.inf and args.jobs > 0):
        parser.error("--scale and --jobs must be positive numbers")
    work_quietly_on_one_thread()

    tasks = [*pretraining(args.scale), fine_tuning(args.scale)]
    losses = run(tasks, args.jobs)
    machine = describe_machine(Options("cpu", None, None, (), None))
    print(f"Held-out loss, and how far above that of {BASELINE}; {machine}\n\n{report(tasks, losses)}\n")
    failed = [name for name, after in losses.items() if not after[PACKED] / after[BASELINE] - 1 <= ALLOWED]  # or NaN
    if failed:
        print(f"Packed moments end more than {ALLOWED:.1%} above {BASELINE} in: {'; '.join(failed)}.")
        return 1
    print(f"Packed moments end at most {ALLOWED:.1%} above {BASELINE} in every task.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
