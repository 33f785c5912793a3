"""Accelerate's `Accelerator`, with halfstep in place of DDP, autocast and the gradient scaler."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ._handle import Handle
from ._loop import Loop
from ._options import loss_scale, read_options
from ._wrapping import has_state_to_move, moves_by_itself

try:
    import accelerate
    from accelerate.optimizer import AcceleratedOptimizer
    from accelerate.state import AcceleratorState, GradientState
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"halfstep's Accelerator needs {error.name}. In your clone of halfstep, run: pip install '.[accelerate]'",
        name=error.name,
    ) from error

__all__ = ["Accelerator"]

_PRECISIONS = {"no": "fp32", "bf16": "bf16", "fp16": "fp16"}
_OWN_OPTIONS = {"precision": "Accelerator(mixed_precision=)", "max_grad_norm": "accelerator.clip_grad_norm_"}


class Accelerator(accelerate.Accelerator):
    """Takes what Accelerate's takes. `halfstep_options` are further keywords for `halfstep.Optimizer`.

    A model is wrapped once its optimizer is prepared too, and until `end_training` or `free_memory`.
    """

    _optimizers: list[Any]

    def __init__(self, *args: Any, halfstep_options: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        options = read_options({} if halfstep_options is None else halfstep_options, _OWN_OPTIONS)
        super().__init__(*args, **kwargs)
        self._take_over(options, open_ended=True)

    def _take_over(self, options: Mapping[str, Any], open_ended: bool) -> None:
        self._loop = Loop(_own_options(self, options) | dict(options), open_ended, self._remove_autocast)
        self._autocasts: dict[nn.Module, tuple[Any, Any]] = {}  # a model's own forward, and Accelerate's
        self._preparing = False
        self.scaler = None

    # Preparing

    def prepare(self, *args: Any, device_placement: Any = None) -> Any:
        with self._arranging():
            return super().prepare(*args, device_placement=device_placement)

    def prepare_model(self, model: Any, device_placement: bool | None = None, evaluation_mode: bool = False) -> Any:
        if evaluation_mode:
            return self._prepare_as_usual(model, device_placement, evaluation_mode=True)
        if isinstance(model, nn.parallel.DistributedDataParallel):
            raise ValueError("halfstep takes the place of DistributedDataParallel. Prepare the plain model.")
        with self._arranging():
            self._loop.add_model(self.unwrap_model(model, keep_torch_compile=False))
            moves = False if moves_by_itself(model, self._loop.options) else device_placement
            return self._prepare_as_usual(model, moves, evaluation_mode=True)  # which adds no DDP

    def prepare_optimizer(self, optimizer: Any, device_placement: Any = None) -> Any:
        stock = optimizer.optimizer if isinstance(optimizer, AcceleratedOptimizer) else optimizer
        if type(stock).__module__.startswith("lomo_optim"):
            raise ValueError(
                f"halfstep cannot honour {type(stock).__name__}: it steps during backward. Choose another."
            )
        if known := [prepared for prepared in self._optimizers if prepared.optimizer is stock]:
            return known[0]
        with self._arranging():
            self._optimizers.append(_Prepared(stock, self._loop))
            if self.device_placement if device_placement is None else device_placement:
                _move_state(stock, self.device)
        return self._optimizers[-1]

    def _prepare_as_usual(self, model: Any, device_placement: bool | None, evaluation_mode: bool) -> Any:
        before = vars(model).get("forward")
        prepared = super().prepare_model(model, device_placement, evaluation_mode)
        if (after := vars(model).get("forward")) is not before:
            self._autocasts[model] = before, after
        return prepared

    def _remove_autocast(self, model: nn.Module) -> None:
        """Accelerate's, as halfstep brings its own. `unwrap_model` would also remove a patch that lies under it."""
        before, after = self._autocasts.pop(model, (None, None))
        if after is not None and vars(model).get("forward") is after:
            del vars(model)["forward"], vars(model)["_original_forward"]
            vars(model).update({} if before is None else {"forward": before})

    @contextmanager
    def _arranging(self) -> Iterator[None]:
        """What one call prepares is wrapped together, at its end."""
        outer, self._preparing, before = self._preparing, True, (len(self._loop.models), len(self._loop.stocks))
        try:
            yield
        finally:
            self._preparing = outer
        if not outer and before != (len(self._loop.models), len(self._loop.stocks)):
            self._loop.arrange()

    def free_memory(self, *objects: Any) -> Any:
        self._let_go("free_memory")
        return super().free_memory(*objects)

    def end_training(self) -> None:
        self._let_go("end_training")  # while there is a process group
        super().end_training()

    def _let_go(self, member: str) -> None:
        self._loop.roll_call(member)
        for model in self._loop.models:
            vars(model).pop("_is_accelerate_prepared", None)  # or no later accelerator would add DDP and autocast
            self._remove_autocast(model)
        self._loop.close()
        self._loop.were_narrow = {}

    # The step

    def no_sync(self, model: Any) -> AbstractContextManager[Any]:
        is_ddp = hasattr(model, "no_sync")
        return super().no_sync(model) if is_ddp or not self._loop.shares else self._loop.no_sync()

    def autocast(self, autocast_handler: Any = None) -> AbstractContextManager[Any]:
        if autocast_handler is not None or not self._loop.shares:
            return super().autocast(autocast_handler)
        return _within(next(iter(self._loop.shares)).optimizer.autocast)

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        steps = self.gradient_accumulation_steps
        self._loop.backward(loss if steps == 1 else loss / steps, **kwargs)

    def unscale_gradients(self, optimizer: Any = None) -> None:
        """Whatever reads halfstep's gradients gets them unscaled."""

    def clip_grad_norm_(self, parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2) -> Any:
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        norm = self._loop.clip(parameters, max_norm, norm_type)
        return super().clip_grad_norm_(parameters, max_norm, norm_type) if norm is None else norm

    def join_uneven_inputs(self, joinables: Any, even_batches: bool | None = None) -> Any:
        if self._loop.shares and self.num_processes > 1:
            raise ValueError(
                "halfstep cannot honour join_uneven_inputs: all ranks step together. Leave it out, with "
                "DataLoaderConfiguration(even_batches=True), the default."
            )
        return super().join_uneven_inputs(joinables, even_batches)

    @property
    def optimizer_step_was_skipped(self) -> bool:
        return any(wrapping.skipped for wrapping in self._loop.shares)

    # Saving

    def get_state_dict(self, model: Any, unwrap: bool = True) -> Any:
        with self._loop.showing_masters("get_state_dict", everywhere=True, of=model):
            return super().get_state_dict(model, unwrap)

    def save_model(self, model: Any, *args: Any, **kwargs: Any) -> None:
        with self._loop.showing_masters("save_model", self.project_configuration.save_on_each_node, of=model):
            super().save_model(model, *args, **kwargs)

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        everywhere, prepared = self.project_configuration.save_on_each_node, self._optimizers
        self._loop.roll_call("save_state")
        try:
            self._optimizers = [_Saved(one, everywhere) if isinstance(one, _Prepared) else one for one in prepared]
            with self._loop.showing_masters(None, everywhere):  # for the user's hooks too
                return super().save_state(*args, **kwargs)
        finally:
            self._optimizers = prepared

    def load_state(self, *args: Any, **kwargs: Any) -> None:
        with self._loop.hiding_shards():
            super().load_state(*args, **{"map_location": "cpu"} | kwargs)  # the whole state may not fit on a GPU


class _Prepared(Handle, AcceleratedOptimizer):
    """As Accelerate's optimizers do, it waits for the last micro-batch."""

    def __init__(self, stock: torch.optim.Optimizer, loop: Loop) -> None:
        super().__init__(stock, loop)
        self.scaler, self.accelerator_state, self.gradient_state = None, AcceleratorState(), GradientState()

    def step(self, closure: Any = None) -> Any:
        return super().step(closure) if self.gradient_state.sync_gradients else None

    def zero_grad(self, set_to_none: bool = True) -> None:
        if self.gradient_state.sync_gradients:
            super().zero_grad(True if set_to_none is None else set_to_none)

    def train(self) -> None:
        self._switch("train")

    def eval(self) -> None:
        self._switch("eval")

    def _switch(self, mode: str) -> None:
        if callable(switch := getattr(self._stock, mode, None)):  # a schedule-free optimizer has these
            switch()

    @property
    def step_was_skipped(self) -> bool:
        return (wrapping := self._loop.wrapping_of(self._stock)) is not None and wrapping.skipped

    def __getstate__(self) -> NoReturn:
        raise RuntimeError("A prepared optimizer cannot be pickled or copied. Use accelerator.save_state(path).")


class _Saved:
    """Stands for an optimizer in `save_state`, where only the ranks that write need its whole state."""

    def __init__(self, prepared: _Prepared, everywhere: bool) -> None:
        self._prepared, self._everywhere = prepared, everywhere

    def state_dict(self) -> dict[str, Any]:
        return self._prepared._whole_state("save_state", self._everywhere)


@contextmanager
def _within(make_context: Any) -> Iterator[None]:
    """Like Accelerate's `autocast()`, the result is also a decorator."""
    with make_context():
        yield


def _move_state(stock: torch.optim.Optimizer, device: torch.device) -> None:
    for state in stock.state.values() if has_state_to_move(stock) else ():
        for key, value in state.items() if isinstance(state, dict) else ():
            if isinstance(value, Tensor) and key != "step":
                state[key] = value.to(device)


def _own_options(accelerator: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """Those that follow from Accelerate's settings. Refuses the settings that halfstep has no match for."""
    kind, precision = accelerator.distributed_type.value, accelerator.mixed_precision
    ddp = accelerator.ddp_handler.to_kwargs() if accelerator.ddp_handler else {}
    scaler = accelerator.scaler_handler and accelerator.scaler_handler.to_kwargs()
    hook = getattr(getattr(accelerator.ddp_handler, "comm_hook", None), "value", "no")
    if kind not in ("NO", "MULTI_CPU", "MULTI_GPU"):
        raise ValueError(f"Accelerate is set up for {kind}, which halfstep cannot honour. Launch with torchrun.")
    autocasts = getattr(accelerator.autocast_handler, "enabled", True)
    for refused, name, why in (
        (accelerator.parallelism_config, "parallelism_config", "it is data-parallel here. Leave it out."),
        (precision not in _PRECISIONS, f"mixed_precision={precision!r}", "use bf16 or fp16."),
        (hook != "no", "comm_hook", "leave it out, and compress gradients with the option reduce_dtype."),
        ("bucket_cap_mb" in ddp and "bucket_mb" in given, "bucket_cap_mb", "bucket_mb is set too. Keep one."),
        (scaler and "loss_scale" in given, "GradScalerKwargs", "loss_scale is set too. Keep one."),
        (
            not autocasts,
            "AutocastKwargs(enabled=False)",
            "leave it out, and pass halfstep_options={'autocast': False}.",
        ),
    ):
        if refused:
            raise ValueError(f"halfstep cannot honour {name}: {why}")
    options = {"precision": _PRECISIONS[precision], "bucket_mb": ddp.get("bucket_cap_mb")}
    options["broadcast_buffers"] = ddp.get("broadcast_buffers", True)
    if scaler and precision == "fp16":
        rule = accelerator.scaler_handler.to_dict()
        options["loss_scale"] = loss_scale(rule["init_scale"], rule) if rule["enabled"] else None
    return options
