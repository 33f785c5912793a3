"""The stack of everything that is done to the user's objects, and the ways of doing it."""

from collections.abc import Callable, Sequence
from functools import partial, update_wrapper
from typing import Any, Generic, TypeVar

import torch

from .._pickled import pickled_as

_COPIED = ("__module__", "__name__", "__qualname__", "__doc__")  # annotations may not pickle
_ABSENT = object()

T = TypeVar("T")


@pickled_as("Link")
class Link(Generic[T]):
    """How a hook or patch reaches its wrapper. It leads nowhere in a copy of the model, or once it is undone."""

    def __init__(self, target: T | None = None) -> None:
        self.target = target

    def call(self, method: str, *args: Any) -> None:
        """For hooks, of which compiled code needs none."""
        if not torch.compiler.is_compiling() and self.target is not None:
            getattr(self.target, method)(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return Link, ()


class Undo:
    """Dropping the wrapper undoes all but what is `lasting`, and `unwrap` undoes that too."""

    def __init__(self) -> None:
        self._stack: list[tuple[Callable[[], Any], bool]] = []

    def push(self, action: Callable[[], Any], lasting: bool = False) -> None:
        self._stack.append((action, lasting))

    def link(self, target: T) -> Link[T]:
        link = Link(target)
        self.push(partial(setattr, link, "target", None))
        return link

    def set(self, owner: Any, name: str, value: Any, lasting: bool = False) -> None:
        """Give an object an attribute. If somebody then replaces it, theirs stays."""
        self.push(partial(_restore, vars(owner), name, value, vars(owner).get(name, _ABSENT)), lasting)
        vars(owner)[name] = value

    def patch(
        self, owner: Any, method: str, replacement: Callable[..., Any], *args: Any, lasting: bool = False
    ) -> None:
        """Make `owner.method(...)` call `replacement(original, *args, ...)`.

        A closure would keep a copy of a module bound to the original's weights; a partial is copied with it.
        """
        original = getattr(owner, method)
        patched = update_wrapper(partial(replacement, original, *args), original, _COPIED, updated=())
        patched.halfstep_replaced_own = method in vars(owner)  # type: ignore[attr-defined]
        self.set(owner, method, patched, lasting)

    def run(self, lasting_too: bool) -> None:
        while self._stack:
            action, lasting = self._stack.pop()
            if lasting_too or not lasting:
                action()


def _restore(attributes: dict[str, Any], name: str, value: Any, before: Any) -> None:
    if attributes.get(name) is value:
        del attributes[name]
        attributes.update({} if before is _ABSENT else {name: before})


def strip_patches(owner: Any, methods: Sequence[str] = ("forward", "generate")) -> None:
    """Those that no stack knows of: a copy of a wrapped model brings them, and a dropped wrapper leaves some."""
    for method in methods:
        while hasattr(patched := vars(owner).get(method), "halfstep_replaced_own"):
            assert patched is not None
            _restore(vars(owner), method, patched, patched.__wrapped__ if patched.halfstep_replaced_own else _ABSENT)
