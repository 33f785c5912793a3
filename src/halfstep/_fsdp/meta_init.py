"""A model on the meta device: giving it memory, running `init_weights`, and naming what is still unfilled.

New memory holds NaN, or a pattern where the type has no NaN. So whatever fills it, by any route, is seen to have.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._distributed.collectives import ProcessGroup
from .._optim.overlap import READS_NO_VALUES
from .._pickled import pickled_as
from .._plan.model import Model, Named
from .._plan.optimizers import Optimizers
from .._plan.plan import Plan
from .._utils.patches import Link, Undo
from .._utils.private import follow_shard, is_dtensor, leaves, like_parameter, local_part, outside_compiler, point_at
from .._utils.regions import Shape, ShardRegion, slabs
from .._utils.tensors import as_bytes
from . import fsdp2


class Blank(NamedTuple):
    """What a draft plan knows of a tensor."""

    given: torch.dtype
    dtype: torch.dtype  # of its first memory
    offset: Shape
    is_meta: bool


def blanks_of(plan: Plan) -> dict[str, Blank]:
    """A weight is narrow from the start, unless `init_weights` is to give it a master or writes it in place."""
    blanks = {}
    for name, named in plan.tensors.items():
        given, role = named.tensor.dtype, plan.topology.roles.get(name)
        stays_wide = plan.settings.init_weights and (named.kind == "trained" or not named.shard)
        dtype = plan.precision.dtype_of(named.tensor) if named.is_parameter and not stays_wide else given
        blanks[name] = Blank(given, dtype, role.offset if role else (), named.tensor.is_meta)
    return blanks


@torch.no_grad()
def materialise(model: Model, optimizers: Optimizers, blanks: Mapping[str, Blank], device: torch.device) -> None:
    """Buffers go first: while the weights have no memory, nothing that computes a buffer can write to them."""
    tensors = model.tensors(())
    for is_parameter in (False, True):
        for name, named in tensors.items():
            if named.is_parameter != is_parameter:
                continue
            if named.tensor.is_meta:
                _give_memory(named.tensor, blanks[name].dtype, device)
            elif named.tensor.device != device and any(blank.is_meta for blank in blanks.values()) | is_parameter:
                point_at(named.tensor, local_part(named.tensor).detach().to(device))
        if not is_parameter:
            _compute_buffers(model, {id(named.tensor) for name, named in tensors.items() if blanks[name].is_meta})
    for optimizer in (optimizer for optimizer in optimizers.stock if isinstance(optimizer, torch.optim.Adagrad)):
        for param, state in optimizer.state.items():  # it makes its state when it is built
            if state["sum"].is_meta:
                start = optimizer.defaults["initial_accumulator_value"]
                state["sum"] = like_parameter(param, torch.full_like(local_part(param), start, dtype=torch.float32))
                state["step"] = torch.zeros((), device="cpu")


def _give_memory(tensor: Tensor, dtype: torch.dtype, device: torch.device) -> None:
    local = follow_shard(tensor, torch.empty_like(local_part(tensor), dtype=dtype, device=device))
    local.as_strided((local.numel(),), (1,)).view(torch.uint8).fill_(_blank_byte(dtype))
    new = like_parameter(tensor, local)
    new = nn.Parameter(new, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else new
    vars(new).update(vars(tensor))
    torch.utils.swap_tensors(tensor, new)


def _blank_byte(dtype: torch.dtype) -> int:
    """All ones is a NaN that no arithmetic gives, but also an ordinary integer."""
    return 0xFF if dtype.is_floating_point or dtype.is_complex else 0xA5


def _compute_buffers(model: Model, were_meta: set[int]) -> None:
    """No file holds a Hugging Face model's rotary frequencies or position ids. It computes them as it initialises."""

    def visit(module: nn.Module, owner: Any) -> None:
        owner = module if hasattr(module, "config") and hasattr(type(module), "_init_weights") else owner
        is_needed = owner is not None and unsaved.intersection(map(id, module.buffers(recurse=False)))
        if is_needed and all(param.is_meta for param in module.parameters()):
            owner._init_weights(module)
        for child in module.children():
            visit(child, owner)

    unsaved = were_meta & {id(named.tensor) for named in model.tensors(()).values() if named.kind == "unsaved buffer"}
    for _, root in model.roots:
        visit(root, None)


def initialise(model: Model, init_weights: Callable[[Any], Any], blanks: Mapping[str, Blank], states: Any) -> None:
    """It sees whole tensors, as in one process, of which only those that it is using have memory."""
    tensors = model.tensors(())
    split = {name: named.tensor for name, named in tensors.items() if named.is_parameter and is_dtensor(named.tensor)}
    wholes = {id(tensor): _Whole(name, tensor, blanks[name]) for name, tensor in split.items()}
    by_storage = {id(whole.storage): whole for whole in wholes.values()}
    with ExitStack() as stack:
        stack.enter_context(fsdp2.overlooking(nn.ModuleList(root for _, root in model.roots)))
        for module in model.distinct_modules():
            for key, param in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                if whole := wholes.get(id(param)):
                    stack.callback(whole.leave, module, key, by_storage)
                    setattr(module, key, whole.proxy)
        with torch.no_grad(), _drawing_from(states), _OnDemand(by_storage):
            init_weights(model.given)


def random_states(device: torch.device) -> list[Tensor]:
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]


@contextmanager
def _drawing_from(states: list[Tensor]) -> Iterator[None]:
    """Ranks that shard a weight draw the same one. A rank with a seed of its own then goes on with that."""

    def set_states(states: list[Tensor]) -> None:
        for state, setter in zip(states, (torch.set_rng_state, torch.cuda.set_rng_state)):
            setter(state)

    own = random_states(torch.device("cuda" if len(states) > 1 else "cpu"))
    set_states(states)
    try:
        yield
    finally:
        if not all(map(torch.equal, own, states)):
            set_states(own)


class _Whole:
    """Stands in for a DTensor. Random draws on one would repeat on every rank of a CPU mesh, and indexing copies."""

    def __init__(self, name: str, param: Any, blank: Blank) -> None:
        self._name, self._param, self._has_values = name, param, not blank.is_meta
        local = local_part(param)
        self._index = tuple(slice(start, start + size) for start, size in zip(blank.offset, local.shape))
        self._values = torch.empty(param.shape, dtype=blank.given, device=local.device)
        self.proxy, self.storage = nn.Parameter(self._values, param.requires_grad), self._values.untyped_storage()
        self.storage.resize_(0)
        self.is_present = False

    @torch.no_grad()
    def fetch(self) -> None:
        self.storage.resize_(self._values.numel() * self._values.itemsize)
        self._values.copy_(self._param.full_tensor()) if self._has_values else self._values.fill_(torch.nan)
        self.is_present = True

    @torch.no_grad()
    def put_away(self) -> None:
        local_part(self._param).copy_(self._values[self._index])
        self.storage.resize_(0)
        self.is_present, self._has_values = False, True

    @torch.no_grad()
    def leave(self, module: nn.Module, key: str, by_storage: Mapping[int, "_Whole"]) -> None:
        is_replaced = getattr(module, key, None) is not self.proxy or self.proxy.shape != self._param.shape
        is_replaced |= by_storage.get(id(self.proxy.untyped_storage()), self) is not self  # p.data = q.data
        setattr(module, key, self._param)
        if is_replaced:
            raise ValueError(
                f"init_weights replaced {self._name!r}. Fill it in place, and tie weights before wrapping."
            )
        if self.is_present:
            self.put_away()
        if self.proxy.untyped_storage() is not self.storage:  # p.data = values
            local_part(self._param).copy_(self.proxy[self._index])


class _OnDemand(TorchFunctionMode):
    """Views share their base's storage, so a use of any of them is seen."""

    def __init__(self, by_storage: Mapping[int, _Whole]) -> None:
        super().__init__()
        self._by_storage = by_storage
        self._present: list[_Whole] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = () if func in READS_NO_VALUES else leaves((args, kwargs))
        storages = (
            t.untyped_storage() for t in given if type(t) in (Tensor, nn.Parameter) and t.layout == torch.strided
        )
        if used := list(dict.fromkeys(filter(None, (self._by_storage.get(id(storage)) for storage in storages)))):
            for whole in self._present:
                if whole not in used:
                    whole.put_away()
            for whole in used:
                if not whole.is_present:
                    whole.fetch()
            self._present = used
        return func(*args, **(kwargs or {}))


class Unfilled:
    """Stops a forward while some tensor that was on the meta device has no values. Its hooks go once all have."""

    def __init__(self, plan: Plan, host: ProcessGroup, names: set[str], undo: Undo) -> None:
        self._plan, self._host, self._names, self._alarms = plan, host, names, Undo()
        undo.push(partial(self._alarms.run, lasting_too=True))
        self.review()
        watched, link = {id(plan.tensors[name].tensor) for name in self._names}, undo.link(self)
        for module in plan.model.distinct_modules() if self._names else ():
            if watched.intersection(map(id, [*module.parameters(recurse=False), *module.buffers(recurse=False)])):
                self._alarms.push(module.register_forward_pre_hook(partial(_alarm, link)).remove)

    def review(self) -> None:
        """At stage 3 this is collective, as a forward is."""
        if not self._names:
            return
        now = self._plan.model.tensors(()) | {n: named for n, named in self._plan.tensors.items() if named.is_parameter}
        names = {name for name in self._names if name in now and _is_blank(now[name])}
        self._names = set().union(*self._host.gather_objects(names)) if self._plan.gathers else names
        if not self._names:
            self._alarms.run(lasting_too=True)

    @property
    def names(self) -> set[str]:
        return self._names

    def require(self) -> None:
        self.review()
        if names := [name for name in self._plan.tensors if name in self._names]:
            more = f" and {len(names) - 10} more" if len(names) > 10 else ""
            raise RuntimeError(
                f"The model was built on the meta device, and nothing has filled {', '.join(map(repr, names[:10]))}"
                f"{more}. Call opt.load_weights(path) or opt.load(path) before the first forward. For what no file "
                "holds, such as a buffer that is not persistent, wrap with init_weights=. A weight that was filled "
                "with a NaN counts as unfilled."
            )


@pickled_as("require_filled")
@outside_compiler
def _alarm(link: Link[Unfilled], *_: Any) -> None:
    link.call("require")


def _is_blank(named: Named) -> bool:
    local = local_part(named.tensor).detach()
    if named.is_parameter and local.is_floating_point():
        return any(bool(part.isnan().any()) for _, part in slabs(ShardRegion((0,) * local.ndim, local)))
    blank = (as_bytes(local).view(-1, local.itemsize) == _blank_byte(local.dtype)).all(1)
    is_ordinary = local.itemsize < 4 and not local.is_floating_point()  # a short integer may well hold the pattern
    return bool(blank.any() and (not is_ordinary or blank.all()))
