"""The user's model by name: its modules, parameters and buffers, and their types. Reads, and changes nothing."""

import sys
from collections.abc import Container, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from .._distributed.collectives import Ranks
from .._utils.private import is_persistent, local_part, uncompiled
from .topology import Kind

# Name parts that torch.compile and torch's checkpoint_wrapper add.
_WRAPPER_NAMES = ("_orig_mod", "_checkpoint_wrapped_module")


@dataclass(frozen=True, eq=False)
class Shard:
    """How FSDP2 cuts a parameter, at stage 3."""

    unit: nn.Module
    dims: tuple[str, ...]  # of the mesh
    ranks: Ranks  # in the order of their shards
    position: int
    axis: int
    gathered: Tensor  # like what the forward sees
    reduce_dtype: torch.dtype | None  # of the user's policy
    is_planned: bool  # fully_shard has yet to be called

    @cached_property
    def length(self) -> int:
        """Of every shard along the axis, with its padding."""
        return -(-local_part(self.gathered).shape[self.axis] // len(self.ranks))

    @cached_property
    def padded_size(self) -> int:
        whole = local_part(self.gathered)
        return whole.numel() // max(1, whole.shape[self.axis]) * self.length


@dataclass
class Named:
    tensor: Tensor
    names: list[str]  # a shared tensor has several
    kind: Kind
    shard: Shard | None = None

    @property
    def local(self) -> Tensor:
        """This rank's part. One that is yet to be cut is on the meta device."""
        local, shard = local_part(self.tensor), self.shard
        if shard is None or not shard.is_planned:
            return local
        rows = min(shard.length, max(0, len(local) - shard.position * shard.length))
        return torch.empty(rows, *local.shape[1:], dtype=local.dtype, device="meta")

    @property
    def is_parameter(self) -> bool:
        return self.kind in ("trained", "frozen")


def clean_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part and part not in _WRAPPER_NAMES)


class Model:
    def __init__(self, given: Any, pipelined: bool) -> None:
        listed = isinstance(given, list | tuple)
        modules = list(given) if listed else [given]
        if not modules or not all(isinstance(module, nn.Module) for module in modules):
            raise TypeError(
                f"model must be a torch.nn.Module or a list of them, not {type(given).__name__}. "
                "The call is halfstep.Optimizer(model, optimizer, precision=...)."
            )
        self.given, self.listed = given, modules
        self.roots = [
            (str(position) if listed and not pipelined else "", uncompiled(module))
            for position, module in enumerate(modules)
        ]

    def modules(self) -> Iterator[tuple[str, nn.Module]]:
        """Every module, once under each of its names."""
        for prefix, root in self.roots:
            for name, module in root.named_modules(prefix=prefix, remove_duplicate=False):
                if uncompiled(module) is module:
                    yield clean_name(name), module

    def distinct_modules(self) -> list[nn.Module]:
        return list({id(module): module for _, module in self.modules()}.values())

    def tensors(self, trained: Container[int]) -> dict[str, Named]:
        """Parameters and buffers, each under its first name. `trained` has the ids of those that are."""
        by_id: dict[int, Named] = {}
        by_name: dict[str, Tensor] = {}
        for prefix, module in self.modules():
            parameters = dict(module.named_parameters(recurse=False, remove_duplicate=False))
            buffers = dict(module.named_buffers(recurse=False, remove_duplicate=False))
            for key, tensor in (parameters | buffers).items():
                name = f"{prefix}.{key}" if prefix else key
                if name not in by_name:
                    by_name[name] = tensor
                    kind: Kind = "trained" if id(tensor) in trained else "frozen"
                    if key not in parameters:
                        kind = "buffer" if is_persistent(module, key) else "unsaved buffer"
                    by_id.setdefault(id(tensor), Named(tensor, [], kind)).names.append(name)
                elif by_name[name] is not tensor and key in parameters:
                    raise ValueError(
                        f"{name!r} names two different parameters among this rank's pipeline stages. "
                        "Keep the whole model's names in each stage, as a ModuleDict of layers does."
                    )
        return {named.names[0]: named for named in by_id.values()}

    def check(self, tensors: dict[str, Named], moved_to: torch.device | None) -> torch.device:
        """Refuse what cannot be wrapped, and return the parameters' device. Those on the CPU may be `moved_to` one."""
        for name, module in self.modules():
            if isinstance(module, _parallel_wrappers()):
                raise ValueError(
                    f"{name or 'The model'} is inside {type(module).__name__}, which would reduce its gradients "
                    "a second time. Pass the plain model: halfstep does the data parallelism itself."
                )
            if isinstance(module, torch.jit.ScriptModule) and next(module.parameters(), None) is not None:
                raise ValueError(
                    f"{name or 'The model'} is TorchScript, whose weights halfstep cannot follow. "
                    "Pass the plain module, or use torch.compile."
                )
        params = {name: named.tensor for name, named in tensors.items() if named.is_parameter}
        for name, named in tensors.items():
            if nn.parameter.is_lazy(named.tensor):
                raise ValueError(f"{name!r} is not initialised yet. Run one forward before wrapping.")
        params = {name: param for name, param in params.items() if not param.is_meta}
        devices = {local_part(param).device: name for name, param in params.items()}
        if moved_to and set(devices) <= {moved_to, torch.device("cpu")}:
            devices = {moved_to: ""}
        if len(devices) > 1:
            places = ", ".join(f"{name!r} on {device}" for device, name in devices.items())
            raise ValueError(f"A rank's parameters must be on one device, but there is {places}. Move them.")
        _check_separate_memory(params)
        return next(iter(devices), None) or default_device()


def memory_order(tensor: Tensor) -> tuple[int, ...]:
    """The dimensions longer than 1, outermost in memory first."""
    strides = dense_strides(tensor)
    return tuple(sorted((d for d in range(tensor.ndim) if tensor.shape[d] > 1), key=lambda d: -strides[d]))


def dense_strides(tensor: Tensor) -> tuple[int, ...]:
    """The tensor's strides or, if its elements have gaps or repeat, the nearest that do not."""
    return tensor.stride() if tensor.is_contiguous() else torch.empty_like(tensor, device="meta").stride()


def default_device() -> torch.device:
    """For a model on the meta device, or a pipeline stage without parameters."""
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def _parallel_wrappers() -> tuple[type, ...]:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    sharding = (fsdp.FullyShardedDataParallel,) if fsdp else ()
    return (nn.parallel.DistributedDataParallel, nn.DataParallel, *sharding)


def _check_separate_memory(params: dict[str, Tensor]) -> None:
    spans = sorted(
        (local.data_ptr(), local.numel() * local.element_size(), name)
        for name, param in params.items()
        if (local := local_part(param)).numel()
        and type(local) in (Tensor, nn.Parameter)
        and local.layout == torch.strided
        and local.stride() == dense_strides(local)
    )
    for (start, size, name), (next_start, _, other) in pairwise(spans):
        if next_start < start + size:
            raise ValueError(
                f"{name!r} and {other!r} are separate parameters on the same memory, which wrapping would "
                "untie. Assign one Parameter to both modules instead, as in head.weight = embed.weight."
            )


def has_own_operators(tensor: Tensor) -> bool:
    return type(local_part(tensor)).__torch_dispatch__ is not Tensor.__torch_dispatch__
