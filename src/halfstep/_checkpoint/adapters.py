"""PEFT's adapters: what they took from the base when they were made, and what their own folder calls them."""

import dataclasses
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from .._plan.model import Model
from .._utils.private import local_part

# What is known to start the same on any base, or as a copy of some of it. Anything else may have been computed from it.
_PLAIN_TYPES = {
    *("LORA", "ADALORA", "IA3", "LOHA", "LOKR", "OFT", "BOFT", "VERA", "FOURIERFT", "HRA", "LN_TUNING"),
    *("TRAINABLE_TOKENS", "PROMPT_TUNING", "PREFIX_TUNING", "P_TUNING"),
}
_PLAIN_STARTS = (True, False, None, "gaussian", "orthogonal", "zero")
_PLAIN_VARIANTS = ("alora_invocation_tokens", "use_bdlora", "use_dora")  # DoRA is judged by its magnitudes
_STARTS = ("init_lora_weights", "init_weights")
# Options that change no output, or only which tensors there are.
_IMMATERIAL = re.compile(
    r"base_model_name_or_path|revision|peft_version|auto_mapping|inference_mode|task_type|runtime_config|.*dropout"
    r"|target_modules|exclude_modules|modules_to_(save|tie)|prompt_tuning_init.*|tokenizer_.*"
)
_COPY = re.compile(r"\.(modules_to_save|ln_tuning_layers)\.[^.]+\.")
_ORIGINAL = {"modules_to_save": ".original_module.", "ln_tuning_layers": ".base_layer."}
_TOKENS = re.compile(r"(.*)\.trainable_tokens_(delta|original)\.([^.]+)")


class Adapters:
    def __init__(self, model: Model) -> None:
        self._modules = dict(model.modules())
        self._prefixes = tuple(
            f"{name}.{key}.".lstrip(".") for name, module in self._modules.items() for key in _added_to(module)
        )
        self._holders: dict[str, Any] = {}  # the outermost modules that have configs, by their tensors' prefix
        for name, module in self._modules.items():
            if isinstance(getattr(module, "peft_config", None), Mapping) and not name.startswith(tuple(self._holders)):
                self._holders[f"{name}.".lstrip(".")] = module
        self._configs = [item for holder in self._holders.values() for item in holder.peft_config.items()]

    def owns(self, name: str) -> bool:
        return name.startswith(self._prefixes)

    def copied_from(self, name: str) -> tuple[str, list[int] | None] | None:
        """The base's tensor that this one starts as, and which of its rows if not all."""
        if copy := _COPY.search(name):
            return name.replace(copy[0], _ORIGINAL[copy[1]], 1), None
        if tokens := _TOKENS.fullmatch(name):
            layer, kind, adapter = tokens.groups()
            config = dict(self._configs).get(adapter)
            if kind == "original" or getattr(config, "token_indices", None) is None or config.init_weights:  # type: ignore[union-attr]
                return f"{layer}.base_layer.weight", list(self._modules[layer].token_indices[adapter])  # type: ignore[index]
        return None

    def require_any_base(self, path: Path, left: Mapping[str, Tensor]) -> None:
        """A base is about to change under the tensors that are `left` as they are."""
        for adapter, config in self._configs if left else ():
            if why := next(_ties_to_base(config, left), None):
                raise ValueError(
                    f"The adapter {adapter!r} has {why}, so it may have been made from the weights that {path} would "
                    "replace. Load the base with from_pretrained, in the host's memory, add the adapter, and wrap that."
                )

    def keys_in(self, folder: Path, names: list[str]) -> tuple[dict[str, str], set[str]]:
        """The key that an adapter's file has for each name, if it has one, and the names of the active adapter."""
        if len(self._holders) != 1 or len(active := _active(*self._holders.values())) != 1:
            raise ValueError(
                f"{folder} holds a PEFT adapter, and the model must have exactly one that is active. Add it with "
                "get_peft_model before wrapping, or wrap what PeftModel.from_pretrained gives."
            )
        ((prefix, holder),), (adapter,) = self._holders.items(), active
        _require_config(folder / "adapter_config.json", holder.peft_config[adapter])
        own = {name for name in names if self.owns(name) and adapter in name.split(".")}
        keys = {name: name.removeprefix(prefix) for name in names if name.startswith(prefix)}
        for name, key in keys.items():
            if key == f"prompt_encoder.{adapter}.embedding.weight":
                keys[name] = "prompt_embeddings"
                continue
            key = (
                re.sub(rf"(.*?)(\.modules_to_save)?\.{re.escape(adapter)}(?=\.|$)", r"\1", key) if name in own else key
            )
            key = key.replace("lora_magnitude_vector.weight", "lora_magnitude_vector")
            keys[name] = key if hasattr(holder, "get_base_model") else f"base_model.model.{key}"
        return keys, own


def base_name(name: str) -> str:
    """What a tensor of the base was called before PEFT wrapped its layer."""
    return ".".join(part for part in name.split(".") if part not in ("base_layer", "original_module", "token_adapter"))


def _added_to(module: Any) -> tuple[str, ...]:
    """The submodules and buffers that are PEFT's."""
    if hasattr(type(module), "adapter_layer_names"):
        return *module.adapter_layer_names, *module.other_param_names
    return ("prompt_encoder",) if hasattr(type(module), "get_prompt_embedding_to_save") else ()


def _active(holder: nn.Module) -> list[str]:
    active: Any = getattr(holder, "active_adapters", holder.peft_config)
    return list(active() if callable(active) else active)


def _ties_to_base(config: Any, left: Mapping[str, Tensor]) -> Iterator[str]:
    if (kind := getattr(config.peft_type, "value", config.peft_type)) not in _PLAIN_TYPES:
        yield f"the type {kind}"
    for field in dataclasses.fields(config):
        name, value = field.name, getattr(config, field.name)
        rewrites = name == "layer_replication" or (
            field.metadata.get("is_lora_variant") and name not in _PLAIN_VARIANTS
        )
        if (rewrites and value) or (name in _STARTS and value not in _PLAIN_STARTS):
            yield f"{name}={value!r}"
    # These leave the base as it is. While they are still unfilled, an adapter's folder or a checkpoint may follow.
    filled = [name for name, tensor in left.items() if not local_part(tensor).isnan().all()]
    if any(".lora_magnitude_vector." in name for name in filled):
        yield "use_dora=True"
    if getattr(config, "prompt_tuning_init", "RANDOM") != "RANDOM" and filled:
        yield "a prompt_tuning_init other than RANDOM"


def _require_config(path: Path, config: Any) -> None:
    """The same tensors give another model under another `lora_alpha`."""
    try:
        saved = dict(json.loads(path.read_bytes()).items())
    except (AttributeError, OSError, ValueError) as error:
        raise ValueError(f"{path} does not give the adapter's options ({error}). Download it again.") from None
    own = json.loads(json.dumps(config.to_dict(), default=lambda value: sorted(value) if type(value) is set else None))
    for key, value in saved.items():
        if _IMMATERIAL.fullmatch(key) or (key in _STARTS and value in _PLAIN_STARTS and own.get(key) in _PLAIN_STARTS):
            continue
        if key in own and (value or None) != (own[key] or None):
            raise ValueError(
                f"{path} has {key}={value!r}, and the model's adapter has {own[key]!r}. Build it with the same, or "
                "wrap what PeftModel.from_pretrained gives."
            )
