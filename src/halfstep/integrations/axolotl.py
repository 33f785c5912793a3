"""A plugin for axolotl, which trains with halfstep's Trainer and takes its options from the same YAML file."""

import signal
import threading
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from ._options import TrainerOptions, check_values
from ._replacing import replaced
from .transformers import Trainer

try:
    from axolotl.integrations.base import BasePlugin, PluginManager
    from pydantic import BaseModel
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"halfstep's plugin needs {error.name}. Run: pip install axolotl", name=error.name
    ) from error

__all__ = ["Plugin"]

_SHARDS = "halfstep shards the step itself. Leave it out. If the weights do not fit, set `halfstep: {zero_stage: 3}`."
_OTHER_TRAINER = "it needs another trainer, and the plugin has only that of supervised fine-tuning. Leave one out."
_REFUSED = {
    **dict.fromkeys(("deepspeed", "fsdp", "fsdp_config"), _SHARDS),
    **dict.fromkeys(("rl", "reward_model", "process_reward_model", "trainer_cls"), _OTHER_TRAINER),
    "relora": "it edits the optimizer's state, which halfstep holds. Use plain LoRA.",
    "fp8": "use bf16 or fp16.",
}
_SPLITS = ("tensor_parallel_size", "context_parallel_size", "sequence_parallel_degree", "expert_parallel_size")
_MESHES = ("dp_shard_size", "dp_replicate_size")


class HalfstepArgs(BaseModel):
    """What the plugin adds to axolotl's configuration."""

    halfstep: dict[str, Any] | None = None


class Plugin(BasePlugin):
    """Name it under `plugins:`. The mapping `halfstep:` holds the Trainer's `halfstep_options`."""

    def get_input_args(self) -> str:
        return f"{__name__}.HalfstepArgs"

    def register(self, cfg: Any) -> None:
        """axolotl calls this as soon as it has read the file."""
        options = _options(cfg)
        wrappers = TrainerOptions(options).wrappers
        check_values(wrappers, "fp16" if cfg.get("fp16") and cfg.get("bf16") is not True else "bf16")
        for key, why in _REFUSED.items():
            _refuse(cfg.get(key), key, why)
        for key in (*_SPLITS, *_MESHES):
            _refuse(cfg.get(key) not in (None, 1), key, "the plugin is data-parallel only. Leave it out.")
        both_move = cfg.get("layer_offloading") and options.get("zero_stage") == 3
        _refuse(both_move, "layer_offloading", "zero_stage 3 shards the same weights. Keep one.")

    def load_datasets(self, cfg: Any, preprocess: bool = False) -> None:
        """It loads none. This is the one hook after axolotl has chosen the model's device, and before it uses that."""
        if _options(cfg).get("zero_stage") == 3 and cfg.world_size > 1 and not (cfg.load_in_4bit or cfg.load_in_8bit):
            # It may not fit on a device, so it stays on the host until the wrapper moves its shards.
            cfg.device_map, cfg.experimental_skip_move_to_device = None, True

    def pre_model_load(self, cfg: Any) -> None:
        _refuse(cfg.model_config_type == "mamba", "a mamba model", _OTHER_TRAINER)
        for name, plugin in PluginManager.get_instance().plugins.items():
            _refuse(plugin is not self and plugin.get_trainer_cls(cfg), name, _OTHER_TRAINER)

    def get_trainer_cls(self, cfg: Any) -> type:
        from axolotl.core.trainers.base import AxolotlTrainer  # slow, and its other commands load the plugin too

        return type("HalfstepTrainer", (_Trainer, AxolotlTrainer), {"halfstep_options": _options(cfg)})


class _Trainer(Trainer):
    """axolotl saves on the first rank alone, at Ctrl-C and at the end, where the weights may lie on all of them."""

    _interrupted = False

    def train(self, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            self._interrupted = False
            if threading.current_thread() is threading.main_thread():
                stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, self._interrupt))
            result = super().train(*args, **kwargs)
        if self._wrapping or self._options.save_dtype:
            self._serve_the_final_save()
        return result

    def _interrupt(self, *_: Any) -> None:
        if self._interrupted:
            raise KeyboardInterrupt
        self._interrupted = True

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        if self._wrapping and self._wrapping.on_any_rank(self._interrupted) and not self.control.should_training_stop:
            self.control.should_save = self.control.should_training_stop = True
        super()._maybe_log_save_evaluate(*args, **kwargs)

    def _saves_on_every_rank(self) -> bool:
        return False

    def _serve_the_final_save(self) -> None:
        """All ranks gather the weights now, and the model shows them until its next `save_pretrained`."""
        save, until_saved = self.model.save_pretrained, ExitStack()

        def save_once(*args: Any, **kwargs: Any) -> None:
            with until_saved:
                if self.args.should_save:  # the first rank of every node calls
                    save(*args, **kwargs)

        until_saved.enter_context(self._saving("train", self.args.output_dir))
        until_saved.enter_context(replaced(self.model, "save_pretrained", save_once))
        if self.args.local_process_index != 0:
            until_saved.close()


def _options(cfg: Any) -> Any:
    """In plain dicts, as axolotl's own make up a value for any key."""

    def plain(value: Any) -> Any:
        return {key: plain(item) for key, item in value.items()} if isinstance(value, Mapping) else value

    return {} if cfg.get("halfstep") is None else plain(cfg["halfstep"])


def _refuse(refused: Any, name: str, why: str) -> None:
    if refused:
        raise ValueError(f"halfstep cannot honour {name}: {why}")
