"""`load`: every rank checks everything, and only then does any rank change anything."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch

from .._distributed.together import together
from .._optim.kept import EMA, MASTER, Extra, holds_ema
from .._store.store import Store
from .._utils.signals import holding_signals
from .._utils.tensors import copied
from . import background
from .contents import EXTRA_STATE, hooked_items, load_hooked_items, model_contents
from .format.reader import OPEN_ATTEMPTS, Checkpoint
from .groups import match_groups
from .incoming import Incoming
from .pieces import address
from .save import describe_meshes, read_path


@torch.inference_mode(False)  # a later step could not update state that was made in that mode
@torch.no_grad()
def load(store: Store, path: Any, finish: Callable[[], None]) -> Any:
    """Each rank writes the weights that it updates: `finish` sends them to the others."""
    host = store.process_groups.host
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
        self._extra_states: list[tuple[Any, Any]] = []  # a module, and what was saved of it

    def open(self, path: Any) -> str:
        self._stack.close()
        self._checkpoint = self._stack.enter_context(Checkpoint(read_path(path)))
        return self._checkpoint.index["files"][0]["name"]

    def verify(self) -> None:
        self._checkpoint.verify(self._store.process_groups.host.position, self._store.process_groups.host.size)

    def check(self) -> list[str]:
        """Read all but the large tensors. Returns the saved names that this rank has a place for."""
        plan, checkpoint = self._store.plan, self._checkpoint
        self._run = checkpoint.get(("run",))
        self._incoming = incoming = Incoming(
            self._store, f"The checkpoint at {checkpoint.path}", self._run, alone=False
        )
        keys, used = self._state_keys(), []
        for name, held in model_contents(plan).items():
            saved_name = checkpoint.aliases.get(name, name)
            if saved_name in checkpoint.kinds:
                used.append(saved_name)
                saved = checkpoint.get(("model", saved_name))
                if held.kind == EXTRA_STATE:
                    self._extra_states.append((held.item, saved))
                else:
                    incoming.add_weights(held, saved)
            elif not (held.kind == "frozen" and checkpoint.index["trainable_only"]):
                raise incoming.another_model(f"it lacks {name!r}")
            if held.kind == "frozen" or (held.kind == "trained" and plan.trained[id(held.item)].segments):
                state = {key: checkpoint.get(address(saved_name, key)) for key in keys[saved_name]}
                incoming.add_state(held, state, was_trained=checkpoint.kinds.get(saved_name) == "trained")
        self._options = match_groups(plan, checkpoint.groups(), checkpoint.aliases)
        same_ranks = checkpoint.index["meshes"] == describe_meshes(plan)
        self.extra = checkpoint.get(("extra", plan.rank if same_ranks else 0))
        return used

    def _state_keys(self) -> dict[str, list[Any]]:
        keys, extras = defaultdict(list), (MASTER, EMA) if holds_ema(self._run) else (MASTER,)
        for key in self._checkpoint.entries:
            if key[:2] == ("optimizer", "state"):
                keys[key[2]].append(key[3])
            elif (extra := Extra(key[0])) in extras:
                keys[key[1]].append(extra)
        return keys

    def refuse_unused(self, used: Iterable[str]) -> None:
        if unused := sorted(self._checkpoint.kinds.keys() - used):
            more = f" and {len(unused) - 1} more" * (len(unused) > 1)
            why = f"it has {unused[0]!r}{more}, which this model lacks or ties to another name"
            raise self._incoming.another_model(why)

    def set_extra_states(self, undo: ExitStack) -> None:
        plan, checkpoint = self._store.plan, self._checkpoint
        if hooked := {key[1]: checkpoint.get(key) for key in checkpoint.entries if key[0] == "hooked"}:
            undo.callback(load_hooked_items, plan, copied(hooked_items(plan, model_contents(plan), False)))
            load_hooked_items(plan, hooked)
        for module, saved in self._extra_states:
            undo.callback(module.set_extra_state, copy.deepcopy(module.get_extra_state()))
            module.set_extra_state(saved)

    def apply(self) -> None:
        self._store.counters.loaded_alone = False
        try:
            self._incoming.write(self._options, self._run["loose_state"])
        except (OSError, ValueError) as error:
            raise OSError(
                f"Reading {self._checkpoint.path} failed after it had been verified, so this run is now partly "
                f"loaded. Load again before training. The cause: {error}"
            ) from error
