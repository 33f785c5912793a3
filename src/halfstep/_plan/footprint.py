"""How many bytes a plan takes on a rank, by kind and by place."""

import copy
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from .._muon.matrices import is_stack
from .._utils.pinned import free_host_bytes
from .._utils.private import local_part
from .choices import Options, choices, spelled
from .flat_buffer import BufferSpec, FlatBuffer
from .moments import can_pack
from .optimizers import fused_state_keys, muon_budget
from .plan import Plan
from .weight_types import Precision

KINDS = ("weights", "frozen weights", "masters", "optimizer state", "gradients", "accumulator")
MUON_BATCH = "Muon's batch, in step()"


@dataclass(frozen=True)
class Estimate:
    """Bytes on one rank, by kind. Only that of a traced step has activations, and the gradients in flight."""

    trained: int  # parameters
    on_device: Counter[str]
    on_host: Counter[str]
    narrowing_saves: int = 0  # on the device, with storage="master"

    @property
    def total(self) -> int:
        return self.on_device.total()

    @property
    def host(self) -> int:
        return self.on_host.total()

    def __str__(self) -> str:
        lines = [self.row(kind, size) for kind, size in [*self.on_device.items(), ("total", self.total)]]
        if self.host:
            lines += [
                "in host memory:",
                *(self.row(f"{k} on the host", n) for k, n in self.on_host.items() if n),
            ]
        if self.narrowing_saves > 0:
            lines.append(f"storage='master' keeps the weights in 16 bits, and saves {self.narrowing_saves:,} bytes")
        return "\n".join(["bytes on this rank:", *lines])

    __repr__ = __str__

    def row(self, label: str, size: float) -> str:
        return f"  {label:<28}{round(size):>16,}{size / max(self.trained, 1):>8.2f} per parameter"


def footprint(plan: Plan, accumulating: bool) -> Estimate:
    """The state of an optimizer that runs its own `step()` is not known in advance, and is left out."""
    on_device, on_host = Counter(dict.fromkeys(KINDS, 0)), Counter[str]()
    for flat in plan.flats:
        for kind, spec, count in _buffers(plan, flat, accumulating):
            (on_device if spec.place == plan.device else on_host)[kind] += count * spec.dtype.itemsize
    for named in map(plan.tensors.__getitem__, plan.frozen):
        on_device["frozen weights"] += named.local.numel() * plan.precision.dtype_of(named.tensor).itemsize
    if plan.gathers:
        on_device["gathered units"] = gathered_bytes(plan)
    if batch := _muon_batch(plan):
        on_device[MUON_BATCH] = batch
    trained = sum(local_part(param.shard.gathered).numel() if param.shard else param.size for param in plan.params)
    return Estimate(trained, on_device, on_host)


def with_advice(plan: Plan, accumulating: bool) -> Estimate:
    """`footprint`, and what 16-bit weights would save."""
    needed = footprint(plan, accumulating)
    if plan.settings.storage != "auto":
        return needed
    return replace(needed, narrowing_saves=needed.total - footprint(_with(plan, storage="master"), accumulating).total)


def _with(plan: Plan, **changes: Any) -> Plan:
    settings = copy.copy(plan.settings)
    vars(settings).update(changes)
    vars(settings)["offload"] |= settings.offload_gradients
    return replace(plan, settings=settings, precision=Precision(plan.model, dict(plan.tensors), settings), earlier=())


def gathered_bytes(plan: Plan, with_gradients: bool = True) -> int:
    """What a backward holds whole: the weights and gradients of the root and of a block, and the next block."""
    weights, gradients = Counter[Any](), Counter[Any]()
    for named in plan.tensors.values():
        if shard := named.shard:
            size = shard.padded_size * len(shard.ranks) * plan.precision.dtype_of(named.tensor).itemsize
            weights[shard.unit] += size
            gradients[shard.unit] += size * (with_gradients and named.kind == "trained")
    roots = {root for _, root in plan.model.roots}
    blocks = [2 * weights[unit] + gradients[unit] for unit in weights if unit not in roots]
    return sum(weights[root] + gradients[root] for root in roots) + max(blocks, default=0)


def _muon_batch(plan: Plan) -> int:
    """At most: the directions, what travels, and the iteration's temporaries, which are fp32 on a CPU."""
    params = [param for param in plan.params if plan.optimizers.is_muon(param.flat.family.optimizer)]
    largest = max((math.prod(p.role.shape[is_stack(p.role.shape, p.options) :]) for p in params), default=0)
    total = sum(math.prod(param.role.shape) for param in params)
    elements = max(largest, min(total, muon_budget(plan.settings, plan.device)))
    return elements * (18 if plan.device.type == "cuda" else 27)


def _buffers(plan: Plan, flat: FlatBuffer, accumulating: bool) -> Iterator[tuple[str, BufferSpec, int]]:
    weights, masters, _, state, average = flat.specs
    yield "weights", weights, flat.size
    if masters:
        yield "masters", masters, flat.owned_size
    if average:
        yield "average", average, flat.owned_size
    if state:
        optimizer = plan.optimizers.stock[flat.family.optimizer]
        count = max(len(fused_state_keys(optimizer, param.options)) for param in flat.params)
        yield "optimizer state", state, flat.owned_size * (min(count, 1) if flat.packs_moments else count)
    yield "gradients", (gradients := gradient_spec(flat, accumulating)), flat.owned_size
    if flat.travels and (plan.gathers or (accumulating and plan.optimizers.stage != 2)):
        yield "accumulator", gradients, flat.size


def gradient_spec(flat: FlatBuffer, accumulating: bool) -> BufferSpec:
    """One that arrives once, and has no peers, stays as narrow as it came."""
    weights, gradients = flat.specs.weights, flat.specs.gradients
    stays_narrow = flat.is_alone and (flat.narrows_sums or not flat.family.gathered) and not accumulating
    is_narrower = weights.dtype.itemsize < gradients.dtype.itemsize and not flat.offloads_gradients
    return weights if stays_narrow and is_narrower else gradients


def out_of_room(plan: Plan, room: float | None) -> str:
    """What the plan needs, and which settings would fit in `room` bytes of the device."""
    needed, lines = footprint(plan, accumulating=False).total, []
    for options, leaner in _advised(plan, room):
        host = f" and {in_units(leaner.host)} of host memory" if leaner.host else ""
        fits = "" if room is None else ", which fits" if leaner.total <= room else ", which is still too much"
        lines.append(f"With {spelled(options, ' and ')} it needs {in_units(leaner.total)}{host}{fits}.")
    available = "" if room is None else f", and {plan.device} has room for {in_units(room)}"
    return " ".join(
        [
            f"halfstep needs {in_units(needed)} on each rank for weights, gradients and state, "
            f"before activations{available}.",
            *lines,
            f"More data-parallel ranks{'' if plan.gathers else ' with zero_stage=3'}, or freezing weights, also help: "
            "halfstep.choose picks settings that leave room for activations, and halfstep.estimate gives their bytes.",
        ]
    )


def _advised(plan: Plan, room: float | None) -> list[tuple[Options, Estimate]]:
    """The first that fits, as `choose` would take it, and the first that does without the host. Or else the least."""
    now = footprint(plan, accumulating=False)
    host = now.host + free_host_bytes() / plan.hosts.count(plan.hosts[plan.rank])
    needs = ((options, footprint(_with(plan, **options), accumulating=False)) for options in choices(plan))
    leaner = [(options, need) for options, need in needs if need.total < now.total and need.host <= host]
    if not (fitting := [(options, need) for options, need in leaner if need.total <= (room or 0)]):
        return sorted(leaner, key=lambda pair: pair[1].total)[:1]
    return fitting[:1] + [pair for pair in fitting if not pair[1].host][: bool(fitting[0][1].host)]


def pinning_less(plan: Plan) -> str:
    """A sentence to append, if packed moments are allowed and would take less of the host's memory."""
    packed, now = (footprint(one, accumulating=False).host for one in (_with(plan, moments="packed"), plan))
    return " Wrapping with moments='packed' needs less." if packed < now and can_pack(plan.optimizers) else ""


def in_units(size: float) -> str:
    return f"{size / 2**30:,.2f} GiB" if size >= 2**30 else f"{size / 2**20:,.2f} MiB"
