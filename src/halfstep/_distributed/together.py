"""Work that every rank does: if it fails on one, all raise, so that none is left waiting."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._utils.regions import Regions
from .._utils.tensors import copied
from .collectives import ProcessGroup


def raise_together(host: ProcessGroup, error: Exception | None, payload: Any = None) -> list[Any]:
    """Gather every rank's payload or, if any rank has an error, raise on all of them."""
    kind = next(
        (
            kind
            for kind in (TypeError, ValueError, OSError, MemoryError, torch.OutOfMemoryError)
            if isinstance(error, kind)
        ),
        RuntimeError,
    )
    replies = host.gather_objects((None if error is None else (kind, str(error)), payload))
    if error is not None:
        raise error
    for rank, (failure, _) in zip(host.ranks, replies):
        if failure is not None:
            raise failure[0](f"On rank {rank}: {failure[1]}")
    return [payload for _, payload in replies]


def together(pg: ProcessGroup, work: Callable[[], Any]) -> list[Any]:
    """Every rank's result or, if `work` fails on any, an error on all."""
    error = result = None
    try:
        result = work()
    except Exception as failure:  # the other ranks must hear of it, or they would wait for this one
        error = failure
    return raise_together(pg, error, result)


def put_together(host: ProcessGroup, give: Callable[[], dict[Any, Any]]) -> Iterator[tuple[Any, Any, bool]]:
    """All that the ranks give, one at a time, and whether it was assembled from regions. Every rank goes through it."""
    parts: dict[Any, Any] = {}

    def offer() -> dict[Any, Any]:
        parts.update(give())
        return {
            k: Regions(v.shape, v.dtype, []) if isinstance(v, Regions) else copied(v, "cpu") for k, v in parts.items()
        }

    for key, found in {key: found for theirs in together(host, offer) for key, found in theirs.items()}.items():
        if isinstance(found, Regions):
            yield key, host.assemble(parts.get(key, found), found.whole("cpu")), True
        else:
            yield key, found, False
