"""Keeps the libraries' chatter, in Python or native code, away from the user."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator

from llm.base import console
from llm.base.files import cache_folder

_LIMIT = 2**20


@contextlib.contextmanager
def logged() -> Iterator[None]:
    """Sends file descriptors 1 and 2 to `libraries.log` in the cache."""
    path = cache_folder() / "libraries.log"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        log = path.open("w" if path.exists() and path.stat().st_size > _LIMIT else "a")
    except OSError:  # whoever needs the cache will say what is wrong with it
        log = open(os.devnull, "w")  # noqa: SIM115
    with log:
        _flush()
        saved = {fd: os.dup(fd) for fd in (1, 2)}
        try:
            for fd in saved:
                os.dup2(log.fileno(), fd)
            yield
        finally:
            _flush()
            for fd, original in saved.items():
                os.dup2(original, fd)
                os.close(original)


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """For imports of torch, transformers or ExecuTorch, which take seconds and print warnings."""
    with open(os.dup(2), "w") as terminal, console.busy("loading libraries", terminal), logged():
        yield


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    ctypes.CDLL(None).fflush(None)
