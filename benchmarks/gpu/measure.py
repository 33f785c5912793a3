"""One contender on one case, in this process: time, the host's time and memory."""

import gc
import itertools
import math
import statistics
import time
from typing import Any

import torch

from benchmarks.gpu.cases import Batches, Case
from benchmarks.gpu.contenders import Contender, Loop

WARM_UP_STEPS = 6  # past every capture
RUNS, STEPS_IN_A_RUN, PROBES = 5, 3, 3
DISTINCT_BATCHES = 4


class Stepper:
    """Makes a step of a contender's parts. While `probing`, it stops the device on both sides of the update."""

    def __init__(self, loop: Loop, device: torch.device) -> None:
        self.loop, self.device = loop, device
        self.count_call = itertools.count().__next__  # `graphed` would not capture if it saw a counter change
        self.probing = False
        self.marks: list[float] = []  # the update is reached, starts, returns and is done

    def now_idle(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def step(self, batches: Batches) -> torch.Tensor:
        self.count_call()
        for number, (inputs, labels) in enumerate(batches, 1):
            loss = self.loop.learn(inputs, labels, number == len(batches)).detach()
        if self.probing:
            reached, started = time.perf_counter(), self.now_idle()
            self.loop.update()
            self.marks = [reached, started, time.perf_counter(), self.now_idle()]
        else:
            self.loop.update()
        return loss


def cap_the_card(gib: float) -> None:
    """As on a card of that size, CUDA's context takes its share first."""
    free, total = torch.cuda.mem_get_info()
    torch.cuda.set_per_process_memory_fraction(min(1, (gib * 2**30 - (total - free)) / total))


def measure(case: Case, contender: Contender, device_type: str) -> dict[str, Any]:
    """Milliseconds and bytes. Every contender takes the same steps on the same data, so the losses compare."""
    device, on_gpu = torch.device(device_type), device_type == "cuda"
    torch.backends.cudnn.benchmark = not case.tiny
    if on_gpu and case.card_gib:
        cap_the_card(case.card_gib)
    model = case.make_model(device)
    data = itertools.cycle([case.make_batches(model.config, device, step) for step in range(DISTINCT_BATCHES)])
    loop = contender.build(model, case, device)
    stepper = Stepper(loop, device)
    step = loop.capture(stepper.step) if contender.graphed else stepper.step
    runs, steps_in_a_run, probes = (1, 1, 1) if case.tiny else (RUNS, STEPS_IN_A_RUN, PROBES)

    first_loss = step(next(data)).item()
    gc.collect()
    if on_gpu:  # what conversions, cuDNN's trials and autotuning took is no part of a step
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    for _ in range(WARM_UP_STEPS - 1):
        step(next(data))
    gc.freeze()

    calls_before, milliseconds = stepper.count_call(), []
    for _ in range(runs):
        start = stepper.now_idle()
        for _ in range(steps_in_a_run):
            step(next(data))
        milliseconds.append((stepper.now_idle() - start) * 1e3 / steps_in_a_run)
    if contender.graphed and on_gpu and stepper.count_call() > calls_before + 1:
        raise RuntimeError("the timed steps ran in Python, and were not replayed")

    # These steps are apart from the timed ones, because their waits keep the host from running ahead.
    stepper.probing = not contender.graphed
    probed: dict[str, list[float]] = {"host_ms": [], "update_ms": [], "update_host_ms": []}
    for _ in range(probes):
        start = stepper.now_idle()
        loss = step(next(data))
        host = time.perf_counter() - start
        if stepper.probing:
            reached, started, returned, done = stepper.marks
            host -= (started - reached) + (done - returned)
            probed["update_ms"].append(done - started)
            probed["update_host_ms"].append(returned - started)
        probed["host_ms"].append(host)

    losses = [first_loss, loss.item()]
    if not all(map(math.isfinite, losses)):
        raise RuntimeError(f"the loss went from {losses[0]} to {losses[1]}")
    figures = {"ms": statistics.median(milliseconds), "runs_ms": milliseconds, "losses": losses}
    figures |= {name: statistics.median(seconds) * 1e3 for name, seconds in probed.items() if seconds}
    if on_gpu:
        figures |= {"peak_bytes": torch.cuda.max_memory_allocated(), "reserved_bytes": torch.cuda.memory_reserved()}
    return figures
