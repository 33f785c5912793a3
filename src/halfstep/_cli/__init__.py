"""The `halfstep` command. It trains through the library's public API alone."""

import argparse
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import NoReturn

from halfstep._cli import estimate, export, inspect, launch, opening, train_flags
from halfstep._cli.errors import UserError, exit_status


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see {self.prog} --help)")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="halfstep", description="The whole training step, for any PyTorch model.")
    parser.add_argument("--version", action="version", version=f"halfstep {version('halfstep')}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add(name: str, flags: Callable[..., None], run: Callable[..., int], summary: str, description: str) -> None:
        # A flag added later would make a script's abbreviation ambiguous.
        command = commands.add_parser(name, help=summary, description=description, allow_abbrev=False)
        command.set_defaults(command=run)
        flags(command)

    add(
        "train",
        train_flags.add_flags,
        lambda **flags: launch.start(train_flags.Settings(**flags)),
        "train a small byte-level GPT",
        "Train a small byte-level GPT, then print its held-out loss and a sample.",
    )
    add(
        "export",
        export.add_flags,
        export.export,
        "write a checkpoint's weights as a safetensors file",
        "Write the model's state dict, from the fp32 masters of a checkpoint, as a safetensors file.",
    )
    add(
        "inspect",
        opening.add_argument,
        inspect.inspect,
        "print what a checkpoint holds, and verify it",
        "Print what a checkpoint holds, and check every byte of it against its checksums.",
    )
    add(
        "estimate",
        estimate.add_flags,
        estimate.estimate,
        "say which settings fit a Hugging Face model on a card",
        "Trace a training step from a Hugging Face model's config alone, and say which settings fit.",
    )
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
