"""Whether a call of a graphed function runs eagerly, is captured, or is replayed.

Each rank numbers the situations that it is called in, and the ranks exchange those numbers. All that follows depends
only on what they have exchanged, so they always do the same thing, and their graphs hold the same collectives.
"""

import gc
import itertools
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from .._checks import Checks
from .._distributed.message import Script
from .._grads.accumulation import Accumulation
from .._optim.gather import Gather
from .._plan.optimizers import fused_state_keys, host_options
from .._precision.edits import Edits
from .._step import Step
from .._store.store import Store
from .._utils.private import leaves, note_step, step_hook_keys
from .._utils.signals import holding_signals
from .._utils.tape import Tape
from .capture import before_groups_end
from .replay import Call, Replay
from .snapshot import Situation, Snapshot, Watcher, first_difference, host_generators

WARM_UP_CALLS = 2  # the first compiles and allocates; the second is as every later one
MOST_GRAPHS = 8
STALE_AFTER = 100  # calls without a replay, after which a graph makes room for another
_REMEMBERED, _PATIENCE = 64, 30  # situations; and eager calls in a row, before a warning
_graphed_so_far = itertools.count()
_FORGET, _NOT_NOW, _FIRST_NUMBER = 1, 2, 3  # what a rank says in place of a situation's number
_TRY_AGAIN = "the call before raised an error"


@dataclass
class _Trial:
    """What is known of one situation on all ranks."""

    calls: int = 0
    last_call: int = 0
    replay: Replay | None = None
    given_up: bool = False
    # From this rank's last eager call.
    obstacle: str | None = None
    script: Script = field(default_factory=list)
    upload_bytes: int = 0


class Graphs:
    def __init__(
        self, store: Store, accumulation: Accumulation, gather: Gather, edits: Edits, checks: Checks, step: Step
    ) -> None:
        self._store, self._plan, self._accumulation, self._gather = store, store.plan, accumulation, gather
        self._edits, self._checks, self._reports = edits, checks, step.reports
        self._numbers: OrderedDict[tuple[Situation, bytes], int] = OrderedDict()
        self._next_number = itertools.count(_FIRST_NUMBER)
        self._trials: dict[tuple[int, ...], _Trial] = {}
        self._situation = self._before = Snapshot(), Snapshot()  # of this call, and of the one before
        self._watcher: Watcher | None = None
        self._calls = self._eager_in_a_row = 0
        self._running = self._lost = False
        self._said: set[str] = set()
        self._stream: Any = None
        self._pool: Any = None  # the memory that the graphs share

    def admit(self, fn: Any) -> int:
        """Returns the number by which all ranks know the function."""
        if not callable(fn):
            raise TypeError(f"graphed takes a function that runs whole steps, not {type(fn).__name__}.")
        if self._plan.gathers:
            raise ValueError(
                "graphed does not work with zero_stage=3, where FSDP2 frees and allocates the weights in every "
                "forward. Call the function as it is, or use a lower stage."
            )
        return next(_graphed_so_far)

    def call(self, wrapper: Any, serial: int, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._plan.device.type != "cuda" or self._running or torch.cuda.is_current_stream_capturing():
            return fn(*args, **kwargs)
        call = Call(args, kwargs)
        look = partial(self._look, wrapper, serial, fn, call)
        trial = self._trial_for(self._checks.agree_on(partial(self._number, look), _NOT_NOW, wrapper.param_groups))
        with self._calling():
            if trial and not (trial.replay or trial.given_up) and trial.calls > WARM_UP_CALLS:
                self._capture(trial, fn, call, look)
            if trial and trial.replay:
                return self._replay(trial.replay, wrapper, call)
            self._count_eager_call()
            if trial and not trial.given_up and trial.calls == WARM_UP_CALLS:
                return self._rehearse(trial, fn, call, look)
            return fn(*call.args, **call.kwargs)

    @contextmanager
    def _calling(self) -> Iterator[None]:
        """A graph would read a cached cast for ever. Compiled code checks that setting, so warming up has it too."""
        cached, self._running = torch.is_autocast_cache_enabled(), True
        torch.set_autocast_cache_enabled(False)
        torch.clear_autocast_cache()
        try:
            yield
        finally:
            self._running = False
            torch.set_autocast_cache_enabled(cached)

    def clear(self) -> None:
        """Free the graphs. The other ranks follow at the next call."""
        self._lost |= bool(self._trials)
        for replay in self._replays():
            replay.graph.reset()
        self._trials = {}
        before_groups_end.discard(self.clear)

    def describe(self) -> list[str]:
        causes = "".join(f"; some calls run eagerly, because {cause}" for cause in sorted(self._said))
        return [f"graphs: {len(self._replays())} captured, of at most {MOST_GRAPHS}{causes}"] if self._calls else []

    # Which situation this is

    def _look(self, wrapper: Any, serial: int, fn: Callable[..., Any], call: Call) -> Situation:
        optimizers = self._plan.optimizers
        options = [(one, group) for one in optimizers.stock for group in one.param_groups]
        values = leaves([[value for key, value in group.items() if key != "params"] for _, group in options])
        settings = {
            "the function": serial,
            "no_sync": self._accumulation.synced,
            "the grad mode": torch.is_grad_enabled(),
            "autocast": torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
            "the precision of matmul": torch.backends.cuda.matmul.fp32_precision,
            "deterministic algorithms": torch.are_deterministic_algorithms_enabled(),
            "the optimizer's hooks": repr([step_hook_keys(one) for one in (wrapper, *optimizers.stock)]),
            "options that are tensors": repr([v.data_ptr() for v in values if isinstance(v, Tensor) and v.is_cuda]),
            "the optimizer's state": repr([fused_state_keys(*pair) for pair in options if self._is_fused()]),
            "the optimizer's options": repr([host_options(*pair) for pair in options if self._is_fused()]),
        }
        self._watcher = self._watcher or Watcher(self._plan.model.given)
        return self._watcher.look(fn, call.describe() | settings, (wrapper, *optimizers.stock))

    def _number(self, look: Callable[[], Situation]) -> int:
        if self._lost:
            return _FORGET
        if self._accumulation.has_gradients():
            return _NOT_NOW
        self._before, self._situation = self._situation, look()
        key = self._situation, self._accumulation.idle_gradients
        number = self._numbers[key] = self._numbers.pop(key, 0) or next(self._next_number)
        if len(self._numbers) > _REMEMBERED:
            self._numbers.popitem(last=False)
        return number

    def _trial_for(self, numbers: tuple[int, ...]) -> _Trial | None:
        self._calls += 1
        if _FORGET in numbers:
            self.clear()
            self._lost = False
        if min(numbers) < _FIRST_NUMBER:
            return None
        trial = self._trials[numbers] = self._trials.pop(numbers, _Trial())  # the newest comes last
        trial.calls, trial.last_call = trial.calls + 1, self._calls
        if len(self._trials) > _REMEMBERED:
            del self._trials[next(key for key, one in self._trials.items() if not one.replay)]
        return trial

    # The three ways to make a call

    def _rehearse(self, trial: _Trial, fn: Callable[..., Any], call: Call, look: Callable[[], Situation]) -> Any:
        """An eager call that is watched for whatever it does on the host, which a replay would leave out."""
        # Torch keeps no list of an optimizer's schedulers.
        schedulers = [one for one in gc.get_objects() if issubclass(type(one), LRScheduler)]

        def options() -> list[Any]:
            values = leaves([[v for k, v in group.items() if k != "params"] for group in self._plan.optimizers.groups])
            on_host = [repr(value) for value in values if not (isinstance(value, Tensor) and value.is_cuda)]
            return on_host + [getattr(one, "last_epoch", None) for one in schedulers]

        before, generators = options(), host_generators()
        steps, uploaded = self._store.counters.steps, Tape.bytes_so_far
        trial.obstacle, trial.script = _TRY_AGAIN, []
        with self._accumulation.messenger.recording(trial.script):
            result = fn(*call.args, **call.kwargs)
        trial.upload_bytes, trial.obstacle = Tape.bytes_so_far - uploaded, None
        self._gather.wait()
        if self._store.counters.steps == steps or self._accumulation.has_gradients():
            trial.obstacle = "it does not run whole steps. Call opt.step() or opt.minimize() within it, last"
        elif self._store.counters.steps > steps + 1 and callable(self._plan.settings.ema_decay):
            trial.obstacle = "it takes several steps, and ema_decay needs to know of each before the next. Take one"
        elif options() != before:
            trial.obstacle = "it steps a scheduler or sets an option. Do that between the calls"
        elif drawn := [name for name, state in host_generators().items() if state != generators[name]]:
            trial.obstacle = f"it draws from {drawn[0]}. Draw on the GPU, or pass the numbers in as a tensor"
        else:
            trial.obstacle = self._changes(look)
        return result

    def _capture(self, trial: _Trial, fn: Callable[..., Any], call: Call, look: Callable[[], Situation]) -> None:
        self._accumulation.close()
        if not self._make_room():
            return self._say(f"there are {MOST_GRAPHS} graphs already. Pad the batches to fewer shapes")
        host, replay, rounds = self._store.process_groups.host, None, self._accumulation.rounds_begun
        cause = self._obstacle() or call.obstacle(self._plan.device) or trial.obstacle
        if not any(host.gather_objects(cause)):  # NCCL wants all ranks to capture, or none
            try:
                replay = Replay(call, self._plan.device, trial.upload_bytes)
                self._stream = self._stream or torch.cuda.Stream(self._plan.device)
                in_use = any(one.graph.pool() == self._pool for one in self._replays())
                self._pool = self._pool if in_use else torch.cuda.graph_pool_handle()
                with self._leaving_no_trace():
                    replay.capture(partial(self._run_captured, fn, trial.script), self._stream, self._pool)
                cause = self._changes(look)
            except Exception as error:
                cause, self._pool = _cause_of(error), None  # torch may still be recording to that pool
        replies = host.gather_objects((cause, self._accumulation.rounds_begun - rounds))
        causes = [cause for cause, _ in replies if cause]
        if not causes and len({count for _, count in replies}) > 1:
            causes = ["ranks run different numbers of backward passes in it"]
        if causes and replay and replay.graph:
            replay.graph.reset()
        if not causes:
            trial.replay = replay
            if self._plan.nccl:
                before_groups_end.add(self.clear)
        elif _TRY_AGAIN in causes:
            trial.calls = WARM_UP_CALLS
        else:
            trial.given_up = True
            self._say(cause or f"on another rank {causes[0]}")

    def _replay(self, replay: Replay, wrapper: Any, call: Call) -> Any:
        self._eager_in_a_row = 0
        self._accumulation.close()
        earlier = len(self._reports.unseen)
        with holding_signals(), torch.no_grad(), self._store.counters.changing("a step"):
            result = replay.launch(call)
        for optimizer in (wrapper, *self._plan.optimizers.stock):
            note_step(optimizer)
        self._reports.deliver(but_last=len(self._reports.unseen) - earlier)  # only now, or the GPU would stand idle
        return result

    # Capturing

    def _run_captured(self, fn: Callable[..., Any], script: Script, args: Any, kwargs: Any) -> Any:
        with self._accumulation.captured(script):
            try:
                result = fn(*args, **kwargs)
            finally:
                self._gather.wait()  # every stream must have come back by the end
            self._edits.refuse_in_graph()
            if script or self._accumulation.has_gradients():
                raise RuntimeError("it did not do the same as in the call before")
            return result

    @contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        """Nothing has happened on the device, and no buffer may pass between a graph and the eager steps."""
        last = self._reports.last
        self._store.pool.empty()
        try:
            with torch.cuda.stream(self._stream):
                self._accumulation.hooks.move_to_this_stream()
            yield
        finally:
            self._reports.last, self._store.counters.torn = last, None
            self._gather.forget()
            self._accumulation.hooks.move_to_this_stream()
            self._store.pool.empty()
            self._store.pool.reserve()

    def _obstacle(self) -> str | None:
        if not self._is_fused():
            return "only AdamW, Adam, SGD and Muon take a step without waiting for the GPU"
        if len(self._plan.hosts) > 1 and not self._plan.nccl:
            return "only NCCL's collectives can be captured"
        return None

    def _changes(self, look: Callable[[], Situation]) -> str | None:
        name = first_difference(self._situation, look())
        return name and f"it changes {name!r} in Python. Do that between the calls"

    def _make_room(self) -> bool:
        if len(self._replays()) < MOST_GRAPHS:
            return True
        key, oldest = next((key, trial) for key, trial in self._trials.items() if trial.replay)
        if is_stale := self._calls - oldest.last_call > STALE_AFTER:
            del self._trials[key]
        return is_stale

    def _is_fused(self) -> bool:
        return all(map(self._plan.optimizers.is_fused, range(len(self._plan.optimizers.stock))))

    def _replays(self) -> list[Replay]:
        return [trial.replay for trial in self._trials.values() if trial.replay]

    def _count_eager_call(self) -> None:
        self._eager_in_a_row += 1
        if self._eager_in_a_row == _PATIENCE and not self._said:
            name = first_difference(self._before, self._situation)
            self._say(
                f"{name!r} keeps changing. Pad batches to a few shapes, and pass other values in as tensors"
                if name
                else "gradients are waiting when it is called, or what another rank passes to it keeps changing"
            )

    def _say(self, cause: str) -> None:
        if cause not in self._said:
            self._said.add(cause)
            warnings.warn(
                f"The graphed function runs without a graph, because {cause}. Results are the same, only slower.",
                RuntimeWarning,
                stacklevel=5,
            )


def _cause_of(error: Exception) -> str:
    headline = str(error).strip().partition("\n")[0].rstrip(".")
    if headline.startswith("it "):
        return headline
    if "synchroniz" in headline:
        headline += ". Leave .item(), printing, and tests of a tensor's value until after the call"
    if "recompile" in headline:
        return "torch.compile would compile it again during the capture, where it takes another branch or input"
    return f"capturing it raised {type(error).__name__}: {headline}"
