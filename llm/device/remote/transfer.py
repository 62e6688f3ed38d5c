"""Copies a file to or from a device, and checks that it arrived whole.

A link that drops may leave half a file and report no error. So each end takes a checksum, and a
file gets its name only once the two agree.
"""

import hashlib
import shutil
from pathlib import Path
from shlex import quote

from llm.base import cache
from llm.base.files import whole
from llm.device.remote.links import Link
from llm.errors import UserError

PARTIAL = ".arriving-"  # starts the name of a file on its way to the device


def send(link: Link, local: Path, remote: str, digest: str = "", mode: str = "644") -> None:
    """`digest` is the file's `md5`, if the caller has it."""
    digest = digest or md5(local)
    folder, _, name = remote.rpartition("/")
    link.push(local, f"{folder}/{PARTIAL}{digest}")
    partial = quote(f"{folder}/{PARTIAL}{digest}")
    link.shell(
        f"put {name}",
        f'case "$(md5sum < {partial})" in\n'
        f"  {digest}*) chmod {mode} {partial} && mv -f {partial} {quote(remote)} ;;\n"
        f"  *) rm -f {partial}; echo it arrived damaged >&2; exit 1 ;;\n"
        "esac",
    )


def receive(link: Link, remote: str, local: Path) -> None:
    """A file that is replaced keeps its mode, and a new save is private."""
    *_, theirs = link.shell(f"read {remote}", f"md5sum < {quote(remote)}")
    # adb gives the file a mode of its own, so it arrives in a private folder.
    with cache.scratch() as folder:
        arrived = folder / "file"
        link.pull(remote, arrived)
        if not (arrived.is_file() and theirs.startswith(md5(arrived))):
            raise UserError(f"cannot read {remote} on {link.name}: it arrived damaged", link.remedy)
        with whole(local) as partial:
            if _is_save(arrived):
                partial.touch(0o600)
            shutil.copyfile(arrived, partial)


def _is_save(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(8) == b"QNNCHAT\n"


def md5(path: Path) -> str:
    """The one checksum that toybox, BusyBox and coreutils all have."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
