"""From other libraries' settings to the keywords of `Optimizer`."""

import inspect
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from halfstep import LossScale, Muon, Optimizer, estimate

_MESH_OPTIONS = ("mesh", "placements", "tied")
_TRAINING_ARGUMENTS = {
    "precision": "TrainingArguments(bf16=) or (fp16=)",
    "max_grad_norm": "TrainingArguments(max_grad_norm=)",
}
# What `TrainingArguments(optim=)` builds, by package and class. A subclass may compute anything, so it is not known.
_SCOPES = {
    ("transformers", "Adafactor"): "parameter",
    # Their 8-bit state has a scale for each block of a parameter.
    **{("bitsandbytes", name): "parameter" for name in ("AdamW", "Lion", "RMSprop", "AdEMAMix")},
    **{("schedulefree", f"{name}ScheduleFree"): "element" for name in ("AdamW", "RAdam", "SGD")},
}


def read_options(
    options: Mapping[str, Any], trainers_own: Mapping[str, str], further: Collection[str] = ()
) -> dict[str, Any]:
    """Check keywords for `Optimizer`, and return them without the `further` ones that only this trainer has.

    `trainers_own` names the trainer's argument for those that it sets itself.
    """
    if not isinstance(options, Mapping):
        raise TypeError(f"halfstep's options must be a dict such as {{'zero_stage': 2}}, not {options!r}.")
    keywords = [name for name, p in inspect.signature(Optimizer).parameters.items() if p.kind is p.KEYWORD_ONLY]
    keywords += further
    for name in options:
        if name in trainers_own:
            raise ValueError(f"The trainer sets halfstep's {name}. Use {trainers_own[name]} instead.")
        if name in _MESH_OPTIONS:
            raise ValueError(f"{name} cannot be honoured: the trainer gives every rank its own data. Write the loop.")
        if name not in keywords:
            known = ", ".join(known for known in keywords if known not in (*trainers_own, *_MESH_OPTIONS))
            raise TypeError(f"{name!r} is not one of halfstep's options, which are {known}. Leave it out.")
    return {name: value for name, value in options.items() if name not in further}


class TrainerOptions:
    """The `halfstep_options` of Hugging Face's trainer: the `wrappers`, and the trainer's own."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self.wrappers, self.given = read_options(given, _TRAINING_ARGUMENTS, ("muon", "save_dtype")), dict(given)
        asked = given.get("save_dtype")
        self.save_dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(str(asked), asked)
        if self.save_dtype not in (None, torch.bfloat16, torch.float16):
            raise ValueError(f"save_dtype must be 'bf16', 'fp16' or None, not {asked!r}.")
        self.muon = _read_muon(given.get("muon"))


def _read_muon(value: Any) -> dict[str, Any] | None:
    if value is None or isinstance(value, bool):
        return {} if value else None
    known = [name for name in inspect.signature(Muon).parameters if name not in ("params", "lr", "weight_decay")]
    if not (isinstance(value, Mapping) and set(value) <= set(known)):
        raise ValueError(
            f"muon must be True, or a dict of {', '.join(known)}, not {value!r}. The trainer sets its rate and decay."
        )
    Muon([torch.zeros(2, 2)], **value)  # which checks the values
    return dict(value)


def check_values(options: Mapping[str, Any], precision: str) -> None:
    """Refuse now what the wrapper would refuse for any model, by planning for a tiny one."""
    patterns = [name for name in ("keep_fp32", "shard_units") if isinstance(options.get(name), str | list)]
    fitted = {name: "0" for name in patterns if all(isinstance(pattern, str) for pattern in options[name])}
    model = nn.Sequential(*(nn.Linear(8, 8, device="meta") for _ in range(2)))
    estimate(model, ranks=2, precision=precision, **{**options, **fitted})


def known_scope(stock: torch.optim.Optimizer) -> str | None:
    return _SCOPES.get((type(stock).__module__.partition(".")[0], type(stock).__name__))


def loss_scale(start: float, rule: Mapping[str, Any]) -> LossScale:
    """That of a `GradScaler`, whose arguments or state are `rule`."""
    settings = {name: rule[name] for name in ("growth_factor", "backoff_factor", "growth_interval")}
    return LossScale(start, max_scale=max(start, 2**24), **settings)


def plugin_options(plugin: Any, known: tuple[type, ...]) -> dict[str, Any]:
    """Those that stand for one of Lightning's precision plugins, in its Trainer or in Fabric."""
    if type(plugin) not in known:
        raise ValueError(
            f"halfstep cannot honour precision={plugin.precision!r} through {type(plugin).__module__}."
            f"{type(plugin).__name__}. Pass no plugin, and use precision='32-true', 'bf16-mixed' or '16-mixed'; for "
            "16-bit weights alone, add Strategy(storage='stochastic')."
        )
    precision = {"32-true": "fp32", "bf16-mixed": "bf16", "16-mixed": "fp16"}[plugin.precision]
    if (scaler := getattr(plugin, "scaler", None)) is not None and (state := scaler.state_dict()):
        return {"precision": precision, "loss_scale": loss_scale(state["scale"], state)}
    return {"precision": precision}
