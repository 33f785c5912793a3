"""`muon_with_adamw`: which of a model's parameters are hidden matrices."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from .optimizer import Muon

Path = list[tuple[str, nn.Module]]  # from the model's child down to a module, by each one's own name

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_NOT_A_MAP = re.compile(r"emb|bias|norm|token|table|(^|_)(pos|position|log|scale)($|_)", re.IGNORECASE)
_HEAD = re.compile(r"head|classifier|^(score|output|qa_outputs|logits)$")


def muon_with_adamw(
    model: nn.Module, lr: float, *, weight_decay: float = 0.1, **muon_options: Any
) -> list[torch.optim.Optimizer]:
    """`[Muon, AdamW]` for a model, to give to `halfstep.Optimizer` as its list of optimizers.

    >>> mlp = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 2))
    >>> muon, adamw = muon_with_adamw(mlp, lr=3e-3)
    >>> [tuple(p.shape) for p in muon.param_groups[0]["params"]]
    [(32, 8), (32, 32)]

    Muon gets the hidden matrices, experts and convolutions. AdamW gets embeddings, heads, routers, tied weights, and
    norms and biases, which do not decay. Muon's update is scaled to the size of AdamW's, so one rate serves both.

    Args:
        muon_options: keywords of `halfstep.Muon`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"muon_with_adamw takes the model itself, not a {type(model).__name__}, to see its layers.")
    owners: dict[nn.Parameter, dict[nn.Module, tuple[str, Path]]] = defaultdict(dict)
    for path in _paths(model, []):
        module = path[-1][1] if path else model
        for name, param in _own_parameters(module, path):
            if param.is_floating_point():
                owners[param].setdefault(module, (name, path))
    heads = _heads(model, [path for p, found in owners.items() if p.ndim > 1 for _, path in found.values()])
    hidden: dict[tuple[str, ...], list[Tensor]] = {(): []}
    decayed, undecayed = list[Tensor](), list[Tensor]()
    for param, found in owners.items():
        (module, (name, path)), *tied = found.items()
        if tied or module in heads or _routes(model, path) or not _is_hidden(param, name, module, path):
            (decayed if param.ndim > 1 and "bias" not in name else undecayed).append(param)
        else:
            hidden.setdefault(_shaping(param, name, module), []).append(param)
    groups = [{"params": params, **dict.fromkeys(keys, True)} for keys, params in hidden.items() if params]
    options: dict[str, Any] = {"adjust_lr_fn": "match_rms_adamw"} | muon_options
    rest: list[dict[str, Any]] = [{"params": decayed}, {"params": undecayed, "weight_decay": 0.0}]
    return [
        Muon(groups or [{"params": []}], lr, weight_decay, **options),
        torch.optim.AdamW(rest, lr, weight_decay=weight_decay),
    ]


def _paths(module: nn.Module, path: Path) -> Iterator[Path]:
    yield path
    for name, child in module.named_children():
        if name != "parametrizations" or not is_parametrized(module):
            yield from _paths(child, [*path, (name, child)])


def _own_parameters(module: nn.Module, path: Path) -> Iterator[tuple[str, nn.Parameter]]:
    """A container's keys say little, so its own name goes before them. PEFT keeps an embedding's adapters so."""
    is_container = path and isinstance(module, nn.ParameterDict | nn.ParameterList)
    yield from module.named_parameters(path[-1][0] if is_container else "", recurse=False)
    if is_parametrized(module):
        yield from module.get_submodule("parametrizations").named_parameters()


def _heads(model: nn.Module, with_matrices: list[Path]) -> set[nn.Module]:
    """Outside the repeated blocks: what is named as a head, and the last layer that has a matrix."""
    outside = [path for path in with_matrices if path and not _is_in_block(model, path)]
    heads = {path[-1][1] for path in outside if any(_HEAD.search(name) for name, _ in path)}
    if with_matrices and (last := with_matrices[-1]):
        is_chained = all(type(module) is nn.Sequential for _, module in last[:-1])
        if is_chained or not _is_in_block(model, last):
            heads.add(last[-1][1])
    for module in model.modules():
        if hasattr(type(module), "get_output_embeddings") and (head := module.get_output_embeddings()):  # type: ignore[operator]
            heads.update(head.modules())
    return heads


def _is_in_block(model: nn.Module, path: Path) -> bool:
    """Whether it lies within one of a container's modules. A head's adapters lie in containers too."""
    modules = [model, *(module for _, module in path)]
    for (name, _), parent in zip(path[:-1], modules):
        if isinstance(parent, _CONTAINERS):
            return True
        if _HEAD.search(name):
            break
    return False


def _routes(model: nn.Module, path: Path) -> bool:
    """A `gate` is a router only beside experts: a gated MLP has one too."""
    for (name, module), parent in zip(path, [model, *(module for _, module in path)]):
        is_gate = name.endswith("gate") and any("expert" in sibling for sibling, _ in parent.named_children())
        if is_gate or "router" in name or re.search("(Router|MoEGate|Gating)$", type(module).__name__):
            return True
    return False


def _is_hidden(param: Tensor, name: str, module: nn.Module, path: Path) -> bool:
    if param.ndim < 2 or isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return False
    if _NOT_A_MAP.search(name) or re.search("Norm|Embed", type(module).__name__):
        return False
    if isinstance(module, _CONVOLUTIONS):
        return 1 < len(param) < param.numel() and not any("embed" in name for name, _ in path)
    names = [name, type(module).__name__, *(name for name, _ in path)]
    is_experts = param.ndim == 3 and any("expert" in name.lower() for name in names)
    return (param.ndim == 2 or is_experts) and min(param.shape[-2:]) > 1


def _shaping(param: Tensor, name: str, module: nn.Module) -> tuple[str, ...]:
    """The group's options that are true for it."""
    if isinstance(module, _CONVOLUTIONS):
        return ("flatten",) if param.ndim == 3 else ()
    is_transposed = type(module).__name__ == "Conv1D"
    if param.ndim == 3:  # most of Hugging Face's experts say, and the others' widths do
        is_transposed = param.shape[2 if "down" in name else 1] == getattr(module, "hidden_size", None)
        is_transposed = getattr(module, "is_transposed", is_transposed)
    return ("transposed",) if is_transposed else ()
