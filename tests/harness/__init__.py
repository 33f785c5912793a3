"""Real ranks for tests, and doubles that show a GPU's faults without a GPU.

    from harness import device

    def summed(n):                          # a job: a module-level function, run on every rank
        x = torch.ones(n, device=device)
        dist.all_reduce(x)
        return x

    def test_sum(ranks):
        assert [x.tolist() for x in ranks.run(2, summed, 1)] == [[2.0], [2.0]]

`ranks.run(world, fn, *args, device="cpu", strict=False, timeout=60, **kwargs)` returns each rank's value,
with tensors on the CPU. The job has a fresh default group of `world` ranks (at most 8; 0 is one process with
no group), and torch's seed is the rank. `assert`, `pytest.raises`, `pytest.warns` and `pytest.skip` work in a
job. Processes are reused, so patch with `unittest.mock.patch`. A failure or a hang raises `RanksFailed`.

`strict=True` makes every group strict. Outputs hold NaN until `wait()`, even after `is_completed()`. A buffer
written in flight, a wrong device, or ranks that differ in order or sizes raise `CollectiveFault`. In the job:
- `collective_log()` is the live list of this rank's `Call(op, ranks, dtype, bytes, host, sent, channels)`; `op` is
  "all_reduce", "all_to_all", "all_gather", "reduce_scatter", "broadcast", "barrier" and so on.
- `delay_completion(seed)` keeps each later `is_completed()` false for a few polls.
- `unfinished_collectives()` lists those on the pretend card that an exit would abort, and
  `overlapped_collectives()` those that the current stream has not waited for.
- `with internals.nccl_branches():` runs the NCCL branches.

`device="cuda"` gives each rank a pretend `cuda:0` with real values; keep models tiny. Groups are then always
strict and take device tensors only, except those made with `backend="gloo"`, which take the CPU's. Mixed
devices and races between streams raise `DeviceFault`. A non-blocking copy to the host holds NaN until the host
has waited for it. `with no_device_waits():` raises a RuntimeError on whatever would block the host, but allows
synchronizing an event recorded before the context. Recurrent networks behave as on cuDNN: they warn about
scattered weights, and autocast to fp16. `torch.cuda.memory_allocated` and its peak count the card's bytes, and
`cudaHostRegister` pins. Graphs are captured and replayed: see `pretend_graphs`.
Freed memory is handed out again at once on the stream that allocated it, unless `record_stream` was called.
`pretend_driver` has the card's own addresses of pinned memory, the launches of kernels, and Triton's interpreter.
Not modelled: CUDA's generators and rounding, sparse tensors and `torch.accelerator`'s streams.
With real GPUs, the same jobs run on them and on NCCL.
Where ranks outnumber GPUs, they share them. Mark a test that needs a real one `@pytest.mark.gpu`.
"""

import contextlib

import torch

from harness import pretend_cuda, streams
from harness.pool import RanksFailed
from harness.streams import DeviceFault
from harness.strict import (
    CollectiveFault,
    collective_log,
    delay_completion,
    overlapped_collectives,
    stands_for_nccl,
    unfinished_collectives,
)

__all__ = [
    "CollectiveFault",
    "DeviceFault",
    "RanksFailed",
    "collective_log",
    "delay_completion",
    "device",
    "no_device_waits",
    "overlapped_collectives",
    "stands_for_nccl",
    "unfinished_collectives",
]

# A worker serves one device all its life, and sets this before it imports a test module.
device = torch.device("cpu")


@contextlib.contextmanager
def no_device_waits():
    """Fail on anything that blocks the host until the GPU catches up. A CPU job has nothing to wait for."""
    if device.type == "cpu" or pretend_cuda.installed():
        with streams.waits_banned():
            yield
        return
    outer = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(outer)
