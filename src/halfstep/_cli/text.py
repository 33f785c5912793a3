"""Turns the user's files into one scratch file of UTF-8 with LF line ends, a chunk at a time."""

import codecs
import hashlib
import io
import os
import shutil
import tempfile
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO, cast

import charset_normalizer

from halfstep._cli.batches import MIN_BYTES
from halfstep._cli.errors import UserError

_CHUNK = 1 << 20
_BLOCK = 1 << 16
# Offered more code pages, charset-normalizer takes much Western text for one of those. They need --encoding.
_CANDIDATES = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be", "cp1252"]
_CONTROLS = frozenset(map(chr, range(32))) - frozenset("\t\n\v\f\r\x1b")
# No text holds a lone surrogate, so it tells bytes that did not decode from a U+FFFD that the file spells out.
_DAMAGE = "\ud800"
codecs.register_error("halfstep.mark", lambda error: (_DAMAGE, cast(UnicodeDecodeError, error).end))


@contextmanager
def scratch_directory() -> Iterator[Path]:
    """A temporary directory with room for a large text. /tmp is often held in memory, and /var/tmp is not."""
    on_disk = "TMPDIR" not in os.environ and os.access("/var/tmp", os.W_OK)
    with tempfile.TemporaryDirectory(prefix="halfstep-", dir="/var/tmp" if on_disk else None) as name:
        yield Path(name)


def prepare(paths: Sequence[str], scratch: Path, encoding: str | None = None) -> Path:
    """Join the files, or with none take Python's language reference, and return the new file's path."""
    if encoding and not paths:
        raise UserError("--encoding describes text files, and none is given: name one, or leave the flag out")
    for path in paths:  # A typo in the last name should not wait for the first gigabytes.
        if os.path.isdir(path):
            raise UserError(f"{path} is a directory: name the files in it, as in {Path(path, '*.txt')}")
        if not os.path.exists(path):
            raise UserError(f"{path!r} does not exist: check the path")

    corpus = scratch / "text"
    try:
        with corpus.open("wb") as target:
            for path in paths:
                _append(path, encoding, target, scratch)
            if not paths:
                target.write(_language_reference().encode())
    except OSError as error:
        if error.filename in paths:
            raise UserError(f"cannot read {error.filename}: {error.strerror}") from None
        raise UserError(
            f"cannot copy the text to {scratch.parent}: {error.strerror}; set TMPDIR to a disk with room"
        ) from None

    size = corpus.stat().st_size
    if size < MIN_BYTES:
        raise UserError(f"{', '.join(paths)}: too short, at {size} bytes; give at least {MIN_BYTES}")
    return corpus


def digest(corpus: Path) -> str:
    with corpus.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _language_reference() -> str:
    from pydoc_data.topics import topics

    # The topics overlap, and a repeated paragraph would put training text among the held-out.
    paragraphs = (paragraph for topic in topics.values() for paragraph in topic.split("\n\n"))
    return "\n\n".join(dict.fromkeys(paragraphs))


def _append(path: str, encoding: str | None, target: BinaryIO, scratch: Path) -> None:
    with ExitStack() as stack:
        source: BinaryIO = stack.enter_context(open(path, "rb"))
        if not source.seekable():  # A pipe can be read only once.
            pipe, source = source, stack.enter_context(tempfile.TemporaryFile(dir=scratch))
            shutil.copyfileobj(pipe, source)
        name = encoding or _guess_encoding(source)
        if name is None:
            raise UserError(
                f"{path} is not text in UTF-8, UTF-16, UTF-32 or Windows-1252: "
                "name its encoding with --encoding, or unpack it if it is compressed"
            )
        source.seek(0)
        try:
            damaged = _copy(path, stack.enter_context(io.TextIOWrapper(source, name, "halfstep.mark")), target)
        except UnicodeError as error:
            raise UserError(f"{path} does not decode as {name} ({error}): name its encoding with --encoding") from None
    if not encoding:
        print(f"{path}: guessed the encoding {name}; if that is wrong, pass --encoding")
    if damaged:
        print(f"{path}: {damaged:,} unreadable character(s) in {name} are trained on as U+FFFD")


def _guess_encoding(file: BinaryIO) -> str | None:
    """The encoding of a seekable file, or None if no candidate makes text of it."""
    sample = _sample(file)
    match = charset_normalizer.from_bytes(
        sample,
        cp_isolation=_CANDIDATES,
        steps=1,  # Judge the sample in one piece: by its excerpts, UTF-8 with few accents can lose to cp1252.
        chunk_size=len(sample),
        threshold=1.0,  # Code and tables are messier than the prose that the default expects,
        language_threshold=1.0,  # and they are in no language.
        preemptive_behaviour=False,  # A "charset=" in a corpus says nothing about the file.
    ).best()
    return codecs.lookup(match.encoding).name if match else None


def _sample(file: BinaryIO) -> bytes:
    """Two blocks from where the file stops being ASCII, or else from its start, ending on a whole character."""
    file.seek(0)
    while (block := file.read(_BLOCK)) and block.isascii():
        pass
    if not block:
        file.seek(0)
        block = file.read(_BLOCK)
    block += file.read(_BLOCK)
    for end in range(len(block), 4, -4):  # Steps of four keep the units of UTF-16 and UTF-32 whole.
        splits_utf8 = block[end - 1] >= 0x80 and block[end : end + 1] < b"\xc0"
        splits_surrogates = any(0xD8 <= byte <= 0xDB for byte in block[end - 2 : end])
        if not splits_utf8 and not splits_surrogates:
            return block[:end]
    return block


def _copy(path: str, reader: io.TextIOWrapper, target: BinaryIO) -> int:
    """Return how many characters did not decode. A few are damage, and more mean the wrong encoding."""
    damaged, length, blank, last = 0, 0, True, ""
    # Ending on a whole line keeps an accent with its letter.
    while chunk := reader.read(_CHUNK) + reader.readline(_CHUNK):
        if not length and _is_binary(chunk[:_BLOCK]):
            raise UserError(
                f"{path} is not text: as {reader.encoding} it is binary data; "
                "unpack it if it is compressed, or name its encoding with --encoding"
            )
        length += len(chunk)
        damaged += chunk.count(_DAMAGE)
        # Files joined by `cat` have byte-order marks in the middle too.
        chunk = unicodedata.normalize("NFC", chunk.replace("\ufeff", "").replace(_DAMAGE, "\ufffd"))
        blank = blank and not chunk.strip()
        last = chunk[-1:] or last
        target.write(chunk.encode())
    if _is_more_than_stray(damaged, length):
        raise UnicodeError(f"{damaged:,} of {length:,} characters are unreadable")
    if blank:
        raise UserError(f"{path} is empty: give a file of text, or none to use the built-in one")
    if last != "\n":
        target.write(b"\n")
    return damaged


def _is_binary(text: str) -> bool:
    # Real text has the odd control character; in compressed or numeric data a tenth are, or more.
    return _is_more_than_stray(sum(map(text.count, _CONTROLS)), len(text))


def _is_more_than_stray(count: int, length: int) -> bool:
    return count > max(1, length / 100)
