"""The file that makes a directory a checkpoint. docs/checkpoints.md specifies it; every release must read it.

It starts with the pickle that torch's tools expect, which halfstep writes but never reads. Then come the index
as JSON, its length, the CRC-32 of everything so far, and a mark.
"""

import json
import math
import pickle
import re
import struct
from pathlib import Path
from typing import Any

import torch

try:
    from zlib_ng.zlib_ng import crc32
except ImportError:  # the same sums, several times slower
    from zlib import crc32

FORMAT = 1
INDEX_FILE = ".metadata"
MARK = b"halfstep"
# Only files named so are ever deleted. The digits are drawn for each save, so none is ever overwritten.
OWN_FILE = re.compile(r"halfstep-[0-9a-f]{16}(-\d+\.distcp|\.tmp)")

Key = tuple[Any, ...]


def encode(index: dict[str, Any]) -> bytes:
    text = json.dumps(index, separators=(",", ":")).encode()
    body = _metadata_for_torch(index) + text + struct.pack("<Q", len(text))
    return body + struct.pack("<I", crc32(body)) + MARK


def _metadata_for_torch(index: dict[str, Any]) -> bytes:
    """The index as torch.distributed.checkpoint reads it, in one private class. Tied names point at the same bytes."""
    from torch.distributed.checkpoint import metadata as md  # slow to import
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    described: dict[str, Any] = {}
    paths, places = {}, {}
    entries = {tuple(entry["key"]): entry for entry in index["entries"]}
    tied = {("model", alias): entries["model", name] for alias, name in index["aliases"].items()}
    for key, entry in (entries | tied).items():
        name = ".".join(map(str, key))
        paths[name] = tuple(map(str, key))
        for record in entry["records"]:
            file = index["files"][record["file"]]["name"]
            places[md.MetadataIndex(name, record.get("offset"))] = _StorageInfo(file, record["start"], record["length"])
        described[name] = md.BytesStorageMetadata()
        if "dtype" in entry:
            chunks = [md.ChunkStorageMetadata(torch.Size(r["offset"]), torch.Size(r["size"])) for r in entry["records"]]
            properties = md.TensorProperties(getattr(torch, entry["dtype"]))
            described[name] = md.TensorStorageMetadata(properties, torch.Size(entry["shape"]), chunks)
    return pickle.dumps(md.Metadata(described, paths, places, md.StorageMeta(), "1.0.0"), protocol=4)


def read_index(path: Path) -> dict[str, Any]:
    try:
        data = (path / INDEX_FILE).read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        why = "it does not exist" if not path.exists() else "it is a file, and a checkpoint is a directory"
        if path.is_dir():
            why = f"its {INDEX_FILE} is missing, as after a first save that did not finish or a copy without dot files"
        raise FileNotFoundError(f"There is no checkpoint at {path}: {why}.") from None
    if len(data) < 20 or not data.endswith(MARK):
        raise ValueError(
            f"{path / INDEX_FILE} is truncated or damaged, or halfstep's save did not write it. Load a checkpoint "
            "of torch.distributed.checkpoint with its own load."
        )
    length, checksum = struct.unpack("<QI", data[-20:-8])
    if crc32(memoryview(data)[:-12]) != checksum:
        raise damaged(path, f"{INDEX_FILE} does not match its checksum")
    try:
        index = json.loads(data[-20 - length : -20])
        newer = index["format"] > FORMAT
    except (ValueError, TypeError, KeyError):
        raise damaged(path, f"{INDEX_FILE} holds no index") from None
    if newer:
        raise newer_format(f"The checkpoint at {path}", index["format"])
    return index


def is_whole(entry: dict[str, Any]) -> bool:
    """Whether a tensor's regions lie within it and add up to it, or a value was written once."""
    if "dtype" not in entry:
        return len(entry["records"]) == 1
    shape, records = entry["shape"], entry["records"]
    return sum(math.prod(record["size"]) for record in records) == math.prod(shape) and all(
        0 <= start < start + size <= whole
        for record in records
        for start, size, whole in zip(record["offset"], record["size"], shape, strict=True)
    )


def newer_format(subject: str, number: int) -> ValueError:
    return ValueError(f"{subject} has format {number}, newer than this release reads ({FORMAT}). Upgrade halfstep.")


def damaged(path: Path, why: str) -> ValueError:
    return ValueError(f"The checkpoint at {path} is damaged: {why}. Restore it from a copy, or use an earlier one.")
