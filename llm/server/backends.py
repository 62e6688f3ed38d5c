"""Each backend is a command that runs the runner, so that all behave alike."""

import contextlib
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from llm.artifact.manifest import Manifest
from llm.artifact.packs import default_backend
from llm.base import host
from llm.errors import UserError
from llm.runtime.flags import split_flags
from llm.runtime.native import runner_path

BACKENDS = {
    "htp": "the emulator, which takes seconds for each token; --backend sim is far faster"
    if host.HAS_EXPORTER
    else "this computer's NPU, or the emulator if it has none",
    "sim": "the simulation",
    "device": "a phone or a board",
}
# Of the flags with text or a file: those for every file that writes text, and for the first such.
_WRITERS, _FIRST_WRITER = ("--system", "--system_prompt", "--stop"), ("--adapter", "--restore")
_REFUSED = ("--model", "--model_path", "--tokenize", "--version", "--heartbeat")


@dataclass(frozen=True)
class Backend:
    name: str
    launch: Callable[[], AbstractContextManager[list[str]]]  # the command is good within it
    # For a runner on a device: the error behind its command's exit status and messages.
    explain: Callable[[int, str], UserError | None] | None = None


def runner_flags(given: Sequence[str], heartbeat_ms: int) -> list[str]:
    """Those of a runner that answers each line of its input, and stores no client's text."""
    taken, rest = split_flags(given)
    refused = [flag for flag, _ in taken if flag not in _WRITERS + _FIRST_WRITER]
    refused += [word for word in rest if word.partition("=")[0] in _REFUSED]
    if refused:
        raise UserError(f"a server takes no {refused[0]}", "leave it out")
    own = ["--request=-", "--json", f"--heartbeat={heartbeat_ms}"]
    return [*own, *(f"{flag}={value}" for flag, value in taken), *rest]


def flags_of(flags: Sequence[str], index: int, manifests: Sequence[Manifest]) -> list[str]:
    """Those of `runner_flags` for one of several files. With no file that takes them, they stay."""
    writers = [i for i, manifest in enumerate(manifests) if manifest.recipe.generates] or [0]
    unused = () if index == writers[0] else _FIRST_WRITER + _WRITERS * (index not in writers)
    return [flag for flag in flags if flag.partition("=")[0] not in unused]


def local_backend(
    name: str | None, pte: Path, manifest: Manifest, flags: list[str], runner: Path | None = None
) -> Backend:
    """`runner` is a bundle's, in place of the package's."""
    name = name or default_backend(pte, manifest)
    if name == "sim":
        host.require_exporter("the simulation")
        command = [sys.executable, "-m", "llm.run", str(pte.absolute()), "--backend=sim"]
    else:
        command = [str(runner or runner_path()), "--model", str(pte)]
    return Backend(name, lambda: contextlib.nullcontext([*command, *flags]))
