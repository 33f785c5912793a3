"""Whether a change made the step slower: the working tree's halfstep against that of a commit.

python -m benchmarks.against HEAD --case 1x128 --precision bf16
python -m benchmarks.against HEAD --case 1x128 4x128 --stage 0 1 2 3 --precision fp32 --width 256

Two runs of the benchmark differ by more than most changes do. So both versions step in turn in the same processes,
and each trains several copies of the model, as one copy can be lucky in where its memory lies. torch keeps
one set of kernels for the CPU's autocast, which serves both versions, so a change to those does not show.
Both are given the same `storage` by name, as their defaults may differ.
"""

import argparse
import copy
import io
import random
import statistics
import subprocess
import sys
import tempfile
import warnings
import zipfile
from itertools import chain, product
from pathlib import Path
from typing import Any

import torch

from benchmarks import ranks
from benchmarks.contenders import halfstep_step
from benchmarks.options import Options, Size
from benchmarks.report import describe_machine
from benchmarks.step_time import WARM_UP_STEPS
from benchmarks.work import CASES, DTYPES, SMALL_UNITS, Case, make_model

EARLIER, NOW = "earlier_halfstep", "halfstep"  # packages
CHOICES = CASES | SMALL_UNITS


def extract(commit: str, folder: str) -> None:
    """The training step imports its own modules relatively, so it runs under any name."""
    command = ["git", "archive", "--format=zip", f"--prefix={EARLIER}/", f"{commit}:src/halfstep"]
    archive = subprocess.run(command, cwd=Path(__file__).parents[1], stdout=subprocess.PIPE, check=True).stdout
    zipfile.ZipFile(io.BytesIO(archive)).extractall(folder)


def race(
    rank: ranks.Rank, case: Case, folder: str, copies: int, rounds: int, settings: dict[str, Any]
) -> list[list[float]]:
    """By copy, for each pair of steps, how many times as fast the working tree's was."""
    sys.path.insert(0, folder)
    warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
    model = make_model(case, rank.device)
    entrants = [(package, number) for number in range(copies) for package in (EARLIER, NOW)]
    steps = {
        entrant: halfstep_step(copy.deepcopy(model), case, rank.device, entrant[0], **settings) for entrant in entrants
    }
    speeds = []
    for number in range(WARM_UP_STEPS + rounds):
        if number == WARM_UP_STEPS:
            ranks.freeze_objects()
        batches, shuffler = rank.batches(case, number), random.Random(number)
        for pair in range(copies):
            order = shuffler.sample((EARLIER, NOW), 2)
            seconds = {package: rank.timed(steps[package, pair], batches)[1] for package in order}
            speeds.append(seconds[EARLIER] / seconds[NOW])
    return [speeds[pair::copies][WARM_UP_STEPS:] for pair in range(copies)]


def summarise(speeds: list[list[float]]) -> str:
    """The geometric mean, and its 95% confidence interval by a bootstrap over copies, then over their steps."""
    draws, mean = random.Random(0), statistics.geometric_mean(chain(*speeds))
    if len(speeds) < 4 or len(speeds[0]) < 4:
        return f"{mean:.3f} (an interval needs 4 copies and 4 rounds)"

    def redrawn(values: list) -> list:
        return draws.choices(values, k=len(values))

    means = [statistics.geometric_mean(chain(*map(redrawn, redrawn(speeds)))) for _ in range(2000)]
    low, *_, high = statistics.quantiles(means, n=40)
    return f"{mean:.3f} ({low:.3f}-{high:.3f})"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.against", description=__doc__.splitlines()[0])
    parser.add_argument("commit")
    parser.add_argument("--case", nargs="+", choices=CHOICES, default=["1x128"], help="default: 1x128")
    parser.add_argument("--precision", nargs="+", choices=DTYPES, help="default: bf16")
    parser.add_argument("--stage", nargs="+", type=int, choices=range(4), help="ZeRO's (default: halfstep's own)")
    parser.add_argument(
        "--storage",
        choices=["master", "fp32", "stochastic", "auto"],
        default="master",
        help="for both versions, so the commit must know it (default: %(default)s)",
    )
    Size.add_flags(parser)
    parser.add_argument("--copies", type=int, default=6, help="of the model, for each version (default: %(default)s)")
    parser.add_argument("--rounds", type=int, default=40, help="timed steps of each copy (default: %(default)s)")
    args = parser.parse_args()
    if min(args.copies, args.rounds) < 1:
        parser.error("--copies and --rounds must be at least 1")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    options = Options(device, args.case, args.precision, [], args.rounds, Size.read(parser, args))
    ranks.prepare(options)
    with tempfile.TemporaryDirectory() as folder:
        try:
            extract(args.commit, folder)
        except subprocess.CalledProcessError:
            parser.error(f"git finds no src/halfstep at {args.commit!r}; name a commit of this clone")
        print(f"{describe_machine(options)}.")
        print(f"Times as fast as {args.commit}, both with storage={args.storage} (95% confidence interval):")
        for case, stage in product(options.fit(CHOICES[name] for name in args.case), args.stage or [None]):
            settings = {"storage": args.storage, "zero_stage": stage}
            speeds = ranks.launch(options, race, case, folder, args.copies, args.rounds, settings)
            label = case.label if stage is None else f"{case.label}, stage {stage}"
            print(f"{label}, {sum(map(len, speeds))} pairs: {summarise(speeds)}", flush=True)


if __name__ == "__main__":
    main()
