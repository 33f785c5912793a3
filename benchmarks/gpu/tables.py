"""A run's results as Markdown."""

from collections import Counter

from benchmarks.gpu.cases import CASES
from benchmarks.gpu.contenders import CONTENDERS
from benchmarks.gpu.isolation import Result
from benchmarks.gpu.targets import TARGETS, Results
from benchmarks.report import table

HEADER = ["", "ms", "range", "over floor", "host ms", "update ms", "its host ms", "peak GiB", "reserved GiB", "loss"]


def render(results: Results, machine: str, *, judge: bool) -> str:
    parts = ["# The GPU benchmark", f"{machine}."]
    for name, case in CASES.items():
        if name in results:
            parts += [f"## {case.label}", *_case(results[name])]
    unjudged = "They are judged only at full size on a GPU."
    return "\n\n".join([*parts, "## Targets", *(_targets(results) if judge else [unjudged])]) + "\n"


def _case(results: dict[str, Result]) -> list[str]:
    rows, absent = [], []
    for name, contender in CONTENDERS.items():
        if name not in results:
            continue
        if "missing" in (result := results[name]):
            absent.append(f"- {contender.label}: {why(result)}")
            continue
        floor = results.get("floor-graphed" if contender.graphed else "floor", {}).get("ms")
        rows.append(
            [
                contender.label,
                f"{result['ms']:.1f}",
                f"{min(result['runs_ms']):.1f}-{max(result['runs_ms']):.1f}",
                f"{result['ms'] / floor:.2f}" if floor else "",
                *(f"{result[key]:.1f}" if key in result else "" for key in ("host_ms", "update_ms", "update_host_ms")),
                *(f"{result[key] / 2**30:.1f}" if key in result else "" for key in ("peak_bytes", "reserved_bytes")),
                "{:.3f} to {:.3f}".format(*result["losses"]),
            ]
        )
    return ([table(HEADER, rows)] if rows else []) + (["\n".join(absent)] if absent else [])


def why(result: Result) -> str:
    return ": ".join(dict.fromkeys([result["missing"], result["reason"]]))


def _targets(results: Results) -> list[str]:
    rows = []
    for target in TARGETS:
        value = target.value(results)
        shown = "" if value is None else f"{value:.3f}"
        wanted = f"{target.relation} {target.bound:g}"
        rows.append([CASES[target.case].label, target.quantity, wanted, shown, target.verdict(results)])
    counts = Counter(row[-1] for row in rows)
    return [
        table(["", "ratio of step times, unless named", "target", "measured", "verdict"], rows),
        f"{counts['met']} met, {counts['MISSED']} missed, {counts['not measured']} not measured.",
    ]
