"""Every use of torch's private API, so that a new torch breaks one file. Each has a test."""

import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import timedelta
from functools import cache
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._subclasses import fake_tensor
from torch.utils import _python_dispatch
from torch.utils import _pytree as pytree

FSDP_RECORDS: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()  # by the id of their shards
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
CASTS_MODULE = "_apply"  # the method behind `to`, `float`, `cuda` and their like
outside_compiler = torch._disable_dynamo  # a decorator that, unlike the public one, imports nothing until called
NormWithStatistics = nn.modules.batchnorm._NormBase
without_torch_function = torch._C.DisableTorchFunctionSubclass
hollow_tensor: Any = Tensor._make_wrapper_subclass  # an instance of a subclass, with no memory
edit_count: Callable[[Tensor], int] = attrgetter("_version")
running_backward = torch._C._current_graph_task_id  # a number that no other backward has
after_this_backward = torch.autograd.Variable._execution_engine.queue_callback
default_store = dist.distributed_c10d._get_default_store
# Autograd hands the set of excluded keys to its threads, and no tensor has this key.
_UNUSED_KEY = torch._C._dispatch_key_parse("TESTING_ONLY_GenericWrapper")
_BELOW_CPU_AUTOCAST = torch._C._dispatch_keyset_full_after(torch._C._dispatch_key_parse("AutocastCPU"))
_users, _storage_users = Tensor._use_count, torch._C._storage_Use_Count  # type: ignore[attr-defined]
copy_all, add_all = torch._foreach_copy_, torch._foreach_add_
FOREACH_IN_CLIPS: dict[Any, Any] = {
    torch._foreach_norm: torch.linalg.vector_norm,
    torch._foreach_mul_: Tensor.mul_,
    torch._foreach_clamp_min_: Tensor.clamp_min_,
    torch._foreach_clamp_max_: Tensor.clamp_max_,
}
leaves, map_leaves = pytree.tree_leaves, pytree.tree_map_only  # of nested containers
flatten, unflatten = pytree.tree_flatten, pytree.tree_unflatten
FakeTensor, FakeTensorMode = fake_tensor.FakeTensor, fake_tensor.FakeTensorMode
TorchDispatchMode = _python_dispatch.TorchDispatchMode
NEEDS_VALUES = fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException


def written_by(operator: Any, args: Any, kwargs: Mapping[str, Any]) -> list[Tensor]:
    """The arguments that an operator changes in place."""
    declared = operator._schema.arguments
    given = dict(zip([one.name for one in declared], args)) | dict(kwargs)
    written = [given.get(one.name) for one in declared if one.alias_info and one.alias_info.is_write]
    return [leaf for leaf in leaves(written) if isinstance(leaf, Tensor)]


def phase(name: str) -> AbstractContextManager[Any]:
    """A profiler range. With no profiler to read them, the ranges of a CPU step would still cost tens of ms."""
    return torch.profiler.record_function(name) if torch.autograd.profiler._is_profiler_enabled else nullcontext()


def is_dtensor(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and loaded if one exists
    return module is not None and isinstance(tensor, module.DTensor)


def local_part(tensor: Any) -> Tensor:
    """A DTensor's local tensor, outside autograd; any other tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def arrived_part(tensor: Any) -> Tensor:
    """`local_part`, once the collective that fills it has finished."""
    local: Any = local_part(tensor)
    return local.wait() if hasattr(local, "wait") else local


def like_parameter(param: Any, local: Tensor) -> Any:
    """`local`, as this rank's part of a DTensor if `param` is one."""
    if not is_dtensor(param):
        return local
    return type(param).from_local(local, param.device_mesh, param.placements, shape=param.shape, stride=param.stride())


def follow_shard(param: Any, local: Tensor) -> Tensor:
    """Make FSDP2 gather from `local` or, if its storage has no room for padding, from the copy that is returned."""
    record = FSDP_RECORDS.get(id(param))
    if record is None or record.sharded_param is not param or local.shape != record.sharded_size:
        return local
    size = record.padded_sharded_param_size.numel()
    if not local.is_contiguous() or local.untyped_storage().nbytes() < (local.storage_offset() + size) * local.itemsize:
        local = local.new_zeros(size)[: local.numel()].view(local.shape).copy_(local)
    record._sharded_param_data = local.as_strided((size,), (1,))
    return local


def point_at(param: Any, local: Tensor) -> None:
    """Make `param` use the memory and dtype of `local`, keeping its identity and attributes."""
    local = follow_shard(param, local)
    if is_dtensor(param) and local.device.type != param.device.type:  # `from_local` would take it back to the mesh
        param._local_tensor = local
        return
    param.data = whole = like_parameter(param, local)
    if is_dtensor(param):
        param._local_tensor, param._spec = whole._local_tensor, whole._spec


def rehouse_aliases(tensor: Tensor) -> bool:
    """Give the other tensors on this one's storage a copy of it. Returns False if torch cannot, before 2.12."""
    storage: Any = tensor.untyped_storage()
    if _storage_users(storage._cdata) <= 2:  # `tensor` and `storage`
        return True
    if can := hasattr(storage, "_swap_data_ptr_"):
        storage._swap_data_ptr_(storage.clone())
    return can


def holders(grads: tuple[Any, ...]) -> tuple[int, ...] | None:
    """How much refers to a hook's gradient, to its storage, and to what it is a view of: each in Python and in C++.

    None unless its values lie as they read, outside autograd, in memory that torch allocated.
    """
    tensor = grads[0]  # an argument would count once or twice, as Python does or does not inline the call
    if type(tensor) is not Tensor or tensor.layout is not torch.strided or tensor.requires_grad:
        return None
    if tensor._is_zerotensor() or tensor.is_neg() or not (storage := tensor.untyped_storage()).resizable():
        return None
    base = tensor._base
    own = sys.getrefcount(tensor), _users(tensor), sys.getrefcount(storage), _storage_users(storage._cdata)
    return own if base is None else (*own, sys.getrefcount(base), _users(base))


def is_mutating(operator: Any) -> bool:
    return operator._schema.is_mutable


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def graphs_reuse_memory() -> bool:
    """Whether torch.compile's CUDA graphs may be in use, whose next replay overwrites the gradients of the last."""
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    return trees is not None and torch.cuda.is_available()


def stop_allocating_to_pool(device_index: int, pool: Any) -> None:
    """What a CUDA graph's `capture_end` leaves undone when it fails."""
    torch._C._cuda_endAllocateToPool(device_index, pool)


def tensor_hooks(tensor: Tensor) -> tuple[int, ...]:
    """Their keys."""
    return tuple(tensor._backward_hooks or ())


def hook_functions(tensor: Tensor) -> list[Callable[[Tensor], Tensor | None]]:
    return list((tensor._backward_hooks or {}).values())


def nodes_since(tensor: Any) -> int:
    """How many nodes autograd has recorded on this thread after the one that made this tensor."""
    return torch.autograd._get_sequence_nr() - 1 - tensor.grad_fn._sequence_nr()


def will_accumulate(node: Any) -> bool | None:
    """Whether the running backward accumulates into this leaf; None if `autograd.grad` wants its gradient."""
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:
        return None


def after_whole_backward(callback: Callable[[], None]) -> None:
    """Reentrant checkpointing runs a backward within a node of another. Wait for the outermost."""

    def finished() -> None:
        if (outer := torch._C._current_autograd_node()) is None:
            callback()
        else:
            outer.register_hook(lambda *_: after_whole_backward(callback))

    after_this_backward(finished)


def however_backward_ends(callback: Callable[[bool], None]) -> None:
    """As `after_whole_backward`, saying whether it finished. A backward that fails drops its callbacks uncalled."""

    def finish() -> None:
        on_failure.detach()
        callback(True)

    on_failure = weakref.finalize(finish, callback, False)
    on_failure.atexit = False
    after_whole_backward(finish)


def under_compiled_autograd() -> bool:
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return module is not None and (module.compiled_autograd_enabled or module.in_compiled_autograd_region)


def marking_backward() -> AbstractContextManager[Any]:
    """Within, `is_marked_backward` is true: on this thread, and on those that autograd runs its backward on."""
    return torch._C._ExcludeDispatchKeyGuard(torch.DispatchKeySet(_UNUSED_KEY))


def is_marked_backward() -> bool:
    return torch._C._dispatch_tls_is_dispatch_key_excluded(_UNUSED_KEY)


def under_transform() -> bool:
    """Inside `torch.func` or forward-mode differentiation, which a plain autograd Function cannot serve."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def uncompiled(module: nn.Module) -> nn.Module:
    return uncompiled(module._modules["_orig_mod"]) if "_orig_mod" in module._modules else module  # type: ignore[arg-type]


def unwrapped(module: nn.Module) -> nn.Module:
    """What is inside torch.compile and torch's checkpoint_wrapper."""
    inner = module._modules.get("_orig_mod", module._modules.get("_checkpoint_wrapped_module"))
    return module if inner is None else unwrapped(inner)


def is_persistent(module: nn.Module, buffer_name: str) -> bool:
    return buffer_name not in module._non_persistent_buffers_set


def buffer_tables(module: nn.Module) -> tuple[dict[str, Tensor | None], set[str]]:
    """Its own buffers, and the names of those that are not persistent. Both stay live."""
    return module._buffers, module._non_persistent_buffers_set


def before_compiling(callback: Callable[[Any], None]) -> Callable[[], None]:
    """Run `callback` whenever torch.compile is about to trace. Returns the function that stops this."""
    from torch._dynamo import callback_handler

    def stop() -> None:
        with suppress(ValueError):  # torch.compiler.reset() has dropped it
            callback_handler.remove_start_callback(callback)

    if callback not in callback_handler.start_callbacks:
        callback_handler.register_start_callback(callback)
    return stop


def was_traced(param: Tensor) -> bool:
    """Whether torch.compile has met this parameter."""
    return hasattr(param, "_dynamo_static_input_type")


def compiled_call(module: nn.Module) -> Callable[..., Any] | None:
    """What calling `module` runs, if it came from `torch.compile(module)` or `module.compile()`."""
    return module._compiled_call_impl or (module._call_impl if "_orig_mod" in module._modules else None)


def replace_compiled_call(module: nn.Module, call: Callable[..., Any]) -> None:
    module._compiled_call_impl = call


def recheck_parameters(module: nn.Module) -> None:
    """Make compiled code check this module's parameters again, which it skips while their dict is unchanged."""
    held = dict(module._parameters)
    module._parameters.clear()
    module._parameters.update(held)


def past_cpu_autocast(operator: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    """From a kernel for the CPU's autocast, go on as if there were none. Operators called within still autocast."""
    return operator.redispatch(keys & _BELOW_CPU_AUTOCAST, *args, **kwargs)


def pack_for_cudnn(weights: list[Tensor], mode: str, has_biases: bool, layers: int, bidirectional: bool) -> None:
    """Move a recurrent network's weights into one buffer, in cuDNN's order. They keep their place in the graph."""
    rows, input_size = weights[0].shape
    hidden_size, output_size = rows // {"LSTM": 4, "GRU": 3}.get(mode, 1), weights[1].shape[1]
    network: Any = SimpleNamespace(
        _flat_weights=weights,
        _flat_weights_names=weights,  # only counted
        mode=mode,
        input_size=input_size,
        hidden_size=hidden_size,
        proj_size=0 if output_size == hidden_size else output_size,
        num_layers=layers,
        bias=has_biases,
        batch_first=False,
        bidirectional=bidirectional,
    )
    nn.RNNBase.flatten_parameters(network)


def cpu_capabilities() -> Mapping[str, Any]:
    if hasattr(torch.cpu, "get_capabilities"):
        return torch.cpu.get_capabilities()
    return {"avx512_bf16": torch.cpu._is_avx512_bf16_supported()}


def default_timeout(device: torch.device) -> timedelta | None:
    """The default group's timeout, which new groups do not inherit."""
    try:
        return dist.group.WORLD._get_backend(device).options._timeout  # type: ignore[union-attr]
    except (AttributeError, RuntimeError):  # a third party's backend
        return None


def nccl_options(channels: int, timeout: timedelta | None) -> Any:
    """For a group that uses at most so many channels. `new_group` warns unless they carry its timeout."""
    if not dist.is_nccl_available():
        return None
    options: Any = dist.ProcessGroupNCCL.Options()
    options.config.max_ctas, options._timeout = channels, timeout or options._timeout
    return options


def note_step(optimizer: torch.optim.Optimizer) -> None:
    """Tell a scheduler on `optimizer` that a step was taken, so that it does not warn about the order."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def step_hook_keys(optimizer: Any) -> list[int]:
    return [*optimizer._optimizer_step_pre_hooks, *optimizer._optimizer_step_post_hooks]


@contextmanager
def step_hooks(optimizer: Any, but: int) -> Iterator[None]:
    """Run the hooks of `optimizer.step` around the block, and not within it. The pre-hook `but` stays as it is."""
    before, after = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    for hook in [hook for key, hook in before.items() if key != but]:
        hook(optimizer, (optimizer,), {})
    optimizer._optimizer_step_pre_hooks = OrderedDict({but: before[but]})
    optimizer._optimizer_step_post_hooks = OrderedDict()
    try:
        yield
    finally:
        optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks = before, after
    for hook in list(after.values()):
        hook(optimizer, (optimizer,), {})


def run_state_dict_hooks(optimizer: Any, which: str, *state_dict: Any) -> Any:
    """`which` is "state_dict_pre", "load_state_dict_post" and so on. A hook that gets the dict may replace it."""
    for hook in list(getattr(optimizer, f"_optimizer_{which}_hooks").values()):
        result = hook(optimizer, *state_dict)
        if state_dict and result is not None:
            state_dict = (result,)
    return state_dict[0] if state_dict else None


@cache
def before_setting_data(check: Callable[[Tensor, Tensor], None]) -> torch.library.Library:
    """Have `old.data = new` call `check(old, new)` if either is a subclass: torch itself asks only `old`.

    This lasts for the process, as long as the cache keeps the library alive.
    """
    library, operator = torch.library.Library("aten", "IMPL"), torch.ops.aten._has_compatible_shallow_copy_type.default

    def is_compatible(old: Tensor, new: Tensor) -> bool:
        check(old, new)
        return operator.decompose(old, new)

    library.impl(operator, is_compatible, "PythonTLSSnapshot")
    return library
