"""The public class: arguments, docstrings and delegation."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from functools import partial, wraps
from os import PathLike
from typing import Any, Literal, NoReturn, ParamSpec, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from . import _backward, _contexts, _inspect, _replicas, _saving, _summary
from ._checkpoint.export import Export
from ._engine import Engine, build
from ._optim.guard import STATE_IS_ELSEWHERE, NoState
from ._plan.settings import DTYPE_NAMES, read_limit
from ._plan.validate import TAKEN
from ._precision.autocast import autocast_of
from ._precision.cast_like import cast_like
from ._precision.loss_scale import LossScale
from ._report import StepReport
from ._utils.private import outside_compiler

_Scope = Literal["element", "parameter", "model"]
_Module = TypeVar("_Module", bound=nn.Module)
_P = ParamSpec("_P")
_Result = TypeVar("_Result")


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
        offload_gradients: whether gradients leave for pinned host memory too, during backward. It implies `offload`,
            and on several data-parallel ranks needs `zero_stage` 2 or 3.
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
        offload_gradients: bool = False,
        autocast: bool = True,
        broadcast_buffers: bool = True,
        ema_decay: float | Callable[[int], float] | None = None,
        skip_norm_above: float | None = None,
        mesh: DeviceMesh | Sequence[DeviceMesh] | None = None,
        placements: Mapping[str, Mapping[str, Any]] | None = None,
        tied: Sequence[Sequence[str]] | None = None,
    ) -> None:
        arguments = {name: value for name, value in locals().items() if name != "self"}
        engine = build(arguments)
        self._itself = weakref.ref(self)  # Lightning runs these methods on an object that only forwards reads
        self._live: Engine | None = None
        self._on_drop = weakref.finalize(self, lambda: None)
        self._adopt(engine)
        first, *others = engine.plan.optimizers.stock
        # Not __init__, which would copy the groups: these are the stock optimizer's own, and stay live.
        groups = list(engine.plan.optimizers.groups) if others else first.param_groups
        super().__setstate__({"defaults": dict(first.defaults), "param_groups": groups})
        setattr(self, TAKEN, True)

    def _adopt(self, engine: Engine | None) -> None:
        itself = self._itself() or self
        itself._on_drop.detach()
        itself._live = engine
        if engine:
            itself._on_drop = weakref.finalize(itself, engine.let_go)
            itself._on_drop.atexit = False
            follow = partial(_call_if_alive, weakref.WeakMethod(itself._up_to_date))
            engine.guard.frozen.watch(follow, engine.undo)
            vars(itself).update(engine.modes)  # trainers look for train and eval on schedule-free optimizers

    def _up_to_date(self) -> Engine:
        """Between steps, begin to train what has been unfrozen. Then this is collective."""
        if extended := self._engine.with_unfrozen():
            self._adopt(extended)
        return self._engine

    def _for_backward(self) -> Engine:
        return self._engine if self._engine.plan.gathers else self._up_to_date()  # FSDP2 is halfway through its pass

    @property
    def _engine(self) -> Engine:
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
        return DTYPE_NAMES[self._engine.plan.settings.precision]

    @property
    def storage(self) -> str:
        return self._engine.plan.settings.storage

    @property
    def last_step(self) -> StepReport | None:
        """What the last step did: `.skipped`, `.reason`, `.grad_norm`, `.loss` and more. None before the first step."""
        return self._engine.step.reports.last

    @property
    def skip_norm_above(self) -> float | None:
        """A step whose `grad_norm` exceeds this is skipped. Set it alike on every rank."""
        return self._engine.store.counters.skip_norm_above

    @skip_norm_above.setter
    def skip_norm_above(self, limit: float | None) -> None:
        self._engine.store.counters.skip_norm_above = None if limit is None else read_limit("skip_norm_above", limit)

    @property
    def loss_scale(self) -> float:
        """The scale of the next backward."""
        return float(self._engine.store.counters.loss_scale.value)

    @outside_compiler
    def backward(self, loss: Tensor, *, weight: float | Tensor | None = None, sync: bool = True, **kw: Any) -> None:
        """Scale the loss, backpropagate, and accumulate in fp32. Other keywords go to `Tensor.backward`.

        A step uses the sum over calls, averaged over data-parallel ranks. With `weight` it uses
        `sum(weight * grad) / sum(weight)` over all calls on all ranks. `sync=False` keeps the gradient local.
        """
        _backward.backward(self._for_backward(), loss, weight, sync, kw)

    @outside_compiler
    def skip(self) -> None:
        """Void this step on all ranks. One rank may call it alone, and must then call `step` like the others.

        It takes the place of a backward that has just failed, or that this rank does not run: at `zero_stage=2`, of
        each. It allocates nothing.
        """
        _backward.skip(self._engine)

    def no_sync(self) -> AbstractContextManager[None]:
        """Within, every backward keeps its gradient local."""
        return self._engine.accumulation.no_sync()

    def scale(self, loss: Tensor) -> Tensor:
        """The loss times the loss scale, for code that calls `.backward()` or `autograd.grad` itself."""
        return self._for_backward().accumulation.scale(loss)

    @outside_compiler
    def clip_grad_norm(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """Clip this step's gradient by `min(1, max_norm / (norm + 1e-6))`, and return `norm`. Collective.

        Groups with their own "clip_grad_norm" take no part.
        """
        return self._engine.step.clip(max_norm, norm_type, self.param_groups)

    @outside_compiler
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Finish the reduction, update or skip, move the loss scale, and consume the gradients. Collective."""
        return self._up_to_date().step.take(closure, self.param_groups)

    @outside_compiler
    def minimize(self, loss: Tensor, *, weight: float | Tensor | None = None) -> StepReport:
        """`backward`, then `step`. Returns `last_step`. Collective."""
        self._engine.step.require(closure=None)
        with self._for_backward().checks.before_step():
            self.backward(loss, weight=weight)
        self.step()
        assert self.last_step is not None
        return self.last_step

    @outside_compiler
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discard what has been accumulated. With `set_to_none=False`, a gradient of zeros stays."""
        self._engine.accumulation.param_grads.zero_grad(set_to_none)

    def graphed(self, fn: Callable[_P, _Result]) -> Callable[_P, _Result]:
        """`fn`, which takes tensors and runs whole steps, sped up: on CUDA it replays as one graph. Collective.

        Each call is exactly one call of `fn`. If it cannot be captured, a warning says why and it runs as it is.
        """
        serial = self._engine.graphs.admit(fn)

        @wraps(fn, updated=())
        def call(*args: _P.args, **kwargs: _P.kwargs) -> _Result:
            return self._up_to_date().graphs.call(self, serial, fn, args, kwargs)

        return call

    def autocast(self) -> AbstractContextManager[Any]:
        """The context that the model's forward runs in, for losses and direct calls of submodules."""
        return autocast_of(self._engine.plan)

    def cast_like(self, module: _Module) -> _Module:
        """Give another model, such as a teacher, the wrapped one's weight types and autocast. Returns it."""
        cast_like(self._engine.plan, module)
        return module

    @torch.no_grad()
    def full_grad(self, p: Tensor) -> Tensor | None:
        """The whole fp32 gradient, unscaled, averaged and not clipped; None if unused. Collective."""
        return _inspect.full_grad(self._engine, p, self.param_groups)

    @torch.no_grad()
    def full_param(self, p: Tensor) -> Tensor:
        """A copy of the whole fp32 master weight. Collective among the ranks that hold `p`."""
        return _inspect.full_param(self._engine, p)

    @torch.no_grad()
    def full_state(self, p: Tensor) -> dict[str, Any]:
        """A copy of the optimizer's state for `p`, as whole fp32 tensors. Collective among the ranks that hold `p`."""
        return _inspect.full_state(self._engine, p)

    def grad_norms(self) -> dict[str, float]:
        """The L2 norm of each used parameter's gradient; after `step`, of those it consumed. Collective."""
        return _inspect.grad_norms(self._engine, self.param_groups)

    def temporary_weights(self) -> AbstractContextManager[None]:
        """A context on whose exit whatever was done to the weights is undone exactly. Call it on every rank.

        Gradients that are made inside stay. `step` inside is an error.
        """
        return _contexts.temporary_weights(self._engine)

    def ema_weights(self) -> AbstractContextManager[None]:
        """As `temporary_weights`, with the average of `ema_decay` in the model. Collective."""
        return _contexts.ema_weights(self._engine)

    def parked(self, *, weights: bool = False) -> AbstractContextManager[None]:
        """A context in which masters, state, gradients and, if asked, weights have left the GPU. Collective."""
        return _contexts.parked(self._engine, weights)

    def wait_for_params(self) -> None:
        """With `overlap_gather`, wait until all new weights are in."""
        self._engine.gather.wait()

    def check_replicas(self) -> None:
        """Raise, naming parameters and ranks, if copies that should be equal are not. Collective."""
        _replicas.check_replicas(self._engine)

    def summary(self) -> str:
        """Bytes on this rank by kind, bytes sent per step, and which kernels run and why."""
        return _summary.summary(self._engine)

    def save(
        self, path: str | PathLike[str], *, extra: Any = None, trainable_only: bool = False, wait: bool = True
    ) -> Future[None] | None:
        """Write weights, buffers, masters, state and loss scale, atomically. Collective.

        `extra` is kept per rank and returned by `load`. With `wait=False`, returns a future.
        """
        return _saving.save(self._up_to_date(), self.param_groups, path, extra, trainable_only, wait)

    def load(self, path: str | PathLike[str]) -> Any:
        """Resume from `save`, on any layout, whole or not at all. Returns `extra`. Collective."""
        return _saving.load(self._up_to_date(), self.param_groups, path)

    def load_weights(self, path: str | PathLike[str]) -> None:
        """Fill the model from a safetensors file or a Hugging Face folder. A rank reads what it holds. Collective.

        The optimizer's state stays as it is.
        """
        _saving.load_weights(self._up_to_date(), self.param_groups, path)

    def state_dict(self) -> dict[str, Any]:
        """This rank's part of the state, masters included, for `torch.distributed.checkpoint`."""
        return _saving.state_dict(self._engine, self)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take what `state_dict` or `export(optimizer_state=True)` gave, or a stock optimizer's state dict."""
        _saving.load_state_dict(self._up_to_date(), self, state_dict)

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
        options = Export(dtype, trainable_only, rank0_only, clean_names, optimizer_state, ema)
        return _saving.export(self._up_to_date() if optimizer_state is True else self._engine, self, options)

    def unwrap(
        self, *, keep_state: bool | Literal["sharded"] = True, widen_frozen: bool = True, on_cpu: bool = False
    ) -> tuple[Any, Any]:
        """Give back the model, plain and fp32, and the stock optimizer holding the full state. Collective.

        `keep_state=False` drops the state, and "sharded" leaves each rank's part on the host, for a later wrapper.
        With `widen_frozen=False`, frozen weights get the type that they came in.
        With `on_cpu=True`, trained weights and state are put together on the CPU. Frozen weights stay put.
        """
        return _saving.unwrap(self._engine, partial(self._adopt, None), keep_state, widen_frozen, on_cpu)

    def attach(self, schedule: Any, *, weight_fn: Callable[[Any], float | Tensor] | None = None) -> None:
        """Hand a `torch.distributed.pipelining` schedule its loss scaling and reduction. Collective.

        Honours its `scale_grads`; `weight_fn(target)` weights micro-batches instead.
        """
        self._engine.attach(schedule, weight_fn)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Train more of the model's parameters, from the next step on. Collective.

        Of several stock optimizers, the last one takes the group.
        """
        self._adopt(self._engine.with_group(param_group, self.param_groups))

    def __getstate__(self) -> NoReturn:
        raise RuntimeError("A halfstep.Optimizer cannot be pickled or copied. Use opt.save(path).")


def _call_if_alive(method: weakref.WeakMethod) -> None:
    if alive := method():
        alive()
