"""`save`: agree on who writes what, write, and commit."""

import importlib
import os
import secrets
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from .._distributed.collectives import ProcessGroup
from .._distributed.together import together
from .._plan.plan import Plan
from .._plan.settings import one_of
from .._store.store import Store
from .._utils.regions import Regions
from .._utils.tensors import copied
from . import background
from .contents import Held, given_model, hooked_items, model_contents
from .format import values, writer
from .format.index import Key
from .groups import describe_groups
from .pieces import given_optimizer
from .state_check import refuse_differing, state_prints


def read_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"A checkpoint's path must be a string or a Path, not {type(path).__name__}.")
    if not os.fspath(path) or "://" in os.fspath(path):
        raise ValueError(f"A checkpoint's path must name a directory on a mounted file system, not {path!r}.")
    return Path(path).expanduser().absolute()


def describe_meshes(plan: Plan) -> list[Any]:
    return [[list(part) for part in mesh] for mesh in plan.settings.meshes]


@torch.no_grad()
def save(store: Store, path: Any, extra: Any, trainable_only: bool, wait: bool) -> Future[None] | None:
    plan, host, rank = store.plan, store.process_groups.host, store.plan.rank
    contents: dict[str, Held] = {}
    hooked: dict[str, Any] = {}
    entries: dict[Key, Regions | bytes] = {}
    claim = ExitStack()

    def look() -> dict[str, Any]:
        background.finish()
        read_path(path)
        one_of("trainable_only", trainable_only, (True, False))
        one_of("wait", wait, (True, False))
        entries["extra", rank] = values.dump_checked(extra, "extra")
        everything = model_contents(plan)
        contents.update({n: h for n, h in everything.items() if h.kind != "frozen" or not trainable_only})
        hooked.update(hooked_items(plan, everything, trainable_only))
        return {
            "hooked": list(hooked),
            "call": f"trainable_only={trainable_only}, wait={wait}",
            "id": secrets.token_hex(8),
            "model": {name: held.kind for name, held in contents.items()},
            "aliases": {alias: name for name, held in contents.items() for alias in held.names if alias != name},
            "groups": copied(describe_groups(plan), "cpu"),
            "state": state_prints(store),
        }

    def collect() -> None:
        if len(calls := {reply["call"] for reply in replies}) > 1:
            raise ValueError(f"Ranks call save with {' and with '.join(sorted(calls))}. Pass the same on every rank.")
        refuse_differing(store, [reply["state"] for reply in replies])
        given = given_model(store, contents, [reply["model"] for reply in replies])
        earlier = {key for reply in replies[:rank] for key in reply["hooked"]}
        given |= {("hooked", key): value for key, value in hooked.items() if key not in earlier}
        optimizer = given_optimizer(store, [reply["groups"] for reply in replies])
        given |= {key: value for key, value in optimizer.items() if key[0] != "model"}  # those go by today's names
        for key, found in given.items():
            if not isinstance(found, Regions):
                dump = values.dump_checked if key[0] in ("model", "hooked") else values.dump
                entries[key] = dump(found, ".".join(map(str, key)))
            else:
                entries[key] = found if wait else found.copied()
        writer.make_directory(read_path(path))
        if rank == 0:
            importlib.import_module("torch.distributed.checkpoint")  # now: the thread may outlive the main program
            claim.enter_context(writer.claimed(read_path(path), replies[0]["id"]))

    replies = together(host, look)
    header = {
        "trainable_only": trainable_only,
        "frozen_state": True,
        "meshes": describe_meshes(plan),
        **{key: {k: v for reply in replies for k, v in reply[key].items()} for key in ("model", "aliases")},
    }
    write = partial(_write, read_path(path), replies[0]["id"], header, entries)
    with claim:
        together(host, collect)
        if wait:
            write(host)
            return None
        pg = background.StoreGroup(host, replies[0]["id"])
        return background.start(partial(_write_and_leave, write, pg, claim.pop_all(), entries))


def _write_and_leave(
    write: Callable[[ProcessGroup], None], pg: background.StoreGroup, claim: ExitStack, entries: dict
) -> None:
    try:
        with claim:
            write(pg)
    finally:
        entries.clear()
        with suppress(OSError, RuntimeError):  # the outcome is settled
            pg.leave()


def _write(path: Path, save_id: str, header: dict[str, Any], entries: writer.Entries, pg: ProcessGroup) -> None:
    def commit() -> None:
        if pg.position == 0:
            writer.commit(path, save_id, header, receipts)
            writer.sweep(path)

    receipts = together(pg, partial(writer.write_part, path, save_id, pg.position, entries))
    together(pg, commit)
