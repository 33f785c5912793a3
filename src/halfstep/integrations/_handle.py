"""What a loop with several optimizers, or one that the user writes, holds in place of each stock optimizer."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from ._loop import Loop
from ._shares import ids_in
from ._wrapping import STATE_KEY, Wrapping, holds_gradients


class Handle(torch.optim.Optimizer):
    """Has the stock optimizer's groups and the members of its wrapper, which may be shared, or be replaced.

    Lightning runs these methods on an object of its own that only forwards reads, so they set no attribute.
    """

    def __init__(self, stock: torch.optim.Optimizer, loop: Loop) -> None:
        loop.add_optimizer(stock)
        vars(self).update(_stock=stock, _loop=loop, optimizer=stock)

    def __getattr__(self, name: str) -> Any:
        if "_stock" not in vars(self):
            raise AttributeError(name)
        return getattr(self._wrapper_with(name) or self._stock, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "skip_norm_above":
            self._wrapping().optimizer.skip_norm_above = value
        elif not name.startswith("_") and not hasattr(type(self), name) and (wrapper := self._wrapper_with(name)):
            setattr(wrapper, name, value)
        else:
            super().__setattr__(name, value)

    def _wrapper_with(self, name: str) -> Any:
        wrapping = None if name.startswith("_") else self._loop.wrapping_of(self._stock)
        return wrapping.optimizer if wrapping and hasattr(wrapping.optimizer, name) else None

    def _wrapping(self) -> Wrapping:
        if wrapping := self._loop.wrapping_of(self._stock):
            return wrapping
        raise RuntimeError(
            f"This {type(self._stock).__name__} is not wrapped: its model was never prepared, or both were let go. "
            "Give the optimizer and every model that it trains to prepare() or setup()."
        )

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self._stock.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self._stock.param_groups = groups

    @property
    def state(self) -> Any:  # type: ignore[override]
        return (self._wrapper_with("state") or self._stock).state

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Optimizers that share a wrapper are all updated by the first of their calls."""
        wrapping, waiting = self._wrapping(), self._loop.yet_to_step
        if waiting.isdisjoint(wrapping.stocks):
            loss = wrapping.optimizer.step(closure)
            waiting.update(stock for stock in wrapping.stocks if stock is not self._stock)
            return loss
        with torch.enable_grad():
            loss = None if closure is None else closure()
        if self._stock not in waiting or holds_gradients([self._stock]):
            raise RuntimeError(
                f"{' and '.join(type(stock).__name__ for stock in wrapping.stocks)} train parts of the same layers or "
                "blocks, so halfstep updates them together. Call each one's step() after the same backward or, for "
                "them to take turns, give each its own submodules."
            )
        waiting.remove(self._stock)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        wrapping = self._loop.wrapping_of(self._stock)
        (wrapping.optimizer if wrapping and len(wrapping.stocks) == 1 else self._stock).zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """A parameter from outside the wrapper's modules changes what is wrapped."""
        wrapping, given = self._wrapping(), param_group["params"]
        listed = [given] if isinstance(given, torch.Tensor) else list(given)
        group = param_group if isinstance(given, set) else param_group | {"params": listed}  # torch refuses a set
        ids = {id(item[1] if isinstance(item, tuple) else item) for item in listed}
        if len(wrapping.stocks) == 1 and ids <= ids_in(wrapping.modules):
            wrapping.optimizer.add_param_group(group)
        elif wrapping.on_any_rank(holds_gradients(wrapping.stocks)):
            raise RuntimeError(
                "add_param_group was called between a backward and its step, and the gradients so far would be "
                "lost. Call it after step(), or discard them with zero_grad()."
            )
        else:
            self._unwrapped(lambda: self._stock.add_param_group(group))

    def state_dict(self) -> dict[str, Any]:
        state = self._whole_state("The optimizer's state_dict", everywhere=True)
        if exported := state.get(STATE_KEY):  # as `Optimizer.state_dict` marks its own
            exported["halfstep"][1]["keeps_weights"] = True
        return state

    def _whole_state(self, member: str, everywhere: bool) -> dict[str, Any]:
        """Of optimizers that share a wrapper, the first carries the state of all."""
        if not (wrapping := self._loop.wrapping_of(self._stock)):
            return self._stock.state_dict()
        if self._stock is not wrapping.stocks[0]:
            return {STATE_KEY: None}
        wrapping.roll_call(member)
        return wrapping.whole_state(everywhere)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if STATE_KEY in state_dict:
            self._load_whole_state(state_dict[STATE_KEY])
        elif (wrapping := self._loop.wrapping_of(self._stock)) and len(wrapping.stocks) == 1:
            wrapping.optimizer.load_state_dict(dict(state_dict))
        else:
            self._unwrapped(lambda: self._stock.load_state_dict(dict(state_dict)))

    def _load_whole_state(self, state: Mapping[str, Any] | None) -> None:
        wrapping = self._wrapping()
        if (state is None) == (self._stock is wrapping.stocks[0]) or state == {}:
            raise ValueError(
                "This state dict is empty: it is another optimizer's, or another rank's. Build the optimizers in the "
                "order in which they were saved, and load what the first rank saved on every rank."
            )
        if state is not None:
            if (saved := len(state["param_groups"])) != (live := len(wrapping.optimizer.param_groups)):
                raise ValueError(f"{saved} parameter groups were saved, and there are {live}. Add them, and then load.")
            wrapping.load_whole_state(state)

    def _unwrapped(self, change: Callable[[], Any]) -> None:
        self._loop.release(filter(None, [self._loop.wrapping_of(self._stock)]))
        try:
            change()
        finally:
            self._loop.arrange()

    def unwrap(self, **options: Any) -> tuple[Any, Any]:
        wrapping = self._wrapping()
        plain = wrapping.optimizer.unwrap(**options)
        wrapping.close()
        self._loop.forget(wrapping)
        return plain
