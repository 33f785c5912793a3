"""CUDA graphs on the pretend card. A replay runs the captured operators again, by address, and none of the Python.

Numbers and tensors on the host stay as they were at the capture, and a capture changes no value that was there before.
It refuses what CUDA refuses: waits, queries, and streams that have not joined it or not come back. A replay refuses
memory that has been freed. Graphs that share a pool spoil each other's outputs, as they may on a card.

Torch waits for the device when it sets up a capture's random state: 2.13 in `capture_begin`, 2.14 at the first use of
the generator, and 2.11 never. `behave_as` chooses, and `fail_to_begin` makes `capture_begin` fail halfway.
"""

import contextlib
import ctypes
import functools
import itertools
import weakref

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves, tree_map_only

from harness import streams
from harness.streams import DeviceFault, now

_native = None
_graphs = weakref.WeakSet()
_pools = itertools.count(1)
_own_generator = []  # the card's state, while it is kept apart from the CPU's
_broken = []  # a capture that could not begin or end leaves the allocator in capture mode, and 2.11's generator too
_DEFAULT_VERSION = _version = "2.13"
_failures = []  # what goes wrong in the next captures


def install(native):
    global _native
    _native = native
    vars(torch.cuda).update(
        CUDAGraph=Graph,
        graph=graph,
        graph_pool_handle=lambda: (0, next(_pools)),
        is_current_stream_capturing=lambda: now.stream.is_capturing(),
        get_sync_debug_mode=lambda: now.sync_mode,
        set_sync_debug_mode=functools.partial(setattr, now, "sync_mode"),
    )
    torch._C._cuda_endAllocateToPool = _stop_allocating


def _stop_allocating(device, pool):
    if pool not in _broken:
        raise DeviceFault("endAllocatePool: not currently recording to mempool_id")
    _broken.remove(pool)


def behave_as(version):
    """For the rest of the job, capture as this version of torch does."""
    global _version
    assert version in ("2.11", "2.13", "2.14")
    _version = version


def fail_to_begin(*causes):
    """One for each of the next captures: CUDA refuses the "stream", or the random state finds no "memory"."""
    assert set(causes) <= {"stream", "memory"}
    _failures[:] = causes


def _fails_for(cause):
    return _failures[:1] == [cause] and _failures.pop(0)


def touch_generator():
    """Whatever draws from the card's generator, reads its state or sets it."""
    if now.stream.is_capturing():
        now.capture.set_up_random_state()


def get_rng_state(device=None):
    touch_generator()
    return torch.get_rng_state()


def set_rng_state(state, device=None):
    touch_generator()
    torch.set_rng_state(state)


def use_own_generator():
    """For the rest of the job the card draws from a generator of its own, as a real one always does."""
    _own_generator[:] = [torch.get_rng_state()]


@contextlib.contextmanager
def generator(draws):
    """Around an operator of the card."""
    if draws and "generator" in _broken and not now.capture:
        raise DeviceFault("Offset increment outside graph capture encountered unexpectedly")
    if draws:
        touch_generator()
    if not (draws and (_own_generator or now.capture)):
        yield
        return
    outer = torch.get_rng_state()
    torch.set_rng_state(_own_generator[0] if _own_generator else outer)
    try:
        yield
    finally:
        if not now.capture:
            _own_generator[0] = torch.get_rng_state()
        torch.set_rng_state(outer)


def hold_work_of(group):
    return any(group in each.groups for each in _graphs)


def note(run, args, kwargs, writes):
    """During a capture, record an operation that is about to run."""
    return now.capture and now.capture.note(run, args, kwargs, writes)


class _Address:
    """A tensor, without a reference to it."""

    def __init__(self, tensor, kept):
        storage = tensor.untyped_storage()
        self.start, self.size, self.on_card = storage.data_ptr(), storage.nbytes(), tensor.is_cuda
        self.layout, self.dtype = (tensor.shape, tensor.stride(), tensor.storage_offset()), tensor.dtype
        self.owner = None if self.start in kept else StorageWeakRef(storage)

    def tensor(self):
        if self.size and self.owner and self.owner.expired():
            raise DeviceFault(f"a replay uses {self.dtype} of shape {tuple(self.layout[0])}, which has been freed")
        return _at(self.start, self.size, self.dtype, self.layout, self.on_card)


def _at(start, size, dtype, layout, on_card):
    size -= size % dtype.itemsize
    flat = torch.empty(0, dtype=dtype, device="cpu")
    if size:
        flat = torch.frombuffer((ctypes.c_char * size).from_address(start), dtype=dtype)
    tensor = flat.as_strided(*layout).detach()
    _native.relabel(tensor._cdata, on_card)
    return tensor


class _Operation:
    def __init__(self, run, arguments, kept):
        self._run, self._kept, self._results = run, kept, []
        self._arguments = tree_map_only(torch.Tensor, self._freeze, arguments)

    def _freeze(self, tensor):
        return _Address(tensor, self._kept) if tensor.is_cuda or (tensor.dim() and tensor.is_pinned()) else tensor

    def gave(self, result, fresh):
        for tensor in fresh:
            if (start := tensor.untyped_storage().data_ptr()) and start not in self._kept:
                self._kept[start] = _native.keep_memory(tensor._cdata), tensor.untyped_storage().nbytes()
        fresh = set(map(id, fresh))
        self._results = [_Address(leaf, self._kept) if id(leaf) in fresh else None for leaf in tree_leaves(result)]

    def replay(self):
        args, kwargs = tree_map_only(_Address, _Address.tensor, self._arguments)
        result = self._run(*args, **kwargs)
        for place, value in zip(self._results, tree_leaves(result)):
            if place and place.size:
                streams.allocated(target := place.tensor())
                target.copy_(value)


class Graph:
    def __init__(self):
        self._operations, self._kept, self.groups, self._pool = None, {}, set(), None
        self._ends_pool_on_reset = False
        weakref.finalize(self, _let_go, self._kept)
        _graphs.add(self)

    def capture_begin(self, pool=None, capture_error_mode="global"):
        if now.capture or now.stream is now.default_stream:
            raise DeviceFault("a capture needs a stream of its own, and no other capture")
        if any(entry != "generator" for entry in _broken):
            raise DeviceFault("the allocator is still capturing")
        self._pool = pool or torch.cuda.graph_pool_handle()
        if _fails_for("stream"):
            self._break()
            self._ends_pool_on_reset = _version == "2.14"
            raise DeviceFault("CUDA error: the stream cannot begin a capture")
        self._operations, self._undo, self._has_random_state = [], [], _version == "2.11"
        self.streams, self.unawaited, self._spoiled = {now.stream}, 0, None
        self._began, now.capture = next(now.ticks), self
        if _version == "2.13":
            self.set_up_random_state()

    def set_up_random_state(self):
        """It waits for a stream outside the capture, which CUDA allows. A failure leaves the thread capturing."""
        if self._has_random_state:
            return
        if _fails_for("memory"):
            raise torch.OutOfMemoryError("CUDA out of memory")
        streams.refuse_wait_in_debug_mode()
        self._has_random_state = True

    def _break(self):
        _broken.extend(["generator", self._pool] if _version == "2.11" else [self._pool])

    def spoil(self, why):
        self._spoiled = why
        return DeviceFault(why)

    def note(self, run, args, kwargs, writes):
        for tensor in writes:
            if (place := _Address(tensor, self._kept)).owner and tensor.numel():
                start, end = streams.byte_range(tensor)
                self._undo.append((place.owner, start, ctypes.string_at(start, end - start)))
        self._operations.append(_Operation(run, (args, kwargs), self._kept))
        return self._operations[-1]

    def capture_end(self):
        assert now.capture is self, "capture_end() without a capture upsets the allocator's count of them"
        now.capture = None
        for owner, start, before in reversed(self._undo):
            if not owner.expired():
                ctypes.memmove(start, before, len(before))
        self._forget_values()
        away = [each for each in self.streams if not streams.follows(each, now.latest.get(each, 0))]
        streams.synchronize()  # none of it was queued
        if why := self._spoiled or ((away or self.unawaited) and "a stream or a collective has not come back"):
            self._operations = None
            self._break()
            raise DeviceFault(f"the capture failed: {why}")
        _broken.clear()

    def replay(self):
        if self._operations is None:
            raise DeviceFault("there is no capture to replay")
        for other in _graphs:
            if other._pool == self._pool:
                other._forget_values()
        with torch.no_grad(), torch._C._DisableAutocast():
            for operation in self._operations:
                operation.replay()

    def pool(self):
        return self._pool

    def reset(self):
        if self._ends_pool_on_reset:
            _stop_allocating(0, self._pool)
            self._ends_pool_on_reset = False
        self._operations, self.groups = None, set()

    def _forget_values(self):
        for start, (_, size) in self._kept.items():
            ctypes.memset(start, 0xFF, size)


_unreachable = []  # memory of graphs that are gone. Tensors that came from them may live on, until the job ends


def _let_go(kept):
    _unreachable.extend(memory for memory, _ in kept.values())


def reset():
    while _unreachable:
        _native.let_go(_unreachable.pop())
    _own_generator.clear()
    _broken.clear()
    _failures.clear()
    behave_as(_DEFAULT_VERSION)


@contextlib.contextmanager
def graph(cuda_graph, pool=None, stream=None, capture_error_mode="global"):
    streams.synchronize()
    with streams.use_stream(stream or streams.Stream()):
        cuda_graph.capture_begin(pool)
        try:
            yield
        finally:
            cuda_graph.capture_end()
