"""The type that each weight is kept in: what `storage` narrows, and what stays fp32 with or without `keep_fp32`."""

from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from .._utils.private import NormWithStatistics, local_part
from .model import Model, Named, has_own_operators
from .settings import DTYPE_NAMES, Settings


class Precision:
    def __init__(self, model: Model, tensors: dict[str, Named], settings: Settings) -> None:
        self._settings = settings
        self.given_dtypes = {id(named.tensor): named.tensor.dtype for named in tensors.values()}
        self._trained = {id(named.tensor) for named in tensors.values() if named.kind == "trained"}
        self._trained_numbers = {id(named.tensor) for named in tensors.values() if _is_trained_as_numbers(named)}
        self.matched: set[str] = set()
        self.fp32_modules: dict[int, nn.Module] = {}
        self._fp32_params = {id(named.tensor) for named in tensors.values() if self._is_named(named.names)}
        for name, module in model.modules():
            for kept in [module] * self._is_named([name]) + list(_kept_by_the_model(module, module.named_modules)):
                self.fp32_modules[id(kept)] = kept
                self._fp32_params.update(map(id, kept.parameters()))
            self._fp32_params.update(map(id, _mixed_with_buffers(module)))

    def _is_named(self, names: list[str]) -> bool:
        matched = {p for p in self._settings.keep_fp32 for name in names if name and fnmatchcase(name, p)}
        self.matched |= matched
        return bool(matched)

    def is_plain(self, param: Tensor) -> bool:
        """Whether it may be cast. The floats of a class that halfstep does not know may be packed bits."""
        return type(local_part(param)) in (Tensor, nn.Parameter) or id(param) in self._trained_numbers

    def dtype_of(self, param: Tensor) -> torch.dtype:
        if param.dtype not in DTYPE_NAMES or not self.is_plain(param):
            return param.dtype
        settings = self._settings
        if id(param) in self._fp32_params or settings.storage == "fp32" or settings.precision == torch.float32:
            return torch.float32
        stays = not settings.narrows and (param.dtype == torch.float32 or id(param) not in self._trained)
        return param.dtype if stays else settings.precision

    def mixes_types(self, module: nn.Module) -> bool:
        """Whether it holds weights that stay fp32, other than those of norms, which take any input as it is."""
        return any(
            self.dtype_of(param) == torch.float32
            for inner in module.modules()
            if not isinstance(inner, NormWithStatistics)
            for param in inner.parameters(recurse=False)
        ) or any(id(inner) in self.fp32_modules for inner in module.modules())


def _is_trained_as_numbers(named: Named) -> bool:
    """What is trained holds numbers, unless its class has its own idea of operators or of a cast."""
    casts_as_usual = type(local_part(named.tensor)).to is Tensor.to
    return named.kind == "trained" and casts_as_usual and not has_own_operators(named.tensor)


def _kept_by_the_model(module: nn.Module, named: Callable[[], Iterable[tuple[str, Any]]]) -> Iterator[Any]:
    """Those of its `named` submodules or parameters that a Hugging Face model wants in fp32."""
    for attribute in ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"):
        for wanted in getattr(module, attribute, None) or ():
            yield from (item for name, item in named() if f".{name}".endswith(f".{wanted}"))


def _mixed_with_buffers(module: nn.Module) -> Iterator[Tensor]:
    """Parameters that stay fp32 because they meet fp32 buffers, or are named by a Hugging Face model."""
    buffers = [name for name, _ in module.named_buffers(recurse=False)]
    is_spectral = any(name.endswith("_u") and hasattr(module, f"{name[:-2]}_orig") for name in buffers)
    if isinstance(module, NormWithStatistics) or is_spectral:
        yield from module.parameters(recurse=False)
    if parametrize.is_parametrized(module):
        yield from module.get_submodule("parametrizations").parameters()
    yield from _kept_by_the_model(module, module.named_parameters)
