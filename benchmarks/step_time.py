"""Step time. All contenders step in turn within one run, so a slow moment of the host hits them alike."""

import copy
import itertools
import random
import statistics
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from benchmarks.contenders import CONTENDERS
from benchmarks.options import Options
from benchmarks.ranks import Rank, freeze_objects, launch
from benchmarks.report import contender_table, progress, quartiles, spread, table
from benchmarks.work import CASES, DTYPES, Case, count_parameters, make_model
from halfstep._utils.tensors import has_instructions_for

TITLE = "Step time"

WARM_UP_STEPS = 2  # the first makes state and compiles; in the second, buckets are put in order
MIN_ROUNDS, MAX_ROUNDS = 3, 24
SECONDS_PER_CASE = {"cpu": 120, "cuda": 5}
# Relative. In bf16, contenders round at different places; in fp32 they only sum in different orders.
LOSS_TOLERANCE = {"bf16": 2e-3, "fp32": 1e-4}

Run = dict[str, Any]


def race(rank: Rank, case: Case, names: list[str], rounds: int | None) -> Run:
    """Seconds of each timed step and losses of all steps, by contender."""
    model = make_model(case, rank.device)
    steps = {name: CONTENDERS[name].build(copy.deepcopy(model), case, rank.device) for name in names}
    del model
    seconds: dict[str, list[float]] = {name: [] for name in names}
    losses: dict[str, list[float]] = {name: [] for name in names}

    def step_all(work: Case, number: int) -> dict[str, float]:
        batches = rank.batches(work, number)
        taken = {}
        for name in random.Random(number).sample(names, len(names)):  # none always follows the same one
            loss, taken[name] = rank.timed(steps[name], batches)
            losses[name].append(rank.mean(loss.item()))
        return taken

    # Where products are emulated, a round takes minutes and the contenders lie far apart.
    emulated = rank.device.type == "cpu" and not has_instructions_for(DTYPES[case.precision])
    # Long sequences would spend a CPU's time on warming up; a GPU's allocator needs the real shapes.
    warm_up = replace(case, tokens=min(case.tokens, 4 if emulated else 128)) if rank.device.type == "cpu" else case
    for number in range(WARM_UP_STEPS):
        step_all(warm_up, number)
    freeze_objects()

    deadline = time.monotonic() + SECONDS_PER_CASE[rank.device.type]
    for done in itertools.count(1):
        for name, taken in step_all(case, WARM_UP_STEPS + done - 1).items():
            seconds[name].append(taken)
        late = rank.largest(time.monotonic() - deadline) > 0
        if done == (rounds or MAX_ROUNDS) or (rounds is None and late and (emulated or done >= MIN_ROUNDS)):
            break
    return {"seconds": seconds, "losses": losses}


def measure(options: Options) -> list[Run]:
    runs = []
    for case in options.cases(CASES, DTYPES):
        run = launch(options, race, case, ["floor", *options.entrants(case)], options.rounds)
        runs.append({"label": case.label, "case": asdict(case), "parameters": count_parameters(case), **run})
        medians = (f"{name} {statistics.median(s) * 1e3:.1f}" for name, s in run["seconds"].items())
        progress(f"{case.label}, ms: {', '.join(medians)}")
    return runs


def ratios(run: Run, name: str, base: str) -> list[float]:
    return [a / b for a, b in zip(run["seconds"][name], run["seconds"][base], strict=True)]


def loss_gaps(run: Run) -> dict[str, list[float]]:
    """Each contender's relative distance, step by step, from the first one that trains."""
    losses = run["losses"]
    reference = next((values for name, values in losses.items() if name != "floor"), losses["floor"])
    # The floor never updates, so only its first loss can agree.
    return {
        name: [abs(a - b) / b for a, b in zip(values[:1] if name == "floor" else values, reference)]
        for name, values in losses.items()
    }


def problems(runs: list[Run]) -> list[str]:
    found = []
    for run in runs:
        tolerance = LOSS_TOLERANCE[run["case"]["precision"]]
        for name, gaps in loss_gaps(run).items():
            if not all(gap <= tolerance for gap in gaps):  # also false for a NaN
                found.append(f"{run['label']}: the losses of {name} differ by more than {tolerance:g}")
    return found


def render(runs: list[Run]) -> str:
    over_floor, against_peer, work = {}, [], []
    ours = [name for name, one in CONTENDERS.items() if one.settings is not None]
    ours = [name for name in ours if any(name in run["seconds"] for run in runs)]
    for run in runs:
        case, seconds = run["case"], run["seconds"]
        over_floor[run["label"]] = {name: spread(ratios(run, name, "floor")) for name in seconds}
        over_floor[run["label"]]["floor"] = f"{statistics.median(seconds['floor']) * 1e3:.1f} ms"
        if peers := [name for name in seconds if CONTENDERS[name].peer]:
            fastest = min(peers, key=lambda name: statistics.median(ratios(run, name, "floor")))
            speeds = [spread(ratios(run, fastest, name)) if name in seconds else "" for name in ours]
            against_peer.append([run["label"], CONTENDERS[fastest].label, *speeds])
        losses = list(run["losses"].values())[-1]
        work.append(
            [
                run["label"],
                f"{run['parameters']:,}",
                case["ranks"],
                f"{case['micro_batches']} x {case['sequences']} x {case['tokens']}",
                len(seconds["floor"]),
                f"{losses[0]:.3f} to {losses[-1]:.3f}",
                f"{max(map(max, loss_gaps(run).values())):.1e}",
            ]
        )
    shape = "micro-batches x sequences x tokens"
    return "\n\n".join(
        [
            "Time over the floor, a bare forward and backward: the median of each round's ratio (quartiles).",
            contender_table(over_floor),
            "How many times as fast as the fastest peer:",
            table(["", "fastest peer", *(CONTENDERS[name].label for name in ours)], against_peer),
            "The work, and the largest relative gap between the contenders' losses:",
            table(["", "parameters", "ranks", shape, "rounds", "loss", "gap"], work),
        ]
    )


def draw(runs: list[Run], machine: str, path: Path) -> None:
    from matplotlib.figure import Figure

    precisions = list(dict.fromkeys(run["case"]["precision"] for run in runs))
    rows = len(runs) // len(precisions)
    heights = [len(run["seconds"]) for run in runs[:rows]]
    figure = Figure(figsize=(max(9, 7 * len(precisions)), 1.4 + 0.27 * sum(heights)), layout="constrained")
    grid = figure.subplots(rows, len(precisions), squeeze=False, height_ratios=heights)
    for axes, run in zip(grid.T.flat, runs, strict=True):
        names = [name for name in run["seconds"] if name != "floor"]
        for position, name in enumerate(names):
            low, median, high = quartiles(ratios(run, name, "floor"))
            colour = "#b5b5b5" if CONTENDERS[name].peer else "#0b6fb8" if name == "halfstep" else "#8fc1e6"
            axes.barh(position, median, color=colour, xerr=[[median - low], [high - median]])
            axes.annotate(f"{median:.2f}", (high, position), (4, 0), textcoords="offset points", va="center")
        axes.axvline(1, color="black", linestyle=":", linewidth=1)
        axes.set_yticks(range(len(names)), [CONTENDERS[name].label for name in names])
        axes.set_title(run["label"], loc="left", fontweight="bold", fontsize=10)
        axes.invert_yaxis()
        axes.margins(x=0.12)
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle("Step time over a bare forward and backward (median and quartiles; shorter is faster)")
    figure.supxlabel(machine, fontsize=8, wrap=True)
    figure.savefig(path, dpi=110)
