"""Hugging Face's `save_pretrained`, which is usually called on one rank, and cannot write shards."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from .._utils.patches import Undo
from .._utils.private import is_dtensor


def refuse_saving_shards(modules: Iterable[nn.Module], undo: Undo) -> None:
    for module in modules:
        gathers_by_itself = getattr(vars(module).get("config"), "distributed_config", None) is not None
        if callable(getattr(type(module), "save_pretrained", None)) and not gathers_by_itself:
            undo.patch(module, "save_pretrained", _if_whole, module)


def _if_whole(save: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """A trainer passes no state dict, and has the module's own show whole weights."""
    if (state := kwargs.get("state_dict")) is None:
        state = module.state_dict()
    is_peft = hasattr(type(module), "peft_config")  # which leaves out its frozen base
    named = module.named_parameters(remove_duplicate=False)
    if any(is_dtensor(state.get(name)) for name, p in named if p.requires_grad or not is_peft):
        raise RuntimeError(
            "save_pretrained needs whole weights, and halfstep's zero_stage=3 keeps a shard on each rank. Call "
            "weights = opt.export() on every rank, and then save_pretrained(folder, state_dict=weights) on the first. "
            "In a trainer, call trainer.save_model(folder) on every rank."
        )
    return save(*args, **kwargs)
