"""Race halfstep against its peers on one GPU, on models built from their published configs. Prints Markdown."""

import argparse
import math
import os
import sys
import time
from pathlib import Path

STARTED = time.monotonic()  # --seconds counts the imports too
# Trials fork from this process to save those imports, and CUDA, once started, does not survive a fork.
os.environ.update(PYTORCH_NVML_BASED_CUDA_CHECK="1", OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1")
os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")

from benchmarks.gpu.cases import CASES  # noqa: E402
from benchmarks.gpu.contenders import CONTENDERS  # noqa: E402
from benchmarks.gpu.isolation import isolated  # noqa: E402
from benchmarks.gpu.race import Race, Trial, describe  # noqa: E402
from benchmarks.report import progress  # noqa: E402

# What --smoke runs unless told: each contender and each kind of model, once.
SMOKE = [
    *(("llama-4x2048", name) for name in CONTENDERS),
    *((case, name) for case in ("llama-8192", "llama-8b-24gib") for name, one in CONTENDERS.items() if one.only),
    *((case, "plain") for case in ("gpt2", "bert", "llama-2048-compiled")),
    *((case, name) for case in ("lora", "resnet") for name in ("halfstep", "halfstep-default")),
]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("--case", nargs="+", choices=CASES, metavar="CASE", help=f"any of {', '.join(CASES)} (default: all)")
    add("--contenders", nargs="+", choices=CONTENDERS, metavar="NAME", help=f"any of {', '.join(CONTENDERS)}")
    add("--smoke", action="store_true", help="tiny models, to check that everything runs")
    add("--device", choices=["cpu", "cuda"], help="default: cuda, or cpu with --smoke")
    add("--seconds", type=float, default=math.inf, help="end within this time, with what has been measured")
    add("--timeout", type=float, default=90, help="seconds for one trial, x3 compiled, x6 capped (default: 90)")
    add("--resume", action="store_true", help="keep the results in --out, and run only what has not run")
    add("--out", type=Path, default=Path("runs/gpu"), help="default: %(default)s")
    args = parser.parse_args()
    args.device = args.device or ("cpu" if args.smoke else "cuda")
    if args.device == "cpu" and not args.smoke:
        parser.error("the full sizes are for a GPU; add --smoke")
    if not (args.seconds > 0 and 0 < args.timeout <= 86_400):
        parser.error("--seconds and --timeout must be above 0, and --timeout at most a day")
    if not choose_trials(args):
        parser.error(
            "these contenders run only on other cases: llama-4x2048, llama-8192 for Muon, or llama-8b-24gib for offload"
        )
    return args


def choose_trials(args: argparse.Namespace) -> list[Trial]:
    if args.smoke and not (args.case or args.contenders):
        names = SMOKE
    else:
        names = [(case, name) for case in args.case or CASES for name in args.contenders or CONTENDERS]
    trials = [(CASES[case], CONTENDERS[name]) for case, name in dict.fromkeys(names)]
    return [(case.shrunk() if args.smoke else case, contender) for case, contender in trials if contender.suits(case)]


def main() -> int:
    args = parse()
    for start_method in ("fork", "spawn"):  # spawning is slow, but works even if an import has started CUDA
        if "missing" not in (machine := isolated(start_method, 90, describe, args.device)):
            break
    else:
        progress(f"No GPU can be used ({machine['reason']}). --smoke runs tiny models on the CPU.")
        return 1
    race = Race(args.device, machine["hardware"], args.smoke, start_method, args.out)
    if args.resume:
        race.resume()
    race.run(choose_trials(args), timeout=args.timeout, deadline=STARTED + args.seconds)
    print(race.report(), flush=True)
    progress("\n".join([f"Results are in {args.out}", *(f"FAILED: {fault}" for fault in race.faults())]))
    return 1 if race.faults() else 0


if __name__ == "__main__":
    sys.exit(main())
