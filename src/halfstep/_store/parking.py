"""`parked`: the store leaves the GPU for a while, and the model's weights too if they are asked to."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from .._utils.private import local_part, point_at
from .store import Store

_HOST = torch.device("cpu")


@contextmanager
def parking(store: Store, weights: bool) -> Iterator[None]:
    device = store.plan.device
    try:
        _move(store, _HOST, weights)
        if device.type == "cuda":
            torch.cuda.empty_cache()  # whatever generates may have an allocator of its own
        store.parked = True
        yield
    finally:
        # If this runs out of memory the store stays parked, and another `parked()` brings the rest back.
        store.parked = True
        _move(store, device, weights or store.weights_parked)
        store.pool.reserve()
        store.parked = False


@torch.no_grad()
def _move(store: Store, place: torch.device, weights: bool) -> None:
    plan = store.plan
    if plan.device == _HOST:
        return
    store.weights_parked |= weights
    for flat in plan.flats:
        # A weight that was given other memory meanwhile is left there, for `ParamViews` to find.
        at_home = [p for p in flat.params if local_part(p.tensor).data_ptr() == store.view(p).data_ptr()]
        try:
            store.move(flat, place, weights)
        finally:  # the weights may have moved before memory ran out
            for param in at_home if weights else ():
                point_at(param.tensor, store.view(param))
    for tensor in plan.frozen.values() if weights else ():
        if plan.precision.is_plain(tensor):
            point_at(tensor, local_part(tensor).detach().to(place))
    store.weights_parked &= place == _HOST
