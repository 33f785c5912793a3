"""A pickle names the functions and classes in it by their modules. These names are in pickles that users keep."""

import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from ._hooks import autocast
from ._plan import settings


def _ordinary_forward(ordinary: Callable[..., Any], module: Any, stored_in_out: bool, /, *args: Any, **kw: Any) -> Any:
    return ordinary(*args, **kw)


def _idle_hook(*_: Any) -> None:
    """A copy of a model belongs to no wrapper."""


_modules: Any = sys.modules
_modules["halfstep._precision"], _modules["halfstep._loss_scale"] = autocast, settings
_modules["halfstep._gradients.linear"] = SimpleNamespace(_forward=_ordinary_forward)
_modules["halfstep._update.masters"] = SimpleNamespace(_before_load=_idle_hook, _after_load=_idle_hook)
_modules["halfstep._update.gather"] = SimpleNamespace(_before_forward=_idle_hook)
