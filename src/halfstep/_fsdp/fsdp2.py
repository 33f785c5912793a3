"""Every use of FSDP2's private API, from torch 2.11 on. Each has a test.

FSDP2 keeps two Parameters for a weight. The *shard* is a DTensor, and is in the module between uses. The *gathered*
weight takes its place for a forward or a backward, and has memory only then.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from operator import attrgetter, is_
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from .._utils.private import FSDP_RECORDS, local_part, without_torch_function

_shard, _gathered = attrgetter("sharded_param"), attrgetter("_unsharded_param")
_FORMS = "sharded_param", "_unsharded_param", "_sharded_post_forward_param"
next_node = torch.autograd._get_sequence_nr  # the number of the next one that autograd records on this thread


def is_sharded(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")  # slow to import, and loaded if one exists
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)


@contextmanager
def in_own_classes(root: nn.Module) -> Iterator[None]:
    """`fully_shard` gives a module a class of another name, which code that goes by names does not know."""
    classes = {module: type(module) for module in root.modules() if is_sharded(module)}
    try:
        for module, kind in classes.items():
            module.__class__ = kind.__bases__[-1]
        yield
    finally:
        for module, kind in classes.items():
            module.__class__ = kind


def flattened(mesh: DeviceMesh, dims: tuple[str, ...]) -> DeviceMesh:
    """These dimensions of a mesh, as one."""
    return mesh[dims[0]] if len(dims) == 1 else mesh[dims]._flatten("_".join(dims))


class Weight:
    """One parameter that FSDP2 holds."""

    def __init__(self, record: Any) -> None:
        self._record = record
        self.axis: int = record.fsdp_placement.dim
        self.origin = getattr(record, "_orig_param_uid", None)  # of the parameter that was cut. Not in torch 2.11
        FSDP_RECORDS[id(record.sharded_param)] = record

    @property
    def shard(self) -> Any:
        return self._record.sharded_param

    @property
    def gathered(self) -> Any:
        """None before its first use."""
        return getattr(self._record, "_unsharded_param", None)

    def as_gathered(self) -> Tensor:
        """On the meta device, what the forward sees: a DTensor only if it was one before it was sharded."""
        record = self._record
        local = torch.empty(record._orig_size, dtype=self.shard.dtype, device="meta")
        if not record.is_dtensor:
            return local
        spec = getattr(record, "_unsharded_dtensor_spec", None) or record._tp_spec
        return sys.modules["torch.distributed.tensor"].DTensor(local, spec, requires_grad=False)

    def own_part(self) -> Tensor:
        """Of the gathered weight, what this rank's shard holds."""
        whole, info = local_part(self.gathered).detach(), self._record.mesh_info
        start = min(info.shard_mesh_rank * self._record.padded_sharded_param_size[self.axis], whole.shape[self.axis])
        return whole.narrow(self.axis, start, local_part(self.shard).shape[self.axis])

    @property
    def memory(self) -> int:
        """The address that it is gathered to."""
        return self._record.all_gather_outputs[0].data_ptr()

    def renew_memory(self) -> None:
        """Move the gathered weight to new memory, for FSDP2 to free and fill. Its aliases keep the old."""
        outputs, gathered = self._record.all_gather_outputs, self.gathered
        with making_normal_tensors():
            outputs[0] = torch.empty_like(outputs[0])
            home = outputs[0][: gathered.numel()].view(gathered.shape).copy_(gathered)
        Tensor.data.__set__(gathered, home)  # type: ignore[attr-defined]


class Unit:
    """The parameters that FSDP2 gathers as one."""

    def __init__(self, state: Any, group: Any) -> None:
        self._state, self._group = state, group
        self.module: nn.Module = group.modules[0]
        self.weights = [Weight(record) for record in group.fsdp_params]
        self.param_dtype: torch.dtype | None = group.mp_policy.param_dtype
        self.reduce_dtype: torch.dtype | None = group.mp_policy.reduce_dtype
        places = [
            (record, module._parameters, name)
            for record in group.fsdp_params
            for info in [record._module_info]
            for module, name in zip([info.module, *info.shared_modules], [info.param_name, *info.shared_param_names])
        ]
        self._records, self._tables, self._keys = zip(*places)
        self.gathers = 0  # begun while it is watched

    @property
    def shards(self) -> list[Any]:
        return list(map(_shard, self._group.fsdp_params))

    @property
    def gathered(self) -> list[Any]:
        """Once it has been gathered."""
        return list(map(_gathered, self._group.fsdp_params))

    @property
    def mesh(self) -> DeviceMesh:
        return self._group.mesh_info.mesh

    @property
    def process_group(self) -> Any:
        return self._group.mesh_info.shard_process_group

    @cached_property
    def ranks(self) -> tuple[int, ...]:
        """In the order of their shards."""
        return tuple(dist.get_process_group_ranks(self.process_group))

    @property
    def is_gathered(self) -> bool:
        return self._group.is_unsharded

    @property
    def is_idle(self) -> bool:
        """In no forward, and not reached by the running backward."""
        return self._group._training_state.name == "IDLE"

    @property
    def is_in_forward(self) -> bool:
        return self._group._training_state.name == "FORWARD"

    @property
    def is_in_backward(self) -> bool:
        return self._group._training_state.name == "PRE_BACKWARD"

    def replaced(self) -> list[tuple[Tensor, dict[str, Any], str]]:
        """The shards in whose place a module holds something else, with that module's parameters and the key there."""
        shown = list(map(dict.get, self._tables, self._keys))
        if all(map(is_, shown, map(_gathered if self.is_gathered else _shard, self._records))):
            return []
        return [
            (record.sharded_param, own, key)
            for record, own, key, now in zip(self._records, self._tables, self._keys, shown)
            if now is None or not any(now is getattr(record, form, None) for form in _FORMS)
        ]

    def unusual(self) -> str | None:
        """The option, if any, by which FSDP2 was told to keep shards elsewhere or to reduce in a way of its own."""
        group = self._group
        options = {
            "CPUOffloadPolicy": type(group.offload_policy).__name__ == "CPUOffloadPolicy",
            "dp_mesh_dims": getattr(group.mesh_info, "is_spmd_mesh", False),
            "replicate": not hasattr(group.mesh_info, "shard_process_group"),
            "set_gradient_divide_factor": group.gradient_divide_factor is not None,
            "set_all_reduce_hook": group._all_reduce_hook is not None,
            "set_custom_reduce_scatter": not type(group._reduce_scatter_comm).__module__.startswith("torch."),
        }
        return next((name for name, is_set in options.items() if is_set), None)

    def watch(self, patch: Callable[..., None], waiting: Callable[[], Any], *callbacks: Callable[[], None]) -> None:
        """Call back before the unit is gathered for a forward, the same for a backward, and once that has left it.

        `waiting` makes a context around its gathers.
        """
        for method, callback in zip(("pre_forward", "pre_backward"), callbacks):
            patch(self._group, method, partial(_after_calling, callback))
        patch(self._group, "post_backward", self._leaving, callbacks[2])
        patch(self._group, "unshard", self._counting, waiting)

    def _leaving(self, _: Any, callback: Callable[[], None], /, *unused: Any) -> None:
        """The callback takes the gradients. This is what then remains of FSDP2's `post_backward`."""
        callback()
        self._group._training_state = type(self._group._training_state).POST_BACKWARD
        if self._group.reshard_after_backward:
            self._group.reshard()

    def watch_memory(self, patch: Callable[..., None], filled: Callable[[], None], freeing: Callable[[], None]) -> None:
        """Call back once the gathered weights have their values, and before they lose them."""
        patch(self._group, "wait_for_unshard", _outside_inference_mode)
        patch(self._group, "_to_unsharded", self._filling, filled)
        for method in ("_to_sharded", "_to_sharded_post_forward"):
            patch(self._group, method, self._freeing, freeing)

    def _filling(self, method: Callable[[], None], filled: Callable[[], None], /) -> None:
        method() if self.is_in_forward else self._sparing_replaced(method)  # a forward has just refused them
        filled()

    def _freeing(self, method: Callable[[], None], freeing: Callable[[], None], /) -> None:
        if not self.is_gathered:
            return method()
        freeing()
        self._sparing_replaced(method)

    def _sparing_replaced(self, swap: Callable[[], None]) -> None:
        """FSDP2 puts its own parameters in the modules, whatever the user has put there."""
        replaced = [(own, key, own.get(key)) for _, own, key in self.replaced()]
        swap()
        for own, key, value in replaced:
            own[key] = value

    def _counting(self, method: Callable[..., None], waiting: Callable[[], Any], /, *args: Any, **kwargs: Any) -> None:
        if self._group._all_gather_result is None:  # or it has been prefetched
            with waiting():
                method(*args, **kwargs)
            self.gathers += self._group._all_gather_result is not None

    def watch_inputs(self, patch: Callable[..., None], callback: Callable[[Any, Any], None]) -> None:
        """It gets the values of a forward's arguments as they were given, and as FSDP2 passes them on."""

        def watching(method: Callable[..., Any], module: Any, args: Any, kwargs: Any) -> Any:
            passed = method(module, args, kwargs)
            callback((*args, *kwargs.values()), (*passed[0], *passed[1].values()))
            return passed

        patch(self._group, "pre_forward", watching)

    def filter_output(self, patch: Callable[..., None], change: Callable[[Any, Any], Any]) -> None:
        """`change(inputs, output)` runs before FSDP2 frees the weights, and puts its own hook on the output."""

        def changing(method: Callable[..., Any], module: Any, inputs: Any, output: Any) -> Any:
            return method(module, inputs, change(inputs, output))

        patch(self._group, "post_forward", changing)

    def gather(self) -> None:
        """Outside its own forward. Give `expect_backward` what is computed from it."""
        self._group.unshard()
        self._group.wait_for_unshard()

    def expect_backward(self, output: Any) -> None:
        self._state._register_pre_backward_hook(output)

    def begin_backward(self, *_: Any) -> None:
        """What FSDP2's hook on an output does."""
        self._state._pre_backward(None)

    def gather_after_this(self) -> None:
        """Make the streams that gather wait for what has just been written to the shards."""
        event = self._group.device_handle.Event()
        event.record()
        self._group._wait_all_gather_streams_on_event(event)

    def reshard(self) -> None:
        if self._group._all_gather_result is not None:
            self._group.wait_for_unshard()  # a prefetch that nothing used would bring old weights to the next forward
        if not self._group.is_sharded:
            self._group._to_sharded()

    def forget_gathered(self) -> None:
        """FSDP2 allocates the gathered weights once, in the type that the shards had then."""
        self.reshard()
        for record in self._group.fsdp_params:
            record.all_gather_outputs, record._sharding_spec = [], record.sharded_param._spec
            vars(record).pop("_unsharded_param", None)
            record.init_dtype_attrs(self._group.mp_policy)


def _after_calling(callback: Callable[[], None], method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    callback()
    return method(*args, **kwargs)


def _outside_inference_mode(method: Callable[[], None], /) -> None:
    """The first gather makes the weights that all later ones fill, so it must make ones that can be trained."""
    is_plain = not torch.is_inference_mode_enabled()
    with torch.set_grad_enabled(False) if is_plain else making_normal_tensors(), without_torch_function():
        method()


@contextmanager
def making_normal_tensors() -> Iterator[None]:
    with torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext(), torch.no_grad():
        yield


def nodes_of(tensor: Tensor, since: int) -> list[Any]:
    """The newer nodes by which backward may reach it. An in-place operation on a view leaves only its base's."""
    nodes = tensor.grad_fn, None if tensor._base is None else tensor._base.grad_fn
    return [node for node in nodes if node is not None and node._sequence_nr() >= since]


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def units_of(module: Any) -> list[Unit]:
    """Usually one. There is none if its parameters are all within other units."""
    state = module._get_fsdp_state()
    return [Unit(state, group) for group in _groups(state)]


def _groups(state: Any) -> list[Any]:
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [group for group in groups if group is not None]


def _all_groups(root: nn.Module) -> Iterator[Any]:
    states = {id(state): state for m in root.modules() if is_sharded(m) for state in [m._get_fsdp_state()]}  # type: ignore[operator]
    return (group for state in states.values() for group in _groups(state))


@contextmanager
def overlooking(root: nn.Module) -> Iterator[None]:
    """Around code that finds other parameters in the modules. After a load, FSDP2 would take those for its shards."""
    records = [record for group in _all_groups(root) for record in group.fsdp_params]
    try:
        for record in records:
            record.reset_sharded_param = lambda: None
        yield
    finally:
        for record in records:
            del record.reset_sharded_param


def start(root: Any) -> None:
    """Do now what FSDP2 leaves to the first forward, which would make a root of whichever unit it reached first."""
    groups = list(_all_groups(root))
    trained = [[r.sharded_param for r in group.fsdp_params if r.sharded_param.requires_grad] for group in groups]
    # It refuses two types in a unit for the sake of its reduction, which is not run.
    hidden = [shard for shards in trained if len({shard.dtype for shard in shards}) > 1 for shard in shards]
    for shard in hidden:
        shard.requires_grad_(False)
    root._get_fsdp_state()._lazy_init()
    for group in groups:
        group._init_mp_dtypes()
    for shard in hidden:
        shard.requires_grad_(True)


def recover(root: Any) -> None:
    """Between passes. If an exception ended the last one halfway, forget it and its gradients."""
    context, communication = root._get_fsdp_state()._state_ctx, root._get_fsdp_state()._comm_ctx
    # A unit of several modules is rightly left within its forward when only some of them are called.
    in_pass = (state._training_state.name != "IDLE" and len(state._modules) == 1 for state in context.all_states)
    if not (context.post_backward_final_callback_queued or any(in_pass)):
        context.iter_forward_root = None  # such a unit keeps it, and the next gather would not wait for the update
        return
    for state in context.all_states:
        state._training_state = idle = type(state._training_state).IDLE
        state._modules_to_run_forward.clear()
        for group in _groups(state):
            group._training_state = idle
            group._post_forward_indices.clear()
            unit = Unit(state, group)
            unit.reshard()
            for weight in unit.weights:
                if weight.gathered is not None:
                    weight.gathered.grad = None
    if communication.all_gather_state:
        communication.all_gather_copy_in_stream.wait_event(communication.all_gather_state.event)
        communication.all_gather_stream.wait_event(communication.all_gather_state.event)
    communication.all_gather_state, context.iter_forward_root = None, None
    communication.post_forward_order.clear()
    context.post_backward_final_callback_queued = False


def remove(module: Any) -> None:
    """Undo `fully_shard(module)`, but for its parameters."""
    from torch.distributed import _composable_state
    from torch.distributed._composable import contract

    state, keys = module._get_fsdp_state(), sys.modules[contract.__module__]
    handles = [state._pre_forward_hook_handle, state._post_forward_hook_handle]
    for group in _groups(state):
        handles += [record._post_load_hook_handle for record in group.fsdp_params]
        handles += group._module_to_pre_save_state_dict_hook_handle.values()
        handles += group._module_to_pre_load_state_dict_hook_handle.values()
    for handle in handles:
        handle.remove()
    del _composable_state._module_state_mapping[module], vars(module)[keys.STATE_KEY], vars(module)[keys.REGISTRY_KEY]
    module.__class__ = type(module).__bases__[-1]
    for inner in module.modules():
        vars(inner).pop("_is_fsdp_managed_module", None)
        vars(inner).pop("_fsdp_use_orig_params", None)
