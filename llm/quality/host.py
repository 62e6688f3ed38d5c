"""The runner on this computer, where HTP is emulated. `llm.device` offers the same on a device."""

import contextlib
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from llm import native
from llm.errors import UserError


@dataclass(frozen=True)
class HostRunner:
    command: list[Path | str]
    folder: Path

    def run(self, args: list[str], send: Sequence[Path] = (), fetch: Sequence[Path] = ()) -> str:
        for path in send:
            shutil.copy(path, self.folder)
        done = subprocess.run(
            [*self.command, *args],
            cwd=self.folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
        if done.returncode:
            said = done.stderr.rpartition("error: ")[2].strip()
            how = signal.strsignal(-done.returncode) if done.returncode < 0 else "failed"
            raise UserError(f"the runner ended ({how}): {said[-2000:]}")
        for path in fetch:
            shutil.move(self.folder / path.name, path)
        return done.stdout


@contextlib.contextmanager
def open_runner(pte: Path) -> Iterator[HostRunner]:
    with tempfile.TemporaryDirectory(prefix="qnn-llm-") as folder:
        yield HostRunner([native.runner_path(), "--model", pte.absolute()], Path(folder))
