"""Measure halfstep against its peers, on Linux. Prints Markdown, and keeps it with JSON and a chart."""

import argparse
import importlib.util
import json
import sys
import time
import traceback
from pathlib import Path

import torch

from benchmarks import long_run, peak_memory, phases, ranks, scaling, step_time, traffic
from benchmarks.contenders import CONTENDERS
from benchmarks.options import Options, Size
from benchmarks.report import describe_machine, progress
from benchmarks.work import CASES, DTYPES

# A section is a module with TITLE, measure(options) -> JSON-able results and render(results) -> Markdown.
# It may add problems(results) -> reasons to fail the run, and draw(results, machine, path).
SECTIONS = {
    "time": step_time,
    "memory": peak_memory,
    "bytes": traffic,
    "long-run": long_run,
    "scaling": scaling,
    "profile": phases,
}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(SECTIONS)} (default: all)")
    add("--case", nargs="+", choices=CASES, help="for time (default: all), memory, bytes and profile")
    add("--precision", nargs="+", choices=DTYPES, help="default: both for time, bf16 for the rest")
    add(
        "--contenders",
        nargs="+",
        choices=CONTENDERS,
        default=list(CONTENDERS),
        help="for time, memory, bytes",
    )
    add("--rounds", type=int, help="measured steps for time (default: by the clock), bytes, scaling, profile")
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--out", type=Path, default=Path("runs/benchmark"), help="default: %(default)s")
    Size.add_flags(parser)
    args = parser.parse_args()
    args.size = Size.read(parser, args)
    if unknown := [name for name in args.sections if name not in SECTIONS]:
        parser.error(f"no section is named {', '.join(unknown)}; choose from {', '.join(SECTIONS)}")
    if args.rounds is not None and args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} finds no GPU; use --device cpu")
    return args


def run_section(name: str, options: Options, machine: str, out: Path) -> list[str]:
    """Measure, print and store one section; return its problems."""
    section = SECTIONS[name]
    results = section.measure(options)
    record = {"machine": machine, "command": " ".join(["python -m benchmarks", *sys.argv[1:]])}
    (out / f"{name}.json").write_text(json.dumps({**record, "results": results}, indent=1))
    problems = section.problems(results) if hasattr(section, "problems") else []
    parts = [f"## {section.TITLE}", f"{machine}.", section.render(results), *(f"**{p}**" for p in problems)]
    text = "\n\n".join(parts) + "\n"
    print(text, flush=True)
    (out / f"{name}.md").write_text(text)
    if hasattr(section, "draw"):
        if importlib.util.find_spec("matplotlib") is None:
            progress(f"{name}: no chart without matplotlib; pip install '.[plot]' adds it")
        else:
            section.draw(results, machine, out / f"{name}.png")
    return problems


def main() -> int:
    args = parse()
    options = Options(args.device, args.case, args.precision, args.contenders, args.rounds, args.size)
    args.out.mkdir(parents=True, exist_ok=True)
    ranks.prepare(options)
    machine = describe_machine(options)
    problems = []
    for name in args.sections or SECTIONS:
        start = time.monotonic()
        try:
            problems += run_section(name, options, machine, args.out)
        except Exception:  # the other sections are still worth having
            traceback.print_exc()
            problems.append(f"section {name} raised the error above")
        progress(f"{name}: {time.monotonic() - start:.0f} s")
    progress("\n".join([f"Results are in {args.out}", *(f"FAILED: {problem}" for problem in problems)]))
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
