"""The step's passes over memory: one interface, three back ends, and the choice between them."""

import functools
import importlib
import warnings
from typing import Any

import torch

from .._utils.uploads import Tape
from .interface import Kernels
from .reference import TorchKernels

_BACK_ENDS = {"cpu": ("cpu", "Numba"), "cuda": ("triton", "Triton")}  # the folder, and the compiler


class Unavailable(Exception):
    """A back end could not compile or launch a kernel, for the reason in `__cause__`. It wrote nothing."""


def select(device: torch.device) -> Kernels:
    """The fastest kernels that work on `device`. Falling back to torch's warns, once for a device type."""
    return _for_device_type(device.type)


@functools.cache
def _for_device_type(device_type: str) -> Any:
    if device_type not in _BACK_ENDS:
        return _fall_back(f"there are no fused kernels for {device_type} devices")
    folder, compiler = _BACK_ENDS[device_type]
    try:
        module = importlib.import_module(f".{folder}.kernels", __name__)
        return _Guarded(getattr(module, f"{compiler}Kernels")(), compiler)
    except Exception as error:  # a broken installation raises more than ImportError
        return _fall_back(f"{compiler.lower()} could not be loaded ({_headline(error)})")


def _headline(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def _fall_back(reason: str) -> TorchKernels:
    warnings.warn(f"halfstep runs its slower, plain torch kernels, because {reason}", stacklevel=2)
    return TorchKernels(f"plain torch, because {reason}")


class _Guarded:
    """A compiled back end, replaced by torch's for good when one of its kernels first proves unavailable."""

    def __init__(self, kernels: Kernels, compiler: str) -> None:
        self.current = kernels
        self.compiler = compiler

    def __getattr__(self, name: str) -> Any:
        if name not in vars(Kernels) and name not in Kernels.__annotations__:
            raise AttributeError(name)
        return self.current.description if name == "description" else functools.partial(self._call, name)

    def _call(self, name: str, *args: Any, **kwargs: Any) -> None:
        try:
            getattr(self.current, name)(*args, **kwargs)
        except Unavailable as error:  # any other error may come after a write, so is never retried
            if Tape.current():  # it is the capture that fails, and the kernel may be sound
                raise RuntimeError(_headline(error.__cause__ or error)) from error
            cause = _headline(error.__cause__ or error)
            self.current = _fall_back(f"{self.compiler.lower()} could not compile or launch {name} ({cause})")
            getattr(self.current, name)(*args, **kwargs)
