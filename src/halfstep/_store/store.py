"""All of a wrapper's memory, and whole tensors put together from it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .. import _kernels
from .._distributed.collectives import Ranks
from .._distributed.process_groups import ProcessGroups
from .._distributed.together import together
from .._grads.storage.host import HostGradStorage
from .._grads.storage.interface import GradStorage
from .._grads.storage.local import LocalGradStorage
from .._grads.storage.shared import SharedGradStorage
from .._optim.ema import Ema
from .._optim.kept import EMA, MASTER, Kept
from .._optim.state import FlatState, State, StockState
from .._plan.flat_buffer import FlatBuffer, Param
from .._plan.footprint import Estimate, out_of_room, pinning_less, with_advice
from .._plan.layout import fill_buckets
from .._plan.plan import Plan
from .._plan.room import device_room
from .._precision.masters import Masters
from .._utils.private import leaves, local_part, point_at
from .._utils.regions import Regions, ShardRegion
from .._utils.tensors import bytes_in
from .buffer import Owned
from .checked_kernels import fall_back_together, find_fault
from .counters import Counters
from .pool import Pool


class Store:
    """Constructing it moves the model's weights, and the optimizers' state, into its buffers."""

    def __init__(self, plan: Plan, process_groups: ProcessGroups, earlier: "Store | None") -> None:
        """It takes over all that an `earlier` store holds, where that lies."""
        self.plan, self.process_groups, self.kernels = plan, process_groups, _kernels.select(plan.device)
        self.counters: Counters = earlier.counters if earlier else Counters(plan)
        if earlier:
            earlier.pool.empty()
        self.pool: Pool = Pool(plan)
        self.masters: dict[FlatBuffer, Masters] = dict(earlier.masters if earlier else {})
        self.emas: dict[FlatBuffer, Ema] = dict(earlier.emas if earlier else {})
        self.grad_storage: dict[FlatBuffer, GradStorage] = dict(earlier.grad_storage if earlier else {})
        # Those of them that have peers.
        self.shared_grads: dict[FlatBuffer, SharedGradStorage] = dict(earlier.shared_grads if earlier else {})
        self.flat_states: dict[FlatBuffer, FlatState] = dict(earlier.flat_states if earlier else {})
        self.stock_states: dict[FlatBuffer, StockState] = dict(earlier.stock_states if earlier else {})
        self.parked = self.weights_parked = False
        self.kept: dict[Tensor, Kept] = dict(earlier.kept if earlier else {})  # of frozen parameters
        known = {id(named.tensor) for named in earlier.plan.tensors.values()} if earlier else set()
        new = [name for name, named in plan.tensors.items() if id(named.tensor) not in known]
        with torch.no_grad():
            fall_back_together(self.kernels, together(process_groups.host, self._check_kernels), plan.rank)
            self._copy_from_first_ranks({name for name in new if not earlier or plan.tensors[name].is_parameter})
            together(process_groups.host, lambda: self._fill(new))

    def view(self, param: Param) -> Tensor:
        return self.masters[param.flat].views[param]

    def master(self, param: Param) -> Owned:
        return self.masters[param.flat].read(param)

    def ema(self, param: Param) -> Owned:
        return self.emas[param.flat].read(param)

    def require_ema(self) -> None:
        if self.plan.settings.ema_decay is None:
            raise RuntimeError("This optimizer keeps no average of the weights. Wrap with ema_decay, such as 0.999.")

    def state(self, param: Param) -> State:
        return self.flat_states.get(param.flat) or self.stock_states[param.flat]

    def kept_by_name(self) -> dict[str, Kept]:
        roles, tensors = self.plan.topology.roles, self.plan.tensors
        return {role.name: self.kept[p] for name, role in roles.items() if (p := tensors[name].tensor) in self.kept}

    def whole(self, owned: Owned) -> Tensor:
        """The whole tensor. Collective among the ranks that hold some of it in this pipeline stage."""
        sharing = owned.param.role.sharing
        given = owned.in_regions(owned.param.reduced if sharing.leads else [])
        return self.process_groups[sharing.stage].assemble(given, given.whole(self.plan.device))

    def whole_frozen(self, name: str) -> Tensor:
        role, local = self.plan.topology.roles[name], local_part(self.plan.frozen[name]).detach()
        gives = role.sharing.leads and role.sharing.exchange[0] == self.plan.rank
        wide = local if local.is_complex() else local.float()
        given = Regions(role.shape, wide.dtype, [ShardRegion(role.offset, wide)] if gives else [])
        return self.process_groups[role.sharing.stage].assemble(given, given.whole(self.plan.device))

    def local(self, owned: Owned) -> Tensor:
        """This rank's part of the tensor, in memory of its own. Collective among those that share its update."""
        param, family = owned.param, owned.param.flat.family
        zeros = ShardRegion(param.role.offset, param.shaped(self.view(param).new_zeros(param.size, dtype=owned.dtype)))
        pg = self.process_groups[family.exchange if family.sharded else (self.plan.rank,)]
        return pg.assemble(owned.in_regions(param.segments), zeros)

    def move(self, flat: FlatBuffer, place: torch.device, weights: bool) -> None:
        """A flat buffer's memory, to the host or back."""
        self.pool.empty()
        self.masters[flat].move(place, weights)
        self.grad_storage[flat].move(place)
        if flat in self.emas:
            self.emas[flat].buffer.move(place)
        self.state(flat.params[0]).move(place)

    def require_unparked(self) -> None:
        if self.parked:
            raise RuntimeError(
                "The optimizer is parked, so its memory is not on the GPU. Do this after the `with opt.parked()` "
                "block. If leaving that block failed, free memory, and enter and leave it again."
            )

    def footprint(self) -> Estimate:
        """The plan's bytes, with what only running shows."""
        planned = with_advice(
            self.plan, accumulating=any(sums.has_accumulator() for sums in self.grad_storage.values())
        )
        for leaf in leaves([list(optimizer.state.values()) for optimizer in self.plan.optimizers.stock]):
            is_away = self.plan.offloads and isinstance(leaf, Tensor) and leaf.is_cpu
            (planned.on_host if is_away else planned.on_device)["optimizer state"] += bytes_in(leaf)
        planned.on_host["frozen state"] += sum(kept.nbytes for kept in self.kept.values())
        planned.on_device["wire buffers"] = self.pool.nbytes
        return planned

    def set_state(self, param: Param, values: Mapping[Any, Any], clears: bool) -> None:
        """Those that are given, of its state, its average, and a master that was kept beside the weight."""
        if (state := {key: value for key, value in values.items() if key not in (MASTER, EMA)}) or clears:
            self.state(param).write(param, state)
        if MASTER in values:
            self.masters[param.flat].refine(param, values[MASTER])
        if EMA in values and self.emas:
            self.emas[param.flat].write(param, values[EMA])

    def _copy_from_first_ranks(self, names: set[str]) -> None:
        plan = self.plan
        seeded: dict[Ranks, list[Tensor]] = defaultdict(list)
        for name, role in plan.topology.roles.items():
            if name not in names:
                continue
            named = plan.tensors[name]
            state = plan.optimizers.state_of(named.tensor) if named.kind == "trained" else {}
            seeded[role.sharing.seeded] += [local_part(tensor).detach() for tensor in (named.tensor, *state.values())]
        for ranks, tensors in sorted(seeded.items()):
            for batch in fill_buckets([bytes_in(tensor) for tensor in tensors], 2**24):
                self.process_groups[ranks].copy_from_first([tensors[member] for member in batch], plan.device)

    def _check_kernels(self) -> str | None:
        with _naming_shortage(self.plan):
            return find_fault(self.kernels, self.plan)

    def _fill(self, new: list[str]) -> None:
        """Whatever shrinks goes first, so that construction never holds more than training does."""
        plan = self.plan
        fresh, flats = set(new), plan.flats[len(plan.earlier) :]
        with _naming_shortage(plan):
            for name, named in plan.tensors.items():
                if named.is_parameter and (name in fresh or named.shard):
                    named.tensor.grad = None
            for tensor in plan.frozen.values():
                if (dtype := plan.precision.dtype_of(tensor)) != tensor.dtype:
                    point_at(tensor, local_part(tensor).detach().to(dtype))
            for flat in flats:
                self.masters[flat] = Masters(flat, self.kernels)
                self.masters[flat].take_weights()
            for flat in flats:
                self._take_state(flat)
                if spec := flat.specs.average:
                    self.emas[flat] = Ema(flat, spec, self.masters[flat], self.kernels)
                if flat.is_alone:
                    kind = HostGradStorage if flat.offloads_gradients else LocalGradStorage
                    self.grad_storage[flat] = kind(flat, self.kernels, self.process_groups, self.counters)
                else:
                    self.grad_storage[flat] = self.shared_grads[flat] = SharedGradStorage(
                        flat, self.kernels, self.process_groups, self.counters
                    )

    def _take_state(self, flat: FlatBuffer) -> None:
        optimizers, position = self.plan.optimizers, flat.family.optimizer
        optimizer = optimizers.stock[position]
        if flat.specs.state:
            self.flat_states[flat] = FlatState(flat, flat.specs.state, optimizer)
        else:
            scope, own = optimizers.scopes[position], optimizers.sees_own_parameters(position)
            self.stock_states[flat] = StockState(flat, optimizer, scope, self.plan.offloads, own)
        for param in flat.params:
            if param.tensor in optimizer.state and (state := optimizer.state.pop(param.tensor)):
                self.state(param).write(param, {key: local_part(value) for key, value in state.items()})


@contextmanager
def _naming_shortage(plan: Plan) -> Iterator[None]:
    room = device_room(plan)
    what, advice = ("Training more", " What was trained before is intact.") if plan.earlier else ("Wrapping", "")
    try:
        yield
    except MemoryError as error:
        raise MemoryError(f"{what} ran out of host memory. {error}{pinning_less(plan)}{advice}") from error
    except RuntimeError as error:
        if not (isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error)):
            raise
        raise torch.OutOfMemoryError(f"{what} ran out of memory. {out_of_room(plan, room)}{advice}") from error
