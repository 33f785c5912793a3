"""`load`: every rank checks everything, and only then does any rank change anything."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from .._plan.arena import Param
from .._store.store import Store
from .._torch.boxes import Box, Boxed
from .._torch.collectives import together
from .._torch.private import local_part
from .._torch.signals import holding_signals
from .._torch.tensors import is_dense, unexpanded
from . import background
from .contents import EXTRA_STATE, Held, model_contents
from .format.index import Key
from .format.reader import OPEN_ATTEMPTS, Checkpoint, Stored
from .frozen_state import may_have_state, set_frozen_state
from .groups import match_groups, set_options
from .save import describe_meshes, read_path


@torch.inference_mode(False)  # a later step could not update state that was made in that mode
@torch.no_grad()
def load(store: Store, path: Any, finish: Callable[[], None]) -> Any:
    """Each rank writes the weights that it updates: `finish` sends them to the others."""
    host = store.teams.host
    with ExitStack() as stack:
        loading = _Loading(store, stack)
        together(host, background.finish)
        # Another job may commit a save between one rank's look and another's.
        if not any(len(set(together(host, lambda: loading.open(path)))) == 1 for _ in range(OPEN_ATTEMPTS)):
            raise ValueError("Ranks see different checkpoints. Pass the same path on every rank, on a shared disk.")
        together(host, loading.verify)
        loading.refuse_unused({name for names in together(host, loading.check) for name in names})
        with ExitStack() as undo:  # the one change that runs the model's own code, and so may be refused
            together(host, lambda: loading.set_extra_states(undo))
            undo.pop_all()
        with holding_signals(), store.counters.changing("load"):
            together(host, loading.apply)
            finish()
        return loading.extra


class _Loading:
    def __init__(self, store: Store, stack: ExitStack) -> None:
        self._store, self._stack = store, stack
        self._items: list[tuple[Held, Any]] = []
        self._states: dict[Param, dict[str, Any]] = {}
        self._averages: dict[Param, Any] = {}
        self._left_out: set[str] = set()
        self._frozen_states: list[tuple[Held, dict[str, Any]]] = []

    def open(self, path: Any) -> str:
        self._stack.close()
        self._checkpoint = self._stack.enter_context(Checkpoint(read_path(path)))
        return self._checkpoint.index["files"][0]["name"]

    def verify(self) -> None:
        self._checkpoint.verify(self._store.teams.host.position, self._store.teams.host.size)

    def check(self) -> list[str]:
        """Read all but the large tensors. Returns the saved names that this rank has a place for."""
        plan, checkpoint = self._store.plan, self._checkpoint
        state_keys: dict[str, list[Key]] = defaultdict(list)
        for key in checkpoint.entries:
            if key[:2] == ("optimizer", "state"):
                state_keys[key[2]].append(key)
        used = []
        for name, held in model_contents(plan).items():
            saved_name = checkpoint.aliases.get(name, name)
            if may_have_state(plan, held) and self._has_frozen_state(saved_name):
                self._frozen_states.append((held, state := {k[3]: checkpoint.get(k) for k in state_keys[saved_name]}))
                for stored in (value for value in state.values() if isinstance(value, Stored)):
                    self._check_shape(name, held, stored)
                    stored.open(held.offset, tuple(local_part(held.item).shape))
            if saved_name not in checkpoint.kinds:
                if held.kind == "frozen" and checkpoint.index["trainable_only"]:
                    continue
                raise self._another_model(f"it lacks {name!r}")
            used.append(saved_name)
            if held.kind == "frozen" and checkpoint.kinds[saved_name] == "trained" and state_keys[saved_name]:
                self._left_out.add(name)
            saved = checkpoint.get(("model", saved_name))
            self._items.append((held, saved))
            if held.kind != EXTRA_STATE:
                self._check_tensor(name, held, saved)
            if (param := plan.trained.get(id(held.item))) and param.segments:
                self._states[param] = {key[3]: checkpoint.get(key) for key in state_keys[saved_name]}
                is_averaged = self._store.averages and ("average", saved_name) in checkpoint.entries
                self._averages[param] = checkpoint.get(("average", saved_name)) if is_averaged else saved
                for stored in (saved, self._averages[param], *self._states[param].values()):
                    if isinstance(stored, Stored):
                        self._check_tensor(name, held, stored)
                        for run in param.segments:
                            for _, offset, size in param.places(run):
                                stored.open(offset, size)
        self._options = match_groups(plan, checkpoint.groups(), checkpoint.aliases)
        self._run = checkpoint.get(("run",))
        same_ranks = checkpoint.index["meshes"] == describe_meshes(plan)
        self.extra = checkpoint.get(("extra", plan.rank if same_ranks else 0))
        return used

    def refuse_unused(self, used: Iterable[str]) -> None:
        if unused := sorted(self._checkpoint.kinds.keys() - used):
            more = f" and {len(unused) - 1} more" * (len(unused) > 1)
            raise self._another_model(f"it has {unused[0]!r}{more}, which this model lacks or ties to another name")

    def set_extra_states(self, undo: ExitStack) -> None:
        for held, saved in self._items:
            if held.kind == EXTRA_STATE:
                undo.callback(held.item.set_extra_state, copy.deepcopy(held.item.get_extra_state()))
                held.item.set_extra_state(saved)

    def apply(self) -> None:
        store = self._store
        store.counters.loaded_alone, store.left_out = False, self._left_out
        set_options(store.plan, self._options)
        store.counters.restore(self._run)
        store.set_loose_state(self._run["loose_state"])
        try:
            for held, saved in self._items:
                if param := store.plan.trained.get(id(held.item)):
                    store.masters[param.arena].write(param, saved)
                    store.state(param).write(param, self._states.pop(param, {}))
                    if average := store.averages.get(param.arena):
                        average.write(param, self._averages.get(param, saved))
                elif held.kind != EXTRA_STATE:
                    set_tensor(held, saved)
            for held, state in self._frozen_states:
                set_frozen_state(store.plan, held, state)
        except (OSError, ValueError) as error:
            raise OSError(
                f"Reading {self._checkpoint.path} failed after it had been verified, so this run is now partly "
                f"loaded. Load again before training. The cause: {error}"
            ) from error

    def _has_frozen_state(self, name: str) -> bool:
        """What was saved sharded is left out: whole on every rank, it might not fit."""
        return "frozen_state" in self._checkpoint.index and self._checkpoint.kinds.get(name) != "trained"

    def _check_shape(self, name: str, held: Held, saved: Stored | Tensor) -> None:
        if tuple(saved.shape) != held.shape:
            raise self._another_model(f"its {name!r} has shape {tuple(saved.shape)}, not {held.shape}")

    def _check_tensor(self, name: str, held: Held, saved: Any) -> None:
        local = local_part(held.item)
        if not isinstance(saved, Stored | Tensor) or isinstance(saved, Stored) != is_dense(local):
            raise self._another_model(f"its {name!r} is another kind of tensor")
        self._check_shape(name, held, saved)
        if held.kind != "trained":
            if saved.dtype != local.dtype and saved.dtype.is_floating_point != local.dtype.is_floating_point:
                raise self._another_model(f"its {name!r} is {saved.dtype}, not {local.dtype}")
            if isinstance(saved, Stored):
                saved.open(held.offset, tuple(local.shape))

    def _another_model(self, why: str) -> ValueError:
        return ValueError(
            f"The checkpoint at {self._checkpoint.path} is of another model: {why}. Build the model as it was saved."
        )


def set_tensor(held: Held, saved: Boxed | Tensor) -> None:
    local = local_part(held.item)
    with torch.inference_mode(local.is_inference()), torch.no_grad():
        if isinstance(saved, Tensor):
            local.copy_(saved)
            return
        saved.read_into(Box(held.offset, local.detach()[unexpanded(local)]))
        if not local.is_inference():
            torch.autograd.graph.increment_version(local)
