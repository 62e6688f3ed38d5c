"""Where our files live, how they appear whole or not at all, and their digests."""

import contextlib
import errno
import hashlib
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import portalocker
import psutil
import xxhash

from llm.errors import UserError

StrPath = str | os.PathLike[str]

PACKAGE = Path(__file__).resolve().parents[1]
DISK_FULL = (errno.ENOSPC, errno.EDQUOT)


def shipped(name: str) -> Path:
    """One of the kit's folders, which lies inside the package in a wheel, and else beside it."""
    return PACKAGE / name if (PACKAGE / name).is_dir() else PACKAGE.parent / name


def cache_folder() -> Path:
    if chosen := os.environ.get("LLM_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "qnn-llm"


def as_paths(given: StrPath | Sequence[StrPath]) -> list[Path]:
    return [Path(given)] if isinstance(given, str | os.PathLike) else list(map(Path, given))


def require_utf8(*names: str | Path) -> None:
    """Manifests, recipes and the libraries that read checkpoints can hold no other names."""
    for name in map(str, names):
        if any("\ud800" <= char <= "\udfff" for char in name):
            raise UserError(f"the name {name} is not UTF-8", "rename that file or folder")


def require_writable(path: Path, flag: str, *suffixes: str) -> None:
    """Before the work that `path` will hold. It may replace only a file of its own kind."""
    require_utf8(path)
    if path.is_dir():
        raise UserError(f"{path} is a folder", f"name the file: {flag} {path / 'x'}{suffixes[0]}")
    if path.exists() and path.suffix.lower() not in suffixes:
        raise UserError(f"{path} exists and is no {suffixes[0]} file", f"change {flag}")
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise UserError(f"cannot write to {path.parent}", f"choose another place with {flag}")


@contextlib.contextmanager
def whole(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yields a path to write to, which replaces `path` once the block has ended well.

    A file that is replaced keeps its mode. If `durable`, even a power cut leaves it whole,
    at the price of waiting for the disk.
    """
    for stale in path.parent.glob(".*.partial"):
        pid = stale.name.split(".")[-2]
        ours = pid.isdecimal() and stale.name == f".{path.name}.{pid}.partial"
        if ours and not psutil.pid_exists(int(pid)):
            stale.unlink(missing_ok=True)  # its writer was killed
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        if path.exists():
            partial.touch(0o600)  # the old file may be private
        yield partial
        if durable:
            with partial.open("r+b") as file:
                os.fsync(file.fileno())
        with contextlib.suppress(FileNotFoundError, PermissionError):  # FAT has no modes
            shutil.copymode(path, partial)
        partial.replace(path)
    except OSError as error:
        if error.errno not in DISK_FULL:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error  # write() names no file
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes other commands wait, from looking at a file in `folder` until it is replaced."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        portalocker.lock(descriptor, portalocker.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, cast(Any, xxhash.xxh3_128)).hexdigest()
