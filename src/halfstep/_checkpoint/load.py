"""`load`: every rank checks everything, and only then does any rank change anything."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from .._distributed.collectives import together
from .._kernels.reference import weight_of
from .._optim.kept import EMA, MASTER, NOTHING, Kept
from .._optim.own_format import check_own_state_dicts
from .._plan.flat_buffer import Param
from .._store.store import Store
from .._utils.private import local_part
from .._utils.regions import Regions, ShardRegion, slabs
from .._utils.signals import holding_signals
from .._utils.tensors import HALVES, copied, is_dense, unexpanded
from . import background
from .contents import EXTRA_STATE, Held, hooked_items, load_hooked_items, model_contents, state_key
from .format.reader import OPEN_ATTEMPTS, Checkpoint, Stored
from .groups import match_groups, set_options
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
        self._items: list[tuple[Held, Any]] = []
        self._states: dict[Param, dict[Any, Any]] = {}
        self._kept: dict[Tensor, Kept] = {}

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
        check_own_state_dicts(plan, self._run.get("own_state", {}))
        keys: dict[str, list[Any]] = defaultdict(list)
        for key in checkpoint.entries:
            if key[:2] == ("optimizer", "state"):
                keys[key[2]].append(key[3])
            elif key[0] == MASTER.section or (key[0] == EMA.section and self._run.get("averaged")):
                keys[key[1]].append(MASTER if key[0] == MASTER.section else EMA)
        used = []
        for name, held in model_contents(plan).items():
            saved_name, saved = checkpoint.aliases.get(name, name), None
            if saved_name in checkpoint.kinds:
                used.append(saved_name)
                self._items.append((held, saved := checkpoint.get(("model", saved_name))))
                if held.kind != EXTRA_STATE:
                    self._check_tensor(name, held, saved)
            elif not (held.kind == "frozen" and checkpoint.index["trainable_only"]):
                raise self._another_model(f"it lacks {name!r}")
            param = plan.trained.get(id(held.item))
            if held.kind in ("trained", "frozen") and (param is None or param.segments):
                state = {key: checkpoint.get(state_key(saved_name, key)) for key in keys[saved_name]}
                for stored in (value for value in state.values() if isinstance(value, Stored)):
                    self._check_shape(name, held, stored)
                if param:
                    self._open_for(param, saved, state)
                elif (state or checkpoint.kinds.get(saved_name) == "trained") and held.names[0] in plan.frozen:
                    self._keep(held, saved, state)
        self._options = match_groups(plan, checkpoint.groups(), checkpoint.aliases)
        same_ranks = checkpoint.index["meshes"] == describe_meshes(plan)
        self.extra = checkpoint.get(("extra", plan.rank if same_ranks else 0))
        return used

    def _open_for(self, param: Param, saved: Any, state: dict[Any, Any]) -> None:
        self._states[param] = state
        for stored in (value for value in (saved, *state.values()) if isinstance(value, Stored)):
            for run in param.segments:
                for _, offset, size in param.places(run):
                    stored.open(offset, size)

    def _keep(self, held: Held, saved: Any, state: dict[Any, Any]) -> None:
        """For when the parameter is trained again."""
        has_master = isinstance(saved, Stored) and saved.dtype == torch.float32 and held.item.dtype in HALVES
        self._kept[held.item] = Kept.of_frozen(
            self._store.plan, held.names[0], state | {MASTER: saved} if has_master else state
        )

    def refuse_unused(self, used: Iterable[str]) -> None:
        if unused := sorted(self._checkpoint.kinds.keys() - used):
            more = f" and {len(unused) - 1} more" * (len(unused) > 1)
            raise self._another_model(f"it has {unused[0]!r}{more}, which this model lacks or ties to another name")

    def set_extra_states(self, undo: ExitStack) -> None:
        plan, checkpoint = self._store.plan, self._checkpoint
        if hooked := {key[1]: checkpoint.get(key) for key in checkpoint.entries if key[0] == "hooked"}:
            undo.callback(load_hooked_items, plan, copied(hooked_items(plan, model_contents(plan), False)))
            load_hooked_items(plan, hooked)
        for held, saved in self._items:
            if held.kind == EXTRA_STATE:
                undo.callback(held.item.set_extra_state, copy.deepcopy(held.item.get_extra_state()))
                held.item.set_extra_state(saved)

    def apply(self) -> None:
        store = self._store
        store.counters.loaded_alone, store.kept = False, self._kept
        set_options(store.plan, self._options)
        store.counters.restore(self._run)
        store.set_loose_state(self._run["loose_state"])
        try:
            for held, saved in self._items:
                if param := store.plan.trained.get(id(held.item)):
                    store.masters[param.flat].write(param, saved)
                elif held.kind != EXTRA_STATE:
                    set_tensor(held, saved, is_master=MASTER in self._kept.get(held.item, NOTHING).values)
            store.set_states(self._states)
            store.load_own_state(self._run)
        except (OSError, ValueError) as error:
            raise OSError(
                f"Reading {self._checkpoint.path} failed after it had been verified, so this run is now partly "
                f"loaded. Load again before training. The cause: {error}"
            ) from error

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


def set_tensor(held: Held, saved: Regions | Tensor, is_master: bool = False) -> None:
    local = local_part(held.item)
    with torch.inference_mode(local.is_inference()), torch.no_grad():
        if isinstance(saved, Tensor):
            local.copy_(saved)
            return
        if is_master and saved.dtype == torch.float32 and local.dtype in HALVES:
            for offset, part in slabs(ShardRegion(held.offset, local.detach())):  # rounded as in training
                saved.read_into(ShardRegion(offset, master := torch.empty_like(part, dtype=torch.float32)))
                part.copy_(weight_of(master, local.dtype))
        else:
            saved.read_into(ShardRegion(held.offset, local.detach()[unexpanded(local)]))
        if not local.is_inference():
            torch.autograd.graph.increment_version(local)
