"""The flags of `halfstep train`."""

import argparse
import io
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from halfstep._cli.batches import BATCH
from halfstep._cli.model import WIDTH_MULTIPLE
from halfstep._plan.settings import DTYPES, MOMENTS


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


def _flag(default: Any, meaning: str, **options: Any) -> Any:
    """A field that carries its arguments for `add_argument`."""
    return field(default=default, metadata={"default": default, "help": meaning, **options})


def _count(default: int | None, parse: Callable[[str], int], meaning: str, unset: str = "") -> Any:
    return _flag(default, f"{meaning} (default: {unset or default})", type=parse, metavar="N")


@dataclass(frozen=True)
class Settings:
    """One field for each flag. The values are plain, so that they reach the ranks as JSON."""

    texts: list[str] = field(default_factory=list)
    encoding: str | None = _flag(None, "of all the files (default: guess for each)", type=_encoding, metavar="NAME")
    nproc: int | None = _count(None, _integer(1), "ranks to start on this host", unset="1; leave it out under torchrun")
    tp: int = _count(1, _integer(1), "tensor parallelism: ranks that split each block")
    pp: int = _count(1, _integer(1), "pipeline parallelism: stages that the blocks are divided among")
    steps: int = _count(300, _integer(1), f"optimizer steps, of {BATCH} sequences each")
    optimizer: str = _flag(
        "adamw",
        "muon gives the hidden matrices to Muon, and the rest to AdamW (default: %(default)s)",
        choices=["adamw", "muon"],
    )
    precision: str | None = _flag(None, "default: the fastest that the hardware has instructions for", choices=DTYPES)
    zero_stage: int | None = _flag(
        None,
        "what is sharded: 0 nothing, 1 optimizer state, 2 gradients too, 3 weights too (default: 1)",
        type=int,
        choices=[0, 1, 2, 3],
    )
    storage: str = _flag(
        "master",
        "the weights: 16 bits with exact masters, fp32, or 16 bits rounded stochastically (default: %(default)s)",
        choices=["master", "fp32", "stochastic"],
    )
    moments: Literal["fp32", "packed"] = _flag(
        "fp32", "the optimizer's state: fp32, or 2 bytes a parameter (default: %(default)s)", choices=MOMENTS
    )
    grad_dtype: str | None = _flag(None, "keep sums of gradients in bf16 (default: in fp32)", choices=["bf16"])
    offload: bool = _flag(False, "keep masters and moments in the host's memory, not the GPU's", action="store_true")
    accumulate: int = _count(1, _integer(1, BATCH), "micro-batches that each rank splits its part of a step into")
    layers: int = _count(4, _integer(1), "transformer blocks")
    width: int = _count(
        128, _integer(WIDTH_MULTIPLE, multiple=WIDTH_MULTIPLE), f"the model's width, a multiple of {WIDTH_MULTIPLE}"
    )
    seed: int = _count(0, _integer(0, 2**64 - 1), "fixes the first weights, the batches and the sample")
    out: str = _flag(
        "runs/train", "where the metrics, the plot and the checkpoints go (default: %(default)s)", metavar="DIR"
    )
    save_every: int | None = _count(
        None, _integer(1), "save a checkpoint every N steps and at the end", unset="only when told to stop"
    )
    resume: bool = _flag(False, "go on from the newest checkpoint under --out, if there is one", action="store_true")
    overwrite: bool = _flag(False, "replace an earlier run under --out", action="store_true")


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("texts", nargs="*", metavar="TEXT", help="text files (default: Python's language reference)")
    earlier = parser.add_mutually_exclusive_group()
    for flag in fields(Settings)[1:]:
        group = earlier if flag.name in ("resume", "overwrite") else parser
        group.add_argument(f"--{flag.name.replace('_', '-')}", **flag.metadata)
