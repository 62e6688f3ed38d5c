"""A file's text, streamed."""

import codecs
import io
import json
from collections.abc import Iterator
from pathlib import Path

from llm.errors import UserError

_BLOCK = 1 << 16


def read_text(path: Path) -> Iterator[str]:
    """Yields the text of a UTF-8, -16 or -32 file in pieces, with no BOM and "\\n" as line end."""
    try:
        with open(path, "rb") as file:
            yield from _decode(file, path)
    except IsADirectoryError:
        raise UserError(f"{path} is a folder", f"name the files in it, as in {path}/*") from None
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}", "check the path") from None


def _decode(file: io.BufferedReader, path: Path) -> Iterator[str]:
    block = file.read(_BLOCK)
    decoder = codecs.getincrementaldecoder(json.detect_encoding(block))()
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line = 1
    while True:
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            # Ending the sound part with a NUL reports the fault below, at its line.
            text = error.object[: error.start].decode(error.encoding) + "\0"
        # Files joined with `cat` have a BOM at each seam.
        text = newlines.decode(text, final=not block).replace("\ufeff", "")
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise UserError(
                f"{path}, line {line}: this is not UTF-8 or UTF-16 text",
                "save the file as UTF-8; unpack an archive; export PDF, Word or Parquet as text",
            )
        if text:
            yield text
        if not block:
            return
        line += text.count("\n")
        block = file.read(_BLOCK)
