"""A pickle names the functions and classes in it by their modules. These names are in pickles that users keep."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ._hooks import autocast
from ._plan import loss_scale
from ._update import gather


def _ordinary_forward(ordinary: Callable[..., Any], module: Any, stored_in_out: bool, /, *args: Any, **kw: Any) -> Any:
    return ordinary(*args, **kw)


def _idle_hook(*_: Any) -> None:
    """A copy of a model belongs to no wrapper."""


def _module(name: str, **members: Any) -> ModuleType:
    vars(module := ModuleType(name)).update(members)
    return module


sys.modules["halfstep._precision"], sys.modules["halfstep._loss_scale"] = autocast, loss_scale
sys.modules["halfstep._gradients.linear"] = _module("linear", _forward=_ordinary_forward)
sys.modules["halfstep._update.masters"] = _module("masters", _before_load=_idle_hook, _after_load=_idle_hook)
vars(gather)["_before_forward"] = _idle_hook
