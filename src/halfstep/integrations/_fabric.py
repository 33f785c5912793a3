"""What `Strategy` becomes in Fabric, whose strategies share no base class with those of Lightning's `Trainer`."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
from lightning.fabric.plugins import MixedPrecision, Precision
from lightning.fabric.strategies import DDPStrategy
from lightning.fabric.strategies.strategy import _BackwardSyncControl
from torch import Tensor, nn

from ._handle import Handle
from ._loop import Loop
from ._options import plugin_options
from ._shares import parameters_of


class FabricStrategy(DDPStrategy):
    """A module is wrapped once its optimizer is set up too, and stays so."""

    def __init__(self, options: Mapping[str, Any], plugin: Precision, **launch: Any) -> None:
        self._loop = Loop(plugin_options(plugin, (Precision, MixedPrecision)) | dict(options), open_ended=True)
        # A plugin with a backward of its own makes Fabric refuse `autograd.grad`, which fp32 scripts may use.
        if isinstance(plugin, MixedPrecision) or self._loop.scales:
            plugin = _Precision(plugin, self._loop)
        super().__init__(precision=plugin, **launch)
        self._backward_sync_control = _SyncControl(self._loop)

    def setup_module_and_optimizers(self, module: nn.Module, optimizers: list[Any], scheduler: Any = None) -> Any:
        self._loop.add_model(module)
        handles = [Handle(optimizer, self._loop) for optimizer in optimizers]
        self._loop.arrange()
        return module, handles, scheduler

    def setup_module(self, module: nn.Module) -> Any:
        return self.setup_module_and_optimizers(module, [])[0]

    def setup_optimizer(self, optimizer: torch.optim.Optimizer) -> Handle:
        handle = Handle(optimizer, self._loop)
        self._loop.arrange()
        return handle

    def clip_gradients_norm(
        self,
        module: nn.Module,
        optimizer: Any,
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = True,
    ) -> Tensor:
        norm = self._loop.clip(parameters_of([optimizer]), max_norm, norm_type)
        if norm is None:
            return super().clip_gradients_norm(module, optimizer, max_norm, norm_type, error_if_nonfinite)
        if error_if_nonfinite and not norm.isfinite():
            raise RuntimeError(
                "The total norm of the gradients is non-finite, so they cannot be clipped. Pass "
                "error_if_nonfinite=False, and the step will be skipped."
            )
        return norm

    def get_module_state_dict(self, module: nn.Module) -> dict[str, Any]:
        with self._loop.showing_masters("fabric.save", of=module):
            return super().get_module_state_dict(module)

    def get_optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        if isinstance(optimizer, Handle):
            return optimizer._whole_state("fabric.save, or the optimizer's state_dict,", everywhere=False)
        return super().get_optimizer_state(optimizer)


class _Precision(Precision):
    """Keeps the casts and autocast of Fabric's plugin, and leaves scaling to the wrappers."""

    def __init__(self, plugin: Precision, loop: Loop) -> None:
        self._plugin, self._loop, self.precision = plugin, loop, plugin.precision

    def forward_context(self) -> Any:
        return self._plugin.forward_context()

    def convert_input(self, data: Any) -> Any:
        return self._plugin.convert_input(data)

    def convert_output(self, data: Any) -> Any:
        return self._plugin.convert_output(data)

    def backward(self, tensor: Tensor, model: nn.Module | None, *args: Any, **kwargs: Any) -> None:
        self._loop.backward(tensor, *args, **kwargs)


class _SyncControl(_BackwardSyncControl):
    def __init__(self, loop: Loop) -> None:
        self._loop = loop

    def no_backward_sync(self, module: nn.Module, enabled: bool) -> Any:
        return self._loop.no_sync() if enabled else nullcontext()
