"""All that construction decides, in one record that never changes."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._distributed.collectives import Ranks, sums_on_the_way
from .._utils.private import is_dtensor
from .flat_buffer import BufferSpec, BufferSpecs, Encoding, Family, FlatBuffer, Member, Param
from .mesh import tensor_parallel_dim
from .model import Model, Named, dense_strides
from .optimizers import FUSED, Optimizers
from .settings import Settings
from .topology import Topology
from .weight_types import Precision

# Each bucket costs a CPU about two milliseconds, and a few are held as buffers. NCCL wants larger messages.
_CPU_BUCKET_MB, _LEAN_CPU_BUCKET_MB, _GPU_BUCKET_MB = 25.0, 16.0, 50.0
MOST_IN_FLIGHT = 3  # chunks


@dataclass(frozen=True, eq=False)
class Plan:
    """It refers to the user's own model, parameters and parameter groups, which stay live."""

    settings: Settings
    model: Model
    tensors: Mapping[str, Named]  # as they were at wrapping
    optimizers: Optimizers
    precision: Precision
    topology: Topology
    device: torch.device
    nccl: bool
    rank: int
    hosts: Sequence[str]  # by rank
    seed: int
    earlier: Sequence[FlatBuffer] = ()  # of the plan that this one extends. They stay as they are, memory and all

    @cached_property
    def flats(self) -> list[FlatBuffer]:
        families: dict[tuple[Family, str], list[Member]] = defaultdict(list)
        placed = {id(param.tensor) for flat in self.earlier for param in flat.params}
        for name, role in self.topology.roles.items():
            if self.tensors[name].kind == "trained" and id(self.tensors[name].tensor) not in placed:
                tensor, local, shard = self.tensors[name].tensor, self.tensors[name].local, self.tensors[name].shard
                seen = shard.gathered if shard else tensor
                tp_dim = (
                    tensor_parallel_dim(seen, self.settings.meshes, self.rank) if self._is_on_a_mesh(seen) else None
                )
                options = self.optimizers.group_at(self.optimizers.places[id(tensor)])
                member = Member(
                    name, tensor, role, options, tp_dim, tuple(local.shape), dense_strides(local), local.numel(), shard
                )
                # A tied weight lies alone, so that its layout is the same in every pipeline stage.
                is_tied = not set(role.sharing.summed) <= set(role.sharing.stage)
                families[self._family_of(member), role.name if is_tied else ""].append(member)
        flats = list(self.earlier)
        for (family, _), members in families.items():
            flats.append(FlatBuffer(family, members, self.rank, sum(len(flat.params) for flat in flats)))
        return flats

    @cached_property
    def params(self) -> list[Param]:
        """This rank's trained parameters, by index."""
        return [param for flat in self.flats for param in flat.params]

    @cached_property
    def trained(self) -> dict[int, Param]:
        """The same, by id of the user's Parameter, in an order that all ranks share."""
        return {id(p.tensor): p for p in sorted(self.params, key=lambda param: param.role.index)}

    @cached_property
    def job_indices(self) -> np.ndarray:
        """By index on this rank."""
        return np.array([param.role.index for param in self.params], dtype=np.int64)

    @cached_property
    def frozen(self) -> dict[str, Tensor]:
        return {name: named.tensor for name, named in self.tensors.items() if named.kind == "frozen"}

    @cached_property
    def all_to_all(self) -> set[Ranks]:
        """The exchanges in which gradients, or Muon's matrices, travel by NCCL's all-to-all."""
        narrow = (param for param in self.params if self.nccl and not sums_on_the_way(param.flat.family.wire_dtype))
        senders = {param.shard.ranks if param.shard else param.flat.family.exchange for param in narrow}
        dealt = (param for param in self.params if self.nccl and self.optimizers.is_muon(param.flat.family.optimizer))
        senders |= {param.role.sharing.stage for param in dealt}
        return {ranks for ranks in senders if len(ranks) > 1}

    @cached_property
    def gathers(self) -> bool:
        """Whether FSDP2 holds some of the model, or is to."""
        return any(named.shard for named in self.tensors.values())

    @property
    def is_draft(self) -> bool:
        """Whether the model has yet to be sharded, given memory or moved. It is then planned again."""
        return any(
            named.local.is_meta or (named.is_parameter and named.local.device != self.device)
            for named in self.tensors.values()
        )

    @property
    def offloads(self) -> bool:
        return self.settings.offload and self.device.type == "cuda"

    @property
    def chunks_in_flight(self) -> int:
        """Two keep a link busy. A GPU gets one to spare, unless narrow gradients show that memory is short."""
        return 2 if self.device.type == "cpu" or self.settings.grad_dtype is not None else MOST_IN_FLIGHT

    def name_of(self, tensor: Any) -> str:
        if param := self.trained.get(id(tensor)):
            return param.name
        for name, frozen in self.frozen.items():
            if frozen is tensor:
                return name
        raise ValueError("That is not a parameter of the wrapped model. Pass one of model.parameters() itself.")

    def shared_name(self, name: str) -> str:
        """What ranks that ask about one parameter must agree on: its name, unless they may hold different ones."""
        role = self.topology.roles[name]
        return role.name if self.topology.same_names and len(role.sharing.stage) == len(self.hosts) else "..."

    def _is_on_a_mesh(self, tensor: Tensor) -> bool:
        return is_dtensor(tensor) and "tp" in {name for mesh in self.settings.meshes for name in mesh.names}

    def _family_of(self, member: Member) -> Family:
        sharing, position = member.role.sharing, self.optimizers.places[id(member.tensor)][0]
        dtype, fused = self.precision.dtype_of(member.tensor), self.optimizers.is_fused(position)
        whole = sharing.sharded and self.optimizers.scopes[position] != "element" and not fused
        # Summing 16-bit terms in fp32 takes an all-to-all, which NCCL does well only within a host. It would bring
        # the owner of a whole parameter a copy from every rank.
        senders = member.shard.ranks if member.shard else sharing.exchange
        sums_in_fp32 = not self.nccl or (
            len({self.hosts[rank] for rank in senders}) == 1 and not (whole and len(senders) > 2)
        )
        asked = self.settings.reduce_dtype or (member.shard.reduce_dtype if member.shard else None)
        wire = asked or (dtype if dtype == torch.bfloat16 and sums_in_fp32 else torch.float32)
        # Exchanges whose sums are added must share a layout, though their wires may differ.
        element = 4 if self.nccl and len(sharing.summed) > 1 else wire.itemsize
        capacity = max(1, int((self.settings.bucket_mb or self._default_bucket_mb()) * 2**20 / element))
        specs, peers = self.specs_of(member.tensor), (sharing.exchange, sharing.summed, sharing.sharded)
        return Family(specs, wire, position, *peers, whole, capacity, member.shard is not None)

    def _default_bucket_mb(self) -> float:
        if self.device.type != "cpu":
            return _GPU_BUCKET_MB
        return _CPU_BUCKET_MB if self.settings.grad_dtype is None else _LEAN_CPU_BUCKET_MB

    def specs_of(self, tensor: Tensor) -> BufferSpecs:
        settings, device, place = self.settings, self.device, self.optimizers.places[id(tensor)]
        weights = BufferSpec(dtype := self.precision.dtype_of(tensor), device)
        aside = torch.device("cpu") if self.offloads else device
        sums_place = aside if settings.offload_gradients else device
        masters, gradients, state = None, BufferSpec(torch.float32, sums_place), None
        if dtype != torch.float32 and settings.storage == "stochastic":
            weights = BufferSpec(dtype, device, Encoding.STOCHASTIC)
        elif dtype != torch.float32:
            masters = (
                BufferSpec(torch.int16, aside, Encoding.LOW_BITS)
                if dtype == torch.bfloat16
                else BufferSpec(torch.float32, aside)
            )
        if settings.grad_dtype is not None:
            gradients = BufferSpec(settings.grad_dtype, sums_place, Encoding.STOCHASTIC)
        if self.optimizers.is_fused(place[0]):
            state = BufferSpec(torch.float32, aside)
            if self.optimizers.group_at(place).get("moments", settings.moments) == "packed":
                words = FUSED[type(self.optimizers.stock[place[0]])].packed_dtype
                state = BufferSpec(words, aside, Encoding.STOCHASTIC if words.is_floating_point else Encoding.PACKED)
        average = None if settings.ema_decay is None else BufferSpec(torch.float32, aside)
        return BufferSpecs(weights, masters, gradients, state, average)
