"""How halfstep's own costs grow with ten times the parameters, and with ten times the tensors."""

import statistics
from dataclasses import replace
from typing import Any

from benchmarks.contenders import CONTENDERS
from benchmarks.options import Options
from benchmarks.ranks import Rank, freeze_objects, launch
from benchmarks.report import table
from benchmarks.step_time import race
from benchmarks.work import Case, count_parameters, make_model, stack_case

TITLE = "Scaling"

# Few tokens, so that the floor is small beside what is measured.
PAIRS = {
    "10 x the parameters": [stack_case("", tensors=50, width=width, tokens=8) for width in (456, 1448)],
    "10 x the tensors": [stack_case("", tensors=count, width=16, tokens=8) for count in (400, 4000)],
}
CONSTRUCTIONS, ROUNDS = 3, 12


def own_costs(rank: Rank, case: Case, rounds: int) -> dict[str, float]:
    tiny = replace(case, layers=1, width=16)
    rank.build("halfstep", tiny)(rank.batches(tiny, 0))  # imports and compilation are no part of it
    constructions = []
    for _ in range(CONSTRUCTIONS):
        model = make_model(case, rank.device)
        freeze_objects()
        constructions.append(rank.timed(CONTENDERS["halfstep"].build, model, case, rank.device)[1])
    seconds = race(rank, case, ["floor", "halfstep"], rounds)["seconds"]
    own = [step - floor for step, floor in zip(seconds["halfstep"], seconds["floor"])]
    samples = {"construction": constructions, "step minus floor": own, "floor": seconds["floor"]}
    return {cost: statistics.median(values) for cost, values in samples.items()}


def measure(options: Options) -> dict[str, list[dict[str, Any]]]:
    results: dict[str, list[dict[str, Any]]] = {}
    for name, pair in PAIRS.items():
        for case in options.fit(pair):
            seconds = launch(options, own_costs, case, options.rounds or ROUNDS)
            size = {"parameters": count_parameters(case), "tensors": 2 * case.layers + 2, "seconds": seconds}
            results.setdefault(f"{case.precision}, {name}", []).append(size)
    return results


def render(results: dict[str, list[dict[str, Any]]]) -> str:
    rows = []
    for name, (small, large) in results.items():
        sizes = [f"{size['parameters'] / 1e6:.2f}M in {size['tensors']:,}" for size in (small, large)]
        for cost, before in small["seconds"].items():
            after = large["seconds"][cost]
            growth = f"{after / before:.1f}" if min(before, after) > 0 else "none: not above the floor"
            rows.append([name, " to ".join(sizes), cost, f"{before * 1e3:.1f}", f"{after * 1e3:.1f}", growth])
    header = ["", "parameters in tensors", "cost", "small, ms", "large, ms", "ratio"]
    return "Medians for halfstep with storage=master on a stack of linear layers.\n\n" + table(header, rows)
