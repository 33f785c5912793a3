"""`transformers.Trainer`, with halfstep in place of DDP, autocast and the gradient scaler."""

import json
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from halfstep import Optimizer

from ._model_files import narrowing, recording
from ._muon import Bundle, in_place_of
from ._options import TrainerOptions
from ._replacing import replaced
from ._shares import ids_in, parameters_of, refuse_outsiders
from ._state_files import FOLDER, stock_state, stop_the_stock_trainer
from ._unfreezing import Unfreezing
from ._vllm import send_whole_weights
from ._wrapping import Wrapping, is_peft, moves_by_itself, share_statistics

try:
    import accelerate
    import transformers
    from transformers.trainer import SCHEDULER_NAME

    from .accelerate import Accelerator
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"halfstep's Trainer needs {error.name}. In your clone of halfstep, run: pip install '.[transformers]'",
        name=error.name,
    ) from error

__all__ = ["Trainer"]

_LOG = logging.getLogger("halfstep")
_UNFROZEN_FILE = "halfstep_unfrozen.json"
_FORWARD_OPTIONS = (
    *("precision", "storage", "keep_fp32", "output_dtype", "autocast", "fuse_wgrad"),
    *("zero_stage", "shard_units"),
)


class Trainer(transformers.Trainer):
    """Takes what `transformers.Trainer` takes. `halfstep_options` are further keywords for `halfstep.Optimizer`.

    Two more are the trainer's own. `save_dtype`, "bf16" or "fp16", is the type of the model's files. `muon`, True or
    a dict of Muon's keywords, trains with `halfstep.muon_with_adamw` in place of AdamW.

    The model is wrapped only while `train` runs. `self.optimizer` is then the wrapper.
    """

    model: Any
    halfstep_options: Mapping[str, Any] = {}  # for a subclass that somebody else's code constructs

    def __init__(self, *args: Any, halfstep_options: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        self._options = TrainerOptions(self.halfstep_options if halfstep_options is None else halfstep_options)
        self._wrapping: Wrapping | None = None
        self._unfreezing: Unfreezing | None = None
        super().__init__(*args, **kwargs)
        if self._options.wrappers.get("zero_stage") == 3 and (generation := getattr(self, "vllm_generation", None)):
            send_whole_weights(generation)

    def create_accelerator_and_postprocess(self) -> None:
        _refuse_arguments(self.args, self._options.wrappers)
        super().create_accelerator_and_postprocess()
        # Trainer names the class itself. Subclasses reach the step through it, so that is where halfstep goes.
        self.accelerator.__class__ = _Accelerator
        self.accelerator._take_over(self._options.wrappers, open_ended=False)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        if self._options.muon is None:
            return super().create_optimizer(*args, **kwargs)
        if self.optimizer is None and self.optimizer_cls_and_kwargs is None:
            super().create_optimizer(*args, **kwargs)
            adamw: Any = self.optimizer
            self.optimizer = in_place_of(adamw, self.model, self.args, self._options.muon)
        elif not (self._wrapping or isinstance(self.optimizer, Bundle)):
            raise ValueError("halfstep's muon chooses the optimizer, and the trainer was given another. Keep one.")
        return self.optimizer

    def create_scheduler(self, num_training_steps: int, *args: Any, **kwargs: Any) -> Any:
        if self._options.muon is not None and not args and kwargs.get("optimizer") is None:
            kwargs["optimizer"] = self.optimizer  # ms-swift would take the AdamW that it built
        return super().create_scheduler(num_training_steps, *args, **kwargs)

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
        with self._saving("save_model", output_dir):
            super().save_model(output_dir, _internal_call)

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        if not moves_by_itself(model, self._options.wrappers):
            super()._move_model_to_device(model, device)

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None) -> Any:
        self._release()  # auto_find_batch_size comes here again
        _refuse_arguments(self.args, self._options.wrappers)
        self.model_wrapped = self.model
        self.accelerator.preparing = self.model, partial(self._wrap_to_train, resume_from_checkpoint)
        try:
            return super()._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)
        finally:
            self.accelerator.preparing = None

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        self._share_statistics()
        if not (self._wrapping and self._wrapping.stays_sharded()):
            self._release()
        return super()._finalize_training(*args, **kwargs)

    def _wrap_to_train(self, checkpoint: str | None, stock: torch.optim.Optimizer) -> torch.optim.Optimizer:
        if not self._unfreezing or self._unfreezing.stocks != [stock]:
            self._unfreezing = Unfreezing(self.model, [stock])
        if checkpoint and (record := Path(checkpoint, _UNFROZEN_FILE)).exists():
            self._unfreezing.replay(json.loads(record.read_text()))
        wrapper = self._wrap(stock)
        if self.args.process_index == 0:  # as a warning, since logging hides anything less
            settings = wrapper.summary().partition("\n")[0].removeprefix("halfstep: ")
            _LOG.warning("halfstep is on: %s. Options: %s", settings, self._options.given or "none")
        return wrapper

    def _wrap(self, stock: torch.optim.Optimizer) -> Optimizer:
        loop, reference = self.accelerator._loop, getattr(self, "ref_model", None)
        loop.add_model(self.model)
        loop.add_optimizer(stock)
        refuse_outsiders([stock], self._modules())
        if not (isinstance(reference, nn.Module) and ids_in([reference]).isdisjoint(map(id, parameters_of([stock])))):
            reference = None  # one that shares trained weights cannot be cast apart from them
        if reference is not None and self.args.device.type == "cpu":
            loop.options.setdefault("fuse_wgrad", False)  # on some CPUs a fused layer sums in another order
        loop.arrange()
        (self._wrapping,) = loop.shares
        if reference is not None:  # TRL's, which must round as the policy does
            self.accelerator._remove_autocast(self.accelerator.unwrap_model(reference, keep_torch_compile=False))
            self._wrapping.optimizer.cast_like(reference)
        return self._wrapping.optimizer

    def _modules(self) -> list[nn.Module]:
        """The model, and others that a subclass keeps, such as sentence-transformers' losses."""
        values = [
            item for value in vars(self).values() for item in (value.values() if type(value) is dict else [value])
        ]
        return [value for value in values if isinstance(value, nn.Module)]

    def _release(self) -> None:
        self.accelerator._loop.close()
        if self._wrapping:
            if self.optimizer is self._wrapping.optimizer:
                self.optimizer = self.callback_handler.optimizer = self._wrapping.stocks[0]
            self._wrapping, self.model_wrapped = None, self.model
            self.accelerator.free_memory()  # so that a later evaluation sets up its own autocast

    def _precompute_ref_logps(self, *args: Any, **kwargs: Any) -> Any:
        """TRL's DPO calls this before training. The model is wrapped for it, so that it rounds as it will then."""
        compute = partial(super()._precompute_ref_logps, *args, **kwargs)  # type: ignore[misc]
        if self._wrapping or self.args.mixed_precision == "no":
            return compute()
        loop, options = self.accelerator._loop, self.accelerator._loop.options
        try:
            loop.options = {name: options[name] for name in _FORWARD_OPTIONS if name in options}
            self._wrap(torch.optim.SGD(p for p in self.model.parameters() if p.requires_grad))
            result = compute()
        finally:
            loop.options = options
        self._release()
        return result

    def _share_statistics(self) -> None:
        if self._wrapping and self._wrapping.broadcasts_buffers:
            share_statistics(self.model)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        if self._wrapping:  # a callback that watches a clock or a file may ask on one rank only
            self.control.should_save = self._wrapping.on_any_rank(self.control.should_save)
        super()._maybe_log_save_evaluate(*args, **kwargs)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        self.accelerator.wait_for_everyone()  # a slow callback on one rank must not count as absence
        save_model = self.save_model

        def save_masters(output_dir: str, *args: Any, **kwargs: Any) -> None:
            with self._saving(None, output_dir):
                save_model(output_dir, *args, **kwargs)

        with replaced(self, "save_model", save_masters):  # a subclass's own may never call this class's
            super()._save_checkpoint(*args, **kwargs)

    def _save(self, output_dir: str | None = None, state_dict: dict | None = None) -> None:
        if not self._wrapping or state_dict is not None:
            return super()._save(output_dir, state_dict)
        with self._saving(None, output_dir):
            compiled = getattr(self.model, "_orig_mod", None)  # whose keys `from_pretrained` would not know
            super()._save(output_dir, compiled.state_dict() if compiled and hasattr(compiled, "config") else None)

    @contextmanager
    def _saving(self, member: str | None, folder: str | None) -> Iterator[None]:
        """Within, whatever reads a `state_dict` gets the masters, in `save_dtype` if there is one."""
        everywhere, writes = self._saves_on_every_rank(), self.args.should_save
        with self.accelerator._loop.showing_masters(member, everywhere), ExitStack() as stack:
            if everywhere or writes:
                stack.enter_context(self._in_saved_type(folder or self.args.output_dir or "", writes))
            yield

    def _saves_on_every_rank(self) -> bool:
        """Trainer writes on one rank. A subclass may write on all, as that of sentence-transformers does."""
        others = [kind for kind in type(self).__mro__ if kind not in (Trainer, transformers.Trainer)]
        return any(name in vars(kind) for kind in others for name in ("_save", "save_model"))

    @contextmanager
    def _in_saved_type(self, folder: str, writes: bool) -> Iterator[None]:
        with ExitStack() as stack:
            if dtype := self._options.save_dtype:
                stack.enter_context(narrowing(self.model, dtype, self._options.wrappers.get("keep_fp32", ())))
            if dtype or (self._wrapping and self._wrapping.has_masters):
                stack.enter_context(recording(dtype or torch.float32, self.model, Path(folder), writes))
            yield

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not self._wrapping:
            return super()._save_optimizer_and_scheduler(output_dir)
        if self.control.should_training_stop or self.control.should_epoch_stop:
            self._wrapping.optimizer.zero_grad()  # a callback may have cut the accumulation short
        if self.args.should_save:
            stop_the_stock_trainer(Path(output_dir))
        self._wrapping.optimizer.save(Path(output_dir, FOLDER), trainable_only=not self._rounds_frozen_weights())
        if self.args.should_save and self._unfreezing:
            Path(output_dir, _UNFROZEN_FILE).unlink(missing_ok=True)
            if record := self._unfreezing.record():
                Path(output_dir, _UNFROZEN_FILE).write_text(json.dumps(record))
        if self.args.should_save and self.lr_scheduler is not None:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _rounds_frozen_weights(self) -> bool:
        """Then a resume must not take them from the model's file. That of a PEFT model has none."""
        others = (p for p in self.model.parameters() if not p.requires_grad and p.dtype != self._options.save_dtype)
        return bool(self._options.save_dtype) and not is_peft(self.model) and next(others, None) is not None

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or getattr(self.args, "resume_only_model", False):  # which is ms-swift's
            return
        state, schedule, stock = Path(checkpoint, FOLDER), Path(checkpoint, SCHEDULER_NAME), stock_state(checkpoint)
        if not (state.exists() or schedule.exists()):
            return super()._load_optimizer_and_scheduler(checkpoint)  # save_only_model
        assert self._wrapping and self.lr_scheduler is not None
        if stock:  # by way of the host: a device may have room only for this rank's part
            self._wrapping.optimizer.load_state_dict(torch.load(stock, map_location="cpu", weights_only=True))
        else:
            self._wrapping.optimizer.load(state)
        self.lr_scheduler.load_state_dict(torch.load(schedule, weights_only=True))

    def _load_scaler(self, checkpoint: str | None) -> None:
        """The loss scale is part of halfstep's own state."""


class _Accelerator(Accelerator):
    """Wraps only the trainer's own model and optimizer. What a subclass prepares beside them stays Accelerate's."""

    preparing: tuple[nn.Module, Callable[[torch.optim.Optimizer], torch.optim.Optimizer]] | None = None
    # A callback may call these on one rank, and the trainer lets go of its model itself.
    get_state_dict, free_memory = accelerate.Accelerator.get_state_dict, accelerate.Accelerator.free_memory

    def prepare(self, *args: Any, device_placement: Any = None) -> Any:
        return accelerate.Accelerator.prepare(self, *args, device_placement=device_placement)

    def prepare_model(self, model: Any, device_placement: bool | None = None, evaluation_mode: bool = False) -> Any:
        if not self.preparing or model is not self.preparing[0]:
            return self._prepare_as_usual(model, device_placement, evaluation_mode)
        # Move and compile, but add neither DDP nor autocast. The mark would stop a later trainer from adding them.
        self._remove_autocast(model)
        vars(model).pop("_is_accelerate_prepared", None)
        moves = False if moves_by_itself(model, self._loop.options) else device_placement
        prepared = self._prepare_as_usual(model, moves, evaluation_mode=True)
        self._remove_autocast(model)
        vars(model).pop("_is_accelerate_prepared", None)
        return prepared

    def prepare_optimizer(self, optimizer: Any, device_placement: Any = None) -> Any:
        """Callbacks get the wrapper itself."""
        if not self.preparing:
            return accelerate.Accelerator.prepare_optimizer(self, optimizer, device_placement)
        return self.preparing[1](optimizer)


def _refuse_arguments(args: Any, options: Mapping[str, Any]) -> None:
    optim, several = getattr(args.optim, "value", args.optim), args.world_size > 1
    sharding = "halfstep shards the step itself. Leave it out. If the weights do not fit, use the option zero_stage=3."
    for refused, name, why in (
        (args.deepspeed, "deepspeed", sharding),
        (args.fsdp, "fsdp", sharding),
        (args.parallelism_config, "parallelism_config", "this Trainer is data-parallel only. Leave it out."),
        (args.n_gpu > 1, f"n_gpu={args.n_gpu}", "it means DataParallel. Launch with torchrun, or show one GPU."),
        (args.mixed_precision == "fp8", f"mixed_precision={args.mixed_precision!r}", "use bf16 or fp16."),
        ("lomo" in optim or "layerwise" in optim, f"optim={optim!r}", "it steps during backward. Choose another."),
        (args.enable_jit_checkpoint, "enable_jit_checkpoint", "each rank would save at its own time. Use save_steps."),
        (getattr(args, "use_flash_ckpt", False), "use_flash_ckpt", "halfstep writes its own state. Leave it out."),
        (several and args.save_on_each_node, "save_on_each_node", "ranks save together. Use a shared output_dir."),
        (args.ddp_bucket_cap_mb and "bucket_mb" in options, "ddp_bucket_cap_mb", "bucket_mb is set too. Keep one."),
    ):
        if refused:
            raise ValueError(f"halfstep cannot honour {name}: {why}")
