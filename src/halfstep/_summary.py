"""The text of `summary()`."""

from ._distributed.process_groups import all_to_all_bytes
from ._engine import Engine
from ._fsdp.units import sharded_units
from ._plan.plan import Plan
from ._plan.settings import DTYPE_NAMES
from ._store.store import Store


def summary(engine: Engine) -> str:
    notes = [f"update: {rule.description}" for rule in engine.updater.rules]
    notes.append(f"fuse_wgrad: {engine.linears.describe()}")
    if engine.plan.gathers:
        notes.append(f"units: {_units(engine.plan)}")
    if engine.plan.settings.overlap_gather:
        notes.append(f"overlap_gather: {f'off, because {why}' if (why := engine.overlap.why_off) else 'on'}")
    return "\n".join([*_bytes(engine.store, engine.checks.buffers.nbytes), *notes, *engine.graphs.describe()])


def _bytes(store: Store, buffer_bytes: int) -> list[str]:
    plan, settings, mesh = store.plan, store.plan.settings, store.plan.settings.meshes[0]
    ranks = " x ".join(f"{name} {size}" for name, size in zip(mesh.names, mesh.shape))
    state = store.counters.loss_scale
    scale = "dynamic loss scale" if state.dynamic else "static loss scale" if state.is_on else "no loss scale"
    memory = store.footprint()
    wires = sorted({DTYPE_NAMES[flat.family.wire_dtype] for flat in plan.flats if flat.travels or flat.family.gathered})
    gradients, weights = _sent(plan)
    return [
        f"halfstep: {DTYPE_NAMES[settings.precision]}, storage {settings.storage}, {scale}, "
        f"zero_stage {plan.optimizers.stage}, {ranks}, on {plan.device.type}",
        f"rank {plan.rank} trains {memory.trained:,} parameters (tensors: {len(plan.params):,}, "
        f"buckets: {sum(len(flat.buckets) for flat in plan.flats):,})",
        str(memory),
        "bytes sent per step" + (" and backward:" if plan.optimizers.stage == 2 or plan.gathers else ":"),
        memory.row(f"gradients ({', '.join(wires)})" if wires else "gradients", gradients),
        memory.row("weights", weights),
        *([memory.row("buffers", buffer_bytes)] if buffer_bytes else []),
        *_savings(plan),
        *(
            f"NCCL: the all-to-all among {len(ranks)} ranks takes up to {all_to_all_bytes(len(ranks)) / 2**20:,.0f} "
            "MiB more, outside torch's allocator (reduce_dtype=torch.float32 avoids it)"
            for ranks in sorted(plan.all_to_all)
        ),
        f"kernels: {store.kernels.description}",
    ]


def _units(plan: Plan) -> str:
    sizes = [sum(weight.shard.numel() for weight in unit.weights) for unit in sharded_units(plan.model)]
    whole = sum(named.tensor.numel() for named in plan.tensors.values() if named.is_parameter and not named.shard)
    return f"{len(sizes)}, the largest of {max(sizes):,} parameters; {whole:,} parameters are in none"


def _savings(plan: Plan) -> list[str]:
    packed = sum(param.size for param in plan.params if param.flat.packs_moments)
    lines = [f"moments: packed for {packed:,} parameters"] if packed else []
    if plan.settings.grad_dtype:
        lines.append("grad_dtype: bf16, rounded stochastically")
    if plan.settings.offload:
        on = "on, for gradients too" if plan.settings.offload_gradients else "on"
        lines.append(f"offload: {on if plan.offloads else f'nothing to move, as the model is on {plan.device.type}'}")
    return lines


def _sent(plan: Plan) -> tuple[float, float]:
    gradients = weights = 0.0
    roots = {root for _, root in plan.model.roots}
    for flat in plan.flats:
        family, summed = flat.family, flat.specs.gradients.dtype.itemsize
        elsewhere = flat.size * (1 - 1 / len(family.exchange))
        gradients += elsewhere * (family.wire_dtype.itemsize + (0 if family.sharded else summed))
        gradients += 2 * summed * flat.owned_size * (1 - 1 / len(family.summed))
        weights += elsewhere * flat.specs.weights.dtype.itemsize * family.sharded
    for named in plan.tensors.values():  # a root's weights are gathered once, and a block's again for its backward
        if shard := named.shard:
            elsewhere, param = shard.padded_size * (len(shard.ranks) - 1), plan.trained.get(id(named.tensor))
            gradients += elsewhere * param.flat.family.wire_dtype.itemsize if param else 0
            weights += elsewhere * named.tensor.dtype.itemsize * (1 if shard.unit in roots else 2)
    return gradients, weights
