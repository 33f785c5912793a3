"""The type of the weights in a saved model, and the one that its config records, to which `from_pretrained` rounds."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ._shares import matching
from ._wrapping import HALVES, is_peft

_RECORD = re.compile(r'^  "dtype": "b?float\d+"', re.MULTILINE)  # not parsed: another rank may be writing a file


def narrowing(model: nn.Module, dtype: torch.dtype, keep_fp32: Sequence[str]) -> ExitStack:
    """Within, a `state_dict` has its parameters in this type, but for those that `from_pretrained` keeps wide."""
    lists = ["_keep_in_fp32_modules_strict"] + ["_keep_in_fp32_modules"] * (dtype == torch.float16)
    words = {word for module in model.modules() for name in lists for word in vars(module).get(name) or ()}
    kept = matching(keep_fp32, [model])
    kept.update(id(p) for name, p in model.named_parameters() if any(re.search(word, name) for word in words))
    kept.update(id(p) for p in model.parameters() if is_peft(model) and not p.requires_grad)  # a resume needs its base
    hook, hooks = partial(_narrow, dtype, kept, {}), ExitStack()
    for module in model.modules():
        hooks.callback(module.register_state_dict_post_hook(hook).remove)
    return hooks


def _narrow(
    dtype: torch.dtype, kept: set[int], made: dict[int, Tensor], module: nn.Module, state: Any, prefix: str, _: Any
) -> None:
    """A weight is `made` once, so that tied ones stay tied."""
    for name, p in module.named_parameters(recurse=False, remove_duplicate=False):
        value = state.get(prefix + name)
        if type(value) is not Tensor or value.dtype not in (torch.float32, *HALVES) or id(p) in kept:
            continue
        if id(p) not in made:
            narrow = value.to("cpu", dtype)
            if dtype == torch.float16 and narrow.isinf().sum() > value.isinf().sum().cpu():
                raise ValueError(f"{prefix + name!r} has values too large for save_dtype='fp16'. Use 'bf16'.")
            made[id(p)] = narrow
        state[prefix + name] = made[id(p)]


@contextmanager
def recording(dtype: torch.dtype, model: nn.Module, folder: Path, writes: bool) -> Iterator[None]:
    """Around a save into this folder. It records the live weights' type, which a rank that `writes` then corrects."""
    configs: list[Any] = [vars(module).get("config") for module in model.modules()]
    dtypes = [(config, config.dtype) for config in configs if hasattr(config, "dtype")]
    before = _configs_in(folder) if writes else {}
    yield
    for config, own in dtypes:
        config.dtype = own
    right = f'  "dtype": "{str(dtype).removeprefix("torch.")}"'
    for path, version in _configs_in(folder).items() if writes else ():
        if version != before.get(path) and (text := _RECORD.sub(right, version[1])) != version[1]:
            path.write_text(text, "utf-8")


def _configs_in(folder: Path) -> dict[Path, tuple[int, str]]:
    """A model made of several keeps each in a folder of its own."""
    paths = (path for pattern in ("config.json", "*/config.json") for path in folder.glob(pattern))
    return {path: (path.stat().st_mtime_ns, path.read_text("utf-8", "ignore")) for path in paths}
