"""The peak of a step: a trace's activations, beside what a plan does with each gradient once it has arrived."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from .._plan.flat_buffer import Bucket, Param
from .._plan.footprint import MUON_BATCH, Estimate, gathered_bytes, gradient_spec
from .._plan.plan import MOST_IN_FLIGHT, Plan
from .._utils.tensors import bytes_in
from .trace import Trace


def at_the_peak(plan: Plan, lasting: Estimate, trace: Trace, accumulating: bool) -> Estimate:
    """`lasting` is the plan's footprint."""
    kinds = lasting.on_device.copy()
    kinds["gradients"] -= sum(_kept(param, accumulating) for param in plan.params)
    if plan.gathers:
        kinds["gathered units"] = gathered_bytes(plan, with_gradients=False)
    kinds["buffers"] = bytes_in([named.tensor for named in plan.tensors.values() if not named.is_parameter])
    moments = list(_moments(plan, trace, accumulating))
    if batch := kinds.pop(MUON_BATCH, 0):  # by then the activations are gone
        moments.append({"gradients": sum(_kept(param, accumulating) for param in plan.params), MUON_BATCH: batch})
    kinds.update(max(moments, key=lambda moment: sum(moment.values())))
    return replace(lasting, on_device=kinds)


def _moments(plan: Plan, trace: Trace, accumulating: bool) -> Iterator[dict[str, int]]:
    """Gradients wait for the rest of their group. Then they are kept, added to a sum, or sent."""
    params, arrived = {param.name: param for param in plan.params}, defaultdict[Any, set[Param]](set)
    groups = {p.name: _group(p, bucket) for flat in plan.flats for bucket in flat.buckets for p in bucket.params}
    last = {groups[name]: at for at, (_, name, _) in enumerate(trace.stretches) if name}
    kept = waiting = flying = 0
    for at, (peak, name, left) in enumerate(trace.stretches):
        yield {"gradients": kept, "gradients in flight": waiting + flying, "activations": peak}
        if name is None:
            break
        if (param := params[name]) not in (group := arrived[groups[name]]):
            group.add(param)
            waiting += _whole(param) * param.flat.specs.weights.dtype.itemsize
        if at == last[groups[name]]:
            # Below stage 2 a hook never waits for the wire, so every bucket may be in flight.
            leaving = _leaving(plan, param, [_whole(one) for one in group])
            flying = flying + leaving if plan.optimizers.stage < 2 and param.flat.travels else max(flying, leaving)
            yield {"gradients": kept, "gradients in flight": waiting + flying, "activations": left}
            waiting -= sum(_whole(one) * one.flat.specs.weights.dtype.itemsize for one in group)
            kept += sum(_kept(one, accumulating) for one in group)


def _group(param: Param, bucket: Bucket) -> Any:
    if param.shard:
        return param.shard.unit
    return param if param.flat.is_alone and param.flat.offloads_gradients else bucket


def _whole(param: Param) -> int:
    return param.shard.padded_size * len(param.shard.ranks) if param.shard else param.size


def _kept(param: Param, accumulating: bool) -> int:
    """What the device allocates only as the gradient arrives. Any other sum is there before the forward."""
    is_new = param.flat.is_alone and not (accumulating or param.flat.offloads_gradients)
    return param.size * gradient_spec(param.flat, accumulating).dtype.itemsize * is_new


def _leaving(plan: Plan, param: Param, sizes: list[int]) -> int:
    """The most that is in flight while its group, of these many elements, leaves the device."""
    flat, total = param.flat, sum(sizes)
    wire, chunk = flat.family.wire_dtype.itemsize, min(total, flat.family.capacity)
    if param.shard:  # all of the unit is sent, and one chunk at a time is received and summed
        largest = max(chunk, *sizes)
        return (max(total, MOST_IN_FLIGHT * chunk) + largest) * wire + 4 * largest // len(param.shard.ranks)
    if flat.travels:
        return (total + MOST_IN_FLIGHT * chunk * (plan.optimizers.stage >= 2)) * wire
    behind = min(2 * flat.family.capacity, flat.size // 64)
    return (total + behind) * flat.specs.weights.dtype.itemsize * flat.offloads_gradients
