"""What the command line chose, and what each section makes of it."""

import argparse
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from benchmarks.contenders import CONTENDERS
from benchmarks.work import CASES, HEAD_WIDTH, MAX_TOKENS, Case, fit_to_cards


@dataclass(frozen=True)
class Size:
    """What replaces the GPT's own size. Where bf16 is emulated, a step of the usual one takes minutes."""

    width: int | None = None
    tokens: int | None = None

    @staticmethod
    def add_flags(parser: argparse.ArgumentParser) -> None:
        parser.add_argument("--width", type=int, help=f"of the GPT, a multiple of {HEAD_WIDTH} (default: the case's)")
        parser.add_argument("--tokens", type=int, help="in each of the GPT's sequences (default: the case's)")

    @classmethod
    def read(cls, parser: argparse.ArgumentParser, args: argparse.Namespace) -> "Size":
        if args.width is not None and (args.width < 1 or args.width % HEAD_WIDTH):
            parser.error(f"--width must be a positive multiple of {HEAD_WIDTH}")
        if args.tokens is not None and not 1 <= args.tokens <= MAX_TOKENS:
            parser.error(f"--tokens must be from 1 to {MAX_TOKENS}")
        return cls(args.width, args.tokens)

    def apply(self, case: Case) -> Case:
        changes = {name: value for name, value in vars(self).items() if value is not None}
        if case.model != "gpt" or not changes:
            return case
        told = ", ".join(f"{name}={value}" for name, value in changes.items())
        return replace(case, name=f"{case.name} ({told})", **changes)


@dataclass(frozen=True)
class Options:
    device: str
    case: Sequence[str] | None
    precision: Sequence[str] | None
    contenders: Sequence[str]
    rounds: int | None
    size: Size = field(default_factory=Size)

    def fit(self, cases: Iterable[Case], precisions: Iterable[str] = ("bf16",)) -> list[Case]:
        """`cases` on this machine, in the chosen precisions or else in `precisions`."""
        fitted: dict[Case, Case] = {}
        for case in cases:
            case = self.size.apply(fit_to_cards(case) if self.device == "cuda" else case)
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
