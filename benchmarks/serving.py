"""Starts `llm.serve` on a free port of loopback, for benchmarks and tests."""

import contextlib
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass
class Server:
    url: str
    process: psutil.Popen
    log: Path  # its standard error, and the runner's


@contextlib.contextmanager
def serving(pte: Path, *flags: object, env: dict[str, str] | None = None) -> Iterator[Server]:
    command = [sys.executable, "-m", "llm.serve", str(pte), *map(str, flags), "--port=0"]
    with (
        tempfile.NamedTemporaryFile("a") as log,
        psutil.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True, env=env) as process,
    ):
        try:
            if not (url := process.stdout.readline().strip()):
                raise RuntimeError(Path(log.name).read_text())
            yield Server(url, process, Path(log.name))
        finally:
            if process.poll() is None:
                process.terminate()
