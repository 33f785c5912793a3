"""A strategy for Lightning's `Trainer` and for Fabric, with halfstep in place of DDP and the gradient scaler."""

import signal
from collections.abc import Mapping
from contextlib import nullcontext
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from ._handle import Handle
from ._loop import Loop
from ._options import plugin_options, read_options
from ._shares import refuse_outsiders
from ._unfreezing import Unfreezing
from ._wrapping import STATE_KEY, Wrapping, has_state_to_move, moves_by_itself, share_statistics

try:
    import lightning.pytorch as pl
    from lightning.fabric.strategies import Strategy as AnyFabricStrategy
    from lightning.pytorch import callbacks
    from lightning.pytorch.plugins import MixedPrecision, Precision
    from lightning.pytorch.plugins.environments import SLURMEnvironment
    from lightning.pytorch.strategies import DDPStrategy
    from lightning.pytorch.utilities.model_helpers import is_overridden

    from ._fabric import FabricStrategy
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"halfstep's Strategy needs {error.name}. In your clone of halfstep, run: pip install '.[lightning]'",
        name=error.name,
    ) from error

__all__ = ["Strategy"]

_UNFROZEN_KEY = "halfstep_unfrozen"
_FLAT_STATE_KEY = "halfstep_gathered"  # in checkpoints of earlier releases
_OWN_OPTIONS = {
    "precision": "Trainer(precision=) or Fabric(precision=)",
    "max_grad_norm": "Trainer(gradient_clip_val=) or fabric.clip_gradients",
}
_LAUNCH_OPTIONS = (
    *("accelerator", "parallel_devices", "cluster_environment", "checkpoint_io", "precision_plugin"),
    *("process_group_backend", "timeout", "start_method"),
)


@AnyFabricStrategy.register
class Strategy(DDPStrategy):
    """Takes the keywords of `halfstep.Optimizer`, and those with which `DDPStrategy` launches its processes.

    In a `Trainer` the module is wrapped only while `fit` runs. With one optimizer, `trainer.optimizers[0]` is then
    the wrapper.
    """

    _precision = None  # Fabric asks whether its strategy brings a plugin

    def __init__(self, **options: Any) -> None:
        self._launch = {name: options.pop(name) for name in _LAUNCH_OPTIONS if name in options}
        self._options = read_options(options, _OWN_OPTIONS)
        self._loop: Loop | None = None
        self._requeue: _DeferredSignal | None = None
        self._unfreezing: Unfreezing | None = None
        self._unfrozen: Mapping[str, Any] = {}  # in the run that is being resumed
        super().__init__(**self._launch)

    def _join_fabric(self, plugin: Any) -> None:
        """Fabric, and only Fabric, sets `precision`. It keeps this object, so the object changes its class."""
        options, launch = self._options, self._launch | {"accelerator": self.accelerator}
        if launch.pop("precision_plugin", None) is not None:
            raise ValueError("precision_plugin is for Lightning's Trainer. Use Fabric(precision=) or (plugins=).")
        successor = FabricStrategy(options, plugin, **launch)
        self.__class__, self.__dict__ = FabricStrategy, vars(successor)  # type: ignore[assignment]

    precision = property(fset=_join_fabric)

    @property
    def _wrapping(self) -> Wrapping | None:
        """Any of them, to meet the other ranks through."""
        return next(iter(self._loop.shares), None) if self._loop else None

    @property
    def precision_plugin(self) -> Precision:
        return super().precision_plugin

    @precision_plugin.setter
    def precision_plugin(self, plugin: Precision | None) -> None:
        self._precision_plugin = plugin if plugin is None or isinstance(plugin, _Precision) else _Precision(plugin)

    def setup_environment(self) -> None:
        super().setup_environment()
        self._release()  # after a fit that failed
        self._unfrozen = {}

    def model_to_device(self) -> None:
        module = self.lightning_module
        if module is None or module.trainer.state.fn != "fit" or not moves_by_itself(module, self._options):
            return super().model_to_device()
        for part in module.modules():  # torchmetrics keeps its state in neither parameters nor buffers
            if next(part.parameters(), None) is None and not any(buffer.is_meta for buffer in part.buffers()):
                part.to(self.root_device)
            elif isinstance(part, pl.LightningModule):
                part._device = self.root_device

    def configure_ddp(self) -> None:
        """The module stays bare: the optimizer reduces."""

    def setup_optimizers(self, trainer: pl.Trainer) -> None:
        self._release()
        plugin, module = self.precision_plugin, trainer.lightning_module
        assert isinstance(plugin, _Precision)
        options = plugin.options | self._options
        _refuse_settings(trainer, options)
        super().setup_optimizers(trainer)
        stocks = self.optimizers
        if not all(stock.param_groups for stock in stocks):
            raise ValueError("halfstep's Strategy needs an optimizer. Return one from configure_optimizers.")
        if isinstance(stocks[0], torch.optim.LBFGS) and trainer.accumulate_grad_batches > 1:
            raise ValueError(
                "halfstep cannot honour accumulate_grad_batches with LBFGS, whose every evaluation must cover the "
                "whole batch. Leave it at 1."
            )
        self._unfreeze_again(trainer)
        self._loop = plugin.loop = loop = Loop(options, open_ended=False)
        loop.add_model(module)
        handles: list[Any] = [Handle(stock, loop) for stock in stocks]
        refuse_outsiders(stocks, [module])
        loop.arrange()
        if len(stocks) == 1:
            handles = [wrapping.optimizer for wrapping in loop.shares]
            # LearningRateMonitor looks for this, and would otherwise log the rates again under another name.
            vars(handles[0])["optimizer"] = stocks[0]
        self.optimizers = handles

    def _unfreeze_again(self, trainer: Any) -> None:
        self._unfreezing = Unfreezing(trainer.lightning_module, self.optimizers)
        for callback in trainer.callbacks:
            if isinstance(callback, callbacks.BaseFinetuning):
                # On a resume this replaces the groups, once, which is possible only before wrapping.
                callbacks.BaseFinetuning.on_fit_start(callback, trainer, trainer.lightning_module)
        if self._unfrozen:
            self._unfreezing.replay(self._unfrozen)

    def block_backward_sync(self) -> Any:
        return self._loop.no_sync() if self._loop else nullcontext()

    def on_train_start(self) -> None:
        environment = self.cluster_environment
        if isinstance(environment, SLURMEnvironment) and environment.auto_requeue and environment.requeue_signal:
            self._requeue = _DeferredSignal(environment.requeue_signal)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        # Lightning saves inside SLURM's signal handler, wherever each rank happens to be.
        if self._requeue and self._wrapping and self._wrapping.on_any_rank(self._requeue.received):
            self._requeue.handle()

    def on_validation_start(self) -> None:
        if self._wrapping and self._wrapping.broadcasts_buffers and self.lightning_module is not None:
            share_statistics(self.lightning_module)

    def on_train_end(self) -> None:
        self.on_validation_start()

    def lightning_module_state_dict(self) -> dict[str, Any]:
        with self._loop.showing_masters(None) if self._loop else nullcontext():
            return super().lightning_module_state_dict()

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        if "optimizer_states" in checkpoint and self._unfreezing and (record := self._unfreezing.record()):
            checkpoint = checkpoint | {_UNFROZEN_KEY: record}
        super().save_checkpoint(checkpoint, filepath, storage_options)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        super().load_model_state_dict(checkpoint, strict)
        self._unfrozen = checkpoint.get(_UNFROZEN_KEY, {})

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        if isinstance(optimizer, Handle):
            return optimizer._whole_state("save_checkpoint", everywhere=False)
        return self._wrapping.whole_state(everywhere=False) if self._wrapping else super().optimizer_state(optimizer)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        states, wrapping = checkpoint["optimizer_states"], self._wrapping
        if wrapping and len(self.optimizers) == 1 and states and states[0].keys() & {STATE_KEY, _FLAT_STATE_KEY}:
            wrapping.load_whole_state(states[0].get(STATE_KEY) or _nested(states[0][_FLAT_STATE_KEY]))
        else:
            super().load_optimizer_state_dict(checkpoint)

    def teardown(self) -> None:
        self._requeue = None
        module = self.lightning_module
        # After a failure, other ranks may not have failed, and would not join.
        has_failed = module is not None and module.trainer.interrupted
        if self._wrapping and not self._wrapping.alone and (has_failed or self._wrapping.stays_sharded()):
            self.checkpoint_io.teardown()  # the module stays wrapped and on its device
            return
        self._release()
        stocks, self.optimizers = self.optimizers, list(filter(has_state_to_move, self.optimizers))
        try:
            super().teardown()
        finally:
            self.optimizers = stocks

    def _release(self) -> None:
        if self._loop:
            stocks = self._loop.stocks
            self._loop.close()
            self.optimizers, self._loop = stocks, None


class _Precision(Precision):
    """Keeps the autocast of Lightning's plugin, and leaves scaling and clipping to the wrapper."""

    loop: Loop

    def __init__(self, plugin: Precision) -> None:
        self.options = plugin_options(plugin, (Precision, MixedPrecision))
        self._plugin, self.precision = plugin, plugin.precision

    def forward_context(self) -> Any:
        return self._plugin.forward_context()

    def pre_backward(self, tensor: Tensor, module: Any) -> Tensor:
        wrapping, *others = self.loop.shares
        return super().pre_backward(tensor if others else wrapping.optimizer.scale(tensor), module)

    def backward(self, tensor: Tensor, model: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        if len(self.loop.shares) == 1 or not self.loop.scales:
            return super().backward(tensor, model, optimizer, *args, **kwargs)
        if is_overridden("backward", model, pl.LightningModule):
            raise ValueError(
                "halfstep cannot honour the module's own backward() with several loss scales. Use 'bf16-mixed'."
            )
        self.loop.backward(tensor, *args, **kwargs)

    def clip_grad_by_norm(self, optimizer: Any, clip_val: float) -> None:
        if self.loop.clip(self.main_params(optimizer), clip_val, 2.0) is None:
            super().clip_grad_by_norm(optimizer, clip_val)


class _DeferredSignal:
    """Takes over a signal until Lightning restores the handlers, at the end of the fit."""

    def __init__(self, number: int) -> None:
        self.received, self._number, self._handler = False, number, signal.getsignal(number)
        if callable(self._handler):
            signal.signal(number, lambda *_: setattr(self, "received", True))

    def handle(self) -> None:
        self.received = False
        if callable(self._handler):
            self._handler(self._number, None)


def _nested(flat: Mapping[str, Any]) -> dict[str, Any]:
    """From keys such as "optimizer.state.net.0.weight.exp_avg", in which a parameter's name has dots of its own."""
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        _, section, *rest = key.split(".", 2)
        *path, last = section, *(rest[0].rsplit(".", 1) if section == "state" else rest)
        reduce(lambda level, name: level.setdefault(name, {}), path, nested)[last] = value
    return nested


def _refuse_settings(trainer: Any, options: Mapping[str, Any]) -> None:
    narrows = options.get("storage") in ("master", "stochastic") or not options.get("autocast", True)
    rounded = options["precision"] != "fp32" and narrows
    inexact = rounded or bool(options.get("overlap_gather"))
    for callback in trainer.callbacks:
        on_exception = isinstance(callback, callbacks.OnExceptionCheckpoint) or (
            isinstance(callback, callbacks.ModelCheckpoint) and callback.save_on_exception
        )
        for refused, why in (
            (
                isinstance(callback, callbacks.ModelPruning),
                "it replaces parameters. Make the change between two calls of fit.",
            ),
            (
                inexact and isinstance(callback, callbacks.WeightAveraging | callbacks.StochasticWeightAveraging),
                "it would average rounded or stale weights. Leave out storage, autocast and overlap_gather.",
            ),
            (
                options.get("zero_stage") == 3
                and isinstance(callback, callbacks.WeightAveraging | callbacks.StochasticWeightAveraging),
                "it needs whole weights on every rank. Use zero_stage=2.",
            ),
            (
                on_exception and trainer.world_size > 1,
                "ranks save together, so one that fails cannot save_on_exception. Save at intervals.",
            ),
        ):
            if refused:
                raise ValueError(f"halfstep cannot honour {type(callback).__name__}: {why}")
