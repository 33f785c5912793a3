"""Where halfstep's step goes, from the ranges that it reports to torch.profiler."""

from collections import Counter, defaultdict
from typing import Any

from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from benchmarks.options import Options
from benchmarks.ranks import Rank, freeze_objects, launch
from benchmarks.report import table
from benchmarks.step_time import WARM_UP_STEPS
from benchmarks.work import Case

TITLE = "Phases of halfstep's step"

PREFIX = "halfstep."
STEPS = 5


def profile_steps(rank: Rank, case: Case, steps: int) -> dict[str, Any]:
    step = rank.build("halfstep", case)
    for number in range(WARM_UP_STEPS):
        step(rank.batches(case, number))
    freeze_objects()
    activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if rank.device.type == "cuda" else [])]
    with profile(activities=activities) as profiler:
        seconds = sum(rank.timed(step, rank.batches(case, WARM_UP_STEPS + n))[1] for n in range(steps))

    phases: dict[str, Counter[str]] = defaultdict(Counter)
    for event in profiler.events():
        if event.device_type != DeviceType.CPU or not event.name.startswith(PREFIX):
            continue
        ms = event.cpu_time_total / 1e3 / steps
        card_ms = event.device_time_total / 1e3 / steps
        phases[event.name].update(calls=1 / steps, ms=ms, own_ms=ms, card_ms=card_ms)
        outer = event.cpu_parent
        while outer is not None and not outer.name.startswith(PREFIX):
            outer = outer.cpu_parent
        if outer is not None:
            phases[outer.name].subtract(own_ms=ms)
    return {"step_ms": seconds * 1e3 / steps, "phases": phases}


def measure(options: Options) -> dict[str, Any]:
    steps = options.rounds or STEPS
    return {case.label: launch(options, profile_steps, case, steps) for case in options.cases(["1x128", "4x128"])}


def problems(results: dict[str, Any]) -> list[str]:
    return [f"{case}: no range is named {PREFIX}*" for case, result in results.items() if not result["phases"]]


def render(results: dict[str, Any]) -> str:
    parts = [
        "Means per step on rank 0, with storage=master, under the profiler. "
        "A range's own time leaves out those inside it."
    ]
    for case, result in results.items():
        on_card = any(phase["card_ms"] for phase in result["phases"].values())
        header = ["range", "calls", "ms", "own ms", "own share of the step", *["ms on the card"] * on_card]
        rows = [
            [
                name,
                f"{phase['calls']:.1f}",
                f"{phase['ms']:.2f}",
                f"{phase['own_ms']:.2f}",
                f"{phase['own_ms'] / result['step_ms']:.1%}",
                *[f"{phase['card_ms']:.2f}"] * on_card,
            ]
            for name, phase in sorted(result["phases"].items(), key=lambda item: -item[1]["own_ms"])
        ]
        parts += [f"{case}: {result['step_ms']:.1f} ms a step, forward included.", table(header, rows)]
    return "\n\n".join(parts)
