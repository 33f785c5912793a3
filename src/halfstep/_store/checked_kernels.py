"""Before any kernel touches the model, each kind of launch that the plan needs is compared with the specification."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import torch

from .._distributed.collectives import sums_on_the_way
from .._kernels import Guarded
from .._kernels.interface import Action, Kernels
from .._kernels.self_check import Combine, Decide, Launch, Reduce, Update
from .._plan.flat_buffer import Encoding, FlatBuffer
from .._plan.optimizers import FUSED
from .._plan.plan import Plan

_FP32, _BF16, _FP16 = torch.float32, torch.bfloat16, torch.float16


def find_fault(kernels: Kernels, plan: Plan) -> str | None:
    launches = (launch for flat in plan.flats for launch in (*_sums(plan, flat), *_updates(plan, flat)))
    return kernels.find_fault(plan.device, launches) if isinstance(kernels, Guarded) else None


def fall_back_together(kernels: Kernels, faults: list[str | None], rank: int) -> None:
    """`faults` are by rank. All ranks must run the same kernels, or replicas could part."""
    found = [f"on rank {other}, {fault}" for other, fault in enumerate(faults) if fault]
    if found and isinstance(kernels, Guarded):
        kernels.fall_back(faults[rank] or found[0])


def _gradient_types(flat: FlatBuffer) -> list[torch.dtype]:
    """Without peers, a gradient that arrives once keeps its type."""
    kept = flat.specs.gradients.dtype
    return [kept, flat.specs.weights.dtype] if flat.is_alone else [kept]


def _sums(plan: Plan, flat: FlatBuffer) -> Iterator[Launch]:
    kept, wire, family = flat.specs.gradients, flat.family.wire_dtype, flat.family
    offloaded = flat.offloads_gradients
    arriving = [flat.specs.weights.dtype, plan.settings.precision, *[_FP32] * family.gathered]
    for dtype in _gradient_types(flat):
        yield Reduce(dtype, offloaded)
    for dtype in arriving if kept.code is Encoding.STOCHASTIC or offloaded else ():
        yield Reduce(kept.dtype, offloaded, dtype)
    for target, dtype in product([kept.dtype, *[wire] * flat.travels], arriving):
        if target != dtype:
            yield Combine(target, (dtype,), in_place=True)
    if flat.travels:
        yield from (Combine(wire, (kept.dtype,), in_place) for in_place in (False, True))
        yield Reduce(kept.dtype, offloaded, wire, _rows(plan, wire, len(family.exchange)))
    if shard := flat.params[0].shard:
        if (rows := _rows(plan, wire, len(shard.ranks))) > 2:
            yield Reduce(_FP32, False, wire, rows)
        else:
            yield from (Combine(total, (wire,) * rows) for total in (_FP32, *[_BF16] * flat.narrows_sums))


def _rows(plan: Plan, wire: torch.dtype, ranks: int) -> int:
    return 1 if plan.nccl and sums_on_the_way(wire) else ranks


def _updates(plan: Plan, flat: FlatBuffer) -> Iterator[Launch]:
    weights, masters, _, state, average = flat.specs
    stochastic = weights.code is Encoding.STOCHASTIC
    plain = Update(Action.READ, weights.dtype, masters.dtype if masters else None, offloaded=plan.offloads)
    yield from (plain, replace(plain, action=Action.WRITE), replace(plain, action=Action.WRITE, stochastic=stochastic))
    if average:
        yield replace(plain, action=Action.EMA, lead_offloaded=plan.offloads)
    if state is None:
        yield Decide(Action.ADAM)
        return
    optimizer = plan.optimizers.stock[flat.family.optimizer]
    rule = FUSED[type(optimizer)]
    yield Decide(rule.action)
    step = replace(plain, action=rule.action, stochastic=stochastic, average=bool(average) and not stochastic)
    if rule.action == Action.SGD:  # a scheduler may turn the momentum on
        counts = [0, 1]
    else:
        counts = [1 if flat.packs_moments else max(len(rule.keys(group)) for group in optimizer.param_groups)]
    for lead, count in product(_gradient_types(flat), counts):
        reading = replace(step, lead=lead, lead_offloaded=flat.offloads_gradients, state=(state.dtype,) * count)
        if rule.action == Action.ADAM or isinstance(optimizer, torch.optim.SGD):
            yield reading
        elif count:  # any other rule first writes its direction to scratch memory, and then applies what became of it
            alone = replace(reading, extra=None, stochastic=False, average=False)
            yield from (replace(alone, weights=scratch) for scratch in (_FP32, _BF16))
            yield from (replace(step, lead=direction) for direction in (_FP32, _BF16, _FP16))
