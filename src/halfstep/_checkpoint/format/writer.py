"""Writing a checkpoint's directory. New data goes beside the old, and one rename of the index switches over.

Writers are safe from each other without a lock, which some file systems grant to every host at once. A save makes its
draft of the index first, and only once. Whoever deletes a save's data deletes that draft before, so it cannot commit.
"""

import errno
import json
import os
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple

import torch
from torch import Tensor

from ..._utils.regions import Regions
from ..._utils.signals import holding_signals
from ..._utils.tensors import as_bytes
from .index import FORMAT, INDEX_FILE, OWN_FILE, Key, crc32, encode, is_whole, read_index
from .lock import locked

Entries = Mapping[Key, Regions | bytes]


class Receipt(NamedTuple):
    """What a rank tells the first about its file. The list of its entries is long, and so ends the file itself."""

    name: str
    size: int
    crc32: int
    list_start: int


def make_directory(path: Path) -> None:
    """On every rank: a host may remember for a minute that a directory was not there."""
    if path.exists() and not path.is_dir():
        raise FileExistsError(f"{path} is a file, and a checkpoint is a directory. Choose another path.")
    new = [folder for folder in (path, *path.parents) if not folder.exists()]
    path.mkdir(parents=True, exist_ok=True)
    for folder in new:
        _sync_directory(folder.parent)


@contextmanager
def claimed(path: Path, save_id: str) -> Iterator[None]:
    """On the first rank, from before anything is written until the save has ended."""
    with locked(path, _another_writer(path)):
        _refuse_foreign_index(path)
        sweep(path)  # what killed saves left must not keep the disk full
        open(_draft(path, save_id), "xb").close()
        try:
            yield
        finally:
            sweep(path, only=save_id)


def _refuse_foreign_index(path: Path) -> None:
    index = path / INDEX_FILE
    if index.exists() and not OWN_FILE.search(index.read_text("latin-1")):  # even a damaged one names its files
        raise FileExistsError(
            f"{path} holds a {INDEX_FILE} that halfstep did not write, or that is damaged beyond recognition. "
            "Choose another path, or delete it yourself."
        )


def write_part(path: Path, save_id: str, rank: int, entries: Entries) -> Receipt:
    name, listed = f"halfstep-{save_id}-{rank}.distcp", []
    with _synced_file(path / name, "xb") as file:
        out = _Output(file)
        for key, entry in entries.items():
            if isinstance(entry, bytes):
                listed.append({"key": key, "records": [{"file": rank, "start": out.size, "length": len(entry)}]})
                out.write(entry)
                continue
            records = [
                {"file": rank, "offset": offset, "size": tuple(values.shape), **out.write_tensor(values)}
                for offset, values in entry.regions
            ]
            dtype = str(entry.dtype).removeprefix("torch.")
            listed.append({"key": key, "dtype": dtype, "shape": entry.shape, "records": records})
        list_start = out.size
        out.write(json.dumps(listed, separators=(",", ":")).encode())
        out.raise_error()
    return Receipt(name, out.size, out.crc32, list_start)


def commit(path: Path, save_id: str, header: dict[str, Any], receipts: Sequence[Receipt]) -> None:
    """On the first rank, once every part is on disk."""
    try:
        _switch_index(path, save_id, header, receipts)
    except OSError:
        if path.is_dir() and not _draft(path, save_id).exists():
            raise _another_writer(path) from None
        raise
    _sync_directory(path)


def _switch_index(path: Path, save_id: str, header: dict[str, Any], receipts: Sequence[Receipt]) -> None:
    entries: dict[Key, dict[str, Any]] = {}
    for rank, receipt in enumerate(receipts):
        if not (path / receipt.name).exists():
            raise FileNotFoundError(
                f"Rank 0 cannot see the file that rank {rank} wrote to {path}. Pass the same path on every rank, "
                "on a file system that they all share."
            )
        with open(path / receipt.name, "rb") as file:
            file.seek(receipt.list_start)
            for entry in json.load(file):
                entries.setdefault(tuple(entry["key"]), entry | {"records": []})["records"] += entry["records"]
    files = [{"name": receipt.name, "size": receipt.size, "crc32": receipt.crc32} for receipt in receipts]
    index = {"format": FORMAT, **header, "files": files, "entries": list(entries.values())}
    for entry in entries.values():
        if not is_whole(entry):
            raise RuntimeError(f"The ranks' parts of {entry['key']} do not make one tensor. Call opt.check_replicas().")
    with _synced_file(draft := _draft(path, save_id), "r+b") as file:
        file.write(encode(index))
    _sync_directory(path)
    os.replace(draft, path / INDEX_FILE)


def sweep(path: Path, only: str | None = None) -> None:
    """Delete the files that the index does not name, of all saves or of one. A failure costs only space."""
    with suppress(OSError, ValueError):
        own = {name for name in os.listdir(path) if OWN_FILE.fullmatch(name) and only in (None, _save_id(name))}
        if not (stale := own - _named_files(path)):
            return
        drafts = {_draft(path, _save_id(name)) for name in stale}
        for draft in drafts:
            draft.unlink(missing_ok=True)
        stale -= _named_files(path) | {draft.name for draft in drafts}  # one may have committed meanwhile
        _sync_directory(path)  # a crash must not bring back an index that names them
        for name in stale:
            (path / name).unlink(missing_ok=True)


def _named_files(path: Path) -> set[str]:
    try:
        return {file["name"] for file in read_index(path)["files"]}
    except FileNotFoundError:
        return set()


def _draft(path: Path, save_id: str) -> Path:
    return path / f"halfstep-{save_id}.tmp"


def _save_id(file_name: str) -> str:
    return file_name.removeprefix("halfstep-")[:16]


def _another_writer(path: Path) -> OSError:
    return OSError(
        f"Another job or thread is saving to {path}, so this save was given up. Give each its own path, or save "
        "again when the other has finished."
    )


class _Output:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._head = file, b""
        self.size = self.crc32 = 0
        self._error: BaseException | None = None

    def write(self, data: Any) -> int:
        # torch.save would turn an error here into one about its own position, or abort the process.
        if self._error is None:
            try:
                self._file.write(data)
            except BaseException as error:
                self._error = error
        self._head += bytes(data[: max(0, 4096 - len(self._head))])
        self.size, self.crc32 = self.size + len(data), crc32(data, self.crc32)
        return len(data)

    def flush(self) -> None:
        """torch.save wants one. The file is flushed once, at its end."""

    def raise_error(self) -> None:
        if self._error is not None:
            raise self._error

    def write_tensor(self, values: Tensor) -> dict[str, int]:
        """As torch.save writes it, noting where in that zip archive the elements lie."""
        start, self._head = self.size, b""
        memory = as_bytes(values.resolve_conj().resolve_neg().cpu()).numpy()
        with holding_signals():  # an error from a handler would become one about torch.save's position
            torch.save(torch.from_numpy(memory).view(values.dtype).view(values.shape), self)  # type: ignore[arg-type]
        self.raise_error()
        header = self._head.rindex(b"PK\x03\x04", 0, self._head.index(b"/data/0"))
        data = header + 30 + sum(struct.unpack_from("<HH", self._head, header + 26))
        return {"start": start, "length": self.size - start, "data": start + data}


@contextmanager
def _synced_file(path: Path, mode: Literal["xb", "r+b"]) -> Iterator[BinaryIO]:
    try:
        with open(path, mode) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
    except FileNotFoundError:
        raise FileNotFoundError(
            f"{path.parent} does not exist here. Pass the same path on every rank, on a file system that all share."
        ) from None
    except OSError as error:
        if error.errno and not error.filename:  # say which disk is full
            error.filename = str(path)
        raise


def _sync_directory(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network file systems have no such call
                raise
        finally:
            os.close(descriptor)
