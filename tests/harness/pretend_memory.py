"""The pretend card's memory statistics. It has no cache, and rounds nothing up."""

import contextlib
import weakref

import torch

from harness import streams

TOTAL = 2**33

_sizes, _blocks = {}, {}  # of the living storages, by identity
_in_use = _peak = 0
_is_exhausted = False


def allocated(tensor):
    """Count a tensor's storage until it is freed."""
    storage = tensor.untyped_storage()
    if _is_exhausted and storage.nbytes() > _sizes.get(id(storage), 0):
        raise torch.OutOfMemoryError("the pretend card is full")
    if id(storage) not in _sizes:
        weakref.finalize(storage, _freed, id(storage))
    _change(storage.nbytes() - _sizes.get(id(storage), 0))
    _sizes[id(storage)] = storage.nbytes()
    _give_back(id(storage))  # it may have been resized
    _blocks[id(storage)] = streams.allocated(tensor)


@contextlib.contextmanager
def exhausted():
    """Within, every allocation on the pretend card fails."""
    global _is_exhausted
    _is_exhausted = True
    try:
        yield
    finally:
        _is_exhausted = False


def in_use(device=None):
    return _in_use


def peak(device=None):
    return _peak


def reset_peak(device=None):
    global _peak
    _peak = _in_use


def free_and_total(device=None):
    return TOTAL - _in_use, TOTAL


def _freed(identity):
    _change(-_sizes.pop(identity))
    _give_back(identity)


def _give_back(identity):
    if block := _blocks.pop(identity, None):
        streams.freed(block)


def _change(size):
    global _in_use, _peak
    _in_use += size
    _peak = max(_peak, _in_use)
