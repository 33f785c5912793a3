"""Whether halfstep's memory stays flat over many steps of a small model."""

import torch

from benchmarks.options import Options
from benchmarks.peak_memory import process_bytes
from benchmarks.ranks import Rank, launch
from benchmarks.report import table
from benchmarks.work import Case

TITLE = "Memory over a long run"

# The stack keeps its width on a GPU, and two micro-batches bring in the accumulator.
SMALL = Case("2x16", 2, 16, model="stack", width=128, layers=8, vocabulary=256)
WARM_UP_STEPS, STEPS, STRIDE = 100, 1000, 200


def memory_by_step(rank: Rank, case: Case) -> dict[str, list[float]]:
    step = rank.build("halfstep", case)
    samples: dict[str, list[float]] = {}
    for number in range(-WARM_UP_STEPS, STEPS + 1):
        step(rank.batches(case, WARM_UP_STEPS + number))
        if number >= 0 and number % STRIDE == 0:
            rank.barrier()
            samples.setdefault("resident", []).append(rank.largest(process_bytes("VmRSS")))
            if rank.device.type == "cuda":
                samples.setdefault("on the card", []).append(rank.largest(torch.cuda.memory_allocated()))
    return samples


def measure(options: Options) -> dict[str, dict[str, list[float]]]:
    return {case.label: launch(options, memory_by_step, case) for case in options.fit([SMALL])}


def render(results: dict[str, dict[str, list[float]]]) -> str:
    header = ["", *(f"step {number}" for number in range(0, STEPS + 1, STRIDE)), "growth"]
    rows = [
        [f"{case}, {kind}", *(f"{v / 2**20:.2f}" for v in values), f"{(values[-1] - values[0]) / 2**20:+.2f}"]
        for case, samples in results.items()
        for kind, values in samples.items()
    ]
    return f"MiB on the largest rank, with storage=master, after {WARM_UP_STEPS} steps of warm-up.\n\n" + table(
        header, rows
    )
