"""The first half of construction: look at everything, agree with the other ranks, and change nothing."""

import gc
import socket
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._distributed.process_groups import ProcessGroups
from .._distributed.together import together
from .._fsdp.units import find_shards, implied_arguments, sharded_units
from .._kernels.interface import INDEX_DIMS
from .._muon.matrices import check_split
from .._muon.with_adamw import muon_with_adamw
from .._utils.private import local_part
from .._utils.tensors import checksum
from .flat_buffer import logical_runs
from .mesh import place
from .model import Model, Named, default_device, has_own_operators, memory_order
from .moments import check_moments
from .optimizers import ELEMENTWISE, Optimizers, check_main_params, warn_about_unknown
from .plan import Plan
from .quantised import refuse_quantised_state
from .room import check_room
from .settings import DTYPE_NAMES, Settings, group_limit
from .topology import Held, list_ranks, numbered_after, plan_topology
from .weight_types import Precision

TAKEN = "_taken_by_halfstep"  # an attribute of wrappers, and of the optimizers that they have taken over
CLAIMED: set[int] = set()  # ids of parameters. An attribute would be pickled with them


class _Description(NamedTuple):
    """What a rank tells the others."""

    settings: dict[str, str]
    held: tuple[Held, ...]
    matched: set[tuple[str, str]]  # (argument, pattern)
    limits: dict[tuple[int, int], float]
    host: str
    seed: int


def make_plan(
    arguments: dict[str, Any], process_groups: ProcessGroups, earlier: Plan | None = None, after_draft: bool = False
) -> Plan:
    """Whatever one rank refuses, every rank refuses."""
    findings = _Findings()
    everyone: list[_Description] = together(
        process_groups.host, lambda: findings.look(arguments, process_groups, earlier)
    )
    settings, optimizers = findings.settings, findings.optimizers
    _check_descriptions(everyone, settings)
    held = [rank.held for rank in everyone]
    topology = plan_topology(settings.meshes, held, settings.tied, process_groups.rank, optimizers.stage > 0)
    hosts = [rank.host for rank in everyone]
    plan = Plan(**vars(findings), topology=topology, rank=process_groups.rank, hosts=hosts, seed=everyone[0].seed)
    if earlier:
        plan.precision.given_dtypes.update(earlier.precision.given_dtypes)
        plan = replace(plan, topology=numbered_after(earlier.topology, topology), earlier=earlier.flats)
    together(process_groups.host, lambda: _check_roles(plan))
    together(process_groups.host, lambda: refuse_quantised_state(plan))
    if earlier:
        return plan
    _check_copies(together(process_groups.host, lambda: _checksums(plan)))
    check_room(plan, process_groups.host, is_untouched=not after_draft)
    if not plan.is_draft:
        _warn(plan)
        warn_about_unknown(optimizers)
    return plan


def extend_plan(earlier: Plan, process_groups: ProcessGroups) -> Plan:
    """To the parameters that have come to be trained since."""
    stock, scopes = earlier.optimizers.given, earlier.optimizers.asked_scopes
    return make_plan(
        {"model": earlier.model.given, "optimizer": stock, "update_scope": scopes}, process_groups, earlier
    )


def imagine_plan(arguments: dict[str, Any], ranks: int, device: torch.device, with_muon: bool) -> Plan:
    """The first rank's plan for AdamW, alone or with Muon, if every rank had this model on such a device."""
    if sharded_units(Model(arguments["model"], pipelined=False)):
        raise ValueError("estimate takes the model before it is sharded. Build another, on the meta device.")
    settings, model = Settings(arguments, ranks), Model(arguments["model"], pipelined=False)
    trained = {id(p): p for module in model.listed for p in module.parameters() if p.requires_grad}
    whole = model.listed[0] if len(model.listed) == 1 else torch.nn.ModuleList(model.listed)
    stock = muon_with_adamw(whole, 0.0) if with_muon else torch.optim.AdamW([{"params": list(trained.values())}])
    optimizers = Optimizers(stock, arguments["update_scope"], settings.zero_stage)
    tensors = model.tensors(trained)
    precision = Precision(model, tensors, settings)
    find_shards(model, tensors, precision, settings, 0)
    held = tuple(
        _with_shard(Held(name, named.kind, tuple(named.local.shape)), named) for name, named in tensors.items()
    )
    matched = {("keep_fp32", pattern) for pattern in precision.matched}
    _check_descriptions([_Description({}, held, matched, {}, "", 0)], settings)
    topology = plan_topology(settings.meshes, [held] * ranks, (), 0, optimizers.stage > 0)
    return Plan(settings, model, tensors, optimizers, precision, topology, device, True, 0, [""] * ranks, 0)


class _Findings:
    """This rank's own look at the arguments and the model. Its attributes become the plan's."""

    def look(self, arguments: dict[str, Any], process_groups: ProcessGroups, earlier: Plan | None) -> _Description:
        world = len(process_groups.everyone)
        self.settings = settings = earlier.settings if earlier else Settings(implied_arguments(arguments, world), world)
        self.model = Model(arguments["model"], settings.pipelined)
        self.optimizers = Optimizers(arguments["optimizer"], arguments["update_scope"], settings.zero_stage)
        groups = self.optimizers.groups
        trained = {id(p) for group in groups for p in group["params"] if p.requires_grad}
        self.tensors = self.model.tensors(trained.union(earlier.trained if earlier else ()))
        if earlier:
            _check_extension(earlier, self.tensors)
        else:
            _refuse_claimed(self.optimizers.stock, self.tensors)
            check_main_params(self.optimizers)
        self.device = self.model.check(self.tensors, None if earlier else self._destination(arguments, process_groups))
        self.nccl = process_groups.uses_nccl(self.device)
        self.precision = Precision(self.model, self.tensors, settings)
        self._check_groups()
        check_moments(self.optimizers, settings.moments)
        find_shards(self.model, self.tensors, self.precision, settings, process_groups.rank)
        rules = {where: self._describe_rule(where) for where in set(self.optimizers.places.values())}
        matched = {("keep_fp32", pattern) for pattern in self.precision.matched}
        held = []
        for name, named in self.tensors.items():
            seen = named.shard.gathered if named.shard else named.tensor
            placed, patterns = place(named.names, seen, settings.meshes, settings.placements, process_groups.rank)
            matched |= {("placements", pattern) for pattern in patterns}
            held.append(_with_shard(self._describe(name, named, rules)._replace(**placed._asdict()), named))
        limits = {where: limit for where in rules if (limit := group_limit(self.optimizers.group_at(where)))}
        agreed = {name: repr(value) for name, value in vars(settings).items()}
        agreed |= {"zero_stage": repr(self.optimizers.stage), "the device": self.device.type}
        agreed |= {"ema_decay": "a function"} if callable(settings.ema_decay) else {}
        return _Description(agreed, tuple(held), matched, limits, socket.gethostname(), torch.initial_seed())

    def _destination(self, arguments: dict[str, Any], process_groups: ProcessGroups) -> torch.device | None:
        """Where a model goes that is on the meta device, or that stage 3 takes from the host's memory."""
        if any(named.tensor.is_meta for named in self.tensors.values()):
            real = [named.tensor.device for named in self.tensors.values() if named.is_parameter]
            if any(device.type not in ("cpu", "meta") for device in real):
                return next(device for device in real if device.type not in ("cpu", "meta"))
            on_cpu = getattr(arguments["mesh"], "device_type", None) == "cpu" or all(d.type == "cpu" for d in real)
            return torch.device("cpu") if on_cpu else default_device()
        if self.settings.init_weights:
            raise ValueError("init_weights is for a model on the meta device, and this one is not. Leave it out.")
        return default_device() if self.settings.zero_stage == 3 and process_groups.needs_gpu else None

    def _check_groups(self) -> None:
        names = {id(named.tensor): name for name, named in self.tensors.items() if named.is_parameter}
        seen = set()
        for optimizer in self.optimizers.stock:
            for number, group in enumerate(optimizer.param_groups):
                for param in group["params"]:
                    if id(param) not in names:
                        raise ValueError(
                            f"Group {number} of {type(optimizer).__name__} has a parameter of shape "
                            f"{tuple(param.shape)} that is not the model's. Pass every module that is trained, as "
                            "a list, and build the optimizer after parameters are replaced, tied or parallelised."
                        )
                    if id(param) in seen:
                        raise ValueError(f"{names[id(param)]!r} is given to the optimizers twice. List it once.")
                    if param.requires_grad:
                        self._check_trainable(names[id(param)], param)
                    seen.add(id(param))

    def _check_trainable(self, name: str, param: Tensor) -> None:
        if param.is_complex():
            raise ValueError(
                f"{name!r} is {param.dtype}, and halfstep trains real parameters. Store it as "
                "nn.Parameter(torch.view_as_real(w).float()), call torch.view_as_complex on that in the forward, "
                "and name it in keep_fp32. Or freeze it."
            )
        if param.dtype not in DTYPE_NAMES or param.layout != torch.strided:
            fix = "model.float()" if param.layout == torch.strided else "nn.Parameter(w.to_dense())"
            raise ValueError(
                f"{name!r} is {param.dtype}, {param.layout}; halfstep trains dense fp32, "
                f"bf16 and fp16 parameters. Convert it, as with {fix}, or freeze it."
            )
        # Plain memory in fp32 is its own master, so it trains without ever being cast.
        if not self.precision.is_plain(param) and (param.dtype != torch.float32 or has_own_operators(param)):
            raise ValueError(
                f"{name!r} is a {type(local_part(param)).__name__} of {param.dtype}, a class whose values may not be "
                "plain numbers, so halfstep cannot keep a master of it. Freeze it, or replace it by an nn.Parameter "
                "of an ordinary tensor."
            )

    def _describe_rule(self, where: tuple[int, int]) -> str:
        options = {
            key: value.tolist() if isinstance(value, Tensor) else value
            for key, value in self.optimizers.group_at(where).items()
            if key not in ("params", "param_names", "name") and _is_plain(value)
        }
        optimizer, scope = self.optimizers.stock[where[0]], self.optimizers.scopes[where[0]]
        return f"{type(optimizer).__name__}({sorted(options.items())}) on {scope}s"

    def _describe(self, name: str, named: Named, rules: dict[tuple[int, int], str]) -> Held:
        local, kind = named.local, named.kind
        order = memory_order(local) if kind == "trained" else ()
        dtype = str(local.dtype)
        if named.is_parameter:
            dtype += f", kept as {self.precision.dtype_of(named.tensor)}"
        dtype += ", on the meta device" * named.tensor.is_meta
        held = Held(name, kind, tuple(local.shape), order, dtype, tuple(named.names[1:]))
        if kind != "trained":
            return held
        where, kept = self.optimizers.places[id(named.tensor)], self.optimizers.state_of(named.tensor)
        for key, value in kept.items() if type(self.optimizers.stock[where[0]]) in ELEMENTWISE else ():
            if value.numel() > 1 and value.shape != named.tensor.shape:  # a stock load_state_dict does not check
                raise ValueError(
                    f"The optimizer's {key!r} for {name!r} has shape {tuple(value.shape)}, but the parameter has "
                    f"{tuple(named.tensor.shape)}. Load this model's state, or delete optimizer.state[parameter]."
                )
        state = {key: (value.ndim, value.dtype) for key, value in kept.items()}
        return held._replace(rule=rules[where] + (f" with state {state}" if state else ""), group=where)


def _with_shard(held: Held, named: Named) -> Held:
    if (shard := named.shard) is None:
        return held
    return held._replace(mesh=0, split=(*held.split, *((dim, shard.axis) for dim in shard.dims)), gathered=True)


def _refuse_claimed(optimizers: Sequence[torch.optim.Optimizer], tensors: dict[str, Named]) -> None:
    if any(id(named.tensor) in CLAIMED for named in tensors.values()):
        gc.collect()  # a wrapper that was dropped may linger in a cycle
    if any(getattr(optimizer, TAKEN, False) for optimizer in optimizers):
        raise ValueError("The optimizer is already wrapped by halfstep. Keep using that wrapper, or call its unwrap().")
    if taken := [name for name, named in tensors.items() if id(named.tensor) in CLAIMED]:
        raise ValueError(
            f"{taken[0]!r} is already wrapped by another halfstep.Optimizer. Call its unwrap() first, which makes the "
            "weights fp32: storage='master' narrows them again. For several optimizers, "
            "pass them to one wrapper as a list, or wrap separate modules."
        )


def _check_extension(earlier: Plan, tensors: dict[str, Named]) -> None:
    for param in earlier.params:
        if param.name not in tensors or tensors[param.name].tensor is not param.tensor:
            raise ValueError(f"{param.name!r} was replaced or renamed after wrapping. Do that after opt.unwrap().")
    new = {name: named for name, named in tensors.items() if id(named.tensor) not in earlier.trained}
    _refuse_claimed((), new)
    if blank := [name for name, named in new.items() if named.tensor.is_meta]:
        raise ValueError(f"{blank[0]!r} is on the meta device. Give it memory and values before it is trained.")


def _check_roles(plan: Plan) -> None:
    if not plan.topology.trained:
        raise ValueError("The optimizer has no parameter that requires a gradient. Unfreeze some before wrapping.")
    for name, role in plan.topology.roles.items():
        named = plan.tensors[name]
        if named.kind != "trained":
            continue
        local, position = named.local, plan.optimizers.places[id(named.tensor)][0]
        scope, optimizer = plan.optimizers.scopes[position], type(plan.optimizers.stock[position]).__name__
        is_split = tuple(local.shape) != role.shape
        if plan.optimizers.is_muon(position):
            check_split(role.shape, plan.optimizers.group_at(plan.optimizers.places[id(named.tensor)]))
        elif (scope == "parameter" and is_split) or (scope == "model" and (is_split or not plan.topology.same_names)):
            raise ValueError(
                f"{optimizer} has update_scope={scope!r}, but on this mesh no rank holds all of "
                f"{repr(name) if is_split else 'the model'}. Use an element-wise optimizer for what is split "
                "or, if this is one, pass update_scope='element'."
            )
        if plan.specs_of(named.tensor).draw and len(logical_runs(local, role.shape)) > INDEX_DIMS:
            raise ValueError(f"{name!r} has strides that stochastic rounding cannot follow. Make it contiguous.")


def _checksums(plan: Plan) -> dict[tuple[str, int], int]:
    """Of the copies that construction does not overwrite, and so must compare."""
    return {
        (role.name, role.sharing.copies[0]): checksum(local_part(plan.tensors[name].tensor))
        for name, role in plan.topology.roles.items()
        if plan.tensors[name].kind != "unsaved buffer"
        and role.sharing.seeded[0] == plan.rank
        and role.sharing.seeded != role.sharing.copies
        and not _is_overwritten(plan.tensors[name])
    }


def _is_overwritten(named: Named) -> bool:
    return named.tensor.is_meta or (named.shard is not None and named.shard.is_planned and named.shard.position > 0)


def _warn(plan: Plan) -> None:
    """About what is allowed, and is more often a mistake."""
    if plan.settings.reduce_dtype == torch.float16 and plan.settings.loss_scale is None:
        warnings.warn(
            "Without a loss scale, reduce_dtype=torch.float16 rounds gradients below 3e-8 to zero. "
            "Use torch.bfloat16, or pass loss_scale=halfstep.LossScale().",
            stacklevel=5,
        )


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, bool | int | float | str | None) or (isinstance(value, Tensor) and value.numel() == 1)


def _check_descriptions(everyone: Sequence[_Description], settings: Settings) -> None:
    first = everyone[0].settings
    limits: dict[tuple[int, int], float] = {}
    for rank, description in enumerate(everyone):
        for name, value in description.settings.items():
            if value != first[name]:
                raise ValueError(
                    f"Ranks disagree about {name}: {first[name]} on rank 0, {value} on rank {rank}. "
                    "Pass the same arguments on every rank."
                )
        for where, limit in description.limits.items():
            if limits.setdefault(where, limit) != limit:
                raise ValueError(
                    f'Ranks disagree about the "clip_grad_norm" of group {where[1]}. Groups are matched by position: '
                    "give every rank the same groups, even if some are empty."
                )
    matched = set.union(*(description.matched for description in everyone))
    for argument, patterns in (("keep_fp32", settings.keep_fp32), ("placements", settings.placements)):
        for pattern in patterns:
            if (argument, pattern) not in matched:
                example = next((held.name for held in everyone[0].held), "head.weight")
                raise ValueError(
                    f"The {argument} pattern {pattern!r} matches nothing on any rank. Patterns follow fnmatch, "
                    f"and match whole names such as {example!r}."
                )


def _check_copies(checksums: Sequence[dict[tuple[str, int], int]]) -> None:
    seen: dict[tuple[str, int], tuple[int, int]] = {}
    for rank, sums in enumerate(checksums):
        for key, value in sums.items():
            first_rank, first_value = seen.setdefault(key, (rank, value))
            if value != first_value:
                raise ValueError(
                    f"{key[0]!r} differs between {list_ranks((first_rank, rank))}, which hold copies of it along 'tp', "
                    "'ep' or 'pp'. Initialise copies alike or, if they are parts of one tensor, say so in `placements`."
                )
