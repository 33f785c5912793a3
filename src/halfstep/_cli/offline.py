"""`halfstep export` and `halfstep inspect`, which read any checkpoint in one process, with no model code."""

import os
import reprlib
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import Tensor

from halfstep._checkpoint.format.index import INDEX_FILE
from halfstep._checkpoint.format.reader import Checkpoint
from halfstep._cli import checkpoints, record
from halfstep._cli.errors import RunError, UserError
from halfstep._plan.settings import DTYPES
from halfstep._utils.tensors import overflowed

TRAINER_FOLDER = "halfstep"  # where ours lies within a checkpoint of Transformers' Trainer


def _locate(path: Path) -> Path:
    """The checkpoint that `path` means, or an error that says where to find one."""
    if (path / INDEX_FILE).exists():
        return path
    if (path / TRAINER_FOLDER / INDEX_FILE).exists():
        return path / TRAINER_FOLDER
    run = path.parent if path.name == checkpoints.FOLDER else path
    of_trainer = [index.parents[1] for index in path.glob(f"checkpoint-*/{TRAINER_FOLDER}/{INDEX_FILE}")]
    if found := checkpoints.finished(run) or sorted(of_trainer, key=lambda one: (len(one.name), one.name)):
        raise UserError(f"{path} holds a run: name one of its checkpoints, such as {found[-1]}")
    if (run / record.METRICS).exists():
        raise UserError(f"{run} holds a run that saved no checkpoint: train again with --overwrite and --save-every N")
    if (path / "trainer_state.json").exists() and not (path / TRAINER_FOLDER).exists():
        raise UserError(
            f"{path} is a Trainer's checkpoint without {TRAINER_FOLDER}/, as the stock Trainer and save_only_model "
            "write: load its weights with from_pretrained"
        )
    return path / TRAINER_FOLDER if (path / TRAINER_FOLDER).is_dir() else path


@contextmanager
def _verified(path: str) -> Iterator[Checkpoint]:
    try:
        with Checkpoint(_locate(Path(path))) as checkpoint:
            checkpoint.verify()
            yield checkpoint
    except (OSError, ValueError) as error:
        raise UserError(str(error)) from None


def inspect(checkpoint: str) -> int:
    with _verified(checkpoint) as opened:
        for key in opened.entries:  # A load would refuse a value that needs code to be run.
            opened.get(key)
        facts, specs, extra = opened.describe(), opened.weight_specs(), opened.get(("extra", 0))
        width = max(map(len, specs), default=0)
        lines = [
            f"{name:{width}}  {str(dtype).removeprefix('torch.'):8}  {list(shape)}  "
            + (f"tied to {opened.aliases[name]}" if name in opened.aliases else opened.kinds[name])
            for name, (dtype, shape) in specs.items()
        ]
    brief = reprlib.Repr()
    brief.maxdict, brief.maxlevel = 16, 2
    lines += [
        "",
        f"format: {facts['format']}, {facts['bytes']:,} bytes from {facts['ranks']} rank(s)",
        f"steps: {facts['steps']:,}",
        f"loss scale: {facts['loss_scale']}",
        f"optimizer: {', '.join(facts['optimizers'])}; state: {', '.join(facts['state']) or 'none'}",
        *(f"{kind}: {n:,} tensor(s), {facts['elements'][kind]:,} elements" for kind, n in facts["tensors"].items()),
        *["frozen weights: left out, by trainable_only"] * facts["trainable_only"],
        *["average of the weights: kept, for export --ema"] * opened.has_average,
        f"extra of rank 0: {brief.repr(extra)}",
        "verified: every file matches its checksum",
    ]
    for line in lines:  # A name may hold control codes, which a terminal would obey.
        print("".join(c if c.isprintable() else " " for c in line))
    return 0


def export(checkpoint: str, out: str, dtype: str, ema: bool) -> int:
    target = Path(out)
    if target.suffix != ".safetensors":
        raise UserError(f"{out!r} does not end in .safetensors: give the checkpoint, then the file to write")
    if os.path.exists(target) and not os.path.isfile(target):
        raise UserError(f"{out} is not a plain file: choose another name")
    if not os.path.isdir(target.parent):
        raise UserError(f"{target.parent} is not a directory: make it, or choose another path")

    with _verified(checkpoint) as opened:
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
