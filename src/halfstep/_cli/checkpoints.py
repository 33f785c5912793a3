"""The checkpoints of a run: `checkpoints/step-N` under `--out`."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import halfstep
from halfstep._checkpoint.format.index import INDEX_FILE, MARK, OWN_FILE
from halfstep._checkpoint.format.reader import Checkpoint
from halfstep._cli.errors import RunError, UserError
from halfstep._cli.ranks import Ranks
from halfstep._cli.train_flags import Settings

FOLDER = "checkpoints"
_KEPT = 3
_NAME = re.compile(r"step-([0-9]{6,})")
# Present while a checkpoint is written or removed. It tells what a kill left from what was damaged later.
_UNFINISHED = ".unfinished"
_FIXED_FLAGS = ("layers", "width", "seed", "optimizer")


class Start(NamedTuple):
    """Where a run begins."""

    path: Path | None = None
    step: int = 0
    steps: int | None = None
    precision: str | None = None


def describe_run(settings: Settings, precision: str, text_digest: str) -> dict[str, Any]:
    """What a checkpoint keeps in `extra`, beside its step. The batches and the schedule follow from these."""
    flags = {name: getattr(settings, name) for name in (*_FIXED_FLAGS, "steps")}
    return {**flags, "precision": precision, "text_sha256": text_digest}


def finished(out: Path) -> list[Path]:
    """The checkpoints whose save ended, oldest first. They may have been damaged since."""
    return [path for path in _directories(out) if _own_files(path) and not (path / _UNFINISHED).exists()]


def find_start(settings: Settings, text_digest: str) -> Start:
    """With `--resume`, the newest checkpoint, once it is known to be whole and of this run."""
    found = finished(Path(settings.out)) if settings.resume else []
    if not found:
        return Start()
    path = found[-1]
    try:
        with Checkpoint(path) as checkpoint:
            checkpoint.verify()
            saved = checkpoint.get(("extra", 0))
    except (OSError, ValueError) as error:
        then = f"resume from {found[-2].name}" if len(found) > 1 else "start afresh"
        raise UserError(f"{error} To {then}, move {path} away.") from None
    if isinstance(saved, dict):
        saved.setdefault("optimizer", "adamw")  # Checkpoints from before the flag.
    if not isinstance(saved, dict) or not saved.keys() >= {"step", *describe_run(settings, "", "")}:
        raise UserError(f"{path} is not a checkpoint of halfstep train: choose another --out")

    changed = [name for name in _FIXED_FLAGS if saved[name] != getattr(settings, name)]
    changed += ["steps"] * (saved["steps"] > settings.steps)
    if changed:
        was = " ".join(f"--{name} {saved[name]}" for name in changed)
        now = " ".join(f"--{name} {getattr(settings, name)}" for name in changed)
        raise UserError(f"{path} is of a run with {was}, not {now}: pass the same, or choose another --out")
    if saved["text_sha256"] != text_digest:
        raise UserError(f"{path} is of a run on other text: give the same files and --encoding, or another --out")
    return Start(path, saved["step"], saved["steps"], saved["precision"])


def load(optimizer: halfstep.Optimizer, out: Path, name: str) -> None:
    try:
        optimizer.load(out / FOLDER / name)
    except (OSError, ValueError) as error:
        raise UserError(str(error)) from None


def save(optimizer: halfstep.Optimizer, out: Path, step: int, run: dict[str, Any], ranks: Ranks) -> Path:
    """Add a checkpoint, and only then drop the oldest. Collective."""
    path = out / FOLDER / f"step-{step:06}"

    def begin() -> None:
        path.mkdir(parents=True, exist_ok=True)
        (path / _UNFINISHED).touch()

    def end() -> None:
        (path / _UNFINISHED).unlink()
        remove(out, but=finished(out)[-_KEPT:])

    try:
        ranks.on_first(begin)
        optimizer.save(path, extra={"step": step, **run})
        ranks.on_first(end)
    except OSError as error:
        raise RunError(f"cannot save step {step}: {error}; mend that, and pass --resume") from None
    return path


def remove(out: Path, but: list[Path]) -> None:
    """Delete what saves wrote, and leave any other file where it is."""
    for path in _directories(out):
        if path in but:
            continue
        if path.is_symlink():  # What it points to belongs to another run.
            path.unlink()
            continue
        (path / _UNFINISHED).touch()
        for file in _own_files(path):
            file.unlink()
        (path / _UNFINISHED).unlink()
        with suppress(OSError):
            path.rmdir()
    with suppress(OSError):
        (out / FOLDER).rmdir()


def _directories(out: Path) -> list[Path]:
    paths = (out / FOLDER).iterdir() if os.path.isdir(out / FOLDER) else ()
    numbered = [(int(match[1]), path) for path in paths if (match := _NAME.fullmatch(path.name)) and path.is_dir()]
    return [path for _, path in sorted(numbered)]


def _own_files(path: Path) -> list[Path]:
    index, parts = path / INDEX_FILE, [file for file in path.iterdir() if OWN_FILE.fullmatch(file.name)]
    # torch's own checkpoints have an index of the same name.
    return [index, *parts] if index.is_file() and (parts or index.read_bytes().endswith(MARK)) else parts
