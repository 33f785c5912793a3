"""What a trainer's callbacks have unfrozen. A resumed run starts frozen again, with no place for that state."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from ._shares import parameters_of


class Unfreezing:
    """Construct it before training changes anything."""

    def __init__(self, model: nn.Module, stocks: Sequence[Optimizer]) -> None:
        self._model, self.stocks = model, list(stocks)
        self._groups = [len(stock.param_groups) for stock in stocks]
        self._frozen = {name for name, p in model.named_parameters() if not p.requires_grad}
        self._fixed = {name for name, part in model.named_modules() if not _tracks(part)}

    def record(self) -> dict[str, Any]:
        """In plain values. Empty if nothing has changed."""
        names = {id(p): name for name, p in self._model.named_parameters()}
        trained = {names.get(id(p)) for p in parameters_of(self.stocks) if p.requires_grad}
        changes = {
            "unfrozen": sorted(self._frozen & trained),
            "tracking": [name for name, part in self._model.named_modules() if name in self._fixed and _tracks(part)],
            "groups": [
                # A load brings the group's other options.
                [position, number, [names[id(p)] for p in group["params"]], group.get("moments")]
                for position, (stock, count) in enumerate(zip(self.stocks, self._groups))
                for number, group in enumerate(stock.param_groups[count:], count)
            ],
        }
        return changes if any(changes.values()) else {}

    def replay(self, record: Mapping[str, Any]) -> None:
        """Before wrapping. Whatever the script has already done again is left as it is."""
        for name in record["unfrozen"]:
            self._model.get_parameter(name).requires_grad_()
        for name in record["tracking"]:
            vars(self._model.get_submodule(name))["track_running_stats"] = True
        self._frozen.update(record["unfrozen"])
        self._fixed.update(record["tracking"])
        for position, number, names, moments in record["groups"]:
            self._groups[position] = min(self._groups[position], number)
            if number == len((stock := self.stocks[position]).param_groups):
                parameters = [self._model.get_parameter(name) for name in names]
                given = list(zip(names, parameters)) if "param_names" in stock.param_groups[0] else parameters
                stock.add_param_group({"params": given} | ({"moments": moments} if moments else {}))


def _tracks(module: nn.Module) -> bool:
    """`BaseFinetuning` also stops a frozen batch norm's statistics."""
    return bool(getattr(module, "track_running_stats", True))
