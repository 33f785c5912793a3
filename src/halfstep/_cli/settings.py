"""The flags of `halfstep train`."""

import argparse
import io
from collections.abc import Callable
from dataclasses import dataclass, field

from halfstep._cli.batches import BATCH
from halfstep._cli.model import WIDTH_MULTIPLE


@dataclass(frozen=True)
class Settings:
    """One field for each flag. The values are plain, so that they reach the ranks as JSON."""

    texts: list[str] = field(default_factory=list)
    encoding: str | None = None
    nproc: int | None = None
    tp: int = 1
    pp: int = 1
    steps: int = 300
    precision: str | None = None
    zero_stage: int | None = None
    accumulate: int = 1
    layers: int = 4
    width: int = 128
    seed: int = 0
    out: str = "runs/train"
    save_every: int | None = None
    resume: bool = False
    overwrite: bool = False


def _integer(low: int, high: int | None = None, multiple: int = 1) -> Callable[[str], int]:
    wanted = "a whole number" if multiple == 1 else f"a multiple of {multiple}"
    wanted += f", {low} or more" if high is None else f" from {low} to {high}"

    def parse(text: str) -> int:
        try:
            value = int(text)
        except ValueError:
            value = None
        if value is None or value < low or (high is not None and value > high) or value % multiple:
            raise argparse.ArgumentTypeError(f"expected {wanted}, not {text!r}")
        return value

    return parse


def _encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name)  # Unlike codecs.lookup, this refuses codecs such as base64.
    except (LookupError, ValueError):
        raise argparse.ArgumentTypeError(
            f"unknown text encoding {name!r}; give a name such as utf-8, utf-16-le, cp1250 or shift_jis"
        ) from None
    return name


def add_flags(parser: argparse.ArgumentParser) -> None:
    def count(flag: str, parse: Callable[[str], int], meaning: str, unset: str = "") -> None:
        default = getattr(Settings, flag.removeprefix("--").replace("-", "_"))
        described = f"{meaning} (default: {unset or default})"
        parser.add_argument(flag, type=parse, default=default, metavar="N", help=described)

    parser.add_argument("texts", nargs="*", metavar="TEXT", help="text files (default: Python's language reference)")
    parser.add_argument("--encoding", type=_encoding, metavar="NAME", help="of all the files (default: guess for each)")
    count("--nproc", _integer(1), "ranks to start on this host", unset="1; leave it out under torchrun")
    count("--tp", _integer(1), "tensor parallelism: ranks that split each block")
    count("--pp", _integer(1), "pipeline parallelism: stages that the blocks are divided among")
    count("--steps", _integer(1), f"optimizer steps, of {BATCH} sequences each")
    parser.add_argument(
        "--precision",
        choices=["fp32", "bf16", "fp16"],
        help="default: the fastest that the hardware has instructions for",
    )
    parser.add_argument(
        "--zero-stage",
        type=int,
        choices=[0, 1, 2],
        help="what is sharded: 0 nothing, 1 optimizer state, 2 gradients too (default: 1)",
    )
    count("--accumulate", _integer(1, BATCH), "micro-batches that each rank splits its part of a step into")
    count("--layers", _integer(1), "transformer blocks")
    count(
        "--width",
        _integer(WIDTH_MULTIPLE, multiple=WIDTH_MULTIPLE),
        f"the model's width, a multiple of {WIDTH_MULTIPLE}",
    )
    count("--seed", _integer(0, 2**64 - 1), "fixes the first weights, the batches and the sample")
    parser.add_argument(
        "--out",
        default=Settings.out,
        metavar="DIR",
        help=f"where the metrics, the plot and the checkpoints go (default: {Settings.out})",
    )
    count("--save-every", _integer(1), "save a checkpoint every N steps and at the end", unset="only when told to stop")
    earlier = parser.add_mutually_exclusive_group()
    earlier.add_argument(
        "--resume", action="store_true", help="go on from the newest checkpoint under --out, if there is one"
    )
    earlier.add_argument("--overwrite", action="store_true", help="replace an earlier run under --out")
