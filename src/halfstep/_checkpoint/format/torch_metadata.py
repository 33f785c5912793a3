"""The index as torch.distributed.checkpoint reads it, which takes one private class of torch."""

import pickle
from collections.abc import Mapping
from typing import Any

import torch


def metadata_for_torch(index: Mapping[str, Any]) -> bytes:
    """Tied names point at the same bytes."""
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
