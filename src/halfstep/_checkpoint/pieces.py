"""The one walk over a rank's masters, average and optimizer state. Every way out goes through it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .._optim.kept import EMA, Extra
from .._optim.own_format import own_state_dicts
from .._plan.flat_buffer import Param
from .._store.buffer import Owned
from .._store.store import Store
from .format.index import Key
from .groups import Group

WEIGHTS = Extra("model")  # a trained parameter's masters. `MASTER` is for those that are kept beside a frozen weight


class Piece(NamedTuple):
    """What this rank holds of one parameter, under one key."""

    name: str
    param: Param | None  # None: it is frozen
    key: Any  # the optimizer's own, or an `Extra`
    value: Any  # if there is one for each element, `Owned` or, frozen, `Regions`: both know where they lie in the whole
    gives: bool  # it is among those that, over all ranks, make up the whole once

    @property
    def address(self) -> Key:
        return address(self.name, self.key)

    def given(self) -> Any:
        """Copies that update the same elements each give those that they sum."""
        if not isinstance(self.value, Owned):
            return self.value
        param = self.value.param
        return self.value.in_regions(param.reduced if param.role.sharing.counts else [])


def address(name: str, key: Any) -> Key:
    """In a checkpoint."""
    return (key.section, name) if isinstance(key, Extra) else ("optimizer", "state", name, key)


def pieces(store: Store) -> Iterator[Piece]:
    for param in store.plan.trained.values():
        yield from pieces_of(store, param)
    for name, kept in store.kept_by_name().items():
        given = kept.given()
        yield from (Piece(name, None, key, value, key in given) for key, value in kept.values.items())


def pieces_of(store: Store, param: Param) -> Iterator[Piece]:
    """The optimizer's state comes last, as reading it waits for the device."""
    name = param.role.name
    yield Piece(name, param, WEIGHTS, store.master(param), True)
    if store.emas:
        yield Piece(name, param, EMA, store.ema(param), True)
    if param.segments or not param.size:  # a load brings the count of steps to owners alone
        gives = param.role.sharing.counts and bool(param.reduced)
        is_first = gives and param.reduced[0].first == 0 and not any(param.role.offset)
        for key, value in store.state(param).read(param).items():
            yield Piece(name, param, key, value, gives if isinstance(value, Owned) else is_first)


def piece_of(store: Store, param: Param, key: Extra) -> Piece:
    return next(piece for piece in pieces_of(store, param) if piece.key == key)


def state_of(store: Store, param: Param) -> dict[str, Any]:
    """The optimizer's own."""
    return {piece.key: piece.value for piece in pieces_of(store, param) if not isinstance(piece.key, Extra)}


def describe_run(store: Store) -> dict[str, Any]:
    """What belongs to no parameter. "loose_state" has, by class, what optimizers keep under other keys."""
    own, loose = own_state_dicts(store.plan), {}
    for optimizer in store.plan.optimizers.stock:
        if state := {key: value for key, value in optimizer.state.items() if not isinstance(key, Tensor)}:
            loose[type(optimizer).__name__] = state
    run = store.counters.describe() | ({"own_state": own} if own else {}) | {"loose_state": loose}
    if not run.get("averaged") and any(ema.started for ema in store.emas.values()):
        run["average_started"] = True  # by a step that the device then skipped
    return run


def given_optimizer(store: Store, groups_by_rank: Sequence[list[Group]]) -> dict[Key, Any]:
    """This rank's share of the pieces, the groups and the run."""
    given = {piece.address: piece.given() for piece in pieces(store) if piece.gives}
    held = [{(group["position"], *group["params"]): group for group in groups} for groups in groups_by_rank]
    for number, (members, holder) in enumerate(first_holders(held).items()):
        if holder == store.plan.rank:
            given["optimizer", "param_groups", number] = held[holder][members]
    if store.plan.rank == 0:
        given["run",] = describe_run(store)
    return given


def first_holders(names_by_rank: Sequence[Iterable[Any]]) -> dict[Any, int]:
    first: dict[Any, int] = {}
    for rank, names in enumerate(names_by_rank):
        for name in names:
            first.setdefault(name, rank)
    return first
