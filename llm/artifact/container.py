"""The trailer of a .pte: sections, manifest and checksum, as README.md describes them."""

import json
import os
import struct
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from llm.base import files
from llm.base.limits import TOO_DEEP, too_deep
from llm.errors import UserError

FORMAT_VERSION = 3  # the newest

_MAGIC = b"QNNLLM\r\n"
_FOOTER = struct.Struct("<QIIQ8s")  # manifest size, format version, zero, checksum, magic
_UNSUMMED = 16  # the checksum and the magic
_PAGE = 4096
_MAX_MANIFEST = 64 * 2**20
AGAIN = "copy it again, or export it again with python -m llm.export"


def write_container(
    path: Path,
    write_program: Callable[[BinaryIO], object],
    sections: Mapping[str, bytes | memoryview],
    manifest: Mapping[str, Any],
) -> None:
    with files.whole(path) as partial, partial.open("w+b") as file:
        write_program(file)
        places = {}
        for name, data in sections.items():
            file.write(bytes(-file.tell() % _PAGE))
            places[name] = {"offset": file.tell(), "size": file.write(data)}
        version = manifest.get("format_version", 1)
        described = {**manifest, "format_version": version, "sections": places}
        size = file.write(json.dumps(described, allow_nan=False).encode())
        file.write(_FOOTER.pack(size, version, 0, 0, _MAGIC)[:-_UNSUMMED])
        file.write(struct.pack("<Q", _checksum(file, file.tell())) + _MAGIC)


def read_trailer(path: Path, verify: bool = False) -> dict[str, Any]:
    """The manifest's JSON. With `verify`, only after the checksum of the whole file has matched."""
    try:
        file = path.open("rb")
    except OSError as error:
        raise UserError(
            f"cannot open {path}: {error.strerror}", "python -m llm.export makes a .pte"
        ) from error
    with file:
        start, end = file.read(8), file.seek(0, os.SEEK_END) - _FOOTER.size
        if start[4:6] != b"ET" or end < 0:
            raise UserError(f"{path} is not a .pte file", "python -m llm.export makes one")
        file.seek(end)
        size, version, _, checksum, magic = _FOOTER.unpack(file.read())
        if magic != _MAGIC:
            raise UserError(f"{path} is truncated, or was not made by llm.export", AGAIN)
        if version > FORMAT_VERSION:
            raise UserError(
                f"{path} has format {version}, and this release reads up to {FORMAT_VERSION}",
                "upgrade qnn-llm",
            )
        damaged = UserError(f"{path} is damaged", AGAIN)
        if size > end or (verify and checksum != _checksum(file, end + _FOOTER.size - _UNSUMMED)):
            raise damaged
        file.seek(end - size)
        if size > _MAX_MANIFEST:
            raise UserError(f"{path} has a manifest of over {_MAX_MANIFEST >> 20} MiB", AGAIN)
        try:
            manifest = dict(json.loads(file.read(size)))
            if not too_deep(manifest):
                return manifest
        except (ValueError, TypeError) as error:
            raise damaged from error
        except RecursionError:
            pass
        raise UserError(f"{path} has a damaged manifest: {TOO_DEEP}", AGAIN)


def read_identity(path: Path) -> int:
    """The checksum that the footer states."""
    read_trailer(path)  # refuses what has no footer
    with path.open("rb") as file:
        file.seek(-_FOOTER.size, os.SEEK_END)
        return int(_FOOTER.unpack(file.read())[3])


def _checksum(file: BinaryIO, size: int) -> int:
    """Of the first `size` bytes, after which the file is left."""
    digest = xxhash.xxh64()
    file.seek(0)
    for start in range(0, size, 2**20):
        digest.update(file.read(min(2**20, size - start)))
    return digest.intdigest()
