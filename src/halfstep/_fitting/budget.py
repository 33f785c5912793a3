"""Which settings fit a card and a host."""

import inspect
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from .._distributed.process_groups import all_to_all_bytes
from .._optimizer import Optimizer
from .._plan.choices import Options, choices, spelled
from .._plan.footprint import Estimate, footprint, in_units
from .._plan.plan import Plan
from .._plan.validate import imagine_plan
from .peak import at_the_peak
from .trace import Step, Trace, trace

# The allowance for what no trace shows. docs/fitting.md states it.
CONTEXT = 2**30  # CUDA's own memory and its libraries' workspaces
FRAGMENTS = 0.1  # of what comes and goes, for the allocator's gaps
HOST_SHARE = 0.9  # the rest is for the system and the processes
RANKS_ON_A_HOST = 8


def plan_for(model: Any, ranks: int, options: dict[str, Any], with_muon: bool = False) -> Plan:
    call = inspect.signature(Optimizer).bind(model, None, **{"precision": "bf16"} | options)
    call.apply_defaults()
    plan = imagine_plan(call.arguments, ranks, torch.device("cuda", 0), with_muon)
    return replace(plan, hosts=[str(rank // RANKS_ON_A_HOST) for rank in range(ranks)])  # between hosts, wires are fp32


class Need(NamedTuple):
    options: dict[str, Any]
    peak: Estimate
    allowance: int
    host: int  # for all the ranks on it

    @property
    def card(self) -> int:
        return self.peak.total + self.allowance


@dataclass
class Budget:
    model: Any
    memory: float
    host_memory: float | None
    ranks: int
    step: Step | None
    accumulating: bool
    keeps_outputs: bool = True
    outputs: Sequence[Options] = ({}, {"output_dtype": None})
    _plans: dict[str, Plan] = field(default_factory=dict)  # a budget for another step shares them

    def __post_init__(self) -> None:
        self._traces: dict[Any, Trace] = {}

    def choices(self) -> Iterator[dict[str, Any]]:
        """From the most exact, and among those from the fastest."""
        stages = [{}, {"zero_stage": 2}, {"zero_stage": 3}] if self.ranks > 1 else [{}]
        return choices(self._plan({}), stages, self.outputs)

    def choose(self) -> Need | None:
        return next((need for options in self.choices() if (need := self._if_it_fits(options))), None)

    def need(self, options: dict[str, Any]) -> Need:
        plan = self._plan(options)
        peak = footprint(plan, self.accumulating)
        ranks = min(self.ranks, RANKS_ON_A_HOST)
        allowance = min(CONTEXT + (all_to_all_bytes(ranks) if plan.all_to_all else 0), self.memory / 8)
        if self.step:
            traced = self._trace(plan, widens=False)
            wider = max(0, self._trace(plan, widens=True).peak - traced.peak) if traced.could_widen else 0
            peak = at_the_peak(plan, peak, traced, self.accumulating)
            allowance += wider + FRAGMENTS * (wider + traced.peak + peak.on_device["gradients in flight"])
        return Need(options, peak, math.ceil(allowance), peak.host * ranks)

    def fits(self, need: Need) -> bool:
        return need.card <= self.memory and self.fits_the_host(need.host)

    def fits_the_host(self, size: int) -> bool:
        return self.host_memory is None or size <= HOST_SHARE * self.host_memory

    def nearest(self) -> Need:
        """The first of those that need least of the card, among those that the host has room for."""
        possible = (self.need(one) for one in self.choices() if self.fits_the_host(self._host(one)))
        return min(possible, key=lambda need: need.card)

    def refusal(self) -> str:
        nearest = self.nearest()
        host = f" and {in_units(nearest.host)} of the host" * bool(nearest.host)
        activations = nearest.peak.on_device["activations"]
        is_short_of_host = not all(self.fits_the_host(self._host(options)) for options in self.choices())
        helps = [
            *[f"a smaller micro-batch or activation checkpointing, as activations take {in_units(activations)}"]
            * bool(activations),
            *["more host memory"] * is_short_of_host,
            "more ranks",
        ]
        return (
            f"No settings fit in {in_units(self.memory)}. The nearest, {spelled(nearest.options) or 'the default'}, "
            f"needs {in_units(nearest.card)} of each card{host}. What would help is {', '.join(helps)}, or freezing "
            "weights, as LoRA does."
        )

    def _if_it_fits(self, options: dict[str, Any]) -> Need | None:
        lasting = footprint(self._plan(options), self.accumulating)
        always = lasting.total - lasting.on_device["gradients"] - lasting.on_device["gathered units"]
        if always > self.memory or not self.fits_the_host(self._host(options)):  # no need to trace
            return None
        return need if self.fits(need := self.need(options)) else None

    def _host(self, options: dict[str, Any]) -> int:
        return footprint(self._plan(options), self.accumulating).host * min(self.ranks, RANKS_ON_A_HOST)

    def _plan(self, options: dict[str, Any]) -> Plan:
        if (key := repr(options)) not in self._plans:
            self._plans[key] = plan_for(self.model, self.ranks, options)
        return self._plans[key]

    def _trace(self, plan: Plan, widens: bool) -> Trace:
        """Few settings change it. Stage 3 does through autocast's cache, which holds only casts of fp32 weights."""
        assert self.step is not None
        dtypes = tuple(plan.precision.dtype_of(named.tensor) for named in plan.tensors.values() if named.is_parameter)
        key = dtypes, plan.gathers and torch.float32 in dtypes, plan.settings.output_dtype, widens
        if key not in self._traces:
            self._traces[key] = trace(plan, self.step, widens, self.keeps_outputs)
        return self._traces[key]
