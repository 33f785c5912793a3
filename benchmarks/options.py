"""What the command line chose, and what each section makes of it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from benchmarks.contenders import CONTENDERS
from benchmarks.work import CASES, Case, fit_to_cards


@dataclass(frozen=True)
class Options:
    device: str
    case: Sequence[str] | None
    precision: Sequence[str] | None
    contenders: Sequence[str]
    rounds: int | None

    def fit(self, cases: Iterable[Case], precisions: Iterable[str] = ("bf16",)) -> list[Case]:
        """`cases` on this machine, in the chosen precisions or else in `precisions`."""
        fitted: dict[Case, Case] = {}
        for case in cases:
            case = fit_to_cards(case) if self.device == "cuda" else case
            # On a single card the one-rank cases repeat others.
            fitted.setdefault(replace(case, name=""), case)
        return [replace(case, precision=p) for p in self.precision or precisions for case in fitted.values()]

    def cases(self, names: Iterable[str] = ("1x128",), precisions: Iterable[str] = ("bf16",)) -> list[Case]:
        """The chosen cases, or else the section's own `names`."""
        return self.fit((CASES[name] for name in self.case or names), precisions)

    def entrants(self, case: Case, *, lean: bool = False) -> list[str]:
        """The chosen contenders that are installed and suit the case, without the floor; the lean ones if asked."""
        chosen = ((name, c) for name, c in CONTENDERS.items() if name in self.contenders and name != "floor")
        return [name for name, c in chosen if c.installed and c.runs(case) and (lean or not c.lean)]
