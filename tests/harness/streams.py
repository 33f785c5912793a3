"""Order on the pretend device: streams, events, and what the host may know or wait for.

Every operation runs at once. Vector clocks record which order a real device would have guaranteed, and an
access that needs more than that is a fault.
"""

import bisect
import contextlib
import itertools

import torch

CARD = torch.device("cuda", 0)
_BEFORE_FREEING = "used before they were freed"


class DeviceFault(RuntimeError):
    """Something that a real GPU would refuse, get wrong or stall on."""


class _Block:
    """One allocation, and for each stream when it last read or wrote each range of it."""

    def __init__(self, end):
        self.end, self.stream = end, now.stream
        self.accesses = {}
        self.recorded = set()  # the streams that the allocator waits for before it hands this out again


class _Timeline:
    def __init__(self):
        self.ticks = itertools.count(1)
        self.default_stream = self.stream = Stream()
        self.host_clock = {}  # stream -> the last tick that the host knows to have finished
        self.latest = {}  # stream -> its last tick
        self.waits_banned_since, self.sync_mode = None, 0
        self.on_completion = []  # (stream, tick, callback)
        self.starts, self.blocks = [], {}
        self.capture = None  # the graph that is being captured
        self.transfers = []  # non-blocking copies from and to pinned memory that the host has not waited for


class Stream:
    device = CARD

    def __init__(self, device=None, priority=0):
        self.clock = {}  # stream -> the last tick that is ordered before this stream's next operation
        self.freed = {}  # stream -> its last use of any memory that has gone back to this stream's pool

    def wait_event(self, event):
        if event.capture and event.capture is not now.capture:
            raise DeviceFault("an event that was recorded in a capture means nothing after it")
        if now.capture and not event.capture and event.clock and self in now.capture.streams:
            raise now.capture.spoil("a capture waits for work outside it")
        if event.capture:
            event.capture.streams.add(self)
        _join(self.clock, event.clock)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def is_capturing(self):
        return bool(now.capture) and self in now.capture.streams

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self):
        block_host("Stream.synchronize()", self.clock)

    def __enter__(self):
        self._outer, now.stream = now.stream, self
        return self

    def __exit__(self, *error):
        now.stream = self._outer


class Event:
    def __init__(self, enable_timing=False, blocking=False, interprocess=False):
        self.clock, self._recorded_at, self._polled, self.capture = {}, 0, False, None

    def record(self, stream=None):
        self.clock = dict((stream or now.stream).clock)
        self._recorded_at, self._polled = next(now.ticks), False
        self.capture = now.capture if now.capture and (stream or now.stream) in now.capture.streams else None

    def wait(self, stream=None):
        (stream or now.stream).wait_event(self)

    def query(self):
        """False at the first asking, unless the host has waited already, so that both branches run."""
        if now.capture:
            raise now.capture.spoil("an event is queried during a capture")
        if self._polled:
            _host_learns(self.clock)
        self._polled = True
        return host_knows(self.clock)

    def synchronize(self):
        if now.capture:
            raise now.capture.spoil("the host waits for an event during a capture")
        if now.waits_banned_since is not None and self._recorded_at > now.waits_banned_since:
            raise DeviceFault("Event.synchronize() on an event of this context waits for the device")
        _host_learns(self.clock)


now = _Timeline()


def reset():
    now.__init__()


def set_stream(stream):
    now.stream = stream


@contextlib.contextmanager
def use_stream(stream):
    outer, now.stream = now.stream, stream or now.stream
    try:
        yield
    finally:
        now.stream = outer


@contextlib.contextmanager
def waits_banned():
    outer = now.waits_banned_since
    now.waits_banned_since = outer or next(now.ticks)
    try:
        yield
    finally:
        now.waits_banned_since = outer


def block_host(what, clock=None):
    """The host waits until `clock`, by default the current stream's, has been reached."""
    refuse_wait_in_capture(what)
    if now.waits_banned_since is not None:
        raise DeviceFault(f"{what} waits for the device")
    _host_learns(now.stream.clock if clock is None else clock)


def refuse_wait_in_debug_mode():
    if now.sync_mode in ("error", 2):
        raise RuntimeError("called a synchronizing CUDA operation")


def refuse_wait_in_capture(what):
    if now.capture:
        refuse_wait_in_debug_mode()
        raise now.capture.spoil(f"{what} waits for the device during a capture")


def host_knows(clock):
    return all(tick <= now.host_clock.get(stream, 0) for stream, tick in clock.items())


def synchronize(device=None):
    block_host("torch.cuda.synchronize()", now.latest)


def when_host_knows(callback):
    """Call back once the host has waited for the current stream's latest operation."""
    now.on_completion.append((now.stream, now.stream.clock[now.stream], callback))


def follows(stream, tick):
    """Whether the current stream's next operation is ordered after that one."""
    return tick <= max(now.stream.clock.get(stream, 0), now.host_clock.get(stream, 0))


def allocated(tensor):
    """It may be any memory that this stream has freed, so it inherits the other streams' uses of all that."""
    if tensor.numel():
        start, end = byte_range(tensor)
        first, last = bisect.bisect_right(now.starts, start), bisect.bisect_left(now.starts, end)
        if first and now.blocks[now.starts[first - 1]].end > start:
            first -= 1
        for stale in now.starts[first:last]:
            del now.blocks[stale]
        now.starts[first:last] = [start]
        now.blocks[start] = block = _Block(end)
        block.accesses = {other: {(start, end, _BEFORE_FREEING): tick} for other, tick in now.stream.freed.items()}
        return block
    return None


def freed(block):
    """The allocator hands it out again at once, to the stream that it was allocated on."""
    for other, ranges in block.accesses.items():
        if other is not block.stream and other not in block.recorded:
            _join(block.stream.freed, {other: max(ranges.values())})


def record_stream(tensor, stream):
    if block := _block_at(tensor.data_ptr()):
        block.recorded.add(stream)


def _block_at(address):
    index = bisect.bisect_right(now.starts, address)
    return block if index and (block := now.blocks[now.starts[index - 1]]).end > address else None


def access(what, reads, writes):
    """Queue one operation on the current stream; refuse it if it races with another stream."""
    stream = now.stream
    if now.capture and stream not in now.capture.streams:
        raise now.capture.spoil(f"{what} runs on a stream that has not joined the capture")
    tick = stream.clock[stream] = next(now.ticks)
    now.latest[stream] = tick
    for writing, tensors in ((False, reads), (True, writes)):
        for tensor in tensors:
            start, end = byte_range(tensor)
            if start == end or not (block := _block_at(start)):
                continue
            for other, ranges in block.accesses.items():
                if other is stream:
                    continue
                ordered = max(stream.clock.get(other, 0), now.host_clock.get(other, 0))
                for (low, high, wrote), when in ranges.items():
                    if when > ordered and (wrote or writing) and low < end and start < high:
                        did = wrote if wrote is _BEFORE_FREEING else "wrote" if wrote else "read"
                        raise DeviceFault(
                            f"{what} {'writes' if writing else 'reads'} bytes that another stream {did}, "
                            "with no wait between"
                        )
            block.accesses.setdefault(stream, {})[start, end, writing] = tick


def byte_range(tensor):
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return start, start + (last + 1) * tensor.itemsize


def _join(clock, other):
    for stream, tick in other.items():
        clock[stream] = max(tick, clock.get(stream, 0))


def _host_learns(clock):
    _join(now.host_clock, clock)
    queued, now.on_completion = now.on_completion, []
    for stream, tick, callback in queued:
        if tick <= now.host_clock.get(stream, 0):
            callback()
        else:
            now.on_completion.append((stream, tick, callback))
