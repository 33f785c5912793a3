"""The wrapper's arguments, checked and in one spelling."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .loss_scale import LossScale, is_number
from .mesh import Placed, read_meshes, read_placements
from .topology import Mesh

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


@dataclass(frozen=True)
class Settings:
    precision: torch.dtype
    storage: str
    keep_fp32: tuple[str, ...]
    output_dtype: torch.dtype | None
    loss_scale: LossScale | float | None
    max_grad_norm: float | None
    zero_stage: int | None
    reduce_dtype: torch.dtype | None
    bucket_mb: float | None
    fuse_wgrad: bool | None
    overlap_gather: bool
    meshes: tuple[Mesh, ...]
    placements: dict[str, Placed]
    tied: tuple[tuple[str, ...], ...]

    @property
    def weight_dtype(self) -> torch.dtype:
        return torch.float32 if self.storage == "fp32" else self.precision

    @property
    def pipelined(self) -> bool:
        return "pp" in self.meshes[0].names


def read_settings(given: dict[str, Any], world: int) -> Settings:
    def optional(name: str, read: Any) -> Any:
        return None if given[name] is None else read(name, given[name])

    precision = read_dtype("precision", given["precision"])
    meshes = read_meshes(given["mesh"], world)
    return Settings(
        precision=precision,
        storage=one_of("storage", given["storage"], ("master", "fp32", "stochastic")),
        keep_fp32=_names("keep_fp32", given["keep_fp32"], "patterns such as ['*router*']"),
        output_dtype=optional("output_dtype", read_dtype),
        loss_scale=_loss_scale(given["loss_scale"], precision),
        max_grad_norm=optional("max_grad_norm", read_limit),
        zero_stage=one_of("zero_stage", given["zero_stage"], (None, 0, 1, 2)),
        reduce_dtype=optional("reduce_dtype", read_dtype),
        bucket_mb=optional("bucket_mb", _positive),
        fuse_wgrad=one_of("fuse_wgrad", given["fuse_wgrad"], (None, True, False)),
        overlap_gather=one_of("overlap_gather", given["overlap_gather"], (True, False)),
        meshes=meshes,
        placements=read_placements(given["placements"], meshes),
        tied=_tied(given["tied"]),
    )


def one_of(name: str, value: Any, choices: Sequence[Any]) -> Any:
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value


def read_dtype(name: str, value: Any) -> torch.dtype:
    return DTYPES.get(one_of(name, value, [*DTYPES, *DTYPE_NAMES]), value)


def read_limit(name: str, value: Any) -> float:
    if not (is_number(value) and value > 0):
        raise ValueError(f"{name} must be a positive number (math.inf clips nothing), not {value!r}.")
    return float(value)


def _positive(name: str, value: Any) -> float:
    if not (is_number(value) and 0 < value < math.inf):
        raise ValueError(f"{name} must be a positive, finite number, not {value!r}.")
    return float(value)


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
