"""The autocast that the forward runs in, and the casts around it."""

import copy
import dataclasses
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._pickled import pickled_as
from .._plan.plan import Plan
from .._utils.patches import Undo
from .._utils.private import uncompiled
from .._utils.tensors import HALVES
from .promotion import promote_on_the_cpu, promoting
from .recurrent import install_recurrent


def autocast_of(plan: Plan) -> AbstractContextManager[Any]:
    dtype = plan.settings.precision
    autocasts = dtype != torch.float32 and any(_autocasts(plan, root) for _, root in plan.model.roots)
    return _uncached(plan.device.type, dtype) if autocasts else nullcontext()


def install_autocast(plan: Plan, undo: Undo) -> None:
    """Where wrapping has changed the weights' types, these patches outlast a dropped wrapper, as those types do."""
    settings, device_type, modules = plan.settings, plan.device.type, plan.model.distinct_modules()
    given = plan.precision.given_dtypes
    lasting = settings.narrows or any(one.tensor.dtype != given[id(one.tensor)] for one in plan.tensors.values())
    install_recurrent(plan, undo, lasting)
    if settings.precision == torch.float32:
        return
    patch = partial(undo.patch, lasting=lasting)
    if device_type == "cpu":
        promote_on_the_cpu()
        for module in modules:
            if isinstance(module, nn.LSTM):
                patch(module, "forward", _run_on_cast_inputs)
            elif isinstance(module, nn.TransformerEncoder):
                patch(module, "forward", _run_without_fast_path)
    for kept in plan.precision.fp32_modules.values():
        for module in _entry_points(kept):
            patch(module, "forward", _run_in_fp32, device_type)
    output_dtype = None if settings.meshes[0].size("pp") > 1 else settings.output_dtype
    runs = {True: _run_without_cache if plan.gathers else _run_in_autocast, False: _run_in_16_bits}
    for _, root in plan.model.roots:
        for module in _entry_points(root):
            patch(module, "forward", runs[_autocasts(plan, module)], device_type, settings.precision, output_dtype)
            for part in _narrow_parts(plan, module) if not settings.autocast and _autocasts(plan, module) else ():
                patch(part, "forward", _run_in_16_bits, device_type, settings.precision, None)
    # generate() runs encoders and base models itself, past the root's forward.
    for module in modules:
        if callable(getattr(type(module), "generate", None)):
            patch(module, "generate", runs[_autocasts(plan, module)], device_type, settings.precision, None)


def _autocasts(plan: Plan, module: nn.Module) -> bool:
    """Even with `autocast=False`, code in which fp32 and 16-bit values meet needs it."""
    return plan.settings.autocast or plan.precision.mixes_types(module)


def _narrow_parts(plan: Plan, module: nn.Module) -> set[nn.Module]:
    """The largest modules within this one whose weights are all 16-bit."""
    parts: set[nn.Module] = set()
    for child in module.children() if id(module) not in plan.precision.fp32_modules else ():
        if plan.precision.mixes_types(child):
            parts |= _narrow_parts(plan, child)
        else:
            parts.update(part for part in _entry_points(child) if any(p.dtype in HALVES for p in part.parameters()))
    return parts


def cast_tensors(value: Any, dtype: torch.dtype, sources: tuple[torch.dtype, ...] = HALVES) -> Any:
    """Cast the 16-bit tensors in nested containers. What holds none, and any other object, is returned as it is."""
    if isinstance(value, Tensor):
        return value.to(dtype) if value.dtype in sources else value
    if isinstance(value, list | tuple):
        items = [cast_tensors(item, dtype, sources) for item in value]
        if all(new is old for new, old in zip(items, value)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    is_record = dataclasses.is_dataclass(value) and not isinstance(value, type)
    fields = [field.name for field in dataclasses.fields(value)] if is_record else []
    if isinstance(value, dict):
        old = dict(value.items())
    elif is_record:
        old = {name: getattr(value, name, None) for name in fields}
    else:
        return value
    new = {key: cast_tensors(item, dtype, sources) for key, item in old.items()}
    if all(new[key] is old[key] for key in old):
        return value
    if type(value) is dict:
        return new
    # Hugging Face's outputs are both dataclasses and dicts. torch.compile follows a constructor best.
    if isinstance(value, dict) and all(key in fields for key in new):
        return type(value)(**new)
    value = copy.copy(value)  # a constructor would run __post_init__ again
    for key, item in new.items():
        if isinstance(value, dict):
            value[key] = item
        elif item is not old[key]:
            object.__setattr__(value, key, item)
    return value


def _uncached(device_type: str, dtype: torch.dtype) -> torch.autocast:
    # The cache of cast weights would go stale in a context that spans an edit. `promotion` knows it by this.
    return torch.autocast(device_type, dtype, cache_enabled=False)


@pickled_as("run_in_autocast")
def _run_in_autocast(
    run: Callable[..., Any],
    device_type: str,
    dtype: torch.dtype,
    output_dtype: torch.dtype | None,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """With torch's cache, so that an fp32 weight which is used many times is cast, and kept for backward, once."""
    if torch.compiler.is_compiling():
        return _run_without_cache(run, device_type, dtype, output_dtype, *args, **kwargs)
    with promoting(), torch.autocast(device_type, dtype):
        output = run(*args, **kwargs)
    return output if output_dtype is None else cast_tensors(output, output_dtype)


@pickled_as("run_without_cache")
def _run_without_cache(
    run: Callable[..., Any],
    device_type: str,
    dtype: torch.dtype,
    output_dtype: torch.dtype | None,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """At stage 3 the cache would hold every weight that was gathered."""
    with _uncached(device_type, dtype):
        output = run(*args, **kwargs)
    return output if output_dtype is None else cast_tensors(output, output_dtype)


@pickled_as("run_in_16_bits")
def _run_in_16_bits(
    run: Callable[..., Any],
    device_type: str,
    dtype: torch.dtype,
    output_dtype: torch.dtype | None,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    args, kwargs = cast_tensors((args, kwargs), dtype, (torch.float64, torch.float32, *HALVES))
    try:
        with torch.autocast(device_type, enabled=False):
            output = run(*args, **kwargs)
    except RuntimeError as error:
        if re.search("dtype|type.*(Half|BFloat16)", str(error)) and not hasattr(error, "__notes__"):
            error.add_note(
                "With autocast=False, an fp32 buffer, or a tensor that the forward creates, cannot meet a 16-bit "
                "weight. Cast it to the weights' type, or wrap with autocast=True."
            )
        raise
    return output if output_dtype is None else cast_tensors(output, output_dtype)


@pickled_as("run_in_fp32")
def _run_in_fp32(run: Callable[..., Any], device_type: str, /, *args: Any, **kwargs: Any) -> Any:
    with torch.autocast(device_type, enabled=False):
        return run(*cast_tensors(args, torch.float32), **cast_tensors(kwargs, torch.float32))


@pickled_as("run_on_cast_inputs")
def _run_on_cast_inputs(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The CPU's LSTM picks its kernel by the input's dtype, and autocast may then hand it one that it lacks."""
    if torch.is_autocast_enabled("cpu"):
        args, kwargs = cast_tensors((args, kwargs), torch.get_autocast_dtype("cpu"), (torch.float32,))
    return run(*args, **kwargs)


@pickled_as("run_without_fast_path")
def _run_without_fast_path(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Torch leaves that path under CUDA's autocast. Under the CPU's it takes it, and fails on mixed types."""
    if torch.compiler.is_compiling() or not torch.backends.mha.get_fastpath_enabled():
        return run(*args, **kwargs)
    torch.backends.mha.set_fastpath_enabled(not torch.is_autocast_enabled("cpu"))
    try:
        return run(*args, **kwargs)
    finally:
        torch.backends.mha.set_fastpath_enabled(True)


def _entry_points(module: nn.Module) -> Iterator[nn.Module]:
    """The module or, for a container without a forward, those within it."""
    module = uncompiled(module)
    if type(module).forward is not nn.Module.forward or "forward" in vars(module):
        yield module
    else:
        for child in module.children():
            yield from _entry_points(child)
