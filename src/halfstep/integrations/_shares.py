"""Which modules go into a wrapper with which optimizers. It only looks."""

import glob
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import chain, combinations
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

_WRAPPER_NAMES = ("_orig_mod", "_checkpoint_wrapped_module")  # which halfstep's names leave out


@dataclass(eq=False)
class Share:
    """What one wrapper takes. `loose` parameters lie in none of its modules, as a loss's own weights do."""

    stocks: list[Optimizer]
    modules: list[nn.Module] = field(default_factory=list)
    loose: list[Tensor] = field(default_factory=list)

    @property
    def key(self) -> tuple[int, ...]:
        return tuple(map(id, (*self.stocks, *self.modules, *self.loose)))

    @property
    def is_listed(self) -> bool:
        return len(self.modules) != 1 or bool(self.loose)

    def model(self) -> nn.Module | list[nn.Module]:
        """The first argument of `Optimizer`."""
        if not all(isinstance(p, nn.Parameter) for p in self.loose):
            raise TypeError(
                "The optimizer holds a plain tensor. Make it an nn.Parameter before building the optimizer."
            )
        roots = self.modules + ([nn.ParameterList(self.loose)] if self.loose else [])
        return roots if self.is_listed else roots[0]

    def names_of(self, wanted: set[int]) -> list[str]:
        """Patterns for the modules and parameters with these ids, and for what is loose, as the wrapper names them."""
        roots = [(str(number) if self.is_listed else "", root) for number, root in enumerate(self.modules)]
        names = [name for prefix, root in roots for name, item in _named(root, prefix) if id(item) in wanted]
        return [glob.escape(name) for name in names if name] + [f"{len(roots)}.*"] * bool(self.loose)


def parameters_of(stocks: Iterable[Optimizer]) -> list[Tensor]:
    return [p for stock in stocks for group in stock.param_groups for p in group["params"]]


def ids_in(modules: Iterable[nn.Module]) -> set[int]:
    return {id(p) for module in modules for p in module.parameters()}


def divide(models: Sequence[nn.Module], stocks: Sequence[Optimizer]) -> list[Share]:
    """Each optimizer gets the largest modules that hold no other's parameters. Those that interleave share."""
    process_groups = [[stock] for stock in stocks]
    while True:
        shares = [Share(pg) for pg in process_groups]
        if not (tangled := _deal(models, shares)):
            break
        together = [stock for stock in stocks if any(stock in share.stocks for share in tangled)]
        process_groups = [share.stocks for share in shares if share not in tangled] + [together]
    for share in shares:
        inner = {id(part) for module in share.modules for part in module.modules() if part is not module}
        share.modules = [module for module in dict.fromkeys(share.modules) if id(module) not in inner]
        held = ids_in(share.modules)
        share.loose = [p for p in parameters_of(share.stocks) if id(p) not in held]
    return shares


def _deal(models: Sequence[nn.Module], shares: list[Share]) -> set[Share]:
    """Give the shares their modules, unless some cannot be kept apart. Returns those."""
    held = {share: set(map(id, parameters_of(share.stocks))) for share in shares}
    for one, other in combinations(shares, 2):
        if held[one] & held[other]:
            return {one, other}

    def owners(module: nn.Module) -> set[Share]:
        inside = ids_in([module])
        return {share for share in shares if held[share] & inside}

    def split(module: nn.Module, is_block: bool) -> bool:
        if len(found := owners(module)) <= 1:
            for share in found:
                share.modules.append(module)
            return True
        # Split, a stack of blocks would become hundreds of models, each of which widens its output.
        children, is_stack = list(module.children()), isinstance(module, nn.Sequential | nn.ModuleList)
        return bool(children) and not is_block and all(split(child, is_stack) for child in children)

    return next((owners(model) for model in models if not split(model, False)), set())


def matching(patterns: Sequence[str], models: Sequence[nn.Module]) -> set[int]:
    """The ids of the modules and parameters that `keep_fp32` names in any of the models, and of those within."""
    if isinstance(patterns, str):
        raise TypeError(f"keep_fp32 must be a list of patterns, such as [{patterns!r}].")
    named, ids = [pair for model in models for pair in _named(model, "")], set[int]()
    for pattern in patterns:
        if not (found := [item for name, item in named if name and fnmatchcase(name, pattern)]):
            raise ValueError(
                f"The keep_fp32 pattern {pattern!r} matches nothing in any model. Patterns follow fnmatch, and match "
                f"whole names such as {named[-1][0]!r}."
            )
        for item in found:
            ids.update(map(id, chain(item.modules(), item.parameters()) if isinstance(item, nn.Module) else [item]))
    return ids


def refuse_outsiders(stocks: Iterable[Optimizer], modules: Iterable[nn.Module]) -> None:
    inside = ids_in(modules)
    for p in parameters_of(stocks):
        if id(p) not in inside:
            raise ValueError(
                f"The optimizer has a parameter of shape {tuple(p.shape)} that is not the model's. Make its module "
                "part of the model, and build the optimizer after parameters are replaced or tied."
            )


def _named(root: nn.Module, prefix: str) -> Iterator[tuple[str, Any]]:
    modules = root.named_modules(prefix=prefix, remove_duplicate=False)
    for name, item in chain(modules, root.named_parameters(prefix, remove_duplicate=False)):
        yield ".".join(part for part in name.split(".") if part not in _WRAPPER_NAMES), item
