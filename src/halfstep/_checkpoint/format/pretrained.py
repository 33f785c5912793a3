"""Reading weights as Hugging Face saves them: a safetensors file, or a folder with one or with an index of several."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from ..._utils.regions import Regions, ShardRegion, slabs
from .index import INDEX_FILE

ADAPTER_FILE = "adapter_model.safetensors"
_USUAL = ("model.safetensors.index.json", "model.safetensors", ADAPTER_FILE)
# Without those, the first of these that a folder has. Files saved with a `variant` come last.
_OTHERS = (
    "*.safetensors.index.json",
    "diffusion_pytorch_model.safetensors",
    "*.safetensors.index.*.json",
    "*.safetensors",
)


@dataclass
class Saved(Regions):
    """A whole tensor in a file. Its `dtype` is only what it is read as."""

    file: Path
    key: str
    code: str  # the file's name for its type

    def __str__(self) -> str:
        return f"{self.key!r} in {self.file}"

    @property
    def keys(self) -> list[str]:
        return [self.key]

    @property
    def is_float(self) -> bool:
        return self.code.startswith(("F", "BF"))

    @property
    def is_short_float(self) -> bool:
        return self.code.startswith(("F8", "F6_", "F4"))

    def read_into(self, wanted: ShardRegion) -> None:
        for offset, values in slabs(wanted):
            with _opened(self.file) as file:  # anew each time: what a mapped file has read counts as memory
                index = tuple(slice(start, start + size) for start, size in zip(offset, values.shape))
                values.copy_(file.get_slice(self.key)[index] if index else file.get_tensor(self.key))


@dataclass
class _Joined(Saved):
    """Tensors side by side along a dimension, which is a new one if they are stacked. It is named for one of them."""

    parts: Sequence[Saved]
    dim: int
    stacks: bool

    @property
    def keys(self) -> list[str]:
        return [key for part in self.parts for key in part.keys]

    def read_into(self, wanted: ShardRegion) -> None:
        (offset, values), dim, start = wanted, self.dim, 0
        for part in self.parts:
            stop = start + (1 if self.stacks else part.shape[dim])
            if (low := max(start, offset[dim])) < (high := min(stop, offset[dim] + values.shape[dim])):
                inner, within = values.narrow(dim, low - offset[dim], high - low), [low - start] * (not self.stacks)
                part.read_into(
                    ShardRegion(
                        (*offset[:dim], *within, *offset[dim + 1 :]), inner.squeeze(dim) if self.stacks else inner
                    )
                )
            start = stop


@dataclass
class _Rows(Saved):
    source: Saved
    rows: Sequence[int]

    def read_into(self, wanted: ShardRegion) -> None:
        for row, values in zip(self.rows[wanted.offset[0] :], wanted.values.split(1)):
            self.source.read_into(ShardRegion((row % self.source.shape[0], *wanted.offset[1:]), values))


def rows_of(whole: Saved, rows: Sequence[int]) -> Saved:
    """As `whole[rows]` would give."""
    return _Rows((len(rows), *whole.shape[1:]), whole.dtype, (), whole.file, whole.key, whole.code, whole, rows)


def joined(parts: Sequence[Saved], dim: int, stacks: bool) -> Saved:
    """As `torch.stack` or `torch.cat` would give, without reading anything."""
    first, blanks = parts[0], [torch.empty(part.shape, device="meta") for part in parts]
    try:
        shape = tuple((torch.stack if stacks else torch.cat)(blanks, dim).shape)
    except (IndexError, RuntimeError):
        usual, _ = Counter(part.shape for part in parts).most_common(1)[0]
        odd = next((part for part in parts if part.shape != usual), first)
        raise ValueError(
            f"{odd} comes to shape {odd.shape}, and those that it is joined with to {usual}. "
            "One is missing or misshapen: download the model again."
        ) from None
    named = next((part for part in parts if part.is_short_float or not part.is_float), first)
    return _Joined(shape, named.dtype, (), named.file, named.key, named.code, parts, dim % len(shape), stacks)


def read_headers(path: Path) -> dict[str, Saved]:
    """By key. safetensors checks that a file is as long as its header says."""
    entry = _entry(path) if path.is_dir() else path
    if not entry.is_file():
        raise FileNotFoundError(
            f"There is no file or folder {path}. For a model on the Hugging Face hub, pass the folder that "
            "huggingface_hub.snapshot_download(name) returns."
        )
    if entry.suffix != ".json":
        return _header(entry)
    listed, found = _read_index(entry), dict[str, Saved]()
    for name in dict.fromkeys(listed.values()):
        keys = [key for key in listed if listed[key] == name]
        if not (entry.parent / name).is_file():
            raise FileNotFoundError(f"{entry.parent} lacks {name}, which holds {keys[0]!r}. Download it again.")
        header = _header(entry.parent / name)
        found |= {key: header[key] for key in keys if key in header}
    return found


def _entry(folder: Path) -> Path:
    if (config := folder / "config.json").is_file() and b'"transformers_weights"' in config.read_bytes():
        raise ValueError(f'{config} says under "transformers_weights" which file has the weights. Pass that file.')
    usual = [folder / name for name in _USUAL if (folder / name).is_file()]
    if len(usual) > 1:
        raise ValueError(
            f"{folder} has both {usual[0].name} and {usual[1].name}, and one may be stale. Pass the one to read."
        )
    visible = [file for file in sorted(folder.iterdir()) if not file.name.startswith(".")]
    found = usual or next(filter(None, ([file for file in visible if file.match(name)] for name in _OTHERS)), [])
    if len(found) > 1:
        raise ValueError(
            f"{folder} has {found[0].name} and {found[1].name}, but no {_USUAL[0]}. Download that too, or pass the "
            "one file to read."
        )
    if found:
        return found[0]
    if (folder / INDEX_FILE).is_file():
        raise ValueError(f"{folder} is a checkpoint of opt.save. Read it with opt.load(path).")
    raise FileNotFoundError(
        f"{folder} has no .safetensors file. Download it, or convert pickled weights such as pytorch_model.bin by "
        "loading them with from_pretrained and calling save_pretrained."
    )


def _read_index(path: Path) -> dict[str, str]:
    try:
        listed = json.loads(path.read_bytes())["weight_map"]
        if all(isinstance(name, str) and Path(name).name == name for name in listed.values()):
            return dict(listed)
    except (AttributeError, KeyError, TypeError, ValueError):
        pass
    raise ValueError(
        f'{path} is not an index, whose "weight_map" gives each tensor\'s file in the same folder. Download it again, '
        "or pass the folder."
    )


def _header(path: Path) -> dict[str, Saved]:
    with _opened(path) as file:
        slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
        return {
            key: Saved(tuple(found.get_shape()), torch.float32, (), path, key, found.get_dtype())
            for key, found in slices.items()
        }


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except SafetensorError as error:
        raise ValueError(f"{path} {_fault(path)} safetensors said: {error}") from None


def _fault(path: Path) -> str:
    """safetensors refuses a short file without saying what is lost."""
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(8)
        length = int.from_bytes(start, "little")
        text = file.read(min(length, 2**27))
    if start == b"version ":
        return "is a Git LFS pointer, not the weights. Run git lfs pull."
    try:
        ends = {key: found["data_offsets"][1] for key, found in json.loads(text).items() if key != "__metadata__"}
        lost = sorted((end, key) for key, end in ends.items() if 8 + length + end > size)
    except (AttributeError, IndexError, KeyError, TypeError, ValueError):
        lost = []
    if lost:
        return f"is truncated at {size:,} bytes, within {lost[0][1]!r}. Download or copy it again."
    return "is damaged, or is not a safetensors file. Download it again, or save it with safetensors."
