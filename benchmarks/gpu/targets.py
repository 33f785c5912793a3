"""The speeds that halfstep aims for, and whether a run reached them."""

import operator
from dataclasses import dataclass

from benchmarks.gpu.cases import CASES
from benchmarks.gpu.contenders import CONTENDERS
from benchmarks.gpu.isolation import Result

# By case, and then by contender.
Results = dict[str, dict[str, Result]]

RELATIONS = {"at least": operator.ge, "over": operator.gt, "at most": operator.le, "under": operator.lt}
FIGURES = {"ms": "", "update_host_ms": ": the host's ms in step()", "peak_bytes": ": peak memory"}


@dataclass(frozen=True)
class Target:
    """Bounds a figure of one contender or, with two, the first's over the second's."""

    case: str
    contenders: tuple[str, ...]
    relation: str
    bound: float
    figure: str = "ms"

    def value(self, results: Results) -> float | None:
        figures = [results.get(self.case, {}).get(name, {}).get(self.figure) for name in self.contenders]
        if None in figures:
            return None
        return figures[0] / figures[1] if len(figures) == 2 else figures[0]

    def verdict(self, results: Results) -> str:
        if (value := self.value(results)) is None:
            return "not measured"
        return "met" if RELATIONS[self.relation](value, self.bound) else "MISSED"

    @property
    def quantity(self) -> str:
        labels = [CONTENDERS[name].label for name in self.contenders]
        return " / ".join(labels) + FIGURES[self.figure]


# In the order in which a run with little time should measure them.
TARGETS = [
    Target("llama-8192", ("plain", "halfstep"), "at least", 1.1),
    Target("llama-8192", ("halfstep",), "under", 2, figure="update_host_ms"),
    *(Target(case, ("halfstep-graphed", "floor-graphed"), "at most", 1.06) for case in ("bert", "gpt2", "lora")),
    Target("llama-2048", ("halfstep-graphed-packed", "floor-graphed"), "at most", 1.15),
    *(
        target
        for case in CASES
        if not CASES[case].card_gib
        for target in (
            Target(case, ("plain", "halfstep"), "at least", 1),
            Target(case, ("flashoptim", "halfstep-packed"), "over", 1),
            Target(case, ("bf16", "halfstep-packed"), "over", 1),
            Target(case, ("plain", "halfstep-default"), "at least", 0.97),
            Target(case, ("halfstep-default", "plain"), "at most", 1, figure="peak_bytes"),
        )
    ),
    Target("llama-8192", ("plain-muon", "halfstep-muon"), "over", 1),
    Target("llama-8b-24gib", ("deepspeed-offload", "halfstep-offload"), "over", 1),
]
