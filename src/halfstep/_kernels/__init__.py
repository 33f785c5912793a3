"""The step's passes over memory: one interface, three back ends, and the choice between them."""

import functools
import importlib
import warnings
from collections.abc import Iterable
from typing import Any

import torch

from .._utils.tape import Tape
from .interface import Kernels
from .reference import TorchKernels
from .self_check import Launch, is_right

_BACK_ENDS = {"cpu": ("cpu", "Numba"), "cuda": ("triton", "Triton")}  # the folder, and the compiler


class Unavailable(Exception):
    """A back end could not compile or launch a kernel, for the reason in `__cause__`. It wrote nothing."""


def select(device: torch.device) -> Kernels:
    """The fastest kernels that work on `device`. Falling back to torch's warns, once for a device type."""
    return _for_device_type(device.type)


@functools.cache
def _for_device_type(device_type: str) -> Any:
    return Guarded(device_type)


def _headline(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


class Guarded:
    """A compiled back end, replaced by torch's for good when one of its kernels first proves unavailable or wrong."""

    def __init__(self, device_type: str) -> None:
        self._fault: str | None = None
        self._checked: set[tuple[torch.device, Launch]] = set()
        if device_type not in _BACK_ENDS:
            self.fall_back(f"there are no fused kernels for {device_type} devices")
            return
        folder, compiler = _BACK_ENDS[device_type]
        self._compiler = compiler.lower()
        try:
            module = importlib.import_module(f".{folder}.kernels", __name__)
            self.current: Kernels = getattr(module, f"{compiler}Kernels")()
        except Exception as error:  # a broken installation raises more than ImportError
            self.fall_back(f"{self._compiler} could not be loaded ({_headline(error)})")

    def __getattr__(self, name: str) -> Any:
        if name not in vars(Kernels) and name not in Kernels.__annotations__:
            raise AttributeError(name)
        return self.current.description if name == "description" else functools.partial(self._call, name)

    def find_fault(self, device: torch.device, launches: Iterable[Launch]) -> str | None:
        """Why these kernels cannot be trusted with such launches, if so. A process tries each kind once."""
        for launch in () if self._fault else launches:
            if (device, launch) in self._checked:
                continue
            try:
                if not is_right(self.current, device, launch):
                    return f"{self._compiler} computed {launch} wrongly {self._setting(device)}"
            except (MemoryError, torch.OutOfMemoryError):
                raise
            except Exception as error:  # nothing of the run's has been written yet
                cause = _headline(error.__cause__ or error)
                return f"{self._compiler} could not compile or launch {launch} ({cause}) {self._setting(device)}"
            self._checked.add((device, launch))
        return self._fault

    def fall_back(self, fault: str) -> None:
        if not self._fault:
            self._fault, self.current = fault, TorchKernels(f"plain torch, because {fault}")
            warnings.warn(f"halfstep runs its slower, plain torch kernels, because {fault}", stacklevel=2)

    def _setting(self, device: torch.device) -> str:
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else "this CPU"
        return f"on {name}, with torch {torch.__version__} and {self.current.description.partition(',')[0]}"

    def _call(self, name: str, *args: Any, **kwargs: Any) -> None:
        try:
            getattr(self.current, name)(*args, **kwargs)
        except Unavailable as error:  # any other error may come after a write, so is never retried
            cause = _headline(error.__cause__ or error)
            if Tape.current():  # it is the capture that fails, and the kernel may be sound
                raise RuntimeError(cause) from error
            self.fall_back(f"{self._compiler} could not compile or launch {name} ({cause})")
            getattr(self.current, name)(*args, **kwargs)
