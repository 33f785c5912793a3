"""Whose optimizer state a checkpoint of Hugging Face's trainer holds: halfstep's, in a folder, or the stock one's."""

from pathlib import Path
from typing import Any

import torch

FOLDER, _STOCK_FILE = "halfstep", "optimizer.pt"
_NOTICE = (
    "halfstep wrote this checkpoint, and only its Trainer reads the optimizer state, in the folder halfstep/. "
    "Put back the line or plugin that turns halfstep on. To start a fresh optimizer and schedule from these weights, "
    "load them as the model and do not resume."
)


class _Notice:
    """Unpickling it raises the notice, even with `weights_only` and without halfstep: `torch.device` quotes it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return torch.device, (_NOTICE,)


def stop_the_stock_trainer(checkpoint: Path) -> None:
    """Without this file, it would train on with a fresh optimizer and schedule, and say nothing."""
    torch.save(_Notice(), checkpoint / _STOCK_FILE)


def stock_state(checkpoint: str) -> Path | None:
    """The stock trainer's file, if it wrote this checkpoint."""
    if not (path := Path(checkpoint, _STOCK_FILE)).exists():
        return None
    with path.open("rb") as file:
        if _NOTICE.split(",")[0].encode() in file.read(1024):
            return None
    if Path(checkpoint, FOLDER).exists():
        raise ValueError(
            f"{checkpoint} holds the optimizer state of two runs: halfstep's in {FOLDER}/, and the stock trainer's in "
            f"{_STOCK_FILE}. Delete the older one."
        )
    return path
