"""A strategy for Lightning's `Trainer`, with halfstep in place of DDP and the gradient scaler."""

import signal
from collections.abc import Mapping
from contextlib import nullcontext
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from halfstep import LossScale

from ._wrapping import Wrapping, read_options

try:
    import lightning.pytorch as pl
    from lightning.pytorch import callbacks
    from lightning.pytorch.plugins import MixedPrecision, Precision
    from lightning.pytorch.plugins.environments import SLURMEnvironment
    from lightning.pytorch.strategies import DDPStrategy
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"halfstep's Strategy needs {error.name}. In your clone of halfstep, run: pip install '.[lightning]'",
        name=error.name,
    ) from error

__all__ = ["Strategy"]

_STATE_KEY = "halfstep_state"  # one level down, so that a stock optimizer cannot take it for its own
_FLAT_STATE_KEY = "halfstep_gathered"  # in checkpoints of earlier releases
_PRECISIONS = {"32-true": "fp32", "bf16-mixed": "bf16", "16-mixed": "fp16"}
_OWN_OPTIONS = {"precision": "Trainer(precision=)", "max_grad_norm": "Trainer(gradient_clip_val=)"}
_LAUNCH_OPTIONS = (
    *("accelerator", "parallel_devices", "cluster_environment", "checkpoint_io", "precision_plugin"),
    *("process_group_backend", "timeout", "start_method"),
)


class Strategy(DDPStrategy):
    """Takes the keywords of `halfstep.Optimizer`, and those with which `DDPStrategy` launches its processes.

    The module is wrapped only while `fit` runs. `trainer.optimizers[0]` is then the wrapper.
    """

    def __init__(self, **options: Any) -> None:
        launch = {name: options.pop(name) for name in _LAUNCH_OPTIONS if name in options}
        self._options = read_options(options, _OWN_OPTIONS)
        self._wrapping: Wrapping | None = None
        self._requeue: _DeferredSignal | None = None
        super().__init__(**launch)

    @property
    def precision_plugin(self) -> Precision:
        return super().precision_plugin

    @precision_plugin.setter
    def precision_plugin(self, plugin: Precision | None) -> None:
        self._precision_plugin = plugin if plugin is None or isinstance(plugin, _Precision) else _Precision(plugin)

    def setup_environment(self) -> None:
        super().setup_environment()
        self._release()  # after a fit that failed

    def configure_ddp(self) -> None:
        """The module stays bare: the optimizer reduces."""

    def setup_optimizers(self, trainer: pl.Trainer) -> None:
        self._release()
        plugin, module = self.precision_plugin, trainer.lightning_module
        assert isinstance(plugin, _Precision)
        options = plugin.options | self._options
        _refuse_settings(trainer, options)
        super().setup_optimizers(trainer)
        if len(self.optimizers) > 1 or not self.optimizers[0].param_groups:
            raise ValueError(
                "halfstep's Strategy needs exactly one optimizer from configure_optimizers. Use parameter groups "
                "or, for models that take turns, a loop of your own."
            )
        if isinstance(self.optimizers[0], torch.optim.LBFGS) and trainer.accumulate_grad_batches > 1:
            raise ValueError(
                "halfstep cannot honour accumulate_grad_batches with LBFGS, whose every evaluation must cover the "
                "whole batch. Leave it at 1."
            )
        self._wrapping = Wrapping(module, self.optimizers[0], options)
        # LearningRateMonitor looks for this, and would otherwise log the rates again under another name.
        vars(self._wrapping.optimizer)["optimizer"] = self._wrapping.stock
        self.optimizers = [self._wrapping.optimizer]

    def block_backward_sync(self) -> Any:
        return self._wrapping.optimizer.no_sync() if self._wrapping else nullcontext()

    def on_train_start(self) -> None:
        environment = self.cluster_environment
        if isinstance(environment, SLURMEnvironment) and environment.auto_requeue and environment.requeue_signal:
            self._requeue = _DeferredSignal(environment.requeue_signal)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        # Lightning saves inside SLURM's signal handler, wherever each rank happens to be.
        if self._requeue and self._wrapping and self._wrapping.on_any_rank(self._requeue.received):
            self._requeue.handle()

    def on_validation_start(self) -> None:
        if self._wrapping:
            self._wrapping.share_statistics()

    def on_train_end(self) -> None:
        self.on_validation_start()

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return self._wrapping.weights() if self._wrapping else super().lightning_module_state_dict()

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        if not self._wrapping:
            return super().optimizer_state(optimizer)
        return {_STATE_KEY: self._wrapping.optimizer.export(optimizer_state=True)}

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        states = checkpoint["optimizer_states"]
        if not (self._wrapping and states and states[0].keys() & {_STATE_KEY, _FLAT_STATE_KEY}):
            return super().load_optimizer_state_dict(checkpoint)
        optimizer, state = self._wrapping.optimizer, states[0].get(_STATE_KEY) or _nested(states[0][_FLAT_STATE_KEY])
        optimizer.zero_grad()
        trained = optimizer.state_dict()["masters"].keys()  # a weight that has been frozen since needs no state
        masters = {name: master for name, master in state["masters"].items() if name in trained}
        try:
            optimizer.load_state_dict(state | {"masters": masters})
        except ValueError as error:
            raise ValueError(f"{_DOES_NOT_FIT} {error}") from None

    def teardown(self) -> None:
        self._requeue = None
        module = self.lightning_module
        if module is not None and self._wrapping and not self._wrapping.alone and module.trainer.interrupted:
            # Other ranks may not have failed, and would not join. The module stays wrapped and on its device.
            self.checkpoint_io.teardown()
            return
        self._release()
        super().teardown()

    def _release(self) -> None:
        if self._wrapping:
            self._wrapping.release()
            self.optimizers, self._wrapping = [self._wrapping.stock], None


class _Precision(Precision):
    """Keeps the autocast of Lightning's plugin, and leaves scaling and clipping to the wrapper."""

    def __init__(self, plugin: Precision) -> None:
        if type(plugin) not in (Precision, MixedPrecision):
            raise ValueError(
                f"halfstep cannot honour precision={plugin.precision!r} ({type(plugin).__name__}). Use '32-true', "
                "'bf16-mixed' or '16-mixed'; for 16-bit weights alone, add Strategy(storage='stochastic')."
            )
        self._plugin, self.precision = plugin, plugin.precision
        self.options: dict[str, Any] = {"precision": _PRECISIONS[plugin.precision]}
        if (scaler := getattr(plugin, "scaler", None)) is not None and (state := scaler.state_dict()):
            rule = {name: state[name] for name in ("growth_factor", "backoff_factor", "growth_interval")}
            self.options["loss_scale"] = LossScale(state["scale"], max_scale=max(state["scale"], 2**24), **rule)

    def forward_context(self) -> Any:
        return self._plugin.forward_context()

    def pre_backward(self, tensor: Tensor, module: Any) -> Tensor:
        return super().pre_backward(module.trainer.optimizers[0].scale(tensor), module)

    def clip_grad_by_norm(self, optimizer: Any, clip_val: float) -> None:
        optimizer.clip_grad_norm(clip_val)

    def clip_grad_by_value(self, optimizer: Any, clip_val: float) -> None:
        raise ValueError(_NO_CLIP_BY_VALUE)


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


_DOES_NOT_FIT = "The checkpoint's optimizer state does not fit this model and optimizer. Build them as they were."
_NO_CLIP_BY_VALUE = "halfstep cannot honour gradient_clip_algorithm='value'. Clip by 'norm'."


def _nested(flat: Mapping[str, Any]) -> dict[str, Any]:
    """From keys such as "optimizer.state.net.0.weight.exp_avg", in which a parameter's name has dots of its own."""
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        _, section, *rest = key.split(".", 2)
        *path, last = section, *(rest[0].rsplit(".", 1) if section == "state" else rest)
        reduce(lambda level, name: level.setdefault(name, {}), path, nested)[last] = value
    return nested


def _refuse_settings(trainer: Any, options: Mapping[str, Any]) -> None:
    if trainer.gradient_clip_val and trainer.gradient_clip_algorithm == "value":
        raise ValueError(_NO_CLIP_BY_VALUE)
    rounded = options["precision"] != "fp32" and options.get("storage") != "fp32"
    inexact = rounded or bool(options.get("overlap_gather"))
    for callback in trainer.callbacks:
        on_exception = isinstance(callback, callbacks.OnExceptionCheckpoint) or (
            isinstance(callback, callbacks.ModelCheckpoint) and callback.save_on_exception
        )
        for refused, why in (
            (
                isinstance(callback, callbacks.BaseFinetuning | callbacks.ModelPruning),
                "it changes which parameters train. Make the change between two calls of fit.",
            ),
            (
                inexact and isinstance(callback, callbacks.WeightAveraging | callbacks.StochasticWeightAveraging),
                "it would average rounded or stale weights. Use Strategy(storage='fp32'), without overlap_gather.",
            ),
            (
                on_exception and trainer.world_size > 1,
                "ranks save together, so one that fails cannot save_on_exception. Save at intervals.",
            ),
        ):
            if refused:
                raise ValueError(f"halfstep cannot honour {type(callback).__name__}: {why}")
