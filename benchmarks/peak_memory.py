"""Peak memory per added parameter. Taking the growth between two depths cancels every fixed cost."""

import ctypes
import gc
import re
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from benchmarks.contenders import CONTENDERS, Contender
from benchmarks.options import Options
from benchmarks.ranks import Rank, launch
from benchmarks.report import progress, table
from benchmarks.work import HEAD_WIDTH, Case, count_parameters, make_model

TITLE = "Peak memory"

DEPTHS = {"gpt": (2, 10), "stack": (199, 999)}
STEPS = 3
AUTOCAST = ("plain", "ddp")  # with fused AdamW, on one rank and on several
M_MMAP_THRESHOLD = -3  # from glibc's malloc.h


def process_bytes(field: str) -> int:
    """`VmRSS` is what is resident now, and `VmHWM` its peak."""
    return 1024 * int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])


def train(rank: Rank, case: Case, name: str, steps: int, folder: str) -> None:
    """A contender that need never hold the whole model is built without it, and halfstep then saves and loads too."""
    contender = CONTENDERS[name]
    step = contender.build(make_model(case, "meta" if contender.on_meta else rank.device), case, rank.device)
    for number in range(steps):
        step(rank.batches(case, number))
    if contender.on_meta and not contender.peer:
        step.optimizer.save(folder)
        step.optimizer.load(folder)
        step(rank.batches(case, steps))


def peak_of_training(rank: Rank, case: Case, name: str, folder: str) -> float:
    """The most that any rank holds, from making the model to the end of its last step."""
    libc = ctypes.CDLL(None)
    # Freed tensors go straight back to the system, so the peak is what is alive and not malloc's cache.
    libc.mallopt(M_MMAP_THRESHOLD, 64 * 1024)
    # Loading or compiling code takes memory that depends on caches on disk, so it comes before the start.
    tiny = replace(case, width=HEAD_WIDTH, layers=1, vocabulary=64)
    train(rank, tiny, name, 1, folder)
    gc.collect()

    cuda = rank.device.type == "cuda"
    if cuda:
        torch.cuda.reset_peak_memory_stats()
    else:
        libc.malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
    start = torch.cuda.memory_allocated() if cuda else process_bytes("VmRSS")
    train(rank, case, name, STEPS, folder)
    rank.barrier()
    return rank.largest((torch.cuda.max_memory_allocated() if cuda else process_bytes("VmHWM")) - start)


def estimated(case: Case, contender: Contender) -> int:
    import halfstep

    model, accumulating = make_model(case, "meta").to(contender.loaded), case.micro_batches > 1
    return halfstep.estimate(
        model, ranks=case.ranks, accumulating=accumulating, precision=case.precision, **contender.settings
    ).total


def measure(options: Options) -> dict[str, Any]:
    results: dict[str, Any] = {}
    for case in options.cases(("one-rank-1x128", "1x128")):
        sizes = [replace(case, layers=layers) for layers in DEPTHS[case.model]]
        parameters = [count_parameters(size) for size in sizes]
        results[case.label] = {}
        for name in options.entrants(case, lean=True):
            with tempfile.TemporaryDirectory() as folder:
                peaks = [launch(options, peak_of_training, size, name, folder) for size in sizes]
            added = parameters[1] - parameters[0]
            result = {"parameters": parameters, "peaks": peaks, "growth": (peaks[1] - peaks[0]) / added}
            if CONTENDERS[name].settings is not None:
                result["estimates"] = estimates = [estimated(size, CONTENDERS[name]) for size in sizes]
                result["estimate"] = (estimates[1] - estimates[0]) / added
            results[case.label][name] = result
            progress(f"{case.label}, peak bytes per parameter: {name} {result['growth']:.2f}")
    return results


def render(results: dict[str, Any]) -> str:
    rows = []
    for case, row in results.items():
        base = next((row[name]["peaks"][-1] for name in AUTOCAST if name in row), None)
        for name, result in row.items():
            peak = result["peaks"][-1]
            estimate = f"{result['estimate']:.2f}" if "estimate" in result else ""
            whole = [f"{peak / 2**20:.1f}", f"{peak / base:.3f}" if base else ""]
            rows.append([case, CONTENDERS[name].label, f"{result['growth']:.2f}", estimate, *whole])
    return (
        "Bytes by which a rank's peak grows for each added parameter, construction and activations included "
        "(the GPT goes from {} to {} layers), each size in fresh processes. Then the larger size's whole peak, "
        "and its ratio to that of autocast with fused AdamW, in DDP on several ranks.\n\n".format(*DEPTHS["gpt"])
    ) + table(["", "", "measured", "halfstep.estimate", "peak MiB", "over autocast"], rows)
