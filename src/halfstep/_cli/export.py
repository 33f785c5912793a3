"""`halfstep export`: a checkpoint's weights as a safetensors file, with no model code."""

import argparse
import os
import shutil
import tempfile
from pathlib import Path

from torch import Tensor

from halfstep._cli.errors import RunError, UserError
from halfstep._cli.opening import add_argument, verified
from halfstep._plan.settings import DTYPES
from halfstep._utils.tensors import overflowed


def add_flags(command: argparse.ArgumentParser) -> None:
    add_argument(command)
    command.add_argument("out", metavar="OUT.safetensors", help="the file to write, or to replace")
    command.add_argument("--dtype", choices=DTYPES, default="fp32", help="of the parameters (default: fp32)")
    command.add_argument("--ema", action="store_true", help="write the average that ema_decay kept")


def export(checkpoint: str, out: str, dtype: str, ema: bool) -> int:
    target = Path(out)
    if target.suffix != ".safetensors":
        raise UserError(f"{out!r} does not end in .safetensors: give the checkpoint, then the file to write")
    if os.path.exists(target) and not os.path.isfile(target):
        raise UserError(f"{out} is not a plain file: choose another name")
    if not os.path.isdir(target.parent):
        raise UserError(f"{target.parent} is not a directory: make it, or choose another path")

    with verified(checkpoint) as opened:
        if ema and not opened.has_average:
            raise UserError(f"{checkpoint} holds no average, as its run had no ema_decay: leave --ema out")
        tensors = {}
        for name, tensor in opened.weights(averaged=ema):
            is_parameter = opened.kinds[opened.aliases.get(name, name)] in ("trained", "frozen")
            is_cast = is_parameter and tensor.dtype in DTYPES.values()
            tensors[name] = (_cast(name, tensor, dtype) if is_cast else tensor).contiguous()
        left_out = [f"{name}, which is not a tensor" for name in opened.kinds if name not in tensors]
        left_out += ["frozen weights, which trainable_only did not save"] * opened.describe()["trainable_only"]

    verb = "replaced" if os.path.lexists(target) else "wrote"
    _write(tensors, target)
    print(f"{verb} {out}: {len(tensors):,} tensors, {target.stat().st_size:,} bytes, parameters in {dtype}")
    for item in left_out:
        print(f"left out: {item}")
    return 0


def _cast(name: str, tensor: Tensor, dtype: str) -> Tensor:
    cast = tensor.to(DTYPES[dtype])
    if overflowed(tensor, cast):
        raise UserError(f"{name} has values too large for {dtype}: choose a --dtype with more range")
    return cast


def _write(tensors: dict[str, Tensor], target: Path) -> None:
    """`target` is the old file or the new one at every moment."""
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    try:
        with tempfile.TemporaryDirectory(prefix=".halfstep-export-", dir=target.parent) as folder:
            draft, plain = Path(folder, "draft"), Path(folder, "plain")
            save_file(tensors, draft, metadata={"format": "pt"})  # Transformers looks for this entry.
            with draft.open("r+b") as file:
                os.fsync(file.fileno())
            plain.touch()  # safetensors may ignore the umask.
            shutil.copymode(target if target.exists() else plain, draft)
            os.replace(draft, target)
    except KeyError as error:
        raise UserError(f"safetensors cannot hold {error}: use opt.export() and torch.save") from None
    except (OSError, SafetensorError) as error:
        raise RunError(f"cannot write {target}, which is as it was: {error}") from None
