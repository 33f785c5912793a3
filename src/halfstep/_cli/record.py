"""What a run leaves under `--out`, and what it shows while it runs. Only the first rank does either."""

import json
import math
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from tqdm import tqdm

from halfstep._checkpoint.format.lock import locked
from halfstep._cli import checkpoints
from halfstep._cli.batches import BATCH, CONTEXT
from halfstep._cli.errors import UserError

METRICS = "metrics.jsonl"
PLOT = "loss.png"
_RUN_FILES = (METRICS, PLOT)
_READ_EVERY_SECONDS = 0.5


def check_replaceable(out: Path, may_hold_a_run: bool) -> None:
    for folder in (out, out / checkpoints.FOLDER):
        if os.path.lexists(folder) and not os.path.isdir(folder):
            raise UserError(f"{folder} is not a directory: choose another --out")
    for name in _RUN_FILES:
        if os.path.isdir(out / name):
            raise UserError(f"{out / name} is a directory, where a run writes a file: choose another --out")
    if may_hold_a_run:
        return
    if checkpoints.finished(out):
        raise UserError(f"{out} holds an earlier run: pass --resume or --overwrite, or choose another --out")
    if any(os.path.lexists(out / name) for name in _RUN_FILES):
        raise UserError(f"{out} holds an earlier run: pass --overwrite, or choose another --out")


def make_directory(out: Path) -> None:
    try:
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        raise UserError(f"cannot write under {out}: {error.strerror}; choose another --out") from None


def exclusive(out: Path) -> AbstractContextManager[None]:
    """Keep a second run out, where the system has locks."""
    return locked(out, UserError(f"another run is writing under {out}: stop it, or choose another --out"))


def rewind(out: Path, step: int) -> None:
    """Remove what an earlier run wrote after `step`, which for step 0 is all of it."""
    (out / PLOT).unlink(missing_ok=True)
    if step == 0:
        checkpoints.remove(out, but=[])
        (out / METRICS).unlink(missing_ok=True)
        return
    (out / METRICS).touch()
    ends = [end for row, end in _rows(out) if row["step"] <= step]
    os.truncate(out / METRICS, max(ends, default=0))
    if len(ends) < step:
        print(f"{out / METRICS} lacks {step - len(ends):,} of the first {step:,} steps")


def _rows(out: Path) -> Iterator[tuple[dict[str, Any], int]]:
    """Each whole row of the metrics, and the offset of its end. A kill may have cut the last."""
    with (out / METRICS).open("rb") as file:
        for line in file:
            try:
                row = json.loads(line)
            except ValueError:
                continue
            if line.endswith(b"\n") and isinstance(row, dict) and row.keys() >= {"step", "loss", "skipped"}:
                yield row, file.tell()


class Recorder:
    """Writes the metrics and moves the progress bar.

    Reading a step's result waits for the device, so results are kept unread and taken in bunches.
    """

    def __init__(self, out: Path, steps: int, done: int = 0) -> None:
        self._metrics = (out / METRICS).open("a", encoding="utf-8")
        self._steps = steps
        self._unread: list[tuple[int, float, Any]] = []
        self._read_at = time.monotonic()
        self._bar = tqdm(
            total=steps,
            initial=done,
            bar_format="step {n_fmt}/{total_fmt} |{bar}| {elapsed}<{remaining}{postfix}",
            dynamic_ncols=True,
            mininterval=0,
            miniters=1,
            disable=not sys.stderr.isatty(),
        )

    def add(self, step: int, learning_rate: float, last_step: Any) -> None:
        self._unread.append((step, learning_rate, last_step))
        if time.monotonic() - self._read_at >= _READ_EVERY_SECONDS:
            self._read()

    def say(self, text: str) -> None:
        """Print above the progress bar."""
        self._bar.write(text)

    def sync(self) -> None:
        """Put every step so far on the disk, so that no checkpoint is ahead of the metrics."""
        self._read()
        os.fsync(self._metrics.fileno())

    def close(self) -> None:
        with self._metrics, self._bar:
            self._read()

    def _read(self) -> None:
        unread, self._unread = self._unread, []
        if not unread:
            return
        for step, learning_rate, result in unread:
            row = {
                "step": step,
                "loss": _finite(result.loss),
                "grad_norm": _finite(result.grad_norm),
                "skipped": result.skipped,
                "lr": learning_rate,
                "loss_scale": result.loss_scale,
            }
            self._metrics.write(json.dumps(row) + "\n")
        self._metrics.flush()

        now = time.monotonic()
        rate = len(unread) * BATCH * CONTEXT / max(now - self._read_at, 1e-9)
        self._read_at = now
        status = f"loss {result.loss:.3f}, {rate:,.0f} tokens/s"
        self._bar.set_postfix_str(status, refresh=False)
        self._bar.update(len(unread))
        # A log file gets a line for each tenth of the run in place of the bar.
        if self._bar.disable and 10 * step // self._steps > 10 * (step - len(unread)) // self._steps:
            print(f"step {step}/{self._steps}, {status}", file=sys.stderr)


def _finite(value: float) -> float | None:
    """JSON has no infinity or NaN."""
    return value if math.isfinite(value) else None


def plot_loss(out: Path, title: str, held_out_loss: float | None) -> None:
    """Draw the metrics under `out`."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    rows = [row for row, _ in _rows(out)]
    figure = Figure(figsize=(8, 6), layout="constrained")
    above, below = figure.subplots(2, sharex=True, height_ratios=(2, 1))
    for axes, key, label in ((above, "loss", "training batch"), (below, "grad_norm", "before clipping")):
        values = [math.nan if row.get(key) is None else row[key] for row in rows]
        axes.plot([row["step"] for row in rows], values, linewidth=1, marker="." * (len(rows) < 50), label=label)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.3)
    if skipped := [row["step"] for row in rows if row["skipped"]]:  # along the foot, as their norm may not be finite
        foot = below.get_xaxis_transform()
        below.plot(skipped, [0.05] * len(skipped), "x", color="tab:red", transform=foot, label="skipped step")
    if held_out_loss is not None:
        label = f"held out, at the end: {held_out_loss:.3f}"
        above.axhline(held_out_loss, color="tab:orange", linestyle="--", linewidth=1, label=label)
    above.set(title=title, ylabel="loss (nats per byte)")
    below.set(xlabel="step", ylabel="gradient norm")
    below.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    above.legend(loc="upper right")
    below.legend(loc="upper right")
    figure.savefig(out / PLOT, dpi=120)
