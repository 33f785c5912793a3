"""`save` and `load` beside plain `dcp.save` and `dcp.load` of the same bytes: python -m benchmarks.checkpoints"""

import argparse
import ctypes
import gc
import shutil
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

import halfstep
from benchmarks.options import Options
from benchmarks.peak_memory import M_MMAP_THRESHOLD, process_bytes
from benchmarks.ranks import Rank, launch, prepare
from benchmarks.report import describe_machine, progress, spread, table
from benchmarks.work import HEAD_WIDTH, Case, count_parameters, make_model


def case_of(millions: float, ranks: int) -> Case:
    """The benchmark's GPT, as wide as comes nearest to that many parameters."""
    base = Case(f"{millions:g}M", 1, 128, ranks=ranks, layers=6 if millions < 200 else 16)
    widths = (replace(base, width=width) for width in range(HEAD_WIDTH, 8192, HEAD_WIDTH))
    return min(
        widths, key=lambda c: abs((12 * c.layers * c.width + 2 * c.vocabulary + 1024) * c.width - millions * 1e6)
    )


def extra_peak(rank: Rank, function: Callable[[], Any]) -> float:
    """By how much the host's memory rises during the call, and the device's if there is one."""
    libc, cuda = ctypes.CDLL(None), rank.device.type == "cuda"
    libc.mallopt(M_MMAP_THRESHOLD, 64 * 1024)  # or memory that malloc kept from earlier calls would hide the rise
    gc.collect()
    libc.malloc_trim(0)
    if cuda:
        torch.cuda.reset_peak_memory_stats()
    Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
    start = process_bytes("VmRSS") + (torch.cuda.memory_allocated() if cuda else 0)
    function()
    return rank.largest(process_bytes("VmHWM") + (torch.cuda.max_memory_allocated() if cuda else 0) - start)


def measure(rank: Rank, case: Case, folder: str, rounds: int) -> dict[str, Any]:
    model = make_model(case, rank.device)
    opt = halfstep.Optimizer(model, torch.optim.AdamW(model.parameters()), precision=case.precision, storage="master")
    opt.minimize(sum(p.sum(dtype=torch.float32) for p in model.parameters()))
    # Torch's easiest case: whole tensors of each rank's own, so nothing to cut, gather or deduplicate.
    # The three kinds share memory, so that the large case fits beside the wrapper.
    shares = {name: torch.randn(p.numel() // rank.world, device=rank.device) for name, p in model.named_parameters()}
    plain = {f"{rank.index}.{kind}.{name}": t for name, t in shares.items() for kind in ("master", "mean", "square")}
    ours, torchs = Path(folder, "halfstep"), Path(folder, "dcp")
    pairs = [
        {"save": partial(opt.save, ours), "dcp.save": partial(dcp.save, plain, checkpoint_id=torchs)},
        {"load": partial(opt.load, ours), "dcp.load": partial(dcp.load, plain, checkpoint_id=torchs)},
    ]
    seconds = defaultdict(list)
    for number in range(rounds + 1):  # the first imports and compiles
        for path in (ours, torchs) if rank.index == 0 and number else ():
            shutil.rmtree(path)
        for pair in pairs:
            for name in sorted(pair, reverse=number % 2 == 1):
                seconds[name].append(rank.timed(pair[name])[1])
    return {
        "seconds": {name: times[1:] for name, times in seconds.items()},
        "bytes": [sum(file.stat().st_size for file in path.iterdir()) for path in (ours, torchs)],
        "state": sum(tensor.nbytes for tensor in plain.values()),
        "peaks": {"save": extra_peak(rank, pairs[0]["save"]), "load": extra_peak(rank, pairs[1]["load"])},
    }


def rows(case: Case, result: dict[str, Any]) -> list[list[str]]:
    return [
        [
            f"{count_parameters(case) / 1e6:.0f}M",
            name,
            "{:.0f} / {:.0f}".format(*(size / 1e6 for size in result["bytes"])),
            f"{statistics.median(ours):.2f}",
            f"{statistics.median(torchs):.2f}",
            spread([one / other for one, other in zip(ours, torchs)]),
            f"{peak / 1e6:.0f} MB ({peak / result['state']:.0%})",
        ]
        for name, peak in result["peaks"].items()
        for ours, torchs in [(result["seconds"][name], result["seconds"][f"dcp.{name}"])]
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.checkpoints", description=__doc__)
    parser.add_argument("--millions", type=float, nargs="+", default=[50, 500], help="parameters of each model")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--folder", help="on the disk to measure; by default the temporary directory")
    arguments = parser.parse_args()
    options = Options(arguments.device, None, None, (), arguments.rounds)
    prepare(options)
    lines = []
    for millions in arguments.millions:
        case = case_of(millions, arguments.ranks)
        progress(f"checkpoints at {case.name}")
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            lines += rows(case, launch(options, measure, case, folder, arguments.rounds))
    print(f"{describe_machine(options)}\n")
    print(
        f"AdamW in bf16 with storage=master on {arguments.ranks} ranks, {arguments.rounds} alternating rounds: "
        "medians, and quartiles of the ratio. Both sync to disk, and read from the page cache. The peak's share is "
        "of a rank's masters and moments.\n"
    )
    print(table(["parameters", "", "MB, halfstep / dcp", "halfstep, s", "dcp, s", "ratio", "extra peak"], lines))


if __name__ == "__main__":
    main()
