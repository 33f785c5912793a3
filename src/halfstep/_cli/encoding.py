"""Guesses which encoding a file is in, from a sample of it."""

import codecs
from typing import BinaryIO

import charset_normalizer

_BLOCK = 1 << 16
# Offered more code pages, charset-normalizer takes much Western text for one of those. They need --encoding.
_CANDIDATES = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be", "cp1252"]


def guess(file: BinaryIO) -> str | None:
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
