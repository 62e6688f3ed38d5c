"""Finished work, in a folder for each stage and set of inputs.

A file counts only while the digest written beside it matches, so a damaged or half-written one is
simply missing.
"""

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import portalocker
import xxhash

from llm import __version__
from llm.base import console, files
from llm.base.files import cache_folder
from llm.errors import UserError

_LABEL = "model"
_KEY = "[0-9a-f]" * 32  # as a pattern of file names


@dataclass(frozen=True)
class Entry:
    path: Path
    digest: str


class CacheDir:
    """The entries of one stage for one set of inputs."""

    def __init__(self, name: str, label: str = "") -> None:
        self.folder = cache_folder() / Path(name).name  # the name may come from a stranger's file
        self._label = label

    @classmethod
    def of(cls, stage: str, label: str, inputs: Any) -> "CacheDir":
        """`inputs` is JSON data of all that the entries depend on; `label` names their model."""
        key = xxhash.xxh3_128_hexdigest(json.dumps([__version__, inputs], sort_keys=True).encode())
        return cls(f"{stage}-{key}", label)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """For writing. A second export of the same thing waits here, and then finds it done."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / "lock").open("a") as lock:
            if not _try_lock(lock):
                console.say("waiting for another export that is doing the same work")
                portalocker.lock(lock, portalocker.LOCK_EX)
            if self._label:
                self.put(_LABEL, lambda path: path.write_bytes(os.fsencode(self._label)))
            yield

    def find(self, name: str) -> Entry | None:
        path = self.folder / name
        try:
            expected = path.with_name(f"{name}.digest").read_bytes()
            found = files.digest(path)
        except FileNotFoundError:
            return None
        if found.encode() != expected:
            console.warn(f"{path} is damaged and will be rebuilt")
            return None
        return Entry(path, found)

    def put(self, name: str, write: Callable[[Path], object]) -> Entry:
        path = self.folder / name
        with files.whole(path, durable=False) as partial:
            write(partial)
            entry = Entry(path, files.digest(partial))
        with files.whole(path.with_name(f"{name}.digest"), durable=False) as partial:
            partial.write_text(entry.digest)
        return entry

    def get(self, name: str, write: Callable[[Path], object]) -> Entry:
        return self.find(name) or self.put(name, write)

    def drop(self, name: str) -> None:
        for path in (f"{name}.digest", name):
            (self.folder / path).unlink(missing_ok=True)


@contextlib.contextmanager
def in_use() -> Iterator[None]:
    """Keeps `clear` away. It first removes the scratch folders of processes that were killed."""
    with _usage_lock() as lock:
        portalocker.lock(lock, portalocker.LOCK_SH)
        _remove_abandoned()
        yield


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    """An empty, private folder for work in progress.

    It is in the cache, since /tmp may be memory, and so that a killed process leaves it for no
    longer than until the cache is next used.
    """
    cached = CacheDir.of("scratch", "(temporary)", uuid.uuid4().hex)
    with in_use(), cached.locked():
        try:
            (cached.folder / "files").mkdir(0o700)
            yield cached.folder / "files"
        finally:
            shutil.rmtree(cached.folder)


def _remove_abandoned() -> None:
    # A folder gets `files` only once its owner has the lock, which the kernel frees with the owner.
    for files_folder in cache_folder().glob(f"scratch-{_KEY}/files"):
        folder = files_folder.parent
        with contextlib.suppress(OSError), (folder / "lock").open("r+") as lock:
            if _try_lock(lock):
                shutil.rmtree(files_folder)  # first, so that the lock stays if this fails
                shutil.rmtree(folder)


def listing() -> list[tuple[str, Path, int]]:
    """The label, folder and size in bytes of each `CacheDir`."""
    found = []
    for folder in cache_folder().glob(f"*-{_KEY}"):
        if (folder / "lock").exists():  # else it is not ours
            label = CacheDir(folder.name).find(_LABEL)
            name = os.fsdecode(label.path.read_bytes()) if label else "(unknown)"
            found.append((name, folder, _size(folder)))
    return sorted(found)


def clear(model: str | None = None) -> int:
    """Removes the folders of one model, or of all, and nothing else. Returns the bytes freed."""
    with _usage_lock() as lock:
        if not _try_lock(lock):
            raise UserError("an export or evaluation is using the cache", "wait until it ends")
        chosen = [(folder, size) for name, folder, size in listing() if model in (None, name)]
        for folder, _ in chosen:
            shutil.rmtree(folder)
    return sum(size for _, size in chosen)


def _size(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):  # another export has just renamed it
                total += Path(parent, name).stat().st_size
    return total


def _usage_lock() -> IO[str]:
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
        return (cache_folder() / "lock").open("a")
    except OSError as error:
        raise UserError(
            f"cannot use {cache_folder()} as the cache: {error.strerror}",
            "set LLM_CACHE_DIR to a folder that you can write to",
        ) from error


def _try_lock(file: IO[str]) -> bool:
    with contextlib.suppress(portalocker.AlreadyLocked):
        portalocker.lock(file, portalocker.LOCK_EX | portalocker.LOCK_NB)
        return True
    return False
