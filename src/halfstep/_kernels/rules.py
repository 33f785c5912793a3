"""The rules that the kernels run: what each reads from a parameter group, and what state it keeps."""

from collections.abc import Sequence
from enum import IntEnum
from functools import lru_cache
from typing import Any, Protocol

import torch
from torch import Tensor

from .._muon.matrices import ITERATING, SHAPING
from .decision import ADAM_OPTIONS, SGD_OPTIONS
from .interface import Action, Adam, Sgd
from .packed import holds_ratio, pack_moments, unpack_moments

MOMENTUM = "momentum_buffer"  # in torch's RMSprop too

_holds_ratio = lru_cache(holds_ratio)  # every step asks


class KernelRule(Protocol):
    action: Action
    columns: type[IntEnum]  # of its coefficients
    has_step: bool  # whether the stock optimizer keeps a count of steps
    packed_keys: tuple[str, ...]  # what moments="packed" keeps in one 16-bit word
    packed_dtype: torch.dtype
    host_options: tuple[str, ...]  # those that the host reads, and so a CUDA graph would bake in

    def options(self, group: dict[str, Any]) -> list[Any]:
        """In the order that the kernel takes them."""

    def keys(self, group: dict[str, Any]) -> tuple[str, ...]:
        """The stock optimizer's, for the state that has a value for each element."""

    def pack(self, values: Sequence[Tensor]) -> Tensor:
        """From fp32, in the order of `packed_keys`."""

    def unpack(self, words: Tensor) -> Sequence[Tensor]: ...

    def check_packed(self, group: dict[str, Any]) -> None:
        """Raise if the words could not hold this group's state."""


class AdamRule:
    action, has_step = Action.ADAM, True
    columns: type[IntEnum] = Adam
    packed_keys: tuple[str, ...] = ("exp_avg", "exp_avg_sq")
    packed_dtype = torch.int16
    host_options: tuple[str, ...] = ()

    def options(self, group: dict[str, Any]) -> list[Any]:
        return [*group["betas"], *(group[key] for key in ADAM_OPTIONS[2:])]

    def keys(self, group: dict[str, Any]) -> tuple[str, ...]:
        return (*self.packed_keys, "max_exp_avg_sq") if group["amsgrad"] else self.packed_keys

    def pack(self, values: Sequence[Tensor]) -> Tensor:
        return pack_moments(*values)

    def unpack(self, words: Tensor) -> Sequence[Tensor]:
        return unpack_moments(words)

    def check_packed(self, group: dict[str, Any]) -> None:
        if group.get("amsgrad"):
            raise ValueError(
                "moments='packed' has no room for the maximum that amsgrad keeps. Turn amsgrad off, or give that group "
                '"moments": "fp32".'
            )
        if any(isinstance(beta, Tensor) and not beta.is_cpu for beta in group["betas"]):
            return
        beta1, beta2 = map(float, group["betas"])
        # A scheduler that cycles the momentum would get to its lowest only in the middle of the run.
        for betas in ((beta1, beta2), (group.get("base_momentum", beta1), beta2)):
            if not _holds_ratio(*betas):
                raise ValueError(
                    f"With betas={betas}, Adam's first moment can outgrow what moments='packed' holds beside the "
                    "second. Use betas such as (0.9, 0.999) or (0.9, 0.95), give a scheduler that moves them "
                    'cycle_momentum=False, or give that group "moments": "fp32".'
                )


class SgdRule:
    action, has_step = Action.SGD, False
    columns: type[IntEnum] = Sgd
    packed_keys: tuple[str, ...] = (MOMENTUM,)
    packed_dtype = torch.bfloat16
    host_options: tuple[str, ...] = ()

    def options(self, group: dict[str, Any]) -> list[Any]:
        return [group[key] for key in SGD_OPTIONS]

    def keys(self, group: dict[str, Any]) -> tuple[str, ...]:
        return self.packed_keys if group["momentum"] != 0 else ()

    def pack(self, values: Sequence[Tensor]) -> Tensor:
        return values[0].bfloat16()

    def unpack(self, words: Tensor) -> Sequence[Tensor]:
        return [words.float()]

    def check_packed(self, group: dict[str, Any]) -> None:
        """bf16 has the range of fp32."""


class MuonMomentum(SgdRule):
    """Muon's element-wise part is SGD's, with a dampening equal to the momentum."""

    host_options: tuple[str, ...] = (*SHAPING, *ITERATING)

    def options(self, group: dict[str, Any]) -> list[Any]:
        momentum = group["momentum"]
        kept = momentum if isinstance(momentum, Tensor) else max(momentum, 1e-30)  # at 0, SGD leaves its buffer
        return [group["lr"], kept, momentum, group["weight_decay"], group["nesterov"], False]

    def keys(self, group: dict[str, Any]) -> tuple[str, ...]:
        return self.packed_keys
