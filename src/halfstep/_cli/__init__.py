"""The `halfstep` command. It trains through the library's public API alone."""

import argparse
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import NoReturn

from halfstep._cli import estimate, launch, offline, settings
from halfstep._cli.errors import UserError, exit_status


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see {self.prog} --help)")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="halfstep", description="The whole training step, for any PyTorch model.")
    parser.add_argument("--version", action="version", version=f"halfstep {version('halfstep')}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add(name: str, run: Callable[..., int], summary: str, description: str) -> argparse.ArgumentParser:
        # A flag added later would make a script's abbreviation ambiguous.
        command = commands.add_parser(name, help=summary, description=description, allow_abbrev=False)
        command.set_defaults(command=run)
        return command

    train = add(
        "train",
        lambda **flags: launch.start(settings.Settings(**flags)),
        "train a small byte-level GPT",
        "Train a small byte-level GPT, then print its held-out loss and a sample.",
    )
    export = add(
        "export",
        offline.export,
        "write a checkpoint's weights as a safetensors file",
        "Write the model's state dict, from the fp32 masters of a checkpoint, as a safetensors file.",
    )
    inspect = add(
        "inspect",
        offline.inspect,
        "print what a checkpoint holds, and verify it",
        "Print what a checkpoint holds, and check every byte of it against its checksums.",
    )
    fit = add(
        "estimate",
        estimate.estimate,
        "say which settings fit a Hugging Face model on a card",
        "Trace a training step from a Hugging Face model's config alone, and say which settings fit.",
    )
    settings.add_flags(train)
    estimate.add_flags(fit)
    for command in (export, inspect):
        command.add_argument("checkpoint", metavar="CHECKPOINT", help="a directory that opt.save wrote")
    export.add_argument("out", metavar="OUT.safetensors", help="the file to write, or to replace")
    export.add_argument("--dtype", choices=offline.DTYPES, default="fp32", help="of the parameters (default: fp32)")
    export.add_argument("--ema", action="store_true", help="write the average that ema_decay kept")
    return parser


def _run(argv: Sequence[str] | None) -> int:
    parser = _parser()
    namespace, rest = parser.parse_known_args(argv)
    if "texts" in namespace:  # argparse takes only the first run of files, and cannot intermix under a subcommand.
        later = _Parser(prog="halfstep train", add_help=False)
        later.add_argument("texts", nargs="*")
        files, rest = later.parse_known_args(rest)
        namespace.texts = [*namespace.texts, *files.texts]
    if rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    flags = vars(namespace)
    return flags.pop("command")(**flags)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    return exit_status(lambda: _run(argv))
