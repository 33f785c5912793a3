"""An edit to a gathered weight goes to its shard before FSDP2 frees it. Once freed, it stands for that shard."""

from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from .._utils.private import edit_count, is_dtensor, local_part, map_leaves, without_torch_function
from .._utils.tensors import fingerprint
from . import fsdp2

_ALIASES: Any = WeakIdKeyDictionary()  # by the `.data` or `detach()` of a gathered weight, that weight
_DATA: Any = Tensor.data
_FINGERPRINTS: dict[int, Tensor] = {}  # by the id of a gathered weight, whose `.data` was taken since it was gathered
_REDIRECTED = {"requires_grad", "T", "mT", "H", "mH", "real"}
_WEIGHTS: WeakValueDictionary[int, fsdp2.Weight] = WeakValueDictionary()  # by the id of a gathered weight


class Gathered(nn.Parameter):
    """No version counter shows an edit through `.data`. This shows which weights may have had one."""

    @property
    def data(self) -> Tensor:
        self._remember()
        return self._follow(_DATA.__get__(self))

    @data.setter
    def data(self, value: Tensor) -> None:
        if (value.shape, value.dtype, value.device) != (self.shape, self.dtype, self.device):
            raise RuntimeError(
                "A weight that zero_stage=3 has gathered cannot change its shape, type or device. Do that before "
                "wrapping, or after opt.unwrap()."
            )
        self._remember()
        _DATA.__set__(self, value)

    def detach(self) -> Tensor:
        return self._follow(Tensor.detach(self))

    def _follow(self, alias: Tensor) -> Tensor:
        if not torch.compiler.is_compiling() and (weight := _WEIGHTS.get(id(self))):
            _ALIASES[alias] = weight
        return alias

    def _remember(self) -> None:
        if id(self) in _WEIGHTS and id(self) not in _FINGERPRINTS:  # a copy has this class too
            _FINGERPRINTS[id(self)] = _fingerprint(self)


class Freed(Tensor):
    """A script may hold one, as from `model.parameters()` after a forward, or its `.data`. It has no memory."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ in ("__get__", "__set__") and func.__self__.__name__ not in _REDIRECTED:
            with without_torch_function():  # FSDP2 looks at its gradient
                return func(*args)
        args, kwargs = map_leaves(Freed, _shard_of, (args, kwargs or {}))
        return (
            setattr(args[0], func.__self__.__name__, args[1]) if func.__name__ == "__set__" else func(*args, **kwargs)
        )

    @property
    def data(self) -> Tensor:
        return _shard_of(self).data

    @data.setter
    def data(self, value: Tensor) -> None:
        _shard_of(self).data = value


class FreedParameter(Freed, nn.Parameter):
    pass


def _shard_of(freed: Tensor) -> Tensor:
    if freed in _ALIASES:
        return _ALIASES[freed].shard.detach()
    if (weight := _WEIGHTS.get(id(freed))) is None:
        raise RuntimeError("This weight is of a model that was sharded at zero_stage=3. Take it from the model again.")
    return weight.shard


class GatheredEdits:
    def __init__(self, unit: fsdp2.Unit, note: Callable[[fsdp2.Weight, int], None]) -> None:
        """`note` is told of each edit, with a number that all ranks must have alike."""
        self._unit, self._note = unit, note
        self._first: Tensor | None = None  # of the gathered weights, which FSDP2 makes anew when their type changes
        self._plain: list[Tensor] = []  # those that are not DTensors
        self._counts: list[int] = []

    def watch(self, on_gradient: Callable[[Tensor], None] | None) -> None:
        """Once the unit is gathered."""
        if self._first is not self._unit.weights[0].gathered:
            self._first, self._counts = self._unit.gathered[0], list(map(edit_count, self._unit.gathered))
            self._plain = [gathered for gathered in self._unit.gathered if type(gathered) is nn.Parameter]
            for weight in self._unit.weights:
                _WEIGHTS[id(weight.gathered)] = weight
                if on_gradient and weight.gathered.requires_grad:
                    weight.gathered.register_post_accumulate_grad_hook(on_gradient)
        self.show_as(Gathered)
        for alias, weight in self._aliases():
            alias.__class__ = Tensor
            weight.gathered._remember()

    def let_go(self) -> None:
        """Before the unit is freed."""
        for alias, _ in self._aliases():
            alias.__class__ = Freed
        for gathered in self._plain:
            if gathered.is_cpu and not gathered.untyped_storage().resizable():  # since `numpy()`
                _WEIGHTS[id(gathered)].renew_memory()
        self.show_as(FreedParameter)

    def _aliases(self) -> list[tuple[Tensor, fsdp2.Weight]]:
        """Those that still share a weight's memory."""
        own = [(alias, weight) for alias, weight in _ALIASES.items() if weight in self._unit.weights]
        with without_torch_function():
            return [(alias, weight) for alias, weight in own if alias.data_ptr() == weight.memory]

    def show_as(self, kind: type[nn.Parameter]) -> None:
        for gathered in self._plain:
            gathered.__class__ = kind
            if _FINGERPRINTS and kind is not Gathered:
                _FINGERPRINTS.pop(id(gathered), None)

    def keep(self, is_stale: Callable[[fsdp2.Unit], bool]) -> None:
        """While the unit is gathered. It `is_stale` if its shards have been written since."""
        before, self._counts = self._counts, list(map(edit_count, self._unit.gathered))
        if before == self._counts and len(before) == len(self._plain) and not _FINGERPRINTS:
            return
        written = False
        for weight, then, now in zip(self._unit.weights, before, self._counts):
            # Nothing shows a use of a DTensor's `.data`, so a weight that is split along tp is always written.
            is_split = type(gathered := weight.gathered) is not Gathered
            if then != now or id(gathered) in _FINGERPRINTS or (is_split and not is_stale(self._unit)):
                written |= self._keep(weight, gathered, then != now)
        if written:
            self._unit.gather_after_this()

    def _keep(self, weight: fsdp2.Weight, gathered: Tensor, is_edited: bool) -> bool:
        with torch.no_grad(), without_torch_function():
            if is_dtensor(gathered):
                if is_edited:
                    self._note(weight, 0)
            else:
                before, now = _FINGERPRINTS.get(id(gathered)), _fingerprint(gathered)
                if before is not None:  # the script may still hold the `.data`, and edit it again
                    _FINGERPRINTS[id(gathered)] = now
                if gathered.data_ptr() != weight.memory or not gathered.is_contiguous():  # by `.data = x`
                    weight.renew_memory()
                if not is_edited and before is not None and before.equal(now):
                    return False
                self._note(weight, int(now))
            shard, own = local_part(weight.shard).data, weight.own_part()
            # FSDP2's policy may have gathered a narrower copy, and then what was not edited keeps its low bits.
            shard.copy_(own if own.dtype == shard.dtype else shard.where(shard.to(own.dtype) == own, own))
        return True


def _fingerprint(weight: Tensor) -> Tensor:
    return fingerprint(weight.detach().flatten())
