"""Standing in for one method of somebody else's object."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def replaced(owner: Any, method: str, replacement: Any) -> Iterator[None]:
    own = vars(owner).get(method)
    vars(owner)[method] = replacement
    try:
        yield
    finally:
        del vars(owner)[method]
        vars(owner).update({method: own} if own else {})
