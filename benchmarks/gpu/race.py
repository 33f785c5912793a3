"""Runs trials, the telling ones first, and keeps each result as it comes."""

import functools
import importlib.metadata
import json
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import torch

from benchmarks.gpu import tables
from benchmarks.gpu.cases import Case
from benchmarks.gpu.contenders import CONTENDERS, Contender
from benchmarks.gpu.isolation import FAULTS, Result, isolated, missing
from benchmarks.gpu.measure import measure
from benchmarks.gpu.targets import TARGETS, Results
from benchmarks.report import progress

Trial = tuple[Case, Contender]

NOT_RUN = "not run"
LEAST_SECONDS = 5  # no trial at full size is shorter


def in_order(trials: Iterable[Trial]) -> list[Trial]:
    """Those that decide a target come first. The rest follow case by case."""
    wanted = [(target.case, name) for target in TARGETS for name in target.contenders]
    places = {pair: place for place, pair in enumerate(dict.fromkeys(wanted))}
    return sorted(trials, key=lambda trial: places.get((trial[0].name, trial[1].name), len(places)))


def describe(device: str) -> Result:
    """Runs in a child, which shows that it can use the device, and keeps this process off it."""
    torch.ones(1, device=device).item()
    return {"hardware": torch.cuda.get_device_name() if device == "cuda" else "CPU"}


@functools.cache
def versions() -> str:
    found = []
    for package in dict.fromkeys(["transformers", "triton", *(c.package for c in CONTENDERS.values())]):
        try:
            found.append(f"{package} {importlib.metadata.version(package)}")
        except importlib.metadata.PackageNotFoundError:
            continue
    return ", ".join(sorted(found))


@dataclass
class Race:
    device: str
    hardware: str
    smoke: bool
    start_method: str
    out: Path
    results: Results = field(default_factory=dict)

    def resume(self) -> None:
        if not (path := self.out / "models.json").exists():
            return
        earlier = json.loads(path.read_text())
        if (earlier["hardware"], earlier["smoke"]) != (self.hardware, self.smoke):
            raise SystemExit(f"{path} is of other hardware or sizes. Choose another --out, or leave out --resume.")
        self.results = earlier["results"]

    def run(self, trials: Iterable[Trial], *, timeout: float, deadline: float) -> None:
        """`deadline` is on the monotonic clock. Whenever this is killed, the files show what is still to run."""
        pending = []
        for case, contender in in_order(trials):
            row = self.results.setdefault(case.name, {})
            if contender.name not in row or row[contender.name].get("missing") == NOT_RUN:
                obstacle = contender.obstacle(self.device)
                row[contender.name] = missing(NOT_RUN, obstacle or "the run ended first; --resume goes on")
                pending += [] if obstacle else [(case, contender)]
        self.save()
        for case, contender in pending:
            start = time.monotonic()
            if (left := deadline - start) < LEAST_SECONDS:
                break
            limit = timeout * (6 if case.card_gib else 3 if case.compiled else 1)
            result = isolated(self.start_method, min(limit, left), measure, case, contender, self.device)
            if result.get("missing") == "hung" and left < limit:  # the run's limit, and not its fault
                break
            self.results[case.name][contender.name] = result
            self.save()
            outcome = tables.why(result) if "missing" in result else f"{result['ms']:.1f} ms"
            progress(f"{case.name}, {contender.name}: {outcome} (took {time.monotonic() - start:.1f} s)")

    def report(self) -> str:
        machine = f"{self.hardware}; {versions()}" + ("; tiny models, whose times mean nothing" if self.smoke else "")
        return tables.render(self.results, machine, judge=self.device == "cuda" and not self.smoke)

    def faults(self) -> list[str]:
        return [
            f"{case}, {contender}: {tables.why(result)}"
            for case, row in self.results.items()
            for contender, result in row.items()
            if result.get("missing") in FAULTS
        ]

    def save(self) -> None:
        record = {"hardware": self.hardware, "versions": versions(), "smoke": self.smoke, "results": self.results}
        self.out.mkdir(parents=True, exist_ok=True)
        for name, text in (("models.json", json.dumps(record, indent=1)), ("models.md", self.report())):
            partial = self.out / f"{name}.partial"
            partial.write_text(text)
            partial.replace(self.out / name)
