"""What a group's options mean: which matrices a parameter holds, and how they are orthogonalised and scaled."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from . import iteration
from .iteration import Triple

Group = Mapping[str, Any]
SHAPING = ("flatten", "transposed", "split")
ITERATING = ("ns_coefficients", "ns_steps", "eps", "adjust_lr_fn")


def is_stack(shape: Sequence[int], group: Group) -> bool:
    return len(shape) == 3 and not group.get("flatten")


def matrices(whole: Tensor, group: Group) -> Sequence[Tensor]:
    """Views of a contiguous tensor, each of shape [matrices, outputs, inputs]."""
    stack = whole if is_stack(whole.shape, group) else whole.flatten(1)[None]
    stack = stack.mT if group.get("transposed") else stack
    return stack.split(list(group["split"]), 1) if group.get("split") else [stack]


def steps(group: Group) -> Sequence[Triple]:
    given, count = group["ns_coefficients"], group["ns_steps"]
    if isinstance(given, str):
        given = iteration.POLAR_EXPRESS if given == "polar_express" else ()
    if len(given) and isinstance(given[0], Real):
        given = [given] * count
    if len(given) != count or any(len(triple) != 3 for triple in given) or count >= 100:
        raise ValueError(
            "ns_coefficients must be one triple (a, b, c), a triple for each of the ns_steps, which are fewer than "
            f"100, or 'polar_express', which has 5. It is {group['ns_coefficients']!r}, with ns_steps={count}."
        )
    return given


def scale(rows: int, columns: int, group: Group) -> float:
    """Of a matrix's update."""
    if group["adjust_lr_fn"] == "match_rms_adamw":
        return 0.2 * math.sqrt(max(rows, columns))
    return math.sqrt(max(1, rows / max(columns, 1)))


def check(group: Group, like_torch: bool) -> None:
    if like_torch and (named := [key for key in SHAPING if group.get(key)]):
        raise ValueError(f"torch.optim.Muon ignores a group's {named[0]!r}. Use halfstep.Muon, which follows it.")
    steps(group)
    if group["adjust_lr_fn"] not in (None, "original", "match_rms_adamw"):
        raise ValueError(f"adjust_lr_fn must be None, 'original' or 'match_rms_adamw', not {group['adjust_lr_fn']!r}.")
    for key in ("lr", "weight_decay", "momentum", "eps"):
        if not isinstance(group[key], Tensor) and not group[key] >= 0:
            raise ValueError(f"Muon's {key} must not be negative, and is {group[key]}.")
    for param in group["params"]:
        if param.ndim < 2 or (like_torch and param.ndim > 2) or param.is_complex():
            raise ValueError(
                f"Muon updates real matrices, and was given {param.dtype} of shape {tuple(param.shape)}. Give that to "
                "AdamW, or let halfstep.muon_with_adamw(model, lr) divide the model."
            )


def check_split(shape: Sequence[int], group: Group) -> None:
    if (split := group.get("split")) is None:
        return
    rows = matrices(torch.empty(tuple(shape), device="meta"), {**group, "split": None})[0].shape[1]
    if not isinstance(split, list | tuple) or any(type(n) is not int or n < 1 for n in split) or sum(split) != rows:
        raise ValueError(
            f'A group\'s "split" must list numbers of rows that add up to {rows}, for its parameter of shape '
            f'{tuple(shape)}, and is {split!r}. If the outputs are its columns, add "transposed": True.'
        )


def orthogonalise(jobs: Sequence[tuple[Tensor, Tensor, Group]], like_torch: bool) -> None:
    """For each (direction, update, group), write the update. Matrices of one shape and group go as one batch.

    torch's iteration is in bf16, and leaves the `scale` to the caller. Ours takes fp32 directions, and applies it.
    """
    batches: dict[Any, list[tuple[Tensor, Tensor, float, Group]]] = defaultdict(list)
    for direction, update, group in jobs:
        for source, target in zip(matrices(direction, group), matrices(update, group)):
            _, rows, columns = source.shape
            source, target = (source.mT, target.mT) if rows > columns else (source, target)
            factor = 1.0 if like_torch else scale(rows, columns, group)
            batches[id(group), source.shape[1:]].append((source, target, factor, group))
    for members in batches.values():
        sources, targets, factors, (group, *_) = zip(*members)
        with torch.autocast(sources[0].device.type, enabled=False):
            results = _iterate(sources, group, like_torch)
        for result, target, factor in zip(results, targets, factors):
            torch.mul(result, factor, out=target)


def _iterate(sources: Sequence[Tensor], group: Group, like_torch: bool) -> Sequence[Tensor]:
    first, counts = sources[0], [len(source) for source in sources]
    dtype = torch.bfloat16 if like_torch else iteration.exact_type(first.device)
    # A clip may scale a whole matrix to below eps. Ours fades only a momentum that has all but died out.
    floor = max(group["eps"] if like_torch else group["eps"] ** 2, 1e-30)
    batch = first.new_empty(sum(counts), *first.shape[1:], dtype=dtype)
    for source, normalised in zip(sources, batch.split(counts)):
        torch.div(source, torch.linalg.vector_norm(source, dim=(1, 2), keepdim=True).clamp_(min=floor), out=normalised)
    return (iteration.direct if like_torch else iteration.cheapest)(batch, steps(group)).split(counts)
