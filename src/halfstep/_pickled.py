"""The one module that a pickle of a wrapped model names, so that the code which it brings along may move.

Users keep such pickles. A name, once given, must stay and take the same arguments.
"""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

T = TypeVar("T", bound=Callable[..., Any])

_AUTOCAST = {f"_{name}": name for name in ("run_in_autocast", "run_in_16_bits", "run_in_fp32", "run_on_cast_inputs")}
# By the module that earlier releases named in a pickle: their names, and today's.
_EARLIER = {
    "_precision": _AUTOCAST,
    "_loss_scale": {"LossScale": "LossScale"},
    "_gradients.linear": {"_forward": "ordinary_linear"},
    "_update.masters": {"_before_load": "idle_hook", "_after_load": "idle_hook"},
    "_update.gather": {"_before_forward": "idle_hook"},
    "_plan.settings": {"LossScale": "LossScale"},
    "_hooks.autocast": _AUTOCAST,
    "_hooks.filling": {"_alarm": "idle_hook"},
    "_hooks.foreign_graphs": {"_forward": "idle_patch"},
    "_hooks.guard": {"_before_forward": "idle_hook", "_zero_grad": "idle_patch", "NoState": "NoState"},
    "_hooks.homes": {"_after_cast": "idle_patch", "_after_cast_of_layer": "idle_patch"},
    "_hooks.linear": {"_forward": "fused_linear"},
    "_hooks.recurrent": {"_run_on_packed_copies": "run_on_packed_copies", "_flatten_unless_wrapped": "idle_patch"},
    "_hooks.undo": {"Link": "Link"},
}


def pickled_as(name: str) -> Callable[[T], T]:
    """For a function or class that is put on the user's objects."""

    def register(named: T) -> T:
        named.__module__, named.__qualname__, globals()[name] = __name__, name, named
        return named

    return register


def serve_earlier_names() -> None:
    """Once everything is registered."""
    for path, names in _EARLIER.items():
        for part in (path.partition(".")[0], path):
            module = sys.modules.setdefault(f"{__package__}.{part}", ModuleType(f"{__package__}.{part}"))
        vars(module).update({old: globals()[new] for old, new in names.items()})


# A copy of a model belongs to no wrapper, so what would tell the wrapper something does nothing.


def idle_hook(*_: Any) -> None:
    pass


def idle_patch(original: Callable[..., Any], link: Any, /, *args: Any, **kwargs: Any) -> Any:
    return original(*args, **kwargs)


def ordinary_linear(original: Callable[..., Any], module: Any, stored_in_out: bool, /, *args: Any, **kw: Any) -> Any:
    return original(*args, **kw)
