"""Reading a checkpoint's directory, in one process and with no model. Tensors are read as raw bytes."""

import math
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..._utils.regions import Regions, Shape, ShardRegion, overlap
from ..._utils.tensors import as_bytes
from . import values
from .index import OWN_FILE, Key, crc32, damaged, is_whole, read_index

_MOST_OPEN = 128  # files: one rank may load what thousands wrote, and a process is often allowed 256
OPEN_ATTEMPTS = 10  # each fails only if another save commits in the moment between index and data


@dataclass
class Stored(Regions):
    """A whole tensor whose regions are on disk."""

    records: list[dict[str, Any]]
    checkpoint: "Checkpoint"

    def read_into(self, wanted: ShardRegion) -> None:
        for record in self.records:
            if not (common := overlap(record["offset"], record["size"], wanted.offset, wanted.values.shape)):
                continue
            (rows, *rest), size = common[0] or (slice(0, 1),), record["size"] or [1]
            target = wanted.values[common[1]]
            shape = (rows.stop - rows.start, *size[1:])
            ordinary = target.is_cpu and target.is_contiguous() and not (target.is_conj() or target.is_neg())
            direct = ordinary and (target.shape, target.dtype) == (shape, self.dtype)
            block = target if direct else torch.empty(shape, dtype=self.dtype, device="cpu")
            start = record["data"] + rows.start * math.prod(size[1:]) * self.dtype.itemsize
            self.checkpoint.read_bytes(record["file"], start, as_bytes(block).numpy())
            if not direct:
                target.copy_(block[(slice(None), *rest)].view(target.shape))

    def open(self, offset: Shape, size: Shape) -> None:
        """Open the files that hold this region, so that a load cannot lose them halfway."""
        for record in self.records:
            if overlap(record["offset"], record["size"], offset, size):
                self.checkpoint.file(record["file"])


class Checkpoint(AbstractContextManager["Checkpoint"]):
    """An open checkpoint. Only `verify` reads the checksums of the data: call it first."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self._open: dict[int, BufferedReader] = {}
        for _ in range(OPEN_ATTEMPTS):
            self.close()
            self._read_index()
            if self._hold_files() or not self._is_replaced():
                break

    def _read_index(self) -> None:
        self.index = read_index(self.path)
        try:
            self.entries: dict[Key, dict[str, Any]] = {tuple(e["key"]): e for e in self.index["entries"]}
            self.kinds: dict[str, str] = self.index["model"]
            self.aliases: dict[str, str] = self.index["aliases"]
            sound = self._is_sound()
        except (AttributeError, IndexError, KeyError, TypeError, ValueError):
            sound = False
        if not sound:
            raise damaged(self.path, "its index is not one that halfstep writes")

    def _hold_files(self) -> bool:
        """An open file outlasts the save that replaces it. What is wrong with one is raised when it is needed."""
        with suppress(OSError, ValueError):
            for number in range(min(len(self.index["files"]), _MOST_OPEN)):
                self.file(number)
            return True
        return False

    def _is_replaced(self) -> bool:
        with suppress(OSError, ValueError, KeyError):
            return bool(read_index(self.path)["files"] != self.index["files"])
        return False

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()

    def verify(self, share: int = 0, shares: int = 1) -> None:
        """Check every byte of every file, or of one share of the files."""
        buffer = memoryview(bytearray(2**18))
        for number in range(share, len(self.index["files"]), shares):
            described, checksum = self.index["files"][number], 0
            (file := self.file(number)).seek(0)
            while count := file.readinto(buffer):
                checksum = crc32(buffer[:count], checksum)
            if checksum != described["crc32"]:
                raise damaged(self.path, f"{described['name']} does not match its checksum")

    def describe(self) -> dict[str, Any]:
        """What it holds. `tensors` and `elements` count the model's, by kind: "trained", "frozen" and "buffer"."""
        run, elements = self.get(("run",)), Counter[str]()
        for name, kind in self.kinds.items():
            elements[kind] += math.prod(self.entries["model", name].get("shape", [0]))
        return {
            "format": self.index["format"],
            "steps": run["steps"],  # skipped ones too
            "loss_scale": run["scale"],
            "optimizers": list(dict.fromkeys(group["class"] for group in self.groups())),
            "state": sorted({str(key[3]) for key in self.entries if key[:2] == ("optimizer", "state")}),
            "tensors": dict(Counter(self.kinds.values())),
            "elements": dict(elements),
            "trainable_only": self.index["trainable_only"],
            "ranks": len(self.index["files"]),
            "bytes": sum(file["size"] for file in self.index["files"]),
        }

    def weight_specs(self) -> dict[str, tuple[torch.dtype, Shape]]:
        """The dtype and shape of each tensor that `weights` gives, in its order."""
        return {name: (found.dtype, tuple(found.shape)) for name, found in self._model_tensors()}

    @property
    def has_average(self) -> bool:
        return any(key[0] == "average" for key in self.entries)

    def weights(self, averaged: bool = False) -> Iterator[tuple[str, Tensor]]:
        """The tensors of the model's state dict, tied names included, one at a time."""
        for name, found in self._model_tensors():
            key = ("average", self.aliases.get(name, name))
            if averaged and key in self.entries and self.kinds[key[1]] == "trained":
                found = self.get(key)
            if isinstance(found, Tensor):
                yield name, found.to_dense()
                continue
            found.read_into(whole := found.whole("cpu"))
            yield name, whole.values

    def groups(self) -> list[dict[str, Any]]:
        return [self.get(key) for key in self.entries if key[:2] == ("optimizer", "param_groups")]

    def get(self, key: Key) -> Any:
        """A value, or a `Stored` tensor."""
        entry = self.entries[key]
        if "dtype" in entry:
            return Stored(tuple(entry["shape"]), getattr(torch, entry["dtype"]), (), entry["records"], self)
        (record,) = entry["records"]
        self.read_bytes(record["file"], record["start"], data := bytearray(record["length"]))
        try:
            return values.parse(bytes(data))
        except ValueError as error:
            raise ValueError(
                f"Refused {'.'.join(map(str, key))!r} in the checkpoint at {self.path}: {error}."
            ) from None

    def file(self, number: int) -> BufferedReader:
        if number not in self._open:
            if len(self._open) >= _MOST_OPEN:
                self._open.pop(next(iter(self._open))).close()
            self._open[number] = self._opened(number)
        return self._open[number]

    def read_bytes(self, number: int, start: int, out: Any) -> None:
        file = self.file(number)
        file.seek(start)
        if file.readinto(out) != len(out):
            raise damaged(self.path, f"{self.index['files'][number]['name']} is truncated")

    def _opened(self, number: int) -> BufferedReader:
        name, expected = self.index["files"][number]["name"], self.index["files"][number]["size"]
        if not (self.path / name).is_file():
            if self._is_replaced():
                raise FileNotFoundError(f"A save replaced the checkpoint at {self.path} as it was read. Read it again.")
            raise FileNotFoundError(
                f"The checkpoint at {self.path} is missing {name}. Copy the whole directory, to a file system "
                "that all ranks share."
            )
        if (size := (self.path / name).stat().st_size) != expected:
            raise damaged(self.path, f"{name} is {'truncated' if size < expected else 'too long'}, at {size} bytes")
        return open(self.path / name, "rb")

    def _model_tensors(self) -> Iterator[tuple[str, Stored | Tensor]]:
        for name in [*self.kinds, *self.aliases]:
            if isinstance(found := self.get(("model", self.aliases.get(name, name))), Stored | Tensor):
                yield name, found

    def _is_sound(self) -> bool:
        """A checksum shows damage, not intent: a stranger's index must not lead outside the directory's files."""
        files = self.index["files"]
        for entry in self.entries.values():
            itemsize = getattr(torch, entry["dtype"]).itemsize if "dtype" in entry else 0
            for record in entry["records"]:
                start, stop = record["start"], record["start"] + record["length"]
                data = record["data"] if itemsize else start
                end = data + itemsize * math.prod(record.get("size", ()))
                if not 0 <= start <= data <= end <= stop <= files[record["file"]]["size"]:
                    return False
        needed = [("run",), ("extra", 0), *(("model", name) for name in [*self.kinds, *self.aliases.values()])]
        return (
            all(OWN_FILE.fullmatch(file["name"]) for file in files)
            and all(map(is_whole, self.entries.values()))
            and all(key in self.entries for key in needed)
            and {"trainable_only", "meshes"} <= self.index.keys()
        )
