"""The runner on this computer, where HTP is emulated. `llm.device` offers the same on a device."""

import shutil
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from llm.errors import UserError
from llm.runtime import native


@dataclass(frozen=True)
class HostRunner:
    pte: Path

    def run(self, args: list[str], send: Sequence[Path] = (), fetch: Sequence[Path] = ()) -> str:
        command = [str(native.runner_path()), "--model", str(self.pte.absolute()), *args]
        with tempfile.TemporaryDirectory(prefix="qnn-llm-") as folder:
            for path in send:
                shutil.copy(path, folder)
            done = subprocess.run(command, cwd=folder, input=b"", capture_output=True)
            if done.returncode:
                said = done.stderr.decode(errors="replace").rpartition("error: ")[2].strip()
                how = signal.strsignal(-done.returncode) if done.returncode < 0 else "failed"
                raise UserError(f"the runner ended ({how}): {said[-2000:]}")
            for path in fetch:
                shutil.move(Path(folder, path.name), path)
        return done.stdout.decode(errors="replace")
