"""The wrapper's arguments, checked and in one spelling."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Final, TypeVar

import torch

from .._precision.loss_scale import LossScale
from .._utils.tensors import is_number
from .mesh import read_meshes, read_placements
from .topology import DATA_DIMS

T = TypeVar("T")

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
STORAGES = ("auto", "master", "fp32", "stochastic")
MOMENTS = ("fp32", "packed")
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class Settings:
    def __init__(self, given: dict[str, Any], world: int) -> None:
        def optional(name: str, read: Callable[[str, Any], T]) -> T | None:
            return None if given[name] is None else read(name, given[name])

        self.precision: Final = read_dtype("precision", given["precision"])
        self.meshes: Final = read_meshes(given["mesh"], world)
        self.keep_fp32: Final = _names("keep_fp32", given["keep_fp32"], "patterns such as ['*router*']")
        self.output_dtype: Final = optional("output_dtype", read_dtype)
        self.loss_scale: Final = _loss_scale(given["loss_scale"], self.precision)
        self.broadcast_buffers: Final = one_of("broadcast_buffers", given["broadcast_buffers"], (True, False))
        self.max_grad_norm: Final = optional("max_grad_norm", read_limit)
        self.zero_stage: Final = one_of("zero_stage", given["zero_stage"], (None, 0, 1, 2, 3))
        self.reduce_dtype: Final = optional("reduce_dtype", read_dtype)
        self.bucket_mb: Final = optional("bucket_mb", _positive)
        self.fuse_wgrad: Final = one_of("fuse_wgrad", given["fuse_wgrad"], (None, True, False))
        self.overlap_gather: Final = one_of("overlap_gather", given["overlap_gather"], (True, False))
        self.moments: Final = one_of("moments", given["moments"], MOMENTS)
        self.grad_dtype: Final = _grad_dtype(given["grad_dtype"])
        self.offload_gradients: Final = one_of("offload_gradients", given["offload_gradients"], (True, False))
        self.offload: Final = one_of("offload", given["offload"], (True, False)) or self.offload_gradients
        self.autocast: Final = one_of("autocast", given["autocast"], (True, False))
        storage = one_of("storage", given["storage"], STORAGES)
        self.storage: Final = "master" if storage == "auto" and not self.autocast else storage
        if self.storage == "fp32" and not self.autocast:
            raise ValueError(
                "autocast=False computes in the weights' own type, and storage='fp32' keeps them in fp32. "
                "Leave one of the two out."
            )
        self.ema_decay: Final = (
            given["ema_decay"] if callable(given["ema_decay"]) else optional("ema_decay", read_decay)
        )
        self.skip_norm_above: Final = optional("skip_norm_above", read_limit)
        self.placements: Final = read_placements(given["placements"], self.meshes)
        self.tied: Final = _tied(given["tied"])
        self.shard_units: Final = optional("shard_units", _units)
        self.init_weights: Final = optional("init_weights", _is_function)  # ranks compare settings, so not itself
        self._check_stage_3()
        if self.offload_gradients and (why := self.why_not_offload_gradients(self.zero_stage)):
            raise ValueError(why)

    def why_not_offload_gradients(self, stage: int | None) -> str | None:
        """Offloading them would save nothing where a whole gradient may wait on the device before it is sent."""
        if stage == 3:
            return None
        if found := [dim for dim in ("ep", "cp") if any(mesh.size(dim) > 1 for mesh in self.meshes)]:
            return (
                f"offload_gradients=True does not work on a mesh with {found[0]!r}, where gradients stay on the device "
                f"until backward ends. {'Pass zero_stage=3, or use' if found == ['cp'] else 'Use'} offload=True alone."
            )
        if stage != 2 and self.meshes[0].size(*DATA_DIMS) > 1:
            return (
                f"offload_gradients=True does not work with zero_stage={stage} on several ranks, where a "
                "whole gradient may wait on the device. Pass zero_stage=2 or 3."
            )
        return None

    def _check_stage_3(self) -> None:
        if self.zero_stage != 3:
            if self.shard_units is not None:
                raise ValueError("shard_units says what zero_stage=3 gathers as one. Pass that too, or leave it out.")
            return
        if self.fuse_wgrad or self.overlap_gather:
            name = "fuse_wgrad" if self.fuse_wgrad else "overlap_gather"
            raise ValueError(
                f"{name}=True does not work with zero_stage=3, where FSDP2 gathers each weight for its use. "
                f"Leave {name} out."
            )
        if found := [dim for dim in ("pp", "ep") if any(mesh.size(dim) > 1 for mesh in self.meshes)]:
            raise ValueError(f"zero_stage=3 does not work on a mesh with {found[0]!r}. Use zero_stage=1 or 2 there.")
        if len(self.meshes) > 1:
            raise ValueError("zero_stage=3 takes one mesh. Pass the one that the model lies on, not a list.")

    @property
    def narrows(self) -> bool:
        """Whether fp32 weights are to be kept in 16 bits."""
        return self.storage in ("master", "stochastic") and self.precision != torch.float32

    @property
    def pipelined(self) -> bool:
        return "pp" in self.meshes[0].names


def one_of(name: str, value: Any, choices: Sequence[T]) -> T:
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value


def read_dtype(name: str, value: Any) -> torch.dtype:
    return DTYPES.get(str(one_of(name, value, [*DTYPES, *DTYPE_NAMES])), value)


def read_limit(name: str, value: Any) -> float:
    if not (is_number(value) and value > 0):
        raise ValueError(f"{name} must be a positive number (math.inf clips nothing), not {value!r}.")
    return float(value)


def read_decay(name: str, value: Any) -> float:
    if not (is_number(value) and 0 <= value <= 1):
        raise ValueError(f"{name} must be a number from 0 to 1, such as 0.999, not {value!r}.")
    return float(value)


def group_limit(group: dict[str, Any]) -> float | None:
    limit = group.get("clip_grad_norm")
    return None if limit is None else read_limit('A group\'s "clip_grad_norm"', limit)


def _positive(name: str, value: Any) -> float:
    if not (is_number(value) and 0 < value < math.inf):
        raise ValueError(f"{name} must be a positive, finite number, not {value!r}.")
    return float(value)


def _units(name: str, value: Any) -> tuple[Any, ...]:
    units = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(one, str) or (isinstance(one, type) and issubclass(one, torch.nn.Module)) for one in units):
        raise TypeError(f"{name} must hold module classes, or patterns such as ['layers.*'], not {value!r}.")
    return tuple(sorted(units, key=repr))


def _is_function(name: str, value: Any) -> bool:
    if not callable(value):
        raise TypeError(f"{name} must be a function that takes the model, not {value!r}.")
    return True


def _grad_dtype(value: Any) -> torch.dtype | None:
    one_of("grad_dtype", value, (None, torch.bfloat16, "bf16"))
    return None if value is None else torch.bfloat16


def _loss_scale(value: Any, precision: torch.dtype) -> LossScale | float | None:
    if value is None or isinstance(value, LossScale):
        return value
    if is_number(value):
        return _positive("loss_scale", value)
    if isinstance(value, str) and value == "auto":
        return LossScale() if precision == torch.float16 else None
    raise ValueError(f"loss_scale must be 'auto', a number, a halfstep.LossScale or None, not {value!r}.")


def _names(name: str, value: Any, example: str) -> tuple[str, ...]:
    names = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(one, str) for one in names):
        raise TypeError(f"{name} must hold {example}, not {value!r}.")
    return tuple(sorted(names)) if isinstance(value, set | frozenset) else names


def _tied(value: Any) -> tuple[tuple[str, ...], ...]:
    example = "tuples of names such as [('embed.weight', 'head.weight')]"
    if not isinstance(value, list | tuple | None):
        raise TypeError(f"tied must hold {example}, not {value!r}.")
    tied = tuple(_names("tied", names, example) for names in value or ())
    if any(len(names) < 2 for names in tied):
        raise ValueError(f"tied must hold {example}, not {value!r}.")
    return tied
