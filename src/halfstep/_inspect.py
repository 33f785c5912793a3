"""Looking at a run from outside the step: whole gradients, masters and state, its replicas, and the summary."""

from collections import defaultdict
from typing import Any

from torch import Tensor

from ._checkpoint.plain import whole_state
from ._checks import Groups
from ._distributed.collectives import all_to_all_bytes
from ._engine import Engine
from ._plan.flat_buffer import Param, runs
from ._plan.plan import Plan
from ._plan.settings import DTYPE_NAMES
from ._plan.topology import list_ranks
from ._report import norms_by_name
from ._store.buffer import Owned
from ._store.store import Store
from ._utils.private import local_part
from ._utils.tensors import checksum


def full_grad(engine: Engine, tensor: Tensor, groups: Groups) -> Tensor | None:
    plan, store, step = engine.plan, engine.store, engine.step
    tensor = engine.unit_hooks.shard_of(tensor)
    param, name = plan.trained.get(id(tensor)), plan.name_of(tensor)
    # Pipeline stages ask about different parameters, so only their first question may involve the whole job.
    if plan.topology.same_names or not engine.accumulation.param_grads.settled:
        step.reduce(f"full_grad({plan.shared_name(name)})", groups)
    if param is None or step.reduced is None or not step.reduced.used[param.role.index]:
        return None
    return store.whole(store.grad_storage[param.flat].read(param)).mul_(step.reduced.unscale.float())


def full_param(engine: Engine, tensor: Tensor) -> Tensor:
    tensor = engine.unit_hooks.shard_of(tensor)
    param, store = engine.checks.ask_about("full_param", tensor), engine.store
    return store.whole_frozen(store.plan.name_of(tensor)) if param is None else store.whole(store.master(param))


def full_state(engine: Engine, tensor: Tensor) -> dict[str, Any]:
    param = engine.checks.ask_about("full_state", engine.unit_hooks.shard_of(tensor))
    return {} if param is None else whole_state(engine.store, param)


def grad_norms(engine: Engine, groups: Groups) -> dict[str, float]:
    reduced, last = engine.step.reduce("grad_norms", groups), engine.step.reports.last
    if last is not None and not reduced.used.any():
        return last._norms()
    squares = reduced.totals.squares.cpu().numpy()
    return norms_by_name(engine.plan.topology.trained, reduced.used, squares, float(reduced.unscale))


def check_replicas(engine: Engine) -> None:
    engine.checks.agree("check_replicas", engine.checks.to_read)
    store, plan = engine.store, engine.plan
    mine: dict[tuple[str, str, int, int], Any] = {}  # (name, what, first copy, owner's position)
    for name, role in plan.topology.roles.items():
        if plan.tensors[name].is_parameter:
            mine[role.name, "", role.sharing.copies[0], 0] = checksum(local_part(plan.tensors[name].tensor))
    for param in filter(_copies_share_a_layout, plan.trained.values()):
        average = {"average": store.ema(param)} if store.emas else {}
        owner = param.flat.position if param.flat.family.sharded else 0
        for key, value in (store.state(param).read(param) | {"master": store.master(param)} | average).items():
            pieces = map(value.read, runs(param.segments)) if isinstance(value, Owned) else [value]
            sums = tuple(checksum(piece) for piece in pieces if isinstance(piece, Tensor))
            mine[param.role.name, f" (its {key})", param.role.sharing.copies[0], owner] = sums
    holders: dict[Any, dict[Any, list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank, theirs in enumerate(store.process_groups.host.gather_objects(mine)):
        for key, value in theirs.items():
            holders[key][value].append(rank)
    differing: dict[str, str] = {}
    for (name, what, *_), versions in holders.items():
        if len(versions) > 1:
            differing.setdefault(name, f"{name}{what}: " + " against ".join(map(list_ranks, versions.values())))
    if differing:
        lines = list(differing.values())
        more = [f"and {len(lines) - 20} more"] if len(lines) > 20 else []
        raise RuntimeError(
            "Copies that should be equal differ. Edit weights alike on every rank, and mark a weight whose "
            "gradient must be summed along 'tp' as Partial() in `placements`.\n  " + "\n  ".join(lines[:20] + more)
        )


def _copies_share_a_layout(param: Param) -> bool:
    """Not so for sharded copies along tp, which lie among parts of other sizes."""
    sharing = param.role.sharing
    return not sharing.sharded or len(sharing.copies) == len(sharing.exchange) * len(sharing.summed)


def summary(engine: Engine) -> str:
    notes = [f"update: {rule.description}" for rule in engine.updater.rules]
    notes.append(f"fuse_wgrad: {engine.linears.describe()}")
    if engine.plan.gathers:
        notes.append(f"units: {engine.unit_hooks.describe()}")
    if engine.plan.settings.overlap_gather:
        notes.append(f"overlap_gather: {f'off, because {why}' if (why := engine.overlap.why_off) else 'on'}")
    return "\n".join([*_bytes(engine.store, engine.checks.buffers.nbytes), *notes, *engine.graphs.describe()])


def _bytes(store: Store, buffer_bytes: int) -> list[str]:
    plan, settings, mesh = store.plan, store.plan.settings, store.plan.settings.meshes[0]
    ranks = " x ".join(f"{name} {size}" for name, size in zip(mesh.names, mesh.shape))
    counters = store.counters
    scale = "dynamic loss scale" if counters.dynamic else "static loss scale" if counters.scales else "no loss scale"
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
