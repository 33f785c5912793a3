"""The public class: arguments, docstrings and delegation."""

import copy
import itertools
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from functools import partial, wraps
from os import PathLike
from typing import Any, Literal, NoReturn, ParamSpec, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from . import _inspect
from ._assembly import Parts, build
from ._checkpoint import load, plain, save, stateful
from ._checkpoint.weights import load_weights
from ._hooks.autocast import autocast_of
from ._hooks.guard import STATE_IS_ELSEWHERE, NoState
from ._hooks.likeness import cast_like
from ._hooks.sharding import unshard
from ._plan.settings import DTYPE_NAMES, LossScale, one_of, read_limit
from ._plan.survey import TAKEN
from ._report import StepReport, norms_by_name
from ._torch.private import outside_compiler, phase, run_state_dict_hooks

_Scope = Literal["element", "parameter", "model"]
_Module = TypeVar("_Module", bound=nn.Module)
_P = ParamSpec("_P")
_Result = TypeVar("_Result")
_graphed_so_far = itertools.count()


class Optimizer(torch.optim.Optimizer):
    """Runs the whole training step for a model and its stock optimizer, on one rank or many.

    >>> model = torch.nn.Linear(4, 1)
    >>> opt = Optimizer(model, torch.optim.AdamW(model.parameters()), precision="bf16", max_grad_norm=1.0)
    >>> opt.minimize(model(torch.ones(2, 4)).square().mean()).skipped
    False

    Args:
        model: a module, or a list of modules.
        optimizer: a stock optimizer, or a list of them that share one norm, scale and decision to skip.
        precision: "fp32", "bf16" or "fp16", or the torch dtype.
        storage: "auto": each weight keeps the type that it came in, and a 16-bit one gets an exact fp32 master.
            "master": fp32 weights become 16-bit ones with masters too. "fp32": fp32 weights and autocast only.
            "stochastic": 16-bit weights, rounded stochastically, and no masters.
        keep_fp32: `fnmatch` patterns. A parameter so named stays fp32; a module also computes in fp32.
        output_dtype: what the model's 16-bit outputs are cast to. None leaves them.
        loss_scale: "auto" (dynamic for fp16, else none), a static number, a `LossScale`, or None.
        max_grad_norm: `step` clips to this global L2 norm, unless `clip_grad_norm` was called.
        zero_stage: 0 shards nothing, 1 the state, 2 accumulated gradients too, 3 weights too. By default 1 if
            possible, or 3 for a model that was given to `fully_shard`.
        shard_units: for stage 3, module classes or `fnmatch` patterns. Each match is gathered as one.
        init_weights: for a model on the meta device. It is called with the model once its memory exists.
        reduce_dtype: the gradients' type on the wire.
        bucket_mb: the size of a communication bucket.
        fuse_wgrad: whether linear layers write their weight gradient straight into the accumulator.
        overlap_gather: whether new weights travel during the next forward.
        update_scope: how much each optimizer must see at once. Known for the classes of `torch.optim`.
        moments: "fp32", or "packed" for AdamW's and Adam's two moments in 16 bits together, or SGD's in bf16.
        grad_dtype: None, or torch.bfloat16 to keep sums of gradients in bf16, rounded stochastically.
        offload: whether masters and optimizer state live in pinned host memory.
        autocast: False computes in 16-bit weights' own type, and casts the model's floating inputs to it.
        broadcast_buffers: whether every step gives all ranks the first one's persistent buffers, as DDP does.
        ema_decay: keeps a moving average of the masters: a number, or a function of the count of steps taken.
        skip_norm_above: a step whose gradient norm exceeds this is skipped.
        mesh: a `DeviceMesh` with named dimensions, or a list of them. By default all ranks are data-parallel.
        placements: for patterns of names, how tensors that were split by hand lie on the mesh.
        tied: tuples of names that are copies of one weight on different pipeline stages.
    """

    def __init__(
        self,
        model: nn.Module | Sequence[nn.Module],
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
        *,
        precision: str | torch.dtype,
        storage: str = "auto",
        keep_fp32: Sequence[str] = (),
        output_dtype: torch.dtype | None = torch.float32,
        loss_scale: Literal["auto"] | float | LossScale | None = "auto",
        max_grad_norm: float | None = None,
        zero_stage: int | None = None,
        shard_units: Sequence[str | type[nn.Module]] | None = None,
        init_weights: Callable[[Any], Any] | None = None,
        reduce_dtype: torch.dtype | None = None,
        bucket_mb: float | None = None,
        fuse_wgrad: bool | None = None,
        overlap_gather: bool = False,
        update_scope: _Scope | Sequence[_Scope | None] | None = None,
        moments: Literal["fp32", "packed"] = "fp32",
        grad_dtype: torch.dtype | None = None,
        offload: bool = False,
        autocast: bool = True,
        broadcast_buffers: bool = True,
        ema_decay: float | Callable[[int], float] | None = None,
        skip_norm_above: float | None = None,
        mesh: DeviceMesh | Sequence[DeviceMesh] | None = None,
        placements: Mapping[str, Mapping[str, Any]] | None = None,
        tied: Sequence[Sequence[str]] | None = None,
    ) -> None:
        arguments = {name: value for name, value in locals().items() if name != "self"}
        parts = build(arguments)
        self._itself = weakref.ref(self)  # Lightning runs these methods on an object that only forwards reads
        self._adopt(parts)
        first, *others = parts.plan.optimizers.stock
        # Not __init__, which would copy the groups: these are the stock optimizer's own, and stay live.
        groups = list(parts.plan.optimizers.groups) if others else first.param_groups
        super().__setstate__({"defaults": dict(first.defaults), "param_groups": groups})
        setattr(self, TAKEN, True)

    def _adopt(self, parts: Parts) -> None:
        self._live: Parts | None = parts
        self._on_drop = weakref.finalize(self, parts.let_go)
        self._on_drop.atexit = False
        parts.guard.watch_thawing(partial(_call_if_alive, weakref.WeakMethod(self._follow_thawing)), parts.undo)
        vars(self).update(parts.modes)  # trainers look for train and eval on schedule-free optimizers

    def _extend(self) -> None:
        parts = self._parts.extended()
        self._on_drop.detach()
        (self._itself() or self)._adopt(parts)

    def _follow_thawing(self) -> None:
        """Between steps, begin to train what has been unfrozen. Then this is collective."""
        parts = self._parts
        if parts.guard.follows_thawing and parts.guard.thawed() and parts.entry.is_between_steps():
            parts.entry.meet("the first call after unfreezing", parts.entry.to_read)
            self._extend()

    @property
    def _parts(self) -> Parts:
        if self._live is None:
            raise RuntimeError("This halfstep.Optimizer was unwrapped. Use the stock optimizer, or wrap it again.")
        return self._live

    @property
    def state(self) -> Any:
        return NoState()

    @state.setter
    def state(self, _: Any) -> None:
        raise RuntimeError(STATE_IS_ELSEWHERE)

    @property
    def precision(self) -> str:
        return DTYPE_NAMES[self._parts.plan.settings.precision]

    @property
    def storage(self) -> str:
        return self._parts.plan.settings.storage

    @property
    def last_step(self) -> StepReport | None:
        """What the last step did: `.skipped`, `.reason`, `.grad_norm`, `.loss` and more. None before the first step."""
        return self._parts.step.reports.last

    @property
    def skip_norm_above(self) -> float | None:
        """A step whose `grad_norm` exceeds this is skipped. Set it alike on every rank."""
        return self._parts.store.counters.skip_norm_above

    @skip_norm_above.setter
    def skip_norm_above(self, limit: float | None) -> None:
        self._parts.store.counters.skip_norm_above = None if limit is None else read_limit("skip_norm_above", limit)

    @property
    def loss_scale(self) -> float:
        """The scale of the next backward."""
        return float(self._parts.store.counters.scale)

    @outside_compiler
    def backward(self, loss: Tensor, *, weight: float | Tensor | None = None, sync: bool = True, **kw: Any) -> None:
        """Scale the loss, backpropagate, and accumulate in fp32. Other keywords go to `Tensor.backward`.

        A step uses the sum over calls, averaged over data-parallel ranks. With `weight` it uses
        `sum(weight * grad) / sum(weight)` over all calls on all ranks. `sync=False` keeps the gradient local.
        """
        if unknown := kw.keys() - {"gradient", "retain_graph", "create_graph", "inputs"}:
            raise TypeError(f"backward takes weight, sync and the keywords of Tensor.backward, not {min(unknown)!r}.")
        sync = one_of("sync", bool(sync) if isinstance(sync, np.bool_) else sync, (True, False))
        if isinstance(gradient := kw.get("gradient"), Tensor) and gradient.numel() == 1:
            kw["gradient"] = gradient.reshape(())  # as the loss will be
        if "inputs" in kw:
            kw["inputs"] = self._parts.gathering.as_gathered(kw["inputs"])
        if not self._parts.plan.gathers:  # FSDP2 is halfway through its pass
            self._follow_thawing()
        window = self._parts.window
        self._parts.homes.require()
        window.prepare()
        with torch.enable_grad():  # Tensor.backward works under no_grad too
            scaled = window.losses.weigh(loss, weight)
        with phase("halfstep.backward"), window.backward(sync):
            try:
                if scaled.requires_grad:  # a rank with nothing to learn from contributes zeros
                    scaled.backward(**kw)
            except BaseException:
                window.losses.retract()
                raise

    @outside_compiler
    def skip(self) -> None:
        """Void this step on all ranks. One rank may call it alone, and must then call `step` like the others.

        It takes the place of a backward that has just failed, or that this rank does not run: at `zero_stage=2`, of
        each. It allocates nothing.
        """
        self._parts.store.require_unparked()
        self._parts.window.skip()

    def no_sync(self) -> AbstractContextManager[None]:
        """Within, every backward keeps its gradient local."""
        return self._parts.window.no_sync()

    def scale(self, loss: Tensor) -> Tensor:
        """The loss times the loss scale, for code that calls `.backward()` or `autograd.grad` itself."""
        if not isinstance(loss, Tensor):
            raise TypeError(f"scale takes the loss as a tensor, not {type(loss).__name__}.")
        if not self._parts.plan.gathers:
            self._follow_thawing()
        return self._parts.window.scale(loss)

    @outside_compiler
    def clip_grad_norm(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """Clip this step's gradient by `min(1, max_norm / (norm + 1e-6))`, and return `norm`. Collective.

        Groups with their own "clip_grad_norm" take no part.
        """
        limit = read_limit("max_norm", max_norm)
        order = read_limit("norm_type", math.inf if norm_type == "inf" else norm_type)
        return self._parts.step.clip(limit, order, self.param_groups)

    @outside_compiler
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Finish the reduction, update or skip, move the loss scale, and consume the gradients. Collective."""
        self._follow_thawing()
        return self._parts.step.take(closure, self.param_groups)

    @outside_compiler
    def minimize(self, loss: Tensor, *, weight: float | Tensor | None = None) -> StepReport:
        """`backward`, then `step`. Returns `last_step`. Collective."""
        self._parts.step.require(closure=None)
        if not self._parts.plan.gathers:
            self._follow_thawing()
        with self._parts.entry.before_step():
            self.backward(loss, weight=weight)
        self.step()
        assert self.last_step is not None
        return self.last_step

    @outside_compiler
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discard what has been accumulated. With `set_to_none=False`, a gradient of zeros stays."""
        self._parts.window.holdings.zero_grad(set_to_none)

    def graphed(self, fn: Callable[_P, _Result]) -> Callable[_P, _Result]:
        """`fn`, which takes tensors and runs whole steps, sped up: on CUDA it replays as one graph. Collective.

        Each call is exactly one call of `fn`. If it cannot be captured, a warning says why and it runs as it is.
        """
        if not callable(fn):
            raise TypeError(f"graphed takes a function that runs whole steps, not {type(fn).__name__}.")
        if self._parts.plan.gathers:
            raise ValueError(
                "graphed does not work with zero_stage=3, where FSDP2 frees and allocates the weights in every "
                "forward. Call the function as it is, or use a lower stage."
            )
        serial = next(_graphed_so_far)

        @wraps(fn, updated=())
        def call(*args: _P.args, **kwargs: _P.kwargs) -> _Result:
            self._follow_thawing()
            return self._parts.graphs.call(self, serial, fn, args, kwargs)

        return call

    def autocast(self) -> AbstractContextManager[Any]:
        """The context that the model's forward runs in, for losses and direct calls of submodules."""
        return autocast_of(self._parts.plan)

    def cast_like(self, module: _Module) -> _Module:
        """Give another model, such as a teacher, the wrapped one's weight types and autocast. Returns it."""
        cast_like(self._parts.plan, module)
        return module

    @torch.no_grad()
    def full_grad(self, p: Tensor) -> Tensor | None:
        """The whole fp32 gradient, unscaled, averaged and not clipped; None if unused. Collective."""
        plan, store, step = self._parts.plan, self._parts.store, self._parts.step
        p = self._parts.gathering.shard_of(p)
        param, name = plan.trained.get(id(p)), plan.name_of(p)
        # Pipeline stages ask about different parameters, so only their first question may involve the whole job.
        if plan.topology.same_names or not self._parts.window.holdings.settled:
            step.reduce(f"full_grad({plan.shared_name(name)})", self.param_groups)
        if param is None or step.reduced is None or not step.reduced.used[param.role.index]:
            return None
        return store.whole(store.sums[param.arena].read(param)).mul_(step.reduced.unscale.float())

    @torch.no_grad()
    def full_param(self, p: Tensor) -> Tensor:
        """A copy of the whole fp32 master weight. Collective among the ranks that hold `p`."""
        p = self._parts.gathering.shard_of(p)
        param, store = self._parts.entry.ask_about("full_param", p), self._parts.store
        return store.whole_frozen(store.plan.name_of(p)) if param is None else store.whole(store.master(param))

    @torch.no_grad()
    def full_state(self, p: Tensor) -> dict[str, Any]:
        """A copy of the optimizer's state for `p`, as whole fp32 tensors. Collective among the ranks that hold `p`."""
        param = self._parts.entry.ask_about("full_state", self._parts.gathering.shard_of(p))
        return {} if param is None else plain.whole_state(self._parts.store, param)

    def grad_norms(self) -> dict[str, float]:
        """The L2 norm of each used parameter's gradient; after `step`, of those it consumed. Collective."""
        reduced, last = self._parts.step.reduce("grad_norms", self.param_groups), self.last_step
        if last is not None and not reduced.used.any():
            return last._norms()
        names = self._parts.plan.topology.trained
        return norms_by_name(names, reduced.used, reduced.totals.squares.cpu().numpy(), float(reduced.unscale))

    def temporary_weights(self) -> AbstractContextManager[None]:
        """A context on whose exit whatever was done to the weights is undone exactly. Call it on every rank.

        Gradients that are made inside stay. `step` inside is an error.
        """
        return self._parts.entry.temporary_weights()

    def ema_weights(self) -> AbstractContextManager[None]:
        """As `temporary_weights`, with the average of `ema_decay` in the model. Collective."""
        return self._parts.entry.ema_weights()

    def parked(self, *, weights: bool = False) -> AbstractContextManager[None]:
        """A context in which masters, state, gradients and, if asked, weights have left the GPU. Collective."""
        return self._parts.entry.parked(weights)

    def wait_for_params(self) -> None:
        """With `overlap_gather`, wait until all new weights are in."""
        self._parts.gather.wait()

    def check_replicas(self) -> None:
        """Raise, naming parameters and ranks, if copies that should be equal are not. Collective."""
        self._parts.entry.meet("check_replicas", self._parts.entry.to_read)
        _inspect.check_replicas(self._parts.store)

    def summary(self) -> str:
        """Bytes on this rank by kind, bytes sent per step, and which kernels run and why."""
        return self._parts.summary()

    def save(
        self, path: str | PathLike[str], *, extra: Any = None, trainable_only: bool = False, wait: bool = True
    ) -> Future[None] | None:
        """Write weights, buffers, masters, state and loss scale, atomically. Collective.

        `extra` is kept per rank and returned by `load`. With `wait=False`, returns a future.
        """
        self._follow_thawing()
        entry = self._parts.entry
        entry.meet("save", partial(entry.between_steps, "save"), self._check, checks_copies=True)
        return save.save(self._parts.store, path, extra, trainable_only, wait)

    def load(self, path: str | PathLike[str]) -> Any:
        """Resume from `save`, on any layout, whole or not at all. Returns `extra`. Collective."""
        self._follow_thawing()
        parts = self._parts
        parts.entry.meet("load", partial(parts.entry.outside_temporary, "load"), self._check)

        def finish() -> None:
            parts.window.close()  # any gradients belong to the old weights
            parts.window.holdings.placeholders.hide(parts.plan.params)
            parts.updater.publish_all()

        extra = load.load(parts.store, path, finish)
        parts.unfilled.review()
        return extra

    def load_weights(self, path: str | PathLike[str]) -> None:
        """Fill the model from a safetensors file or a Hugging Face folder. A rank reads what it holds. Collective.

        The optimizer's state stays as it is.
        """
        self._follow_thawing()
        parts = self._parts
        parts.entry.meet("load_weights", partial(parts.entry.between_steps, "load_weights"), self._check)
        load_weights(parts.store, path, parts.updater.publish_all)
        parts.unfilled.review()

    def state_dict(self) -> dict[str, Any]:
        """This rank's part of the state, masters included, for `torch.distributed.checkpoint`."""
        run_state_dict_hooks(self, "state_dict_pre")
        self._parts.entry.outside_average()
        self._parts.entry.to_read()
        return run_state_dict_hooks(self, "state_dict_post", stateful.state_dict(self._parts.store))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take what `state_dict` or `export(optimizer_state=True)` gave, or a stock optimizer's state dict."""
        self._follow_thawing()
        parts = self._parts
        given = run_state_dict_hooks(self, "load_state_dict_pre", copy.copy(state_dict))
        parts.entry.outside_temporary("load_state_dict")
        self._check()
        if not (isinstance(given, Mapping) and "halfstep" in given):
            stateful.load_stock_state_dict(parts.store, given)
        elif parts.store.counters.scales and parts.window.has_gradients():
            raise RuntimeError("load_state_dict would change the loss scale under gradients. Call zero_grad() first.")
        else:
            stateful.load_state_dict(parts.store, given)
            parts.edits.mark_written()
        parts.after_own_code()
        run_state_dict_hooks(self, "load_state_dict_post")

    def export(
        self,
        *,
        dtype: torch.dtype = torch.float32,
        trainable_only: bool = False,
        rank0_only: bool = True,
        clean_names: bool = True,
        optimizer_state: bool = False,
        ema: bool = False,
    ) -> dict[str, Any]:
        """The model's plain `state_dict`, from the masters, on the CPU. Collective.

        With `clean_names=False`, keys keep what `torch.compile` and other wrappers add to them.
        `optimizer_state=True` gives this wrapper's state dict instead, whole, for `load_state_dict` on any layout.
        `ema=True` gives the average of `ema_decay` in place of the masters.
        """
        options = plain.Export(dtype, trainable_only, rank0_only, clean_names, optimizer_state, ema)
        if optimizer_state is True:
            self._follow_thawing()
        entry, run_hooks = self._parts.entry, partial(run_state_dict_hooks, self, "state_dict_pre")
        entry.meet(repr(options).replace("Export", "export"), partial(entry.to_export, options, run_hooks))
        store, keeps = self._parts.store, self._parts.plan.rank == 0 or not rank0_only
        whole = plain.export_state(store, keeps) if optimizer_state else plain.export_weights(store, options, keeps)
        return run_state_dict_hooks(self, "state_dict_post", whole) if optimizer_state and whole else whole

    def unwrap(
        self, *, keep_state: bool | Literal["sharded"] = True, widen_frozen: bool = True, on_cpu: bool = False
    ) -> tuple[Any, Any]:
        """Give back the model, plain and fp32, and the stock optimizer holding the full state. Collective.

        `keep_state=False` drops the state, and "sharded" leaves each rank's part on the host, for a later wrapper.
        With `widen_frozen=False`, frozen weights get the type that they came in.
        With `on_cpu=True`, trained weights and state are put together on the CPU. Frozen weights stay put.
        """
        parts = self._parts
        check = partial(parts.entry.to_unwrap, keep_state, widen_frozen, on_cpu)
        parts.entry.meet(f"unwrap(keep_state={keep_state}, widen_frozen={widen_frozen}, on_cpu={on_cpu})", check)
        taken = plain.Plain(parts.store, keep_state, on_cpu)  # running out of memory here loses nothing
        parts.store.teams.close()
        self._on_drop.detach()
        parts.undo.run(lasting_too=True)
        (self._itself() or self)._live = None
        taken.hand_over(widen_frozen)
        unshard(parts.plan, on_cpu)
        return parts.plan.model.given, parts.plan.optimizers.given

    def attach(self, schedule: Any, *, weight_fn: Callable[[Any], float | Tensor] | None = None) -> None:
        """Hand a `torch.distributed.pipelining` schedule its loss scaling and reduction. Collective.

        Honours its `scale_grads`; `weight_fn(target)` weights micro-batches instead.
        """
        self._parts.attach(schedule, weight_fn)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Train more of the model's parameters, from the next step on. Collective.

        Of several stock optimizers, the last one takes the group.
        """
        entry, stock = self._parts.entry, self._parts.plan.optimizers.stock[-1]
        count = len(stock.param_groups)
        checks = [partial(check, "add_param_group") for check in (entry.outside_step, entry.between_steps)]
        try:
            entry.meet("add_param_group", *checks, entry.to_read, partial(stock.add_param_group, param_group))
            self._extend()
        except Exception:
            del stock.param_groups[count:]
            raise
        if self.param_groups is not stock.param_groups:
            self.param_groups.extend(stock.param_groups[count:])

    def __getstate__(self) -> NoReturn:
        raise RuntimeError("A halfstep.Optimizer cannot be pickled or copied. Use opt.save(path).")

    def _check(self) -> None:
        self._parts.entry.to_reduce(self.param_groups)


def _call_if_alive(method: weakref.WeakMethod) -> None:
    if alive := method():
        alive()
