"""`transformers.Trainer`, with halfstep in place of DDP, autocast and the gradient scaler."""

import json
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ._wrapping import Wrapping, read_options

try:
    import transformers
    from accelerate import Accelerator  # type: ignore[import-untyped]
    from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME
    from transformers.utils import CONFIG_NAME
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"halfstep's Trainer needs {error.name}. In your clone of halfstep, run: pip install '.[transformers]'",
        name=error.name,
    ) from error

__all__ = ["Trainer"]

_STATE_FOLDER = "halfstep"
_PATIENCE = timedelta(minutes=5)  # for ranks that save_model waits for
_PRECISIONS = {"no": "fp32", "bf16": "bf16", "fp16": "fp16"}
_OWN_OPTIONS = {
    "precision": "TrainingArguments(bf16=) or (fp16=)",
    "max_grad_norm": "TrainingArguments(max_grad_norm=)",
}


class Trainer(transformers.Trainer):
    """Takes what `transformers.Trainer` takes. `halfstep_options` are further keywords for `halfstep.Optimizer`.

    The model is wrapped only while `train` runs. `self.optimizer` is then the wrapper.
    """

    model: Any

    def __init__(self, *args: Any, halfstep_options: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        self._halfstep_options = read_options({} if halfstep_options is None else halfstep_options, _OWN_OPTIONS)
        self._wrapping: Wrapping | None = None
        super().__init__(*args, **kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        _refuse_arguments(self.args, self._halfstep_options)
        super().create_accelerator_and_postprocess()
        kind = self.accelerator.distributed_type.value
        if kind not in ("NO", "MULTI_CPU", "MULTI_GPU"):
            raise ValueError(f"Accelerate is set up for {kind}, which halfstep cannot honour. Launch with torchrun.")
        # Trainer names the class itself. Subclasses reach the step through it, so that is where halfstep goes.
        self.accelerator.__class__ = _Accelerator
        self.accelerator.scaler = None

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._release()
        try:
            return super().train(*args, **kwargs)
        except BaseException:
            if self._wrapping and self._wrapping.alone:  # other ranks may not have failed, and would not join
                self._release()
            raise

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        self._share_statistics()
        return super().evaluation_loop(*args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if self._wrapping and self._wrapping.has_masters:
            self._wrapping.roll_call("save_model", _PATIENCE)
        super().save_model(output_dir, _internal_call)

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        self._release()  # auto_find_batch_size comes here again
        _refuse_arguments(self.args, self._halfstep_options)
        self.model_wrapped = self.model
        self.accelerator.preparing = self.model, self._wrap
        try:
            return super()._prepare_for_training(*args, **kwargs)
        finally:
            self.accelerator.preparing = None

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        self._share_statistics()
        self._release()
        return super()._finalize_training(*args, **kwargs)

    def _wrap(self, stock: torch.optim.Optimizer) -> Wrapping:
        options = {"precision": _PRECISIONS[self.args.mixed_precision], "bucket_mb": self.args.ddp_bucket_cap_mb}
        self._wrapping = Wrapping(self.model, stock, options | self._halfstep_options)
        return self._wrapping

    def _release(self) -> None:
        if self._wrapping:
            self._wrapping.release()
            self.optimizer = self.callback_handler.optimizer = self._wrapping.stock
            self._wrapping = self.accelerator.wrapping = None
            self.model_wrapped = self.model
            self.accelerator.free_memory()  # so that a later evaluation sets up its own autocast

    def _share_statistics(self) -> None:
        if self._wrapping and self.args.ddp_broadcast_buffers is not False:
            self._wrapping.share_statistics()

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        if self._wrapping:  # a callback that watches a clock or a file may ask on one rank only
            self.control.should_save = self._wrapping.on_any_rank(self.control.should_save)
        super()._maybe_log_save_evaluate(*args, **kwargs)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        self.accelerator.wait_for_everyone()  # a slow callback on one rank must not count as absence
        super()._save_checkpoint(*args, **kwargs)

    def _save(self, output_dir: str | None = None, state_dict: dict | None = None) -> None:
        if not self._wrapping or state_dict is not None:
            return super()._save(output_dir, state_dict)
        weights, config = self._wrapping.weights(), getattr(self.model, "config", None)
        if isinstance(compiled := getattr(self.model, "_orig_mod", None), nn.Module) and hasattr(compiled, "config"):
            weights = {key.removeprefix("_orig_mod."): value for key, value in weights.items()}
        dtype = getattr(config, "dtype", None)
        super()._save(output_dir, weights)
        # save_pretrained records the live weights' dtype, to which from_pretrained would round the masters.
        path = Path(output_dir or self.args.output_dir or "", CONFIG_NAME)
        if self._wrapping.has_masters and self.args.should_save and config is not None and path.exists():
            config.dtype = dtype
            path.write_text(json.dumps(json.loads(path.read_text()) | {"dtype": "float32"}, indent=2) + "\n")

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not self._wrapping:
            return super()._save_optimizer_and_scheduler(output_dir)
        if self.control.should_training_stop or self.control.should_epoch_stop:
            self._wrapping.optimizer.zero_grad()  # a callback may have cut the window short
        self._wrapping.optimizer.save(Path(output_dir, _STATE_FOLDER), trainable_only=True)
        if self.args.should_save and self.lr_scheduler is not None:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        state, schedule = Path(checkpoint, _STATE_FOLDER), Path(checkpoint, SCHEDULER_NAME)
        if not state.exists() and (Path(checkpoint, OPTIMIZER_NAME).exists() or not schedule.exists()):
            return super()._load_optimizer_and_scheduler(checkpoint)  # the stock trainer's, or save_only_model
        assert self._wrapping and self.lr_scheduler is not None
        self._wrapping.optimizer.load(state)
        self.lr_scheduler.load_state_dict(torch.load(schedule, weights_only=True))

    def _load_scaler(self, checkpoint: str | None) -> None:
        """The loss scale is part of halfstep's own state."""


class _Accelerator(Accelerator):
    """Sends the step to halfstep while a model is wrapped."""

    preparing: tuple[nn.Module, Callable[[torch.optim.Optimizer], Wrapping]] | None = None
    wrapping: Wrapping | None = None
    native_amp: bool

    def prepare_model(self, model: Any, device_placement: bool | None = None, evaluation_mode: bool = False) -> Any:
        if not self.preparing or model is not self.preparing[0]:
            return super().prepare_model(model, device_placement, evaluation_mode)
        # Move and compile, but add neither DDP nor autocast. The mark would stop a later trainer from adding them.
        native_amp, self.native_amp = self.native_amp, False
        try:
            vars(model).pop("_is_accelerate_prepared", None)
            return super().prepare_model(model, device_placement, evaluation_mode=True)
        finally:
            self.native_amp = native_amp
            vars(model).pop("_is_accelerate_prepared", None)

    def prepare_optimizer(self, optimizer: Any, device_placement: Any = None) -> Any:
        if not self.preparing:
            return super().prepare_optimizer(optimizer, device_placement)
        self.wrapping = self.preparing[1](optimizer)
        return self.wrapping.optimizer

    def no_sync(self, model: Any) -> Any:
        return self.wrapping.optimizer.no_sync() if self.wrapping else super().no_sync(model)

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        # Trainer has divided by the window's tokens, and expects a sum over micro-batches and a mean over ranks.
        backward = self.wrapping.optimizer.backward if self.wrapping else super().backward
        backward(loss, **kwargs)

    def unscale_gradients(self, optimizer: Any = None) -> None:
        """Whatever reads halfstep's gradients gets them unscaled."""

    def clip_grad_norm_(self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2) -> Any:
        if not self.wrapping:
            return super().clip_grad_norm_(parameters, max_norm, norm_type)
        given = set(map(id, parameters))
        groups = self.wrapping.stock.param_groups
        if any(p.requires_grad and id(p) not in given for group in groups for p in group["params"]):
            raise ValueError('halfstep clips all parameters together. To clip some, give their group "clip_grad_norm".')
        return self.wrapping.optimizer.clip_grad_norm(max_norm, norm_type)

    @property
    def optimizer_step_was_skipped(self) -> bool:
        report = self.wrapping.optimizer.last_step if self.wrapping else None
        return report is not None and report.skipped


def _refuse_arguments(args: Any, options: Mapping[str, Any]) -> None:
    optim, several = getattr(args.optim, "value", args.optim), args.world_size > 1
    sharding = "halfstep shards the step itself. Leave it out, or use the stock Trainer if the weights do not fit."
    for refused, name, why in (
        (args.deepspeed, "deepspeed", sharding),
        (args.fsdp, "fsdp", sharding),
        (args.parallelism_config, "parallelism_config", "this Trainer is data-parallel only. Leave it out."),
        (args.n_gpu > 1, f"n_gpu={args.n_gpu}", "it means DataParallel. Launch with torchrun, or show one GPU."),
        (args.mixed_precision not in _PRECISIONS, f"mixed_precision={args.mixed_precision!r}", "use bf16 or fp16."),
        ("lomo" in optim or "layerwise" in optim, f"optim={optim!r}", "it steps during backward. Choose another."),
        (args.enable_jit_checkpoint, "enable_jit_checkpoint", "each rank would save at its own time. Use save_steps."),
        (several and args.save_on_each_node, "save_on_each_node", "ranks save together. Use a shared output_dir."),
        (several and args.ddp_broadcast_buffers, "ddp_broadcast_buffers", "forwards send no buffers. Leave it out."),
        (args.ddp_bucket_cap_mb and "bucket_mb" in options, "ddp_bucket_cap_mb", "bucket_mb is set too. Keep one."),
    ):
        if refused:
            raise ValueError(f"halfstep cannot honour {name}: {why}")
