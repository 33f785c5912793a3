"""`save_pretrained` records the live weights' dtype, to which `from_pretrained` would round the masters."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import nn

_NARROW = re.compile(r'^  "dtype": "b?float16"', re.MULTILINE)  # not parsed: another rank may be writing a file


@contextmanager
def recording_fp32(model: nn.Module, folder: Path, writes: bool) -> Iterator[None]:
    """Around a save of masters into this folder, which a rank that `writes` then corrects."""
    configs: list[Any] = [vars(module).get("config") for module in model.modules()]
    dtypes = [(config, config.dtype) for config in configs if hasattr(config, "dtype")]
    before = _configs_in(folder) if writes else {}
    yield
    for config, dtype in dtypes:
        config.dtype = dtype
    for path, version in _configs_in(folder).items() if writes else ():
        if version != before.get(path) and _NARROW.search(text := version[1]):
            path.write_text(_NARROW.sub('  "dtype": "float32"', text), "utf-8")


def _configs_in(folder: Path) -> dict[Path, tuple[int, str]]:
    """A model made of several keeps each in a folder of its own."""
    paths = (path for pattern in ("config.json", "*/config.json") for path in folder.glob(pattern))
    return {path: (path.stat().st_mtime_ns, path.read_text("utf-8", "ignore")) for path in paths}
