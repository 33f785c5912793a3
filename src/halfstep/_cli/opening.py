"""Finding and verifying the checkpoint that `export` or `inspect` is given."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from halfstep._checkpoint.format.index import INDEX_FILE
from halfstep._checkpoint.format.reader import Checkpoint
from halfstep._cli import checkpoints, record
from halfstep._cli.errors import UserError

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
def verified(path: str) -> Iterator[Checkpoint]:
    try:
        with Checkpoint(_locate(Path(path))) as checkpoint:
            checkpoint.verify()
            yield checkpoint
    except (OSError, ValueError) as error:
        raise UserError(str(error)) from None


def add_argument(command: argparse.ArgumentParser) -> None:
    command.add_argument("checkpoint", metavar="CHECKPOINT", help="a directory that opt.save wrote")
